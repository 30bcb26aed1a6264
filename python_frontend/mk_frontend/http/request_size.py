"""The limits on a request as a whole, over all its prompts and their n answers."""

from typing import Any

from mk_frontend import limits


class RequestSize:
    def __init__(self, sequences: int, context: int) -> None:
        self._sequences = sequences
        self._context = context
        self._tokens = self._biases = self._prompt_logprobs = self._returned = 0

    def add(self, message: Any, answers: int, returns_prompt: bool) -> None:
        """Counts a tokenised prompt. Raises ValueError.

        An answer with logprobs and no `max_new_tokens` gets its share of the limit as one.
        """
        sampling, prompt = message.sampling_params, len(message.input_ids)
        self._tokens += answers * prompt
        self._biases += answers * len(sampling.logit_bias or ())
        self._returned += answers * prompt * returns_prompt
        if message.return_logprob:
            each = 1 + message.top_logprobs_num + len(message.token_ids_logprob or ())
            scored = prompt - message.logprob_start_len if message.logprob_start_len >= 0 else 0
            if sampling.max_new_tokens is None:
                share = limits.MAX_LOGPROBS // (self._sequences * each) - scored
                share -= -(-prompt * returns_prompt // each)
                sampling.max_new_tokens = max(1, min(share, self._context - prompt))
            self._prompt_logprobs += answers * each * scored
            self._returned += answers * each * (scored + sampling.max_new_tokens)
        for count, most, what in [
            (self._tokens, limits.MAX_PROMPT_TOKENS, "prompt tokens"),
            (self._biases, limits.MAX_BIASES, "entries of logit_bias"),
            (self._prompt_logprobs, limits.MAX_PROMPT_LOGPROBS, "prompt logprobs"),
            (self._returned, limits.MAX_LOGPROBS, "logprobs up to max_tokens, and returned ids"),
        ]:
            if count > most:
                raise ValueError(f"A request may have {most} {what}, over all its answers.")
