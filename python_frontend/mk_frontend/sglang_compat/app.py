"""SGLang's FastAPI app, with our routes and middleware."""

import gc
import itertools
from typing import Any

from fastapi import FastAPI
from sglang.srt.entrypoints import http_server
from sglang.srt.utils import field_validators

from mk_frontend.http import bodies, routes, streams, tokenize
from mk_frontend.sglang_compat import log_filter


def build_app(
    manager: Any, templates: Any, info: Any, describe: Any, warm_up: Any, announce: Any
) -> FastAPI:
    """`describe` answers /server_info. SGLang runs `warm_up`, then `announce`, in a thread."""
    http_server.set_global_state(http_server._GlobalState(manager, templates, info))
    http_server.ORJSONRequest = bodies.LimitedRequest
    field_validators.validate_list_i64_1d = lambda ids: ids
    # A full collection of what the imports made would stall every stream for 0.4 s.
    http_server._freeze_gc_after_server_warmup = lambda server_args: gc.freeze()
    log_filter.install()

    app = http_server.app
    app.is_single_tokenizer_mode = True
    app.server_args = manager.server_args
    hooks = {"execute_warmup_func": warm_up, "launch_callback": announce}
    app.warmup_thread_kwargs = {"server_args": manager.server_args, **hooks}
    for paths, endpoint, methods in [
        (["/generate"], routes.generate, ["POST", "PUT"]),
        (["/abort_request"], routes.abort_request, ["POST"]),
        (["/detokenize", "/v1/detokenize"], tokenize.detokenize, ["POST"]),
        (["/server_info", "/get_server_info"], describe, ["GET"]),
        (["/docs"], routes.docs, ["GET"]),
        (["/openapi.json"], routes.openapi, ["GET"]),
    ]:
        app.router.routes[:] = [r for r in app.routes if getattr(r, "path", None) not in paths]
        for path, method in itertools.product(paths, methods):
            app.add_api_route(path, endpoint, methods=[method])
    # The router tries its hundred routes in order, so the busy ones go first.
    app.router.routes.sort(key=lambda route: getattr(route, "path", None) not in streams.ROUTES)
    bodies.install_error_handlers(app)
    most_open = info["max_running_requests"] + manager.server_args.max_queued_requests
    app.add_middleware(streams.RefuseBeforeStreaming, most_open)
    app.add_middleware(routes.RefuseOtherRoutes)
    return app
