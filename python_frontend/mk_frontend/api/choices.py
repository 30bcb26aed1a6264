"""What the replies of `/v1/chat/completions` and `/v1/completions` share: all but their choices."""

import time
from abc import abstractmethod
from http import HTTPStatus
from typing import Any

from sglang.srt.entrypoints.openai.usage_processor import UsageProcessor
from sglang.srt.entrypoints.openai.utils import (
    should_include_usage,
    spec_tokens_details_from_meta_info,
)
from sglang.srt.utils.weight_versions import build_endpoint_weight_version_metadata

from mk_frontend.api.generation import Reply, Step, event
from mk_frontend.api.options import Options
from mk_frontend.chat.conversation import Json

_DONE = b"data: [DONE]\n\n"


class ChoicesReply(Reply):
    def __init__(self, options: Options, settings: Any, kind: str, chunk_kind: str) -> None:
        self._options = options
        self._reports_cache = settings.enable_cache_report
        self._ends_with_usage, self._always_has_usage = should_include_usage(
            options.stream_options, settings.stream_response_default_include_usage
        )
        self._head = {
            "id": options.rid if isinstance(options.rid, str) else next(iter(options.rid), ""),
            "object": chunk_kind if options.stream else kind,
            "created": int(time.time()),
            "model": options.model,
        }
        self._latest: dict[int, Step] = {}

    @abstractmethod
    def _choice(self, step: Step) -> Json:
        """The choice of an unstreamed reply."""

    @abstractmethod
    def _chunks(self, step: Step) -> list[Json]:
        """The choice of each chunk that a step gives."""

    @abstractmethod
    def _empty_choice(self) -> Json:
        """The choice of a ping."""

    def add(self, step: Step) -> bytes:
        self._latest[step.index] = step
        head = self._head | {"usage": self._usage([step], 1) if self._always_has_usage else None}
        return b"".join([event(head | {"choices": [choice]}) for choice in self._chunks(step)])

    def end(self) -> bytes:
        steps = [self._latest[index] for index in sorted(self._latest)]
        events = self._extension_events(steps)
        if self._ends_with_usage:
            events += event(
                self._head | {"choices": [], "usage": self._usage(steps, self._options.n)}
            )
        return events + _DONE

    def fail(self, status: int, message: str) -> bytes:
        error = {"object": "error", "message": message, "type": HTTPStatus(status).name}
        return event({"error": error | {"param": None, "code": int(status)}}) + _DONE

    def ping(self) -> bytes:
        return event(self._head | {"choices": [self._empty_choice()], "usage": None})

    def body(self, steps: list[Step]) -> Json:
        body = self._head | {
            "choices": list(map(self._choice, steps)),
            "usage": self._usage(steps, self._options.n),
            "metadata": build_endpoint_weight_version_metadata(steps[0].meta),
        }
        return body | {"sglext": extension} if (extension := self._extension(steps)) else body

    def _usage(self, steps: list[Step], n: int) -> Json:
        outputs = [{"meta_info": step.meta} for step in steps]
        return UsageProcessor.calculate_response_usage(outputs, n, self._reports_cache).model_dump()

    def _extension(self, steps: list[Step]) -> Json:
        """SGLang's own field of a reply, `sglext`."""
        options, fields = self._options, {}
        cached = steps[0].meta.get("cached_tokens_details")
        if options.return_cached_tokens_details and cached:
            fields["cached_tokens_details"] = cached
        found = (spec_tokens_details_from_meta_info(step.meta) for step in steps)
        drafts = [each.model_dump() for each in found if each]
        if options.return_spec_tokens_details and drafts:
            fields["spec_tokens_details"] = drafts if options.n > 1 else drafts[0]
        return fields

    def _extension_events(self, steps: list[Step]) -> bytes:
        extension = self._extension(steps)
        return event(self._head | {"choices": [], "sglext": extension}) if extension else b""


def ending(finish: Json | None) -> Json:
    """The fields of a choice that say why it ended."""
    finish = finish or {}
    return {"finish_reason": finish.get("type"), "matched_stop": finish.get("matched")}
