"""A scheduler around a toy model whose output depends on every key that a real one would read.

A position's KV is a hash of the tokens up to it, so a stale, shared or lost page changes the
result. A recurrent state is the same hash, and any difference between the two changes the result
too. `cold_run` computes the same without pages.
"""

import math
import random
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from mk_frontend.messages import Generate
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.host_tier import HostTier
from mk_runtime.cache.hybrid import HybridCache
from mk_runtime.cache.pools import KvPools
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.models.spec import Attention, DeltaNet, DenseMlp, LayerSpec, ModelSpec
from mk_runtime.sampling.params import Sampled, Sampling
from mk_runtime.sampling.sampler import sample
from mk_runtime.scheduler.loop import Scheduler
from mk_runtime.scheduler.prefill import Prefiller
from mk_runtime.scheduler.prefill_budget import PrefillCost, PrefillPacer
from mk_runtime.sizes import PAGE_TOKENS
from mk_runtime.speculative.lengths import DraftPolicy
from support.slow_copies import SlowHostPools

VOCABULARY = 16
POISON = VOCABULARY
"""A token whose KV is NaN. The model never draws it."""
PRIME = 1_000_003


def text(tokens, skip_special_tokens=True):
    return "".join(chr(ord("a") + token) for token in tokens)


def random_tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def chain(before, tokens):
    hashes = []
    for token in tokens:
        before = math.nan if token == POISON else (before * 31 + token + 1) % PRIME
        hashes.append(before)
    return hashes


def attend(full, sliding, window, start):
    """A number for each position from `start` on, from the keys that it sees."""
    seen = np.cumsum(full)[start:]
    if window:
        sums = np.concatenate([[0], np.cumsum(sliding)])
        ends = np.arange(start, len(full)) + 1
        seen = seen + 7 * (sums[ends] - sums[np.maximum(ends - window, 0)])
    return (seen % PRIME)[:, None]


def logits(hidden):
    return (3 * np.sin(np.asarray(hidden) * np.arange(1, VOCABULARY + 1))).astype(np.float32)


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores, -1, keepdims=True)


def by_definition(scores, params, output):
    """One row of logits, after the request's penalties, bias and least length."""
    scores = scores.tolist()
    for token in set(output):
        scores[token] -= output.count(token) * params.frequency_penalty + params.presence_penalty
        scores[token] *= params.repetition_penalty ** (1 if scores[token] < 0 else -1)
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    for token in params.suppressed_tokens if len(output) < params.min_new_tokens else ():
        scores[token] = -math.inf
    return np.array(scores, np.float32)


def cold_run(params, window, max_context=math.inf):
    """The tokens, their logprobs and the prompt's logprobs."""
    hashes = chain(0.0, params.prompt)
    scores = log_softmax(logits(attend(hashes, hashes, window, 0)))
    scored = range(params.prompt_logprobs_from or len(hashes), len(hashes))
    prompt_logprobs = [scores[position - 1, params.prompt[position]].item() for position in scored]
    sampling = Sampling(params.temperature, params.top_p, params.top_k, params.min_p, params.seed)
    tokens, logprobs = [], []
    while len(tokens) < params.max_new_tokens and len(hashes) < max_context:
        last = sum(hashes) + 7 * sum(hashes[-window:] if window else ())
        scores = by_definition(logits(last % PRIME), params, tokens)
        drawn = Sampled(int(scores.argmax()), log_softmax(scores).max())
        if params.temperature:
            [drawn] = sample(torch.from_numpy(scores)[None], [sampling], [len(hashes)])
        tokens.append(drawn.token)
        logprobs.append(drawn.logprob)
        hashes += chain(hashes[-1], [drawn.token])
        if drawn.token in params.stop_tokens or any(s in text(tokens) for s in params.stop_strings):
            break
        if any(re.search(pattern, text(tokens)) for pattern in params.stop_patterns):
            break
    return tokens, logprobs, prompt_logprobs


def toy_spec(window, recurrent=False):
    mixers = [Attention(1, 1, 1, None, each) for each in dict.fromkeys([None, window])]
    mixers += [DeltaNet(1, 1, 1, 1, conv_width=2)] * recurrent
    layers = tuple(LayerSpec(mixer, DenseMlp(1)) for mixer in mixers)
    return ModelSpec("toy", VOCABULARY, 1, layers, "parallel", 0, True, 1, 10**6)


