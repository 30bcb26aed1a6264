"""Request bodies against Python's `json`, and what never reaches the parser."""

import asyncio
import json
import random
from unittest import mock

import pytest

from mk_frontend import limits
from mk_frontend.http import parsing


def parse(data):
    return asyncio.run(parsing.parse(data, "ids"))


def random_value(rng, depth):
    text = "".join(rng.choices('\\",:[{.e0é\n', k=rng.randrange(9)))
    if depth and rng.random() < 0.7:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, {f"{text}{n}": item for n, item in enumerate(items)}])
    return rng.choice([text, text, 1.5, True, None, -7])


def count(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(count, items))


def test_the_limit_on_values_is_exact_wherever_a_slice_ends(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(parsing, "LARGE_BYTES", 0)
    for _ in range(300):
        value = random_value(rng, 4)
        data = json.dumps({"a": value}, ensure_ascii=rng.random() < 0.5).encode()
        monkeypatch.setattr(parsing, "SLICE_BYTES", rng.randint(1, 7))
        monkeypatch.setattr(parsing, "MAX_JSON_VALUES", count(value))
        assert parse(data) == {"a": value}
        monkeypatch.setattr(parsing, "MAX_JSON_VALUES", count(value) - 1)
        with pytest.raises(ValueError, match="JSON values"):
            parse(data)


@pytest.mark.parametrize("item", ["[]", "{}", '""', '"\\\\"', "1.5", "1e9", "9" * 30, "0"])
def test_a_body_that_would_be_slow_to_parse_is_not_parsed(item):
    many = 3 * limits.MAX_JSON_VALUES + (item == "0") * limits.MAX_TOKEN_IDS
    with mock.patch("msgspec.json.decode") as decode, pytest.raises(ValueError, match="values"):
        parse(f'{{"ids": [{",".join([item] * many)}]}}'.encode())
    decode.assert_not_called()


def test_the_loop_runs_between_the_slices_of_a_large_body():
    async def turns_before_parsing(data):
        with mock.patch("msgspec.json.decode", return_value={}) as decode:
            task, turns = asyncio.create_task(parsing.parse(data, None)), 0
            while not decode.called:
                turns += 1
                await asyncio.sleep(0)
            await task
        return turns

    assert asyncio.run(turns_before_parsing(b" " * 2**24)) >= 64


def test_token_ids_have_a_limit_of_their_own():
    def body(ids):
        return b'{"ids": [[0], [' + b"0," * (ids - 2) + b"0]]}"

    assert len(parse(body(limits.MAX_TOKEN_IDS))["ids"][1]) == limits.MAX_TOKEN_IDS - 1
    with pytest.raises(ValueError, match="ids may hold at most"):
        parse(body(limits.MAX_TOKEN_IDS + 1))


def test_an_integer_beyond_64_bits_becomes_a_float():
    body = parse(json.dumps({"a": [{"maximum": 2**128}, 2**64 - 1]}).encode())
    assert [type(body["a"][0]["maximum"]), type(body["a"][1])] == [float, int]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": tru}', "not valid JSON"),
        (b'{"first": 1 "second": 2}', '"first": 1 "second"'),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"a": "\\ud800"}', "not valid JSON"),
        (b'{"a": 1e999}', "out of range"),
        (b'{"a": ' + b"9" * 400 + b"}", "out of range"),
        (b'{"a": ' + b"[" * 100_000, "nested"),
        (b'{"ids": [1, "2"]}', "must hold token ids"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        parse(data)
