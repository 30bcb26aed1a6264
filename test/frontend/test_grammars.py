"""Real grammars and a real tokenizer, with random logits in the place of a model."""

import json
import os
import re
import signal
import time
from random import Random

import jsonschema
import numpy as np
import psutil
import pytest
from transformers import AutoTokenizer

from mk_frontend.grammar import compiler as compiler_module
from mk_frontend.grammar.compiler import GrammarCompiler, Source
from mk_frontend.grammar.matcher import GrammarConstraint
from mk_frontend.grammar.sandbox import JobFailed, Sandbox
from mk_frontend.grammar.thinking import Thinking
from mk_frontend.messages import Generate, Rejected, Stopped
from support.real_models import download_smol
from support.servers import wait_until

VOCABULARY, EOS = 49_152, 2
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["é", "b"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 90},
    },
    "required": ["kind", "n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    folder = download_smol(weights=False)
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCABULARY, [EOS])


def constrain(compiler, parameter, text, think_end=(), **options):
    grammar = compiler.compile(Source(parameter, text)).result()
    return GrammarConstraint(grammar, Thinking(think_end), Generate("", [1], 1, **options))


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask.view(np.uint8), bitorder="little")).tolist()


def walk(constraint, seed):
    pick, tokens, finish = Random(seed), [], constraint.start()
    while finish is None:
        tokens.append(pick.choice(allowed(constraint)))
        finish = constraint.accept(tokens[-1])
    assert finish == Stopped(EOS)
    return tokens[:-1]


def is_valid(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


TAG = {
    "type": "tag",
    "begin": "<f>",
    "content": {"type": "regex", "pattern": "[0-9]{2}"},
    "end": "</f>",
}
GRAMMARS = [
    ("json_schema", json.dumps(SCHEMA), is_valid),
    ("regex", r"(ab|é){2,4}-\d{3}", re.compile(r"(ab|é){2,4}-\d{3}").fullmatch),
    (
        "ebnf",
        'root ::= "x" | "(" root ")"',
        lambda t: t == "(" * (n := len(t) // 2) + "x" + ")" * n,
    ),
    (
        "structural_tag",
        json.dumps({"type": "structural_tag", "format": TAG}),
        re.compile(r"<f>\d\d</f>").fullmatch,
    ),
]


@pytest.mark.parametrize(("parameter", "text", "accepts"), GRAMMARS, ids=[g[0] for g in GRAMMARS])
def test_any_walk_through_the_masks_is_valid(compiler, tokenizer, parameter, text, accepts):
    texts = {tokenizer.decode(walk(constrain(compiler, parameter, text), s)) for s in range(5)}
    assert len(texts) > 1
    assert all(map(accepts, texts)), texts


def test_the_grammar_starts_when_thinking_ends(compiler, tokenizer):
    constraint = constrain(compiler, "regex", "7", think_end=[50, 51])
    constraint.start()
    for token in (51, 50, 50, 51):
        assert constraint.mask is None
        assert constraint.accept(token) is None
    assert allowed(constraint) == tokenizer.encode("7")


def test_min_new_tokens_gives_way_only_to_a_grammar_that_must_end(compiler):
    least = {"min_new_tokens": 4, "suppressed_tokens": frozenset([EOS])}
    assert min(len(walk(constrain(compiler, "regex", "7+", **least), s)) for s in range(20)) == 4
    assert len(walk(constrain(compiler, "regex", "77", **least), 0)) == 2
    thinking = constrain(compiler, "regex", "7", think_end=[50], **least)
    thinking.start()
    assert set(range(VOCABULARY)) - set(allowed(thinking)) == {EOS}


def test_a_grammar_that_no_token_can_continue_is_refused(compiler):
    assert isinstance(constrain(compiler, "regex", r"\x04").start(), Rejected)  # Not in SmolLM2.


@pytest.mark.parametrize(
    ("parameter", "text", "cause"),
    [
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", "[" * 100_000, "recursion"),
        ("regex", "a\0", "NUL"),
        ("ebnf", "root ::= missing", "missing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_names_its_fault(compiler, parameter, text, cause):
    with pytest.raises(JobFailed, match=cause):
        compiler.compile(Source(parameter, text)).result()


def test_a_job_that_crashes_hangs_or_grows_costs_only_itself():
    jobs = {
        "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "hang": lambda: time.sleep(600),
        "grow": lambda: len(bytearray(2**30)),
        "work": lambda: 7,
    }
    sandbox = Sandbox(lambda name: jobs[name](), seconds=3, memory_bytes=2**28)
    for name, cause in [("crash", "crashed"), ("hang", "3 s"), ("grow", "MemoryError")]:
        with pytest.raises(JobFailed, match=cause):
            sandbox.start(name).result()
    assert sandbox.start("work").result() == 7


@pytest.fixture
def endless(tokenizer, monkeypatch):
    """A compiler whose grammars of the kind `ebnf` never compile, and its running jobs."""
    sound = GrammarCompiler._compile_to_text

    def compile_or_hang(self, source):
        return time.sleep(600) if source.parameter == "ebnf" else sound(self, source)

    monkeypatch.setattr(GrammarCompiler, "_compile_to_text", compile_or_hang)
    monkeypatch.setattr(compiler_module, "COMPILE_SECONDS", 600)
    monkeypatch.setattr(compiler_module, "QUICK_SECONDS", 0.2)
    before = psutil.Process().children()
    compiler = GrammarCompiler(tokenizer, VOCABULARY, [EOS])
    (sandbox,) = set(psutil.Process().children()) - set(before)
    return compiler, sandbox.children


def test_slow_compiles_keep_no_quick_one_waiting_and_end_when_abandoned(endless):
    compiler, jobs = endless
    slow = [compiler.compile(Source("ebnf", str(index))) for index in range(10)]
    try:
        assert compiler.compile(Source("regex", "a")).result(60)
        assert not any(future.done() for future in slow)
        wait_until(lambda: len(jobs()) == compiler_module.COMPILES_AT_ONCE)
    finally:
        for future in slow:
            future.cancel()
    wait_until(lambda: not jobs())
