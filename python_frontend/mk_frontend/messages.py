"""What passes between the frontend and the scheduler. Nothing here imports SGLang."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

MAX_TOP_LOGPROBS = 32
MAX_STOP_TOKENS = 64
MAX_SCORED_TOKENS = 256


class Constraint(Protocol):
    """A grammar, which has followed one request's output so far."""

    @property
    def mask(self) -> Any:
        """The tokens that may come next, as `Decoder.allow` takes them. Lasts until `accept`."""

    def accept(self, token: int) -> "Finish | None":
        """Take a token that the mask allowed."""


@dataclass(frozen=True)
class Generate:
    """A request that has passed the frontend's checks.

    Every id is within the vocabulary, the prompt is not empty, and prompt and output together fit
    `ServerInfo.max_context`.
    """

    id: str
    prompt: Sequence[int]
    max_new_tokens: int
    """0 asks for the prefill alone, which fills the cache and gives the prompt's logprobs."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int = 0
    """Unsigned, 64 bits. The frontend draws one when the client gives none."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0
    suppressed_tokens: frozenset[int] = frozenset()
    """Cannot be among the first `min_new_tokens`."""
    constraint: Constraint | None = None
    stop_tokens: frozenset[int] = frozenset()
    """Includes the model's end-of-sequence tokens, unless the client asked to ignore them."""
    stop_strings: tuple[str, ...] = ()
    stop_patterns: tuple[str, ...] = ()
    """Regexes, sought in the text with its special tokens."""
    skip_special_tokens: bool = True
    """How the client's text is decoded, and so the text in which stop strings are sought."""
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    scored_tokens: tuple[int, ...] = ()
    prompt_logprobs_from: int | None = None
    """The first prompt position whose token is to be scored: from 1 to the prompt's length."""
    cache_namespace: str | None = None
    """Requests share cached pages only within a namespace."""
    system_tokens: int = 0
    """Leading tokens of the prompt that other conversations are likely to begin with too."""


@dataclass(frozen=True)
class Abort:
    """End one request that is still open, with a last `Output` that says `Aborted`."""

    id: str


@dataclass(frozen=True)
class FlushCache:
    """Empty the prefix cache, and answer with `Link.flushed`."""


@dataclass(frozen=True)
class Pause:
    """Run nothing until `Continue`."""

    retract: bool
    """Whether running requests give up their pages, to be prefilled again."""


@dataclass(frozen=True)
class Continue:
    pass


Incoming = Generate | Abort | FlushCache | Pause | Continue


@dataclass(frozen=True)
class Logprob:
    logprob: float
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens at this position with their logprobs, best first."""
    scores: Sequence[float] = ()
    """The logprob of each of the request's `scored_tokens`."""


@dataclass(frozen=True)
class Stopped:
    matched: int | str
    """The stop token, string or pattern. Its tokens are in the output; the frontend trims text."""


@dataclass(frozen=True)
class ReachedLength:
    pass


@dataclass(frozen=True)
class Aborted:
    pass


@dataclass(frozen=True)
class Rejected:
    """The request cannot be served as asked. The client gets a 400."""

    message: str


@dataclass(frozen=True)
class Failed:
    """The request was valid, and we could not finish it. The client gets a 500."""

    message: str

    @staticmethod
    def to_start(error: Exception) -> "Failed":
        return Failed(f"The server could not start this request ({type(error).__name__}).")


Finish = Stopped | ReachedLength | Aborted | Rejected | Failed


@dataclass(frozen=True)
class Output:
    """What is new for one request. Each request gets exactly one that has a `finish`."""

    id: str
    tokens: Sequence[int] = ()
    """A stream shows these at once, so hold back any whose text may begin a stop string."""
    logprobs: Sequence[Logprob] = ()
    """One for each of `tokens`, if the request asked for logprobs."""
    prompt_logprobs: Sequence[Logprob] = ()
    """One for each position from `prompt_logprobs_from`, all in the request's first output."""
    cached_tokens: int = 0
    retractions: int = 0
    """How often the request has been preempted so far."""
    finish: Finish | None = None
    restored_tokens: int = 0
    """Those of `cached_tokens` that came from host memory."""
    accepted_drafts: Sequence[int] = ()
    """With the `finish`: how many decode steps accepted 0 draft tokens, 1, and so on."""


@dataclass(frozen=True)
class ServerInfo:
    """What the scheduler settled on, for the request checks, the log and `/server_info`."""

    decode_backend: str
    device: str
    dtype: str
    vocab_size: int
    max_context: int
    """The most tokens, prompt and output together, that one request can hold."""
    kv_tokens: int
    """The capacity of the full layers' pool."""
    page_size: int
    max_running_requests: int
    chunked_prefill_size: int
    details: Mapping[str, str | int | float | None] = field(default_factory=dict)
    """Further fields for `/server_info`, such as `device_name`."""


@dataclass(frozen=True)
class SchedulerStats:
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0
    """KV held by open requests. Pages that only the prefix cache holds do not count."""
    waiting_tokens: int = 0
    """Prompt tokens still to be prefilled."""
    expert_usage: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """For each batch size that the megakernel has decoded: expert layers run, and experts read."""
    pages: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For each KV pool, how many pages it has in `all`, and how many are `free` and `cached`."""
    host_hit_rate: float = 0.0
    """The share of all admitted prompt tokens that came from host memory."""
    accept_length: float | None = None
    """With drafts, the mean number of tokens that a step has given a row."""
    step_seconds: float | None = None
    """The time of a decode step, if there has been one since the last load."""
    limit_share: float | None = None
    """The least time that memory bandwidth allows that step, over the time that it took."""


class Link(Protocol):
    """The scheduler's end of the frontend. It answers control messages and health checks itself."""

    def ready(self, info: ServerInfo, load: Callable[[], SchedulerStats]) -> None:
        """Open the server. Once, before anything else. `receive` calls `load` when it needs it."""

    def receive(self, timeout: float) -> list[Incoming]:
        """Everything that has arrived, after waiting up to `timeout` seconds for the first.

        Raises SystemExit when the server asks the scheduler to shut down.
        """

    def send(self, outputs: Sequence[Output]) -> None:
        """Send as one message. At most one output for each request; none at all is free."""

    def flushed(self, refusal: str | None = None) -> None:
        """Answer a `FlushCache`, with the reason if the cache was not emptied."""

    def text(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        """Decode as the detokenizer does. Requests have stop strings only if there is one."""
