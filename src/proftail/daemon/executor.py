"""A single-threaded executor whose thread is not joined at exit."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, override

import aiofiles.os


class SerialExecutor(Executor):
    """Runs calls in order, each while holding `lock`. `ThreadPoolExecutor` would join its threads at exit, and one
    blocked on a dead mount never returns.
    """

    def __init__(self, name: str, lock: Lock | None = None) -> None:
        self._lock = lock or Lock()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        Thread(target=self._process_calls, name=name, daemon=True).start()

    @override
    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        return future

    async def run_async[T](self, function: Callable[..., T], *args: object) -> T:
        # Callers batch a whole round of reads into one call: each call costs over 100 µs, and `aiofiles.open` would
        # need eight for every file.
        result: T = await aiofiles.os.wrap(function)(*args, executor=self)
        return result

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the thread after the queued calls, without waiting for it."""
        self._calls.put(None)

    def _process_calls(self) -> None:
        while call := self._calls.get():
            with self._lock:
                _execute_call(*call)
            del call  # It may reference megabytes.


def _execute_call[T](future: Future[T], function: Callable[[], T]) -> None:
    """Call `function` and store its result or exception in `future`, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
