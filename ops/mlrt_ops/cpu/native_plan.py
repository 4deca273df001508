"""A native plan: a region compiled for one layout of its operands, and how it is run.

A plan is a sequence of *parts*. A segment runs in native code without the GIL; the other parts run
in Python. All parts of a run share one sequence of arrays:

    arena, operands..., results..., temporaries... (only with `Allocation.PER_BUFFER`)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.core.types import FreshResults
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.cpu.conditional_loop import ConditionalLoop
from mlrt_ops.cpu.failure import FailureKind, NativeFailure, Status, failure_of
from mlrt_ops.cpu.shared_passes import Participant, SharedRun
from mlrt_ops.cpu.thread_pool import IntraOpPool, Segment
from mlrt_ops.host import growth
from mlrt_ops.host.alignment import bytes_to_cache_line
from mlrt_ops.lowering.views import Sizes, View

BYTE = np.dtype(np.uint8)
TINY_NS = 10_000  # A shorter plan has only small arrays.
PHASE_ORIGIN = -1  # In `NativePlan.counter_origins`.


def array_position(slot: int) -> int:
    """The position among a run's arrays of the buffer in `slot`. The arena is at 0."""
    return slot + 1


class ResultLayout(NamedTuple):
    """How to allocate one result of a plan, whose axes may be in any memory order."""

    shape: Sizes  # With the axes in memory order.
    dtype: DType
    permutation: Sequence[int] | None  # Restores the axes, unless they are in order already.


class Lengthened(NamedTuple):
    """A result that is an operand with more appended in place. See `host.growth`."""

    result: int
    operand: int
    order: Sequence[int]  # Its axes in memory order.


class NewArray(NamedTuple):
    """An array for a `MemoryStep` to allocate, and its position among the run's arrays."""

    position: int
    shape: Sizes | int  # A temporary has just a number of bytes.
    dtype: DType


@attrs.frozen
class HostStep:
    """The part that runs a host callback."""

    function: Callable[..., Any]  # See `commands.HostCallback`.
    operands: Sequence[View]  # The offset of a temporary counts from the start of the arena.
    result: View
    may_adopt: bool  # Whether the result's buffer needs no slack.
    counters: range

    def run(self, threads: IntraOpPool, arrays: Sequence[Array]) -> None:
        def as_array(x: View) -> Array:
            if x.is_constant:
                return x.value
            if x.buffer.slot is not None:
                return x.as_array(arrays[array_position(x.buffer.slot)])
            return x.as_array(arrays[0], arena_start)

        arena_start = bytes_to_cache_line(arrays[0])
        operands, target = list(map(as_array, self.operands)), self.result
        is_per_buffer = isinstance(arrays, list)
        if not is_per_buffer or target.buffer.slot is None or not self.may_adopt:
            as_array(target)[...] = self._compute(threads, operands)
        else:
            self._adopt_result(threads, operands, arrays, array_position(target.buffer.slot))

    def _adopt_result(
        self, threads: IntraOpPool, operands: Sequence[Array], arrays: Any, position: int
    ) -> None:
        """Replaces an array by the kernel's own result: a budget has no room for both."""
        target = self.result
        is_plan_result = arrays[position].nbytes == target.buffer.size  # Temporaries have slack.
        shape = arrays[position].shape if is_plan_result else target.shape
        arrays[position] = arrays[0]
        result = np.require(self._compute(threads, operands), None, ["C", "O", "W"])
        arrays[position] = result.reshape(shape)

    def _compute(self, threads: IntraOpPool, operands: Sequence[Array]) -> Any:
        """Calls the NumPy kernel and checks its result's type, or raises `NativeFailure`."""
        try:
            result = self.function(threads, *operands)
        except (KernelCancelled, MemoryError):
            raise
        except Exception as error:
            reason = f"a NumPy kernel raised {type(error).__name__}: {error}"
            raise NativeFailure(FailureKind.KERNEL_ERROR, reason) from error
        target = self.result
        if (result.dtype, result.shape) != (target.dtype, target.shape):
            # Storing it would cast or broadcast it silently.
            raise NativeFailure(
                FailureKind.INTERNAL,
                f"a NumPy kernel gave {result.dtype}{list(result.shape)}, "
                f"but its type rule says {target.dtype}{list(target.shape)}",
            )
        return result


