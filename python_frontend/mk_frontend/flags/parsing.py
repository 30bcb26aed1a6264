"""A parser whose errors are one sentence, and the kinds of value that flags take."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from mk_frontend.errors import StartupError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message.removeprefix('argument ')}.")

    def flags(self) -> dict[str, argparse.Action]:
        return self._option_string_actions


def number(kind: type, wanted: str, accept: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accept(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


count = number(int, "a positive integer", lambda n: n > 0)
index = number(int, "0 or a positive integer", lambda n: n >= 0)
share = number(float, "above 0 and at most 1", lambda x: 0 < x <= 1)
ratio = number(float, "a positive number", lambda x: 0 < x < math.inf)
