"""A stop regex pays for its own searches, and for nothing else."""

import gc
from types import SimpleNamespace

from mk_runtime.scheduler import stop_patterns
from mk_runtime.scheduler.stop_patterns import StopPatterns


def finder():
    return StopPatterns([r"a+b"], [0], lambda tokens: "".join("ab"[token] for token in tokens))


def test_a_garbage_collection_is_not_charged(monkeypatch):
    collections = []

    def note(phase, info):
        collections.append(phase)

    def clock():
        """A collection takes a second, and one begins here unless they are held off."""
        now = len(collections)
        if gc.isenabled():
            gc.collect(0)
        return now

    monkeypatch.setattr(stop_patterns, "time", SimpleNamespace(thread_time=clock))
    gc.callbacks.append(note)
    try:
        patterns = finder()
        assert [patterns.feed(token) for token in (0, 0, 1)] == [None, None, "a+b"]
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled()


def test_a_timeout_that_other_threads_caused_is_retried(monkeypatch):
    sound, timeouts = stop_patterns.compile_pattern("a+b"), [TimeoutError()]

    def search(*args, **options):
        if timeouts:
            raise timeouts.pop()
        return sound.search(*args, **options)

    monkeypatch.setattr(stop_patterns, "compile_pattern", lambda _: SimpleNamespace(search=search))
    patterns = finder()
    assert [patterns.feed(token) for token in (0, 1)] == [None, "a+b"]
