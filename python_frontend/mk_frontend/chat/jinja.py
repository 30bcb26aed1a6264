"""Runs a Jinja chat template in transformers' sandbox, with shortcuts for long chats."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Undefined
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from mk_frontend.chat import north_template
from mk_frontend.chat.conversation import Json
from mk_frontend.chat.written import WrittenArguments

Render = Callable[[Json], str]
"""From a template's variables, such as `messages` and `tools`, to the prompt. Raises ValueError."""

_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def compile_template(source: str, special_tokens: Mapping[str, Any]) -> Render:
    environment = _compile_jinja_template("").environment.overlay()
    _read_fields_directly(environment)
    _call_macros_directly(environment)
    _print_arguments_as_written(environment)
    tree = environment.parse(source)
    is_north = north_template.make_linear(tree)
    template = environment.from_string(tree, globals=dict(special_tokens))

    def render(variables: Json) -> str:
        try:
            return template.render(north_template.variables(variables) if is_north else variables)
        except Exception as error:  # A template is a program, and the client chose its input.
            raise ValueError(f"The chat template refuses this request: {error}") from None

    return render


def _read_fields_directly(environment: SandboxedEnvironment) -> None:
    """Most of Jinja's time goes on failing to find `role` as an attribute of a dict, and on
    finding that `loop.last` is safe to read."""
    in_general, dict_attributes = environment.getattr, frozenset(dir(dict))

    def read(obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in dict_attributes:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        if kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        is_public = (kind is LoopContext or kind is Namespace) and attribute[0] != "_"
        if is_public and (value := getattr(obj, attribute, None)) is not None:
            return value
        return in_general(obj, attribute)

    environment.getattr = read  # type: ignore[method-assign]


def _call_macros_directly(environment: SandboxedEnvironment) -> None:
    """Skips the sandbox's check for unsafe callables, which no macro or string method fails."""
    in_general = environment.call

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is Macro or type(getattr(function, "__self__", None)) is str:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return in_general(context, function, *args, **kwargs)

    environment.call = call  # type: ignore[method-assign]


def _print_arguments_as_written(environment: SandboxedEnvironment) -> None:
    in_general = environment.filters["tojson"]

    def tojson(value: Any, *args: Any, **kwargs: Any) -> str:
        if isinstance(value, WrittenArguments):
            return value.text
        return in_general(value, *args, **kwargs) if args or kwargs else _to_json(value)

    environment.filters = environment.filters | {"tojson": tojson}
