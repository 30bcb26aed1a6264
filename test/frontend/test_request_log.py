"""What the routes log, through SGLang's own logger."""

import pytest
from sglang.srt.entrypoints.http_server import logger

from mk_frontend.sglang_compat import log_filter


@pytest.fixture(autouse=True)
def installed():
    log_filter.install()


def test_a_fault_keeps_its_traceback(caplog):
    try:
        raise ZeroDivisionError("a bug")
    except ZeroDivisionError as error:
        logger.exception(f"Error in request: {error}")
    assert "Traceback" in caplog.text


def test_quoted_text_is_escaped_and_not_formatted_again(caplog):
    logger.warning("Unknown tool %s", "é\r\n\x1b[2J\u2028\ud800 100%s")
    assert caplog.messages == [r"Unknown tool é\r\n\x1b[2J\u2028\ud800 100%s"]
