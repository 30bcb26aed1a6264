"""An event loop in a thread of its own, which any thread and any other loop can use."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work is still going on.

    async def wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return await asyncio.wrap_future(self._submit(work))

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Takes no more work, and stops once `last` has run."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            last.close()
            return
        asyncio.run_coroutine_threadsafe(last, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                work.close()
                raise RuntimeError("The engine has been shut down.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)
