"""The shortcuts from messages to ids, against transformers working from scratch."""

import functools
import itertools
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from mk_frontend.chat import encoder as encoder_module
from mk_frontend.chat.encoder import PromptEncoder
from mk_frontend.chat.escaping import Escaper
from mk_frontend.chat.jinja import compile_template
from support.chat_dialects import Chat
from support.chat_rig import rig_of
from support.real_models import NORTH_TEMPLATE, real_path, real_text

FRAGMENTS = [
    *["def", " f(x):", "ab", "a", "b", "'s", "123", "4", "<", "<|", "|>", ">", '"', "\\"],
    *[" ", "  ", "\n", "\r\n", "\t", "\0", "é", "e\u0301", "\u0301", "\u0338", "日本", "🙂"],
]


@pytest.fixture(scope="module")
def qwen():
    return AutoTokenizer.from_pretrained(real_path("qwen3-coder-30b-a3b"))


@functools.cache
def added_tokens(tokenizer):
    return sorted(tokenizer.get_added_vocab())


def awkward_text(rng, tokenizer):
    """With markers, whole and cut, as in a file that an agent has read."""
    markers = rng.choices(added_tokens(tokenizer), k=2)
    cut = rng.randrange(len(markers[0]))
    pieces = [*FRAGMENTS, *markers, markers[0][:cut], markers[0][cut:]]
    return "".join(rng.choices(pieces, k=rng.randrange(25)))


def test_a_growing_text_has_the_ids_of_tokenising_from_scratch(qwen):
    encoder, rng, text = PromptEncoder(qwen), random.Random(0), ""
    for turn in range(300):
        text = (text if turn % 20 else "") + awkward_text(rng, qwen)
        assert encoder.encode(text) == qwen.encode(text), text


def test_escaped_text_has_the_ids_of_a_tokenizer_that_knows_no_special_token(qwen):
    special = [token.content for token in qwen.added_tokens_decoder.values() if token.special]
    encoder, escaper, rng = PromptEncoder(qwen), Escaper(special), random.Random(0)
    for _ in range(300):
        text = awkward_text(rng, qwen) + rng.choice(["", "\ufdd0", "\ufdd000003c|im_end|>"])
        expected = [qwen.eos_token_id, *qwen.encode(text, split_special_tokens=True)]
        qwen.encode("")  # transformers leaves the option set in its back end until the next call.
        assert encoder.encode(qwen.eos_token + escaper.text(text)) == expected, text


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
    encoder, escaper = PromptEncoder(tokenizer), Escaper(added_tokens(tokenizer))
    for _ in range(200):
        text = awkward_text(rng, tokenizer)
        assert encoder.encode(text) == tokenizer.encode(text), text
        assert tokenizer.convert_tokens_to_ids("<m>") not in encoder.encode(escaper.text(text))


def test_a_tokenizer_that_adds_a_first_token_still_does():
    tokenizer = small_tokenizer([marker()])
    first = [("<m>", tokenizer.convert_tokens_to_ids("<m>"))]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<m> $A", None, first
    )
    for adds in (False, True):
        expected = tokenizer.encode("a<m>b", add_special_tokens=adds)
        assert PromptEncoder(tokenizer).encode("a<m>b", adds) == expected
        assert len(expected) == 3 + adds


def test_a_tokenizer_that_is_written_in_python():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    encoder, text = PromptEncoder(tokenizer), "a</s>é"
    assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert encoder.encode(Escaper(["</s>"]).text(text)) == [byte + 3 for byte in text.encode()]


def test_only_new_text_is_encoded_and_old_text_is_forgotten(monkeypatch):
    monkeypatch.setattr(encoder_module, "REMEMBERED_TOKENS", 500)
    encoder, encoded = PromptEncoder(small_tokenizer([marker()])), []
    encode = encoder._encode_pieces
    monkeypatch.setattr(encoder, "_encode_pieces", lambda new: encoded.extend(new) or encode(new))

    def newly_encoded(*texts):
        encoded.clear()
        encoder.encode("<m>".join(texts))
        return encoded

    assert newly_encoded("a", "b") == ["a", "<m>", "b"]
    assert newly_encoded("a", "b", "ab") == ["ab"]
    newly_encoded(*map("".join, itertools.product("ab4", repeat=5)))
    assert newly_encoded("a") == ["a"]


def random_chat(rng, tokenizer, turns):
    """Some calls go unanswered, and some results answer no call."""
    messages, ids = [], map(str, itertools.count())
    for _ in range(turns):
        role = rng.choice(["user", "system", "assistant", "assistant"])
        messages.append({"role": role, "content": awkward_text(rng, tokenizer)})
        function = {"name": "read", "arguments": {"items": awkward_text(rng, tokenizer)}}
        if role == "assistant" and (calls := rng.randrange(4)):
            made = [{"id": next(ids), "function": function} for _ in range(calls)]
            messages[-1] |= {"tool_calls": made, "reasoning_content": rng.choice(["", "Hm."])}
            for id in rng.sample([next(ids), *(call["id"] for call in made)], calls):
                messages.append({"role": "tool", "tool_call_id": id, "content": "done"})
    return messages


@pytest.mark.parametrize("options", [{}, {"regen_tool_call_ids": False}, {"reasoning": False}])
def test_norths_template_renders_as_in_transformers(options):
    tokenizer = rig_of("north").tokenizer
    render = compile_template(tokenizer.chat_template, tokenizer.special_tokens_map)
    for seed in range(20):
        messages = random_chat(random.Random(seed), tokenizer, 12)
        given = options | {"add_generation_prompt": True}
        expected = tokenizer.apply_chat_template(messages, tokenize=False, **given)
        assert render({"messages": messages, "tools": None} | given) == expected


def test_norths_template_reads_each_message_a_fixed_number_of_times():
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            Counted.reads += 1
            return super().__getitem__(key)

        def __or__(self, other):
            return Counted(super().__or__(other))

    # A fine-tune may change the template's words.
    render = compile_template(real_text(NORTH_TEMPLATE).replace("North", "South"), {})

    def reads(calls):
        Counted.reads, messages = 0, []
        for number in range(calls):
            call = {"id": str(number), "function": {"name": "read", "arguments": {}}}
            messages.append(Counted(role="assistant", content="", tool_calls=[call]))
            messages.append(Counted(role="tool", content="done", tool_call_id=str(number)))
        render({"messages": messages, "tools": None})
        return Counted.reads

    assert reads(80) <= 4 * reads(20) + 10


def test_a_template_stays_in_the_sandbox():
    for attack in ["{{ messages[0].__class__.__mro__ }}", "{{ messages[0].update(a=1) }}"]:
        with pytest.raises(ValueError, match="unsafe"):
            compile_template(attack, {})({"messages": [{}]})


def test_the_system_prompt_ends_where_two_chats_part(rig):
    api, chats = Chat(False), []
    for question in ("One?", "Two?"):
        api.ask(rig, api.says("system", "Be brief.") + api.user(question), {"now": {}})
        chats.append(rig.ids)
    shared = chats[0].system_tokens
    assert chats[0][:shared] == chats[1][:shared]
    assert chats[0][shared] != chats[1][shared]
