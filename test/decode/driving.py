"""What the tests of the fake device and of the real one share."""

import time
from array import array
from dataclasses import replace

import numpy as np

from mk_runtime.decode.interface import Row
from mk_runtime.sampling.params import Sampling
from mk_runtime.sizes import PAGE_TOKENS

TIMEOUT = 60


def row(
    token=1,
    position=0,
    remaining=1,
    stop_tokens=(),
    pages=None,
    penalties=None,
    masked=False,
    **sampling,
):
    """By default it has every page that it will need."""
    needed = (position + remaining - 1) // PAGE_TOKENS + 1
    pages = pages or [[1] * needed, [1] * needed]
    return Row(
        token,
        position,
        remaining,
        frozenset(stop_tokens),
        Sampling(**sampling),
        pages,
        penalties,
        masked,
    )


def as_mask(allowed):
    """From a boolean for each token."""
    bits = np.pad(allowed, (0, -len(allowed) % 32))
    return np.packbits(bits, bitorder="little").view(np.int32)


def collect(decoder, count):
    emitted = []
    deadline = time.monotonic() + TIMEOUT
    while len(emitted) < count:
        assert time.monotonic() < deadline, f"only {len(emitted)} of {count} tokens came"
        emitted += decoder.poll(0.1)
    return emitted


def by_row(emitted, rows):
    return [[sampled for index, sampled in emitted if index == row] for row in range(rows)]


def decode(decoder, rows, count=None):
    """Run a batch to its end, which takes `count` tokens, or else all that remain."""
    decoder.resume(rows)
    emitted = collect(decoder, count or sum(row.remaining for row in rows))
    return by_row(emitted + decoder.park(), len(rows))


def expected_tokens(row, next_token):
    """`next_token(token, position, full_page, sliding_page)` plays the model."""
    tokens, token = [], row.token
    for position in range(row.position, row.position + row.remaining):
        pages = (table[position // PAGE_TOKENS] if table else 0 for table in row.pages)
        token = next_token(token, position, *pages)
        tokens.append(token)
        if token in row.stop_tokens:
            break
    return tokens


def check_random_schedule(decoder, next_token, random, vocabulary, pool_pages):
    """Rows join, run, wait for pages and leave at random. Each must give its expected tokens."""

    class Sequence:
        def __init__(self):
            position, remaining = random.randrange(130), random.randint(1, 150)
            entries = (position + remaining) // PAGE_TOKENS + 1
            pages = [random.choices(range(1, pool_pages), k=entries) for _ in range(2)]
            stops = random.sample(range(vocabulary), random.choice([0, 1, 2, 64]))
            self.start = row(random.randrange(vocabulary), position, remaining, stops, pages)
            self.expected = expected_tokens(self.start, next_token)
            self.tokens = []
            self.granted = position // PAGE_TOKENS + random.randrange(2)

        def row(self):
            start, done = self.start, len(self.tokens)
            pages = [table[: self.granted] for table in start.pages]
            token = [start.token, *self.tokens][-1]
            position, remaining = start.position + done, start.remaining - done
            history = array("q", [start.token] * (start.position + 1) + self.tokens)
            return replace(
                row(token, position, remaining, start.stop_tokens, pages), history=history
            )

        def grant(self):
            self.granted += 1
            return [table[self.granted - 1 : self.granted] for table in self.start.pages]

    def take(emitted):
        for index, sampled in emitted:
            batch[index].tokens.append(sampled.token)
        for sequence in batch:
            assert sequence.tokens == sequence.expected[: len(sequence.tokens)]

    waiting, batch = [Sequence() for _ in range(20)], []
    deadline = time.monotonic() + TIMEOUT
    while waiting or batch:
        assert time.monotonic() < deadline, "the batch is stuck"
        batch += [
            waiting.pop() for _ in waiting[: random.randint(0, decoder.max_columns - len(batch))]
        ]
        random.shuffle(batch)
        decoder.resume([sequence.row() for sequence in batch])
        for _ in range(random.randrange(12)):
            if batch and random.random() < 0.3:
                index = random.randrange(len(batch))
                decoder.grant(index, batch[index].grant())
            if batch:
                decoder.limit_draft(random.randrange(len(batch)), random.randrange(10))
            take(decoder.poll(random.choice([0, 0.0005])))
        take(decoder.park())
        batch = [sequence for sequence in batch if sequence.tokens != sequence.expected]
