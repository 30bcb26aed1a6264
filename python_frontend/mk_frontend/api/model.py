"""The served model as the APIs use it: from a conversation to a request, and to its answers."""

import functools
from typing import Any

from jinja2 import TemplateSyntaxError
from sglang.srt.managers.io_struct import GenerateReqInput

from mk_frontend.api.generation import Step
from mk_frontend.api.logprobs import Vocabulary
from mk_frontend.api.options import Options, to_generate
from mk_frontend.chat.answer import Answer, Delta
from mk_frontend.chat.conversation import Conversation, Json, Message
from mk_frontend.chat.formats.north import END_THINKING
from mk_frontend.chat.jinja import compile_template
from mk_frontend.chat.named_template import named_template
from mk_frontend.chat.parser import Tools
from mk_frontend.chat.prompts import Prompt, PromptBuilder
from mk_frontend.limits import GRAMMAR_PARAMETERS
from mk_frontend.sglang_compat.other_parsers import output_format


class Model:
    def __init__(self, manager: Any, template_name: str | None, escapes: bool) -> None:
        """`template_name` is that of a template which is built into SGLang."""
        self.settings = manager.server_args
        self.name: str = manager.served_model_name
        self.tokenizer = tokenizer = manager.tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.preferred_sampling: Json = self.settings.preferred_sampling_params or {}
        own = manager.model_config.get_default_sampling_params()
        self.sampling_defaults: Json = own | self.preferred_sampling
        """For chats. `/v1/completions` takes only the server's preferences, as in SGLang."""
        self._template_name, self._escapes = template_name, escapes
        self._source = "" if template_name else tokenizer.chat_template or ""
        self._stop: list[str] = []
        reasoning, calls = map(manager.config_value, ("reasoning_parser", "tool_call_parser"))
        self.format = output_format(reasoning, calls, self._source, tokenizer)

    @functools.cached_property
    def prompts(self) -> PromptBuilder:
        """Made at the first chat, since the other routes work whatever the template is."""
        if self._template_name:
            render, self._stop = named_template(self._template_name)
        elif not self._source:
            raise ValueError(
                "This model has no chat template. Start the server with --chat-template."
            )
        else:
            try:
                render = compile_template(self._source, self.tokenizer.special_tokens_map)
            except TemplateSyntaxError as error:
                raise ValueError(f"Line {error.lineno} of the chat template: {error}") from None
        defaults = self.settings.default_chat_template_kwargs or {}
        return PromptBuilder(render, self.tokenizer, defaults, self._escapes)

    def prompt(self, chat: Conversation) -> Prompt:
        # A Jinja template writes the first token itself.
        return self.prompts.build(chat, add_special_tokens=bool(self._template_name))

    def prepare(self, chat: Conversation, options: Options) -> tuple[GenerateReqInput, "Turn"]:
        if options.input_ids is None:
            prompt = self.prompt(chat)
        else:  # A made-up chat is rendered only to learn whether the template opens thinking.
            chat.messages = [Message("user", "?")]
            prompt = Prompt(options.input_ids, self.prompt(chat).ending if self._source else "")
        tools = chat.tools.for_parser()
        request = to_generate(
            options,
            self.sampling_defaults,
            input_ids=prompt.ids,
            logprob_start_len=-1,
            require_reasoning=not prompt.prefilled and self.format.thinks(prompt.ending),
        )
        sampling = request.sampling_params
        if self._stop and not options.ignore_eos:
            own = [options.stop] if isinstance(options.stop, str) else options.stop or []
            sampling["stop"] = self._stop + own
        if self.format.keeps_special_tokens(tools):
            sampling["skip_special_tokens"] = False
        if not any(map(sampling.get, GRAMMAR_PARAMETERS)):
            sampling["structural_tag"] = self.format.grammar(tools, prompt.ending)
        elif tools.forced:
            raise ValueError(
                "A forced tool_choice cannot be combined with response_format, regex or ebnf."
            )
        return request, Turn(self, chat, options, prompt, tools)


class Turn:
    """Reads the answers to one request, of which there are `n`."""

    def __init__(
        self, model: Model, chat: Conversation, options: Options, prompt: Prompt, tools: Tools
    ) -> None:
        self.model, self.options = model, options
        self.answers: dict[int, Answer] = {}
        self.prompt_tokens = len(prompt.ids)
        self._chat, self._tools = chat, tools
        self._ending, self._prefilled = prompt.ending, prompt.prefilled

    def read(self, step: Step) -> list[Delta]:
        if (answer := self.answers.get(step.index)) is None:
            separates = self.options.separate_reasoning
            parser = self.model.format.parser(self._tools, self._ending, self._prefilled, separates)
            answer = self.answers[step.index] = Answer(parser)
        deltas = answer.read(step.text, step.finish)
        is_own_turn = not self._prefilled and self.options.input_ids is None
        if step.finish and step.finish["type"] == "stop" and is_own_turn:
            # With thinking off, the prompt's last characters are its empty block.
            output = self._ending.rstrip()[-len(END_THINKING) :] + "".join(answer.output)
            self.model.prompts.written.remember(self._chat.messages, answer.as_message(), output)
        if step.finish and self._chat.variables.get("force_nonempty_content") is True:
            deltas += answer.fall_back_on_reasoning()
        return deltas
