"""Typed access to the fields of a `config.json`, with errors that name the field."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mk_runtime.errors import StartupError

T = TypeVar("T")

# Far above any real model, and low enough that a slip of the hand fails at once.
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 4096
_MAX_INTEGER = 2**31 - 1
_MAX_NUMBER = 1e30


class Fields:
    """A field that is absent or null takes its default. One without a default is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields({**defaults, **self._values}, self._prefix)

    def names(self) -> list[str]:
        return list(self._values)

    def is_null(self, name: str) -> bool:
        return name in self._values and self._values[name] is None

    def error(self, name: str, problem: str) -> StartupError:
        value = json.dumps(self._values.get(name), default=repr)
        found = "is not set" if self.get(name) is None else f"is {_shorten(value)}"
        field = json.dumps(self._prefix + name)[1:-1]  # The name may hold a line break.
        return StartupError(f"In config.json, {field} {found}, but {problem}.")

    def integer(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = _MAX_INTEGER
    ) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(name, f"it must be an integer from {least} to {most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1 / _MAX_NUMBER <= value <= _MAX_NUMBER:
            raise self.error(name, "it must be a positive number that float32 can hold")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, "it must be true or false")
        return value

    def choice(self, name: str, supported: Sequence[T], default: T | None = None) -> T:
        value = self.get(name, default)
        if value not in supported:
            raise self.error(name, f"only {_either(supported)} is supported")
        return supported[supported.index(value)]

    def per_layer(self, name: str, supported: Sequence[str], default: list[str]) -> list[str]:
        values = self.get(name, default)
        if not isinstance(values, list) or len(values) != len(default):
            raise self.error(name, f"it must have an entry for each of {len(default)} layers")
        if any(value not in supported for value in values):
            raise self.error(name, f"every entry must be {_either(supported)}")
        return values

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        values = self.get(name, [])
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise self.error(name, f"it must be a list of {kind.__name__}")
        return values

    def section(self, name: str) -> "Fields":
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.error(name, "it must be an object")
        return Fields(values, f"{self._prefix}{name}.")

    def require(self, **implemented: object) -> None:
        """Refuse any field that is set to something other than the one value we implement."""
        for name, value in implemented.items():
            self.choice(name, [value], value)

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.get(name):
                raise self.error(name, "that feature is not supported")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # Given bytes, json detects a BOM and UTF-16.
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return values


def _either(values: Sequence[object]) -> str:
    return " or ".join(json.dumps(value) for value in values)


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
