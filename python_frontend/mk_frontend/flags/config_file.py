"""Reads a `--config` file. A flag's value is its text, so YAML cannot turn 0123 into 83."""

from pathlib import Path
from typing import Any

import yaml

from mk_frontend.errors import StartupError
from mk_frontend.flags.parsing import Parser

_NULL = "tag:yaml.org,2002:null"


def read_flags(path: Path, parser: Parser) -> dict[str, Any]:
    """Each flag's text, list of texts or JSON object, or a bool if `parser` wants no value."""
    try:
        loader = yaml.SafeLoader(path.expanduser().read_bytes())
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise StartupError(f"--config {path} must map the names of flags to their values.")
        loader.flatten_mapping(root)
        nodes = {loader.construct_scalar(key).replace("_", "-"): node for key, node in root.value}
        return {name: _value(f"--{name}", node, loader, parser) for name, node in nodes.items()}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise StartupError(f"Cannot read --config {path}: {reason}.") from None


def _value(flag: str, node: Any, loader: yaml.SafeLoader, parser: Parser) -> Any:
    text = loader.construct_scalar
    if isinstance(node, yaml.SequenceNode):
        value: Any = [text(each) for each in node.value]
    elif isinstance(node, yaml.MappingNode):
        value = loader.construct_mapping(node, deep=True)
        if flag == "--extra-metric-labels":  # The other objects hold numbers and booleans.
            value = {text(name): text(label) for name, label in node.value}
    elif node.tag == _NULL:
        value = None
    elif flag in parser.flags() and parser.flags()[flag].nargs != 0:
        value = node.value
    else:
        value = loader.bool_values.get(node.value.lower(), node.value)
    if not value and "--api-key".startswith(flag):
        raise ValueError("api-key has no value, which would leave the server open")
    return value
