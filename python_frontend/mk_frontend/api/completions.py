"""OpenAI's `/v1/completions`. Its prompt is raw, so the spelling of a token is that token."""

import codecs
from typing import Any

from sglang.srt.managers.io_struct import GenerateReqInput

from mk_frontend.api.choices import ChoicesReply, ending
from mk_frontend.api.fields import optional, string
from mk_frontend.api.generation import Step
from mk_frontend.api.logprobs import Position, Token, Vocabulary, serialised
from mk_frontend.api.model import Model
from mk_frontend.api.options import Options, answer_schema, read_options, to_generate
from mk_frontend.chat.conversation import Json
from mk_frontend.http.refusals import check_text_size
from mk_frontend.tokenizer import decode

DEFAULT_MAX_TOKENS = 16
# Qwen's tokens for filling in the middle, and those with which its models end the middle.
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
FIM_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", *FIM_TOKENS)


def prepare(body: Json, model: Model) -> tuple[GenerateReqInput, "CompletionsReply"]:
    top, echo = optional(body, "logprobs", int), bool(optional(body, "echo", bool))
    options = read_options(body | {"logprobs": top is not None, "top_logprobs": top})
    if body.get("max_tokens") == 0 and not echo:
        raise ValueError("max_tokens must be positive, or 0 with echo.")

    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: Any = prompt if is_batch else [prompt]
    is_text = all(isinstance(each, str) for each in prompts)
    is_ids = all(each and isinstance(each, list) and type(each[0]) is int for each in prompts)
    if not (is_text or is_ids):
        raise ValueError("prompt must be a text, token ids, or a list of either, and not empty.")
    if not any(prompts):
        raise ValueError("Prompt cannot be empty.")
    sent = prompts
    if suffix := string(body, "suffix"):
        sent = _fill_in_the_middle(prompts, suffix, model, options, is_text and not echo)

    request = to_generate(
        options,
        {"max_new_tokens": DEFAULT_MAX_TOKENS} | model.preferred_sampling,
        **{"text" if is_text else "input_ids": sent if is_batch else sent[0]},
        logprob_start_len=0 if echo and options.logprobs else -1,
        return_prompt_token_ids=options.return_token_ids,
    )
    if (schema := optional(body, "json_schema", str)) and answer_schema(options) is None:
        request.sampling_params["json_schema"] = schema
    return request, CompletionsReply(model, options, prompts, echo)


def _fill_in_the_middle(
    prompts: list[str], suffix: str, model: Model, options: Options, is_plain: bool
) -> list[str]:
    token_id = model.tokenizer.get_added_vocab().get
    if None in map(token_id, FIM_TOKENS):
        raise ValueError("suffix needs a model with tokens for filling in the middle, as Qwen has.")
    if not is_plain:
        raise ValueError("suffix cannot be combined with echo, or with token ids as the prompt.")
    check_text_size(*[suffix] * len(prompts))
    ends = [id for id in map(token_id, FIM_ENDS) if id is not None]
    options.stop_token_ids = [*(options.stop_token_ids or ()), *ends]
    before, after, middle = FIM_TOKENS
    return [f"{before}{prompt}{after}{suffix}{middle}" for prompt in prompts]


class CompletionsReply(ChoicesReply):
    def __init__(self, model: Model, options: Options, prompts: list[Any], echo: bool) -> None:
        super().__init__(options, model.settings, "text_completion", "text_completion")
        self._model, self._prompts, self._echo = model, prompts, echo
        self.is_slow = echo
        self._offsets: dict[int, _Offsets] = {}
        self._begun: set[int] = set()

    def _choice(self, step: Step) -> Json:
        is_first = step.index not in self._begun
        self._begun.add(step.index)
        needs_prompt = is_first and (self._echo or self._options.logprobs)
        prompt = self._prompt_text(step.index) if needs_prompt else ""
        choice = {"index": step.index, "text": (prompt if self._echo else "") + step.text}
        is_scored = self._options.logprobs
        choice["logprobs"] = self._logprobs(step, prompt, is_first) if is_scored else None
        if self._options.return_token_ids:
            choice["token_ids"] = step.ids
            choice |= {"prompt_token_ids": step.prompt_ids} if is_first else {}
        return choice | ending(step.finish)

    def _chunks(self, step: Step) -> list[Json]:
        return [self._choice(step)]

    def _empty_choice(self) -> Json:
        return {"index": 0, "text": "", "logprobs": None} | ending(None)

    def _prompt_text(self, index: int) -> str:
        prompt = self._prompts[index // self._options.n]
        if isinstance(prompt, str):
            return prompt
        return decode(self._model.tokenizer, [prompt], skip_special_tokens=True)[0]

    def _logprobs(self, step: Step, prompt: str, is_first: bool) -> Json:
        vocabulary = self._model.vocabulary
        positions: list[Position] = []
        offsets: list[int] = []
        if is_first:
            self._offsets[step.index] = _Offsets(len(prompt))
        if is_first and self._echo:
            chosen = step.meta["input_token_logprobs"]
            top = step.meta.get("input_top_logprobs") or [None] * len(chosen)
            positions, within = list(zip(chosen, top, strict=True)), _Offsets(0)
            for token in (vocabulary.token(id) for _, id, _ in chosen):
                is_shown = not token.is_special or prompt.startswith(token.text, within.next)
                offsets.append(within.place(token, is_shown))
        for (_, id, _), _ in step.logprobs:
            token = vocabulary.token(id)
            is_shown = not (token.is_special and self._options.skip_special_tokens)
            offsets.append(self._offsets[step.index].place(token, is_shown))
        positions += step.logprobs
        tops = [top for _, top in positions] if self._options.top_logprobs else []
        return {
            "text_offset": offsets,
            "token_logprobs": [logprob for (logprob, _, _), _ in positions],
            "tokens": [_spelt(vocabulary, id) for (_, id, _), _ in positions],
            "top_logprobs": [
                serialised({_spelt(vocabulary, id): logprob for logprob, id, _ in top})
                if top
                else None
                for top in tops
            ],
        }


class _Offsets:
    """Counts characters. Tokens that share a character all begin at that character."""

    def __init__(self, start: int) -> None:
        self.next = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, token: Token, is_shown: bool) -> int:
        offset = self.next
        self.next += len(self._decoder.decode(token.data)) if is_shown else 0
        return offset


def _spelt(vocabulary: Vocabulary, id: int) -> str:
    """As in SGLang, part of a character is spelt in Latin-1, which keeps such tokens apart."""
    token = vocabulary.token(id)
    return token.text if token.text.encode() == token.data else token.data.decode("latin-1")
