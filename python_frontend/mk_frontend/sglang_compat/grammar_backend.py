"""SGLang's xgrammar back end, with compiled grammars as text that can pass between processes."""

from sglang.srt.constrained.base_grammar_backend import InvalidGrammarObject
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
from xgrammar import CompiledGrammar


class GrammarBackend(XGrammarGrammarBackend):
    def compile_to_text(self, parameter: str, source: str) -> str:
        kind = "json" if parameter == "json_schema" else parameter
        grammar = self._init_value_dispatch((kind, source), False)
        if isinstance(grammar, InvalidGrammarObject):
            raise ValueError(grammar.error_message)
        return grammar.ctx.serialize_json()

    def load(self, text: str) -> CompiledGrammar:
        return CompiledGrammar.deserialize_json(text, self._tokenizer_info)
