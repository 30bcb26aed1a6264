"""The responses that `--enable-response-store` keeps, until the server stops."""

from dataclasses import dataclass
from http import HTTPStatus

import msgspec
import orjson
from starlette.exceptions import HTTPException

from mk_frontend.chat.conversation import Json


@dataclass(frozen=True)
class Stored:
    response: Json
    items: list[Json]
    """Its input, with that of the responses before it."""

    def history(self) -> list[Json]:
        return self.items + msgspec.json.decode(orjson.dumps(self.response["output"]))


class Store:
    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._stored: dict[str, Stored] = {}

    def require(self, field: str) -> None:
        if not self._is_enabled:
            raise ValueError(f"{field} needs a server that runs with --enable-response-store.")

    def keep(self, response: Json, items: list[Json]) -> None:
        if self._is_enabled:
            self._stored[response["id"]] = Stored(response, items)

    def find(self, id: str, field: str) -> Stored:
        self.require(field)
        if not id.startswith("resp_"):
            raise ValueError(f"{field} must begin with resp_, unlike {id!r}.")
        if id not in self._stored:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"Response with id {id!r} not found.")
        return self._stored[id]
