"""`--api-key`. SGLang's own check knows no `x-api-key`, and fails on a key that is not ASCII."""

import secrets
from http import HTTPStatus

from starlette.types import ASGIApp, Receive, Scope, Send

from mk_frontend.http.refusals import error_response

OPEN_ROUTES = frozenset({"/health", "/health_generate", "/ready", "/ping", "/metrics"})


class RequireApiKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        message = "Give this server's API key, as a bearer token or in x-api-key."
        response = error_response(scope["path"], HTTPStatus.UNAUTHORIZED, message)
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        # A browser asks with OPTIONS, and no key, before it sends one. No route takes that method.
        if scope["path"] in OPEN_ROUTES or scope.get("method") == "OPTIONS":
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        return any(secrets.compare_digest(each, self._key) for each in given)
