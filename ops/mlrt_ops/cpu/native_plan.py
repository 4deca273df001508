"""A finished tape: its words, the code and constants that they point to, and how it is run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.cpu import arena
from mlrt_ops.cpu.commands import HostCallback
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.lowering.views import Buffer, View

BYTE = np.dtype(np.uint8)


@attrs.frozen
class Segment:
    words: bytes
    helpers: int
    ns: float
    counters: range


@attrs.frozen
class HostStep:
    """A host call, with each temporary buffer's place in the arena."""

    call: HostCallback
    offsets: dict[Buffer, int]
    counters: range

    def run(self, threads: IntraOpPool, arrays: Sequence[Array]) -> None:
        def seen(x: View) -> Array:
            if x.known:
                return x.value
            if x.buffer.slot is not None:
                return x.over(arrays[1 + x.buffer.slot])
            return x.over(arrays[0], start + self.offsets[x.buffer])

        start = arena.to_line(arrays[0])
        operands, target = list(map(seen, self.call.operands)), self.call.result
        if not isinstance(arrays, list) or target.buffer.slot is None or target.buffer.overread:
            seen(target)[...] = self._result(threads, operands)
            return
        # A frugal tape has no room for the result twice, so it takes the kernel's own array.
        position = 1 + target.buffer.slot
        shape, is_result = arrays[position].shape, arrays[position].nbytes == target.buffer.size
        arrays[position] = arrays[0]
        made = np.require(self._result(threads, operands), None, ["C", "O", "W"])
        arrays[position] = made.reshape(shape if is_result else target.shape)

    def _result(self, threads: IntraOpPool, operands: Sequence[Array]) -> Any:
        made, target = self.call.run(threads, *operands), self.call.result
        if (made.dtype, made.shape) != (target.dtype, target.shape):
            raise TypeError  # Storing it would cast or broadcast it silently.
        return made


@attrs.frozen
class Exchange:
    """In a frugal tape: frees some arrays, then makes others, each as (position, shape, dtype)."""

    freed: Sequence[int]
    made: Sequence[tuple[int, Any, Any]]
    counters = range(0)

    def run(self, threads: IntraOpPool, arrays: Any) -> None:
        for position in self.freed:
            arrays[position] = arrays[0]
        for position, shape, dtype in self.made:
            made = np.empty(shape, dtype)
            # A temporary is just so many bytes, which start on a cache line as in an arena.
            arrays[position] = made[arena.to_line(made) :] if isinstance(shape, int) else made


Part: TypeAlias = Segment | HostStep | Exchange


@attrs.frozen(eq=False)
class NativePlan:
    words: bytes
    parts: Sequence[Part]
    arena_bytes: int
    results: Sequence[tuple[Any, Any, Any]]  # Each one's shape in memory, dtype, and transpose.
    ns: int
    origins: Any  # For each counter: the kernel that a call is for, or -1 for the next wave.
    kept: Sequence[object]
    spare: int | None = None  # If it is frugal: how many buffers it has at once, and no arena.

    def allocate(self, threads: IntraOpPool, operands: Sequence[Any]) -> Sequence[Array]:
        """The arena, the operands and the results."""
        if self.spare is not None:
            blank = np.empty(0, BYTE)
            return [blank, *map(np.asarray, operands), *[blank] * (len(self.results) + self.spare)]
        made = [np.empty(shape, dtype) for shape, dtype, _ in self.results]
        return (threads.arenas.take(self.arena_bytes), *map(np.asarray, operands), *made)

    def advance(
        self, threads: IntraOpPool, part: Part, arrays: Sequence[Array], times: Any
    ) -> bool:
        """False if the part failed, or was halted."""
        if isinstance(part, Segment):
            return not threads.launch(self.words, tuple(arrays), part, times)
        try:
            part.run(threads, arrays)
        except Exception:
            return False
        return True

    def outcome(self, threads: IntraOpPool, arrays: Sequence[Array]) -> list[Array]:
        """The results. The arena goes back to the threads."""
        threads.arenas.give_back(arrays[0])
        made = arrays[len(arrays) - len(self.results) - (self.spare or 0) :]
        return [
            x if back is None else x.transpose(back)
            for x, (_, _, back) in zip(made, self.results)  # noqa: B905 - strict is slow.
        ]

    def run(self, threads: IntraOpPool, operands: Sequence[Any]) -> list[Array] | None:
        try:
            arrays = self.allocate(threads, operands)
        except (MemoryError, ValueError):
            return None
        for part in self.parts:
            if not self.advance(threads, part, arrays, None):
                return None
        return self.outcome(threads, arrays)
