"""Keeps a client's text on one line of SGLang's log, and its hanging up out of it."""

import logging

from mk_frontend.http.refusals import line_for_the_log


def install() -> None:
    logging.getLogger("sglang.srt.entrypoints.http_server").addFilter(_tidy)


def _tidy(line: logging.LogRecord) -> bool:
    """Returns whether to log it."""
    line.msg, line.args = line_for_the_log(line.getMessage()), None
    return line.msg is not None
