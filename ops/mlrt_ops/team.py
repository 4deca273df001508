"""Splits one kernel over whichever workers are idle.

Pieces are claimed one at a time, so a helper that comes late, or never, costs nothing. How a
kernel is cut never depends on who helps, and so neither do its results.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Protocol

from mlrt_ops.dtypes import Array

BOARD_WORDS = 256


class Workers(Protocol):
    size: int
    demand: ctypes.c_int64  # Nonzero while other work waits for a worker: helpers must leave.

    def lend(self, job: Callable[[], object], count: int) -> None:
        """Start `job` on at most `count` idle workers, and don't wait for it."""


class Team:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._board = (ctypes.c_int64 * BOARD_WORDS)()  # See native.launch.

    def launch(self, plan: bytes, pieces: int, arrays: tuple[Array, ...]) -> None:
        """Run a native kernel, with the GIL released."""
        run, serve = _entry_points()
        workers = self._workers
        if pieces > 1 and workers.size > 1:
            workers.lend(lambda: serve(self._board, ctypes.byref(workers.demand)), pieces - 1)
            run(plan, id(arrays), self._board)
        else:
            run(plan, id(arrays), None)

    def each(self, piece: Callable[[int], None], count: int) -> None:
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
                piece(index)
            except Exception as error:
                errors.append(error)
            return not errors

        def help_out() -> None:
            with (busy := threading.Lock()):
                helping.append(busy)
                while not self._workers.demand.value and context.copy().run(take):
                    pass

        try:
            while left and not errors:
                self._workers.lend(help_out, len(left) - 1)
                take()
        finally:
            left.clear()
            for busy in helping:
                with busy:
                    pass
        if errors:
            raise errors[0]


@functools.cache
def _entry_points() -> tuple[Callable[..., None], Callable[..., None]]:
    from mlrt_ops.native import launch

    return launch.entry_points()
