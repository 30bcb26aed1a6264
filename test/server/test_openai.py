"""SmolLM2 in float32 through the real `openai` client, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai
import pytest
from transformers import AutoTokenizer

from support.checkpoints import reference_greedy, reference_logprobs

NEW_TOKENS = 20
# Longer than a page, so that a repeat finds it cached.
SYSTEM = "You are a careful assistant who answers in plain words and does not guess. " * 6
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that adds two numbers.",
    "Translate into Japanese, with an emoji: good morning ☀️",
    "What is the capital of France? Answer in one word.",
]


@dataclass
class Chat:
    messages: list
    prompt: list
    answer: list
    text: str
    finish_reason: str


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return AutoTokenizer.from_pretrained(smol_folder)


@pytest.fixture(scope="module")
def chats(smol_folder, tokenizer):
    talks = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = tokenizer.apply_chat_template(talks, add_generation_prompt=True)["input_ids"]
    answers = reference_greedy(smol_folder, prompts, NEW_TOKENS)
    chats = []
    for talk, prompt, answer in zip(talks, prompts, answers, strict=True):
        if stopped := tokenizer.eos_token_id in answer:
            answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        chats.append(Chat(talk, prompt, answer, text, "stop" if stopped else "length"))
    assert {chat.finish_reason for chat in chats} == {"stop", "length"}
    return chats


def ask(server, chat, stream=False, **options):
    """The text, the finish reason and the usage."""
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "messages": chat.messages} | options
    create = server.client().chat.completions.create
    if not stream:
        reply = create(model="any", **options)
        return reply.choices[0].message.content or "", reply.choices[0].finish_reason, reply.usage
    *chunks, last = create(
        model="any", stream=True, stream_options={"include_usage": True}, **options
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage


def cached_tokens(usage):
    return usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_chat_alone_cold_and_cached(smol, chats, stream):
    for chat in chats:
        smol.flush()
        for cached in (0, (len(chat.prompt) - 1) // 64 * 64):
            text, finish_reason, usage = ask(smol, chat, stream)
            assert (text, finish_reason) == (chat.text, chat.finish_reason)
            assert usage.prompt_tokens == len(chat.prompt)
            assert usage.completion_tokens == len(chat.answer)
            assert cached_tokens(usage) == cached
        assert cached > 0


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_chat_in_a_batch_cold_and_cached(smol, chats, stream):
    smol.flush()
    with ThreadPoolExecutor(len(chats)) as pool:
        cold = list(pool.map(lambda chat: ask(smol, chat, stream), chats))
        warm = list(pool.map(lambda chat: ask(smol, chat, stream), chats))
    assert [text for text, _, _ in cold + warm] == [chat.text for chat in chats] * 2
    assert all(cached_tokens(usage) >= 64 for _, _, usage in warm)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_of_several_prompts(smol, chats, tokenizer, stream):
    prompts = [tokenizer.decode(chat.prompt) for chat in chats]
    reply = smol.client().completions.create(
        model="any", prompt=prompts, temperature=0, max_tokens=NEW_TOKENS, stream=stream
    )
    texts = [""] * len(chats)
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == [chat.text for chat in chats]


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_shown(smol, chats, stream):
    chat = chats[0]
    stop = chat.text[22:36]  # spans several tokens
    text, finish_reason, _ = ask(smol, chat, stream, stop=["never said", "", stop])
    assert (text, finish_reason) == (chat.text[: chat.text.index(stop)], "stop")


def test_stop_tokens_and_ignore_eos(smol, chats, tokenizer):
    long, short = (next(c for c in chats if c.finish_reason == why) for why in ("length", "stop"))
    stop = long.answer[5]
    text, finish_reason, _ = ask(smol, long, extra_body={"stop_token_ids": [stop]})
    assert text == tokenizer.decode(long.answer[: long.answer.index(stop)])
    assert finish_reason == "stop"
    _, finish_reason, usage = ask(smol, short, extra_body={"ignore_eos": True})
    assert (finish_reason, usage.completion_tokens) == ("length", NEW_TOKENS)


def test_chat_logprobs(smol, smol_folder, chats):
    chat = chats[0]
    (expected,) = reference_logprobs(smol_folder, [chat.prompt + chat.answer])
    reply = smol.client().chat.completions.create(
        model="any",
        messages=chat.messages,
        temperature=0,
        max_tokens=NEW_TOKENS,
        logprobs=True,
        top_logprobs=32,
    )
    rows = expected[len(chat.prompt) - 1 : -1]
    for entry, row in zip(reply.choices[0].logprobs.content, rows, strict=True):
        best = row.topk(32).values.tolist()
        assert entry.logprob == pytest.approx(best[0], abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_prompt_without_generating(smol, smol_folder, tokenizer, stream):
    prompt = "Good morning, world."
    ids = tokenizer.encode(prompt)
    (expected,) = reference_logprobs(smol_folder, [ids])
    reply = smol.client().completions.create(
        model="a:b", prompt=prompt, echo=True, max_tokens=0, logprobs=0, stream=stream
    )
    ((choice,),) = [chunk.choices for chunk in (reply if stream else [reply])]
    assert (choice.text, choice.finish_reason) == (prompt, "length")
    first, *scores = choice.logprobs.token_logprobs
    assert first is None
    assert scores == pytest.approx(
        [expected[n, id].item() for n, id in enumerate(ids[1:])], abs=1e-3
    )
    spans = tokenizer(prompt, return_offsets_mapping=True)["offset_mapping"]
    assert choice.logprobs.text_offset == [start for start, _ in spans]


def test_seeded_samples_differ_from_each_other_and_repeat(smol, chats):
    def sample(**options):
        reply = smol.client().chat.completions.create(
            model="any", messages=chats[0].messages, temperature=1.5, max_tokens=12, n=3, **options
        )
        return [choice.message.content for choice in reply.choices]

    first = sample(seed=-7)
    assert len(set(first)) == 3
    assert sample(seed=-7) == first
    assert not set(sample(seed=-6) + sample()) & set(first)


@pytest.mark.parametrize(
    "narrow", [{"top_p": 1e-6}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}]
)
def test_each_filter_at_its_narrowest_is_greedy(smol, chats, narrow):
    assert ask(smol, chats[0], temperature=2, **narrow)[0] == chats[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"-5": 1}}, "logit_bias"),
        ({"extra_body": {"regex": "("}}, "regex"),
        ({"logprobs": True, "top_logprobs": 33}, "top_logprobs"),
        ({"n": 0}, "n must"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 8190}, "maximum context length"),
        ({"extra_body": {"stop_regex": "("}}, "stop_regex"),
        ({"extra_body": {"min_tokens": 3000}}, "min_new_tokens"),
    ],
)
def test_a_bad_chat_request_is_refused_by_name(smol, chats, options, named, stream):
    with pytest.raises(openai.BadRequestError, match=named):
        ask(smol, chats[0], stream, **options)


def test_models_lists_the_name_as_given(smol):
    assert [model.id for model in smol.client().models.list()] == [
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ]
