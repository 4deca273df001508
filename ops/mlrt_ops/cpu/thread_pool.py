"""Splits one kernel over whichever workers are idle, and stops it when its call is cancelled.

Pieces are claimed one at a time, so a helper that comes late, or never, costs nothing. How a
kernel is cut never depends on who helps, and so neither do its results.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import mmap
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import attrs

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.threads import NEVER_CANCELLED, CancelFlag, check_cancelled
from mlrt_ops.cpu.arena import SLACK, ArenaCache
from mlrt_ops.cpu.encoding import BOARD_WORDS, SCRATCH_BYTES

Result = TypeVar("Result")

LONG_SEGMENT_NS = 100_000_000  # The main thread does not go this long without seeing signals.
_SIGNAL_PERIOD_S = 0.05


@attrs.frozen
class Segment:
    words: bytes
    helpers: int
    ns: float
    counters: range


class Workers(Protocol):
    size: int
    demand: ctypes.c_int64  # Nonzero while other work waits for a worker: helpers must leave.

    def lend(self, job: Callable[[], object], count: int) -> None:
        """Start `job` on at most `count` idle workers, and don't wait for it."""

    def run_protected(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` on this thread, deferring Ctrl-C until it returns."""


class _Scratch(threading.local):
    """A thread's scratch buffer for native code. It would not fit musl's 128 KB thread stacks.

    Native code is given `memory` itself, and not its address. At exit Python clears the locals of
    threads that still run, and only the argument then keeps it mapped.
    """

    def __init__(self) -> None:
        # A private mapping, so that only the pages in use are resident, and a fork copies them.
        mapping = mmap.mmap(-1, SCRATCH_BYTES + SLACK, access=mmap.ACCESS_COPY)
        self.memory = (ctypes.c_char * len(mapping)).from_buffer(mapping)


_scratch = _Scratch()


class _Board:
    """Where a runtime's tapes post their pieces for helpers. See `native.driver`."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._asked = object()  # A new one each time that a tape asks for help.
        self._words = (ctypes.c_int64 * BOARD_WORDS)()

    def ask(self, helpers: int) -> Any:
        self._asked = object()
        self._workers.lend(self._serve, helpers)
        return self._words

    def _serve(self) -> None:
        """A helper that is leaving still holds its seat, so it must see a new request itself."""
        serve, demand, seen = _entry_points()[1], self._workers.demand, None
        while seen is not self._asked and not demand.value:
            seen = self._asked
            serve(self._words, ctypes.byref(demand), _scratch.memory)


class IntraOpPool:
    """What kernels see of their runtime. Each call that can be cancelled has its own `cancel_flag`."""

    __slots__ = ("workers", "size", "arenas", "cancel_flag", "_board")

    def __init__(self, workers: Workers) -> None:
        self.workers, self.size, self.cancel_flag = workers, workers.size, NEVER_CANCELLED
        self.arenas, self._board = ArenaCache(workers.size), _Board(workers)

    def for_one_call(self) -> IntraOpPool:
        threads = object.__new__(IntraOpPool)
        threads.workers, threads.size, threads.cancel_flag = self.workers, self.size, CancelFlag()
        threads.arenas, threads._board = self.arenas, self._board
        return threads

    def launch(self, words: bytes, arrays: tuple[Array, ...], segment: Segment, times: Any) -> int:
        """Runs a segment of a tape, with the GIL released. Nonzero if it failed or was halted."""
        run = _entry_points()[0]
        board = self._board.ask(segment.helpers) if segment.helpers else None
        arguments = (
            words,
            id(arrays),
            segment.words,
            board,
            self.cancel_flag,
            times,
            _scratch.memory,
        )
        if segment.ns > LONG_SEGMENT_NS and threading.current_thread() is threading.main_thread():
            return self.workers.run_protected(_on_another_thread, run, arguments)
        return run(*arguments)

    def parallel_for(self, piece: Callable[[int], None], count: int) -> None:
        """Call `piece(0)` to `piece(count - 1)`, which should release the GIL."""
        left = list(range(count))
        errors: list[Exception] = []
        helping: list[threading.Lock] = []
        context = contextvars.copy_context()  # It holds NumPy's error state.

        def take() -> bool:
            try:
                index = left.pop()
            except IndexError:
                return False
            try:
                check_cancelled(self.cancel_flag)
                piece(index)
            except Exception as error:
                errors.append(error)
            return not errors

        def help_out() -> None:
            with (busy := threading.Lock()):
                helping.append(busy)
                while not self.workers.demand.value and context.copy().run(take):
                    pass

        try:
            while left and not errors:
                self.workers.lend(help_out, len(left) - 1)
                take()
        finally:
            left.clear()
            for busy in helping:
                with busy:
                    pass
        if errors:
            del errors[1:]
            raise errors.pop()  # If the list kept it, its traceback would make a cycle.


def _on_another_thread(run: Callable[..., int], arguments: tuple[Any, ...]) -> int:
    """Python handles signals only on the main thread, and only outside native code."""
    status: list[int] = []
    thread = threading.Thread(target=lambda: status.append(run(*arguments)), name="mlrt-native")
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return run(*arguments)
    while thread.is_alive():
        thread.join(_SIGNAL_PERIOD_S)
    return status[0]


@functools.cache
def _entry_points() -> tuple[Callable[..., int], Callable[..., None]]:
    from mlrt_ops.cpu.llvm import library

    return library.entry_points()
