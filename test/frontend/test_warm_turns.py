"""The shortcuts from messages to ids, against transformers working from scratch."""

import functools
import random
from types import SimpleNamespace

import pytest
from jsonschema import SchemaError
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mk_frontend.chat.north import template as north_template
from mk_frontend.sglang_compat import warm_turns
from mk_runtime.models.loader.hub import model_folder
from support.real_models import NORTH_TEMPLATE, real_path, real_text
from support.servers import run

AS_IS = {"add_special_tokens": False}
OPTIONS = [{}, {}, {"regen_tool_call_ids": False}, {"documents": [{"text": "d"}], "tools": []}]
FRAGMENTS = [
    *["def", " f(x):", "ab", "a", "b", "'s", "123", "4", "<", "<|", "|>", ">", '"', "\\"],
    *[" ", "  ", "\n", "\r\n", "\t", "\0", "é", "e\u0301", "\u0301", "\u0338", "日本", "🙂"],
]


@pytest.fixture(scope="module")
def north(tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("north"), real_path(NORTH_TEMPLATE)
    assert run("benchmark.stand_in", folder, "--chat-template", template).returncode == 0
    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def smol():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoTokenizer.from_pretrained(model_folder(name, weights=False))


@functools.cache
def added_tokens(tokenizer):
    return sorted(tokenizer.get_added_vocab())


def awkward_text(rng, tokenizer):
    """With markers, whole and cut, as in a file that an agent has read."""
    markers = rng.choices(added_tokens(tokenizer), k=2)
    cut = rng.randrange(len(markers[0]))
    pieces = [*FRAGMENTS, *markers, markers[0][:cut], markers[0][cut:]]
    return "".join(rng.choices(pieces, k=rng.randrange(25)))


def awkward_message(rng, tokenizer):
    """Call ids repeat, go unanswered, are unknown or are missing."""

    def with_id(key):
        return rng.choice([{}, {key: None}, *({key: f"call_{n}"} for n in range(8))])

    role = rng.choice(["user", "system", "assistant", "assistant", "tool", "tool", "tool"])
    message = {"role": role, "content": awkward_text(rng, tokenizer)}
    if role == "tool":
        message |= with_id("tool_call_id")
    if role == "assistant":
        function = {"name": "read", "arguments": {"items": awkward_text(rng, tokenizer)}}
        calls = [{"function": function} | with_id("id") for _ in range(rng.randrange(4))]
        message |= {"tool_calls": calls, "reasoning_content": rng.choice(["", "Hm."])}
    return message


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize("model", ["north", "smol"])
def test_each_turn_has_the_ids_of_tokenising_from_scratch(model, request):
    tokenizer = request.getfixturevalue(model)
    for seed in range(20):
        rng, messages = random.Random(seed), []
        options = OPTIONS[seed % len(OPTIONS)]
        for _ in range(25):
            messages.append(awkward_message(rng, tokenizer))
            if rng.random() < 0.2:
                messages[rng.randrange(len(messages))] = awkward_message(rng, tokenizer)
            expected = render(tokenizer, messages, **options)
            shortcut = north_template.shortcut(tokenizer.chat_template, messages)
            assert bool(shortcut) == (model == "north")
            assert render(tokenizer, messages, **options, **shortcut) == expected
            ids = warm_turns.encode(tokenizer, expected, AS_IS)
            assert ids == tokenizer.encode(expected, **AS_IS), (seed, expected)


def small_tokenizer(added, pre_tokenizer=None, normalizer=None):
    letters = sorted(set("".join(FRAGMENTS) + "▁m≯"))
    vocab = {piece: number for number, piece in enumerate([*letters, "ab", "▁a"])}
    backend = Tokenizer(models.BPE(vocab, [("a", "b"), ("▁", "a")]))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.add_tokens(added)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def marker(text="<m>", **options):
    return AddedToken(text, **{"normalized": False} | options)


@pytest.mark.parametrize(
    "recipe",
    [
        ([marker()], pre_tokenizers.Metaspace(prepend_scheme="first")),
        ([marker(lstrip=True)],),
        ([marker(rstrip=True)],),
        ([marker(single_word=True)],),
        ([marker(), marker("a<"), marker("<m>b"), marker("ba", normalized=True)],),
        ([marker(normalized=True)], None, normalizers.NFC()),
        ([marker()], None, normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")])),
    ],
)
def test_tokenizers_whose_markers_reach_into_the_text(recipe):
    tokenizer, rng = small_tokenizer(*recipe), random.Random(0)
    for _ in range(200):
        text = awkward_text(rng, tokenizer)
        assert warm_turns.encode(tokenizer, text, {}) == tokenizer.encode(text), text


def test_a_tokenizer_that_adds_a_first_token_still_does(north):
    text = "a<|END_OF_TURN_TOKEN|>b"
    assert warm_turns.encode(north, text, {}) == [2, *north.encode(text, **AS_IS)]


@pytest.mark.parametrize("model", ["north", "smol"])
def test_only_new_text_is_encoded_and_old_text_is_forgotten(model, request, monkeypatch):
    from sglang.srt.entrypoints.openai import parallel_prompt_encode as sglang

    tokenizer, encoded = request.getfixturevalue(model), []
    cache = sglang._segment_encoder_for(tokenizer)
    encode = cache._encode
    monkeypatch.setattr(cache, "_encode", lambda texts: encoded.extend(texts) or encode(texts))
    monkeypatch.setattr(sglang, "_SEGMENT_CACHE_MAX_TOKENS", 500)

    def newly_encoded(*texts):
        encoded.clear()
        warm_turns.encode(tokenizer, tokenizer.eos_token.join(texts), AS_IS)
        return encoded

    assert newly_encoded("first", "second") == ["first", "second"]
    assert newly_encoded("first", "second", "third") == ["third"]
    newly_encoded(*(f"filler {number}" for number in range(500)))
    assert newly_encoded("first") == ["first"]


def test_rendering_reads_each_message_a_fixed_number_of_times(north):
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            Counted.reads += 1
            return super().__getitem__(key)

    def reads(calls):
        Counted.reads, messages = 0, []
        for number in range(calls):
            call = {"id": str(number), "function": {"name": "read", "arguments": {}}}
            messages.append(Counted(role="assistant", content="", tool_calls=[call]))
            messages.append(Counted(role="tool", content="done", tool_call_id=str(number)))
        render(north, messages, **north_template.shortcut(north.chat_template, messages))
        return Counted.reads

    assert reads(80) <= 4 * reads(20) + 10


def test_other_templates_are_left_alone():
    real = real_text(NORTH_TEMPLATE)
    for template in (None, {"default": real}, "{% set messages = messages[1:] %}" + real):
        assert north_template.shortcut(template, []) == {}


def test_a_bad_schema_is_refused_each_time():
    for _ in range(2):
        warm_turns.check_schema({"type": "object", "minProperties": 1})
        with pytest.raises(SchemaError):
            warm_turns.check_schema({"type": "object", "minProperties": True})


HEADER = "x-anthropic-billing-header: cc_version=2.1.150.539; cc_entrypoint=cli; cch=1fdf3;"


@pytest.mark.parametrize(
    ("role", "given", "left"),
    [
        ("system", f"{HEADER}\nBe brief.", "Be brief."),
        ("system", f"Be brief.\r\n{HEADER}\r\nVery.", "Be brief.\r\nVery."),
        ("developer", f"{HEADER}Be brief.", "Be brief."),
        ("system", f"Grep for {HEADER}", f"Grep for {HEADER}"),
        ("user", HEADER, HEADER),
    ],
)
def test_the_billing_header_goes_and_nothing_else(role, given, left):
    (message,) = warm_turns.strip_billing_header([SimpleNamespace(role=role, content=given)])
    assert message.content == left