@attrs.frozen
class MemoryStep:
    """The part that frees some arrays and then allocates others, with `Allocation.PER_BUFFER`."""

    freed: Sequence[int]  # Positions.
    allocated: Sequence[NewArray]
    counters = range(0)

    def run(self, threads: IntraOpPool, arrays: Any) -> None:
        for position in self.freed:
            arrays[position] = arrays[0]
        for position, shape, dtype in self.allocated:
            try:
                array = np.empty(shape, dtype)
            except ValueError:  # NumPy's error for a size that overflows.
                raise MemoryError from None
            # A temporary starts on a cache line, as it would in an arena.
            arrays[position] = (
                array[bytes_to_cache_line(array) :] if isinstance(shape, int) else array
            )


Launchable: TypeAlias = Segment | HostStep | MemoryStep
Part: TypeAlias = Launchable | ConditionalLoop | SharedRun


@attrs.define(eq=False)  # It is never changed, but a frozen class is slow to make.
class NativePlan:
    """A native region, compiled for one layout of its operands.

    Call `run`, unless the plan has a `ConditionalLoop` or a `SharedRun`. For those, or to do
    something between parts, call `allocate`, `run_parts` and `collect_results`. All but the last
    raise `NativeFailure`. A plan has no state, so threads can share it.
    """

    encoding: Array  # The phases of all segments. See `encoding`.
    parts: Sequence[Part]
    arena_bytes: int
    results: Sequence[ResultLayout]
    ns: int  # Estimated, for one core of the reference machine, without any conditional loop.
    # For each profiling counter: the origin of the command that it times, or PHASE_ORIGIN if it
    # times the phase of the commands that follow.
    counter_origins: Sequence[int]
    keep_alive: Sequence[object]  # The code and constants whose addresses are in `encoding`.
    allocation: Allocation = Allocation.ARENA
    temporary_slots: int = 0  # With PER_BUFFER: the most temporaries that exist at once.
    has_conditional_loop: bool = False
    lengthened: Sequence[Lengthened] = ()
    # `results` by field, since a tiny call would notice a loop in Python.
    _shapes: Sequence[Sizes] = attrs.field(init=False)
    _dtypes: Sequence[DType] = attrs.field(init=False)
    _are_fresh: bool = attrs.field(init=False)
    _is_tiny: bool = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._shapes, self._dtypes, permutations = (
            zip(*self.results, strict=True) if self.results else ((), (), ())
        )
        self._are_fresh = not any(permutations) and not self.lengthened
        is_one_segment = len(self.parts) == 1 and type(self.parts[0]) is Segment
        self._is_tiny = is_one_segment and self._are_fresh and self.ns < TINY_NS

    @property
    def starts_with_shared_run(self) -> bool:
        return bool(self.parts) and isinstance(self.parts[0], SharedRun)

    def allocate(self, threads: IntraOpPool, operands: Sequence[Any]) -> Sequence[Array]:
        """Returns the arrays of a new run, in the order that the module's docstring gives."""
        try:
            if self.allocation is _PER_BUFFER:
                empty, later = np.empty(0, BYTE), len(self.results) + self.temporary_slots
                return [empty, *map(np.asarray, operands), *[empty] * later]
            results: Iterable[Array] = map(np.empty, self._shapes, self._dtypes)
            if self.lengthened:
                results = self._lengthen_or_allocate(operands)
            return (threads.arenas.take(self.arena_bytes), *map(np.asarray, operands), *results)
        except (MemoryError, ValueError):  # NumPy raises ValueError for a size that overflows.
            raise failure_of(Status.OUT_OF_MEMORY) from None

    def _lengthen_or_allocate(self, operands: Sequence[Any]) -> list[Array]:
        grown: dict[int, Array] = {}
        for result, operand, order in self.lengthened:
            array = growth.lengthen(operands[operand].transpose(order), self._shapes[result])
            array.setflags(False)  # type: ignore[call-arg]  # Native code does not look.
            grown[result] = array
        return [
            grown[position] if position in grown else np.empty(shape, dtype)
            for position, (shape, dtype, _) in enumerate(self.results)
        ]

    def advance(
        self, threads: IntraOpPool, part: Launchable, arrays: Sequence[Array], times: Any = None
    ) -> int | None:
        """Runs one part. If that ends a conditional loop, returns the number of its trips.

        `times` is None, or an int64 for each counter to add nanoseconds to.
        """
        if isinstance(part, Segment):
            if (status := threads.launch(self.encoding, tuple(arrays), part, times)) > 0:
                raise failure_of(status)
            return ~status if status else None
        try:
            part.run(threads, arrays)
        except NativeFailure:
            raise
        except KernelCancelled:
            raise failure_of(Status.CANCELLED) from None
        except MemoryError:
            raise failure_of(Status.OUT_OF_MEMORY) from None
        except Exception as error:
            raise NativeFailure(FailureKind.INTERNAL, f"a host step raised {error!r}") from error
        return None

    def run_parts(
        self,
        threads: IntraOpPool,
        arrays: Sequence[Array],
        back_edge: int,
        advance: Callable[..., int | None] | None = None,
        share: Callable[..., Generator[Any, None, None]] | None = None,
    ) -> Generator[Any, None, Sequence[Array]]:
        """Runs the parts, and returns the arrays, of which a loop may have replaced some.

        It yields the work that `ns` does not announce, 0 between parts, and `back_edge` within a
        loop. `advance` replaces the method. `share` takes a `Participant` in a `SharedRun`, and a
        generator function that runs it alone.
        """
        launch = functools.partial(advance or self.advance, threads)
        for part in self.parts:
            if isinstance(part, ConditionalLoop):
                arrays = yield from part.run(launch, arrays, back_edge)
            elif isinstance(part, SharedRun):
                assert share is not None
                participant = Participant(part, self.encoding, tuple(arrays), threads.cancel_flag)
                yield from share(participant, functools.partial(part.run_alone, launch, arrays))
                if part is not self.parts[-1]:
                    yield self.ns  # It gave up its worker while it waited.
            else:
                launch(part, arrays)
                if len(self.parts) > 1:
                    yield back_edge if isinstance(part, Segment) and part.end_trip > 1 else 0
        return arrays

    def collect_results(self, threads: IntraOpPool, arrays: Sequence[Array]) -> list[Array]:
        """Returns a finished run's results, and gives its arena back for reuse."""
        threads.arenas.give_back(arrays[0])
        results = arrays[len(arrays) - len(self.results) - self.temporary_slots :]
        if self._are_fresh and not self.temporary_slots:
            return FreshResults(results)
        return [
            x if permutation is None else x.transpose(permutation)
            for x, (_, _, permutation) in zip(results, self.results)  # noqa: B905 - strict is slow.
        ]

    def run(self, threads: IntraOpPool, operands: Sequence[Any]) -> list[Array]:
        if self._is_tiny:  # The calls that this saves would be a tenth of the call.
            results = FreshResults(map(np.empty, self._shapes, self._dtypes))
            arrays: Any = (np.empty(self.arena_bytes, BYTE), *map(np.asarray, operands), *results)
            if status := threads.launch(self.encoding, arrays, self.parts[0], None):  # type: ignore[arg-type]
                raise failure_of(status)
            return results
        arrays = self.allocate(threads, operands)
        part: Any
        for part in self.parts:
            if type(part) is not Segment or type(arrays) is not tuple:
                self.advance(threads, part, arrays)
            elif status := threads.launch(self.encoding, arrays, part, None):
                raise failure_of(status)
        return self.collect_results(threads, arrays)


_PER_BUFFER = Allocation.PER_BUFFER  # Looking up an enum's member is slow for every run.
