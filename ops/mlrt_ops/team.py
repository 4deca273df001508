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
from typing import Any, Protocol

from mlrt_ops.dtypes import Array
from mlrt_ops.tapes.arena import Arenas
from mlrt_ops.tapes.words import BOARD_WORDS

Halt = ctypes.c_int64 * 1  # Once its word is set, a tape stops at its next piece.
NEVER = Halt()


class Halted(Exception):
    """The call was cancelled while its tape was being planned."""


def heed(halt: Any) -> None:
    if halt[0]:
        raise Halted


class Workers(Protocol):
    size: int
    demand: ctypes.c_int64  # Nonzero while other work waits for a worker: helpers must leave.

    def lend(self, job: Callable[[], object], count: int) -> None:
        """Start `job` on at most `count` idle workers, and don't wait for it."""


class Team:
    def __init__(self, workers: Workers) -> None:
        self._workers, self.size = workers, workers.size
        self._asked = object()  # A new one each time that a tape asks for help.
        self.arenas = Arenas(workers.size)
        self._board = (ctypes.c_int64 * BOARD_WORDS)()  # See native.driver.

    def launch(
        self,
        words: bytes,
        arrays: tuple[Array, ...],
        segment: bytes,
        helpers: int,
        halt: Any,
        times: Any,
    ) -> int:
        """Runs a segment of a tape, with the GIL released. Nonzero if it failed or was halted."""
        run = _entry_points()[0]
        if not helpers:
            return run(words, id(arrays), segment, None, halt, times)
        self._asked = object()
        self._workers.lend(self._serve, helpers)
        return run(words, id(arrays), segment, self._board, halt, times)

    def _serve(self) -> None:
        """A helper that is leaving still holds its seat, so it must see a new request itself."""
        serve, demand, seen = _entry_points()[1], self._workers.demand, None
        while seen is not self._asked and not demand.value:
            seen = self._asked
            serve(self._board, ctypes.byref(demand))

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
def _entry_points() -> tuple[Callable[..., int], Callable[..., None]]:
    from mlrt_ops.native import library

    return library.entry_points()
