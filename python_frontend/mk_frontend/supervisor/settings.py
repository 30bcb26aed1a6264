"""The checks of the server's settings that need SGLang, and so come after those of the flags."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.parser.reasoning_parser import ReasoningParser

from mk_frontend.errors import StartupError
from mk_frontend.http import validation


def check_settings(settings: Mapping[str, Any]) -> None:
    _check_parser_names(settings)
    sampling = dict(settings.get("preferred_sampling_params") or {})
    try:
        validation.check_request(GenerateReqInput(text="", sampling_params=sampling))
    except ValueError as error:
        raise StartupError(f"--preferred-sampling-params: {error}") from None


def _check_parser_names(settings: Mapping[str, Any]) -> None:
    for field, known in [
        ("reasoning_parser", ReasoningParser.DetectorMap),
        ("tool_call_parser", FunctionCallParser.ToolCallParserEnum),
    ]:
        if (name := settings.get(field)) not in (None, "auto", *known):
            flag, names = "--" + field.replace("_", "-"), ", ".join(sorted(known))
            raise StartupError(f"{flag} {name} is not one of auto, none, {names}.")
