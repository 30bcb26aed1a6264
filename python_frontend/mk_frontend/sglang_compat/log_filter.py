"""Keeps a client's mistakes from looking like faults in the log, and its text on one line."""

import logging

from mk_frontend.http.refusals import is_refusal, shortened

_OPENAI = [f"openai.serving_{name}" for name in ("base", "chat", "completions", "responses")]
# SGLang logs these with a traceback, and then answers with a 400.
_BAD_REQUESTS = (
    "Error converting Anthropic request",
    "Error converting count_tokens request",
    "Error in preprocessing prompt inputs",
)
_HUNG_UP = "Request is disconnected from the client side"


def install() -> None:
    for module in ("http_server", "anthropic.serving", *_OPENAI):
        logging.getLogger(f"sglang.srt.entrypoints.{module}").addFilter(_tidy)


def _tidy(line: logging.LogRecord) -> bool:
    """Returns whether to log it. A fault of the server keeps its traceback."""
    text = line.getMessage()
    error = line.exc_info[1] if line.exc_info else None
    if _HUNG_UP in text or _HUNG_UP in str(error):
        return False
    if error is not None and (is_refusal(error) or text.startswith(_BAD_REQUESTS)):
        text, line.exc_info = f"Refused a request: {error}", None
    line.msg = "".join(c if c.isprintable() else repr(c)[1:-1] for c in shortened(text))
    line.args = None
    return True