class ToyForward:
    def __init__(self, pools):
        self.spec = pools.spec
        self.prefilled = []
        """The chunks of each pass that was not a decode step."""
        self.on_prefill = lambda chunks: None
        self._kv = [pool.numpy()[0, 0, :, 0, :, 0] for pool in pools.tensors if len(pool)]
        self._states = pools.states

    def hidden(self, chunks, halfway=None):
        if halfway:
            halfway()
        self.prefilled.append([(chunk.start, chunk.end) for chunk in chunks])
        self.on_prefill(chunks)
        return self._run(chunks)

    def all_logits(self, chunks):
        return self.logits(self._run(chunks))

    def logits(self, hidden):
        return torch.from_numpy(logits(hidden))

    def _run(self, chunks):
        for chunk in chunks:
            self._write(chunk)
        rows = [(self._read(chunk) + self._recur(chunk))[-chunk.output_rows :] for chunk in chunks]
        return torch.from_numpy(np.concatenate(rows))

    def _recur(self, chunk):
        """0 for each token, unless the state has taken in other tokens than the KV."""
        if not (pool := self._states):
            return 0
        state = chunk.state
        pool.commit(state, chunk.start)
        matrices, tails = pool.matrices[0, :, 0, 0, 0], pool.tails[0, :, 0, 0]
        hashes = [matrices[state.slot].item(), *chain(matrices[state.slot].item(), chunk.tokens)]
        page, slot = divmod(chunk.start - 1, PAGE_TOKENS)
        expected = self._kv[0][chunk.pages[0][page], slot] if chunk.start else 0.0
        error = abs(hashes[0] - expected) + abs(tails[state.slot].item() - expected)
        if chunk.tentative:
            state.pending = pool.new_updates(len(chunk.tokens))
            inputs, decays, deltas, keys = (each[0].flatten(1).T for each in state.pending)
            inputs[:], deltas[:] = torch.tensor(hashes[1:]), torch.tensor(hashes).diff()
            decays[:] = keys[:] = 1
        else:
            state.position = chunk.end
            for position, slot in [*state.saves.items(), (chunk.end, state.slot)]:
                if chunk.start < position <= chunk.end:
                    matrices[slot] = tails[slot] = hashes[position - chunk.start]
        return error

    def _write(self, chunk):
        assert len(chunk.tokens) > 0
        page, slot = divmod(chunk.start - 1, PAGE_TOKENS)
        before = self._kv[0][chunk.pages[0][page], slot] if chunk.start else 0.0
        pages, slots = np.divmod(np.arange(chunk.start, chunk.end), PAGE_TOKENS)
        for pool, table in zip(self._kv, chunk.pages, strict=False):
            targets = np.array(table)[pages]
            assert targets.all()
            pool[targets, slots] = chain(float(before), chunk.tokens)

    def _read(self, chunk):
        pages = -(-chunk.end // PAGE_TOKENS)
        keys = [p[t[:pages]].ravel() for p, t in zip(self._kv, chunk.pages, strict=False)]
        # As in a kernel that loads whole pages, a masked NaN still reaches the sum.
        masked = 0 * sum(each[chunk.end :].sum() for each in keys)
        full, sliding = keys[0][: chunk.end], keys[-1][: chunk.end]
        return attend(full, sliding, self.spec.window, chunk.start) + masked


class RunAheadDecoder(EagerDecoder):
    """Like the threaded decoder, it goes on between calls, and its tokens arrive late."""

    def __init__(self, forward, max_columns, positions, seed):
        super().__init__(forward, max_columns, positions)
        self._random = random.Random(seed)
        self._unread = []

    def grant(self, row, pages):
        self._run_ahead()
        super().grant(row, pages)

    def poll(self, timeout):
        self._run_ahead()
        count = self._random.choice([len(self._unread), len(self._unread) // 2])
        emitted, self._unread = self._unread[:count], self._unread[count:]
        return emitted

    def park(self):
        self._run_ahead()
        emitted, self._unread = self._unread, []
        return emitted + super().park()

    def feed(self, row, token):
        """Run a step in which the row reads `token` in place of its own."""
        self._running[row] = replace(self._running[row], token=token)
        self._unread += super().poll(0)

    def _run_ahead(self):
        for _ in range(self._random.choice([0, 1, 1, 2, 3, 20])):
            self._unread += super().poll(0)


class WatchedDecoder:
    """Holds the scheduler to the decoder's contract, and charges time for each poll."""

    def __init__(self, decoder, on_poll):
        self.max_columns = decoder.max_columns
        self.parked = True
        self.batch_sizes = []
        self._decoder = decoder
        self._on_poll = on_poll

    def resume(self, rows):
        assert self.parked and rows and all(row.remaining > 0 for row in rows)
        self.parked = False
        self.batch_sizes.append(len(rows))
        self._tables = [(row.pages[0], list(row.pages[0])) for row in rows]
        self._decoder.resume(rows)

    def grant(self, row, pages):
        assert not self.parked
        self._tables[row][1].extend(pages[0])
        self._decoder.grant(row, pages)

    def allow(self, row, mask):
        assert not self.parked
        self._decoder.allow(row, mask)

    def limit_draft(self, row, tokens):
        assert not self.parked
        self._decoder.limit_draft(row, tokens)

    def poll(self, timeout):
        assert not self.parked
        assert all(held == in_use for held, in_use in self._tables), "A page in use has moved."
        self._on_poll()
        return self._decoder.poll(0)

    def park(self):
        self.parked = True
        return self._decoder.park()


@dataclass
class Answer:
    outputs: list = field(default_factory=list)
    times: list = field(default_factory=list)

    @property
    def finish(self):
        return self.outputs[-1].finish if self.outputs else None

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def logprobs(self):
        return [each.logprob for output in self.outputs for each in output.logprobs]

    @property
    def prompt_logprobs(self):
        return [each.logprob for each in self.outputs[0].prompt_logprobs]

    @property
    def cached_tokens(self):
        return self.outputs[-1].cached_tokens

    @property
    def restored_tokens(self):
        return self.outputs[-1].restored_tokens

    @property
    def retractions(self):
        return self.outputs[-1].retractions


class Bench:
    """A scheduler, its clients and a clock that only the model moves."""

    STEP_SECONDS = 0.004

    def __init__(
        self,
        full=64,
        sliding=32,
        window=100,
        *,
        chunk=256,
        rows=4,
        reuse=True,
        run_ahead=None,
        positions=1,
        host=None,
        slots=0,
    ):
        """With `slots`, the model has a recurrent layer in place of a window."""
        window = None if slots else window
        self.window = window
        self.now = 0.0
        self.prefill_seconds = lambda chunks: 0.01
        self.params = {}
        self.answers = defaultdict(Answer)
        spec = toy_spec(window, recurrent=bool(slots))
        capacity = [full, slots or sliding] if window or slots else [full]
        pages = [count + 1 for count in capacity]
        pools = KvPools.allocate(spec, pages, torch.float64, torch.device("cpu"))
        self.forward = ToyForward(pools)
        self.forward.on_prefill = self._on_prefill
        columns = rows * positions
        if run_ahead is None:
            decoder = EagerDecoder(self.forward, columns, positions)
        else:
            decoder = self.run_ahead = RunAheadDecoder(
                self.forward, columns, positions, seed=run_ahead
            )
        self.decoder = WatchedDecoder(decoder, self._on_poll)
        if slots:
            self.cache = HybridCache(pools.groups, capacity, reuse, pools.states)
        else:
            self.cache = PagedCache(pools.groups, capacity, reuse)
        pacer = PrefillPacer(PrefillCost(spec), chunk, lambda: self.now)
        prefiller = Prefiller(self.forward, pools)
        drafts = DraftPolicy(positions, {1: 1.0, columns: 1.01}) if positions > 1 else None
        self.host = None
        if host:
            self.host_pools = SlowHostPools(pools, host[: len(capacity)], lambda: self.now)
            self.host = HostTier(self.cache, self.host_pools)
        parts = self.cache, prefiller, self.decoder, pacer
        self.scheduler = Scheduler(*parts, 10**6, self._receive, text, rows, drafts, self.host)

    def submit(self, prompt, max_new_tokens=4, **options):
        options = {"stream": True, "logprobs": True} | options
        name = str(len(self.params))
        self.params[name] = Generate(name, list(prompt), max_new_tokens, **options)
        self.scheduler.submit(self.params[name])
        return name

    def run_until(self, condition):
        for _ in range(50_000):
            if condition():
                return
            self.scheduler.step()
        raise AssertionError("The scheduler makes no progress.")

    def drain(self):
        self.run_until(lambda: self.scheduler.idle)
        self.check_pages()
        assert self.cache.available() == self.cache.capacity, "Pages are still pinned."
        assert not self.host or self.host.cache.available() == self.host.cache.capacity
        for cache in self.cache, self.host and self.host.cache:
            if isinstance(cache, HybridCache):
                assert cache.snapshots.available() == cache.snapshots.capacity

    def generate(self, prompt, max_new_tokens=4, **options):
        name = self.submit(prompt, max_new_tokens, **options)
        self.run_until(lambda: self.answers[name].finish)
        return self.check(name)

    def check(self, name, complete=True):
        """The answer must equal a cold run, or begin one if it is not `complete`."""
        answer, params = self.answers[name], self.params[name]
        tokens, logprobs, prompt_logprobs = cold_run(
            params, self.window, self.scheduler.max_context
        )
        count = len(tokens) if complete else len(answer.tokens)
        assert answer.tokens == tokens[:count]
        np.testing.assert_allclose(answer.logprobs, logprobs[:count], atol=1e-5)
        if complete:
            np.testing.assert_allclose(answer.prompt_logprobs, prompt_logprobs, atol=1e-5)
        return answer

    def check_pages(self):
        """Each page has exactly one owner: the free list, the cache or a request."""
        tables = [each.table for each in self.scheduler._admission.running]
        if self.host:
            tables += self.host.tables(self.cache)
            self.host.cache.check_integrity(self.host.tables(self.host.cache))
        self.cache.check_integrity(tables)

    def _receive(self, outputs):
        assert len({output.id for output in outputs}) == len(outputs)
        for output in outputs:
            answer = self.answers[output.id]
            assert answer.finish is None
            assert not (answer.outputs and output.prompt_logprobs)
            answer.outputs.append(output)
            answer.times.append(self.now)

    def _on_prefill(self, chunks):
        assert self.decoder.parked
        self.now += self.prefill_seconds(chunks)

    def _on_poll(self):
        self.now += self.STEP_SECONDS
