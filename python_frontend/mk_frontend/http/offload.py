"""Keeps work that grows with a request off the event loop, where it would stall every stream.

A thread helps only with Python code, or with a library that releases the GIL. Each call into any
other library has to be bounded by a limit instead.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# Less than this takes about a millisecond, which a thread would only add to.
IN_A_THREAD_FROM_BYTES = 2000
# Tokenising takes up to 250 bytes of memory for each byte of text, so large jobs take turns.
ONE_AT_A_TIME_FROM_BYTES = 2**19

_large_jobs = ThreadPoolExecutor(1, "large-request")


async def offload(size: int, work: Callable[..., Result], *args: Any) -> Result:
    """`size` is that of the input, in bytes."""
    if size < IN_A_THREAD_FROM_BYTES:
        return work(*args)
    threads = _large_jobs if size >= ONE_AT_A_TIME_FROM_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, work, *args)
