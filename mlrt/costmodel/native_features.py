"""Describes a native plan for pricing: what its commands execute, and where their data is.

The plan is scheduled as a real call's is, but nothing is compiled. Which cache an array comes from
follows from its *reuse distance*: the bytes that have been touched since it last was.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from mlrt.costmodel import command_counts
from mlrt.costmodel.command_counts import Counts
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.symbolic import actual
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.encoding import Bands, Tiles
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.cpu.memory_plan import plan_arena
from mlrt_ops.cpu.microkernels import ElementwiseKernel, TransposeKernel
from mlrt_ops.cpu.scheduling import Phase, ScheduledLoop, loop_nests, phases_of, schedule, total_ns
from mlrt_ops.cpu.segments import HELPER_WAKEUP_NS
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import Buffer

_MAX_STREAMS = 32  # That a hardware prefetcher follows at once.
_MAPPED_BYTES = 32 << 20  # The C library gets a larger result as new pages, each time.


# A reload reads what the plan has written, which the caches have to write back first. No prefetcher
# follows a strided read or write.
Kind: TypeAlias = Literal["read", "reload", "write", "strided"]


class Transfer(NamedTuple):
    """The bytes of one array that a command moves between the core and the caches."""

    bytes: int
    distance: float | None  # None if they were last touched in the plan's previous run.
    kind: Kind
    is_weights: bool = False  # Whether every row of the command reads them.


@attrs.frozen(eq=False)
class CommandFeatures:
    """One run of a native command."""

    origin: int
    counts: Counts
    transfers: Sequence[Transfer]
    estimate_ns: float  # The back end's own, which needs no calibration.
    share: float  # The part of its work that falls to the busiest thread.
    barriers: float  # Its part of the wait for the helpers at the end of its phase.
    is_shared: bool  # Whether other calls may add their rows to it.
    weight_readers: float = 1  # The threads that read the same weights, for different rows.

    @property
    def clock_reads(self) -> float:
        """In a profile: before and after each tile, and about one more for its phase."""
        return 2 * self.counts.events["driver.tile"] + 1

    @property
    def transfer_family(self) -> str:
        """The family of its rates for transfers. Weights overlap with work less than rows do."""
        weights = sum(x.bytes for x in self.transfers if x.kind == "read" and x.distance is None)
        is_bound = self.counts.family == "gemm" and 2 * weights > sum(
            x.bytes for x in self.transfers
        )
        return "gemm_weights" if is_bound else self.counts.family


@attrs.frozen(eq=False)
class NativeFeatures:
    """One run of a kernel in a native plan. Like `CostFeatures`, it can be priced."""

    commands: Sequence[CommandFeatures]
    flops: int
    bytes: int  # Read and written, without what stays in scratch memory.
    workers: int
    footprint: int  # The distinct bytes that its plan touches.


@attrs.frozen(eq=False)
class PlanFeatures:
    """The features of one native plan. An *origin* identifies a kernel of its region."""

    phases: Sequence[Sequence[CommandFeatures]]  # In the order of the plan's profiling counters.
    workers: int
    footprint: int
    arena_bytes: int
    ns: float  # The plan's own estimate, which the scheduler is told.
    wakes_helpers: bool

    def by_origin(self, flops: dict[int, int]) -> dict[int, NativeFeatures]:
        """Return the features of each kernel that has commands, given its flops."""
        commands: defaultdict[int, list[CommandFeatures]] = defaultdict(list)
        for phase in self.phases:
            for command in phase:
                commands[command.origin].append(command)
        return {
            origin: NativeFeatures(
                members,
                flops.get(origin, 0),
                sum(x.bytes for command in members for x in command.transfers),
                self.workers,
                self.footprint,
            )
            for origin, members in commands.items()
        }


def plan_features(commands: CommandList, workers: int) -> PlanFeatures:
    """Schedule `commands` for `workers`, and describe each of them."""
    scheduled = schedule(commands.steps, workers)
    arena_bytes, ns = actual(plan_arena(scheduled).size), actual(total_ns(scheduled))
    trips = {
        phase: actual(item.trips) if item.condition is None else math.inf
        for item in scheduled
        if isinstance(item, ScheduledLoop)
        for phase in item.phases
    }
    parallel = [x for x in phases_of(scheduled) if workers > 1 and actual(x.parallel_tasks)]
    wakes_helpers = sum(actual(x.ns) * trips.get(x, 1) for x in parallel) >= HELPER_WAKEUP_NS
    helped = set(parallel if wakes_helpers else ())
    memory, phases = _Memory(arena_bytes), []
    for item in scheduled:
        if isinstance(item, ScheduledLoop):
            for nest in loop_nests([item]):  # All trips but the first find their data in cache.
                memory.touch(nest, _counts(nest))
        for phase in phases_of([item]):
            phases.append(list(_describe_phase(phase, memory, workers if phase in helped else 1)))
    return PlanFeatures(phases, workers, memory.footprint, arena_bytes, ns, wakes_helpers)


def _counts(nest: LoopNest) -> list[Counts]:
    tiles = Tiles(*map(actual, nest.tiles))
    return [
        command_counts.count(command, tiles, command.output.buffer in nest.scratch_tiles)
        for command in nest.commands
    ]


def _describe_phase(phase: Phase, memory: _Memory, workers: int) -> Iterator[CommandFeatures]:
    tasks, phase_ns = max(1, actual(phase.tasks)), max(1, actual(phase.ns))
    longest_task_ns = max(actual(x.ns) / max(1, actual(x.tiles.tasks)) for x in phase.nests)
    share = max(ceil_div(tasks, workers) / tasks, min(1, longest_task_ns / phase_ns))
    for outer in phase.nests:
        threads = workers * actual(outer.tiles.tasks) / tasks
        readers = max(1, min(threads, actual(outer.tiles.row_tiles)))
        for nest in filter(None, (outer.producer, outer)):
            counts = _counts(nest)
            repeats = 1 if nest is outer or outer.bands is None else _overlap(outer.bands)
            transfers = memory.touch(nest, counts)
            for command, (family, events, depth), moved in zip(
                nest.commands, counts, transfers, strict=True
            ):
                ns, output = actual(command.ns), command.output.buffer
                events = {event: number * repeats for event, number in events.items()}
                if output.slot is not None and actual(output.size) >= _MAPPED_BYTES:
                    events["memory.new_page"] = sum(
                        x.bytes for x in moved if x.kind in ("write", "strided")
                    )
                barriers = ns / phase_ns if workers > 1 else 0
                counted = Counts(family, events, depth)
                yield CommandFeatures(
                    command.origin, counted, moved, ns, share, barriers, command.is_shared, readers
                )


def _overlap(symbolic: Bands) -> float:
    """Return how many times over a producer computes its image, since its bands overlap."""
    bands = Bands(*map(actual, symbolic))
    again = (bands.per_image - 1) * max(0, bands.span - bands.stride + bands.group_lines - 1)
    return 1 + again / max(1, bands.height)


class _Memory:
    """Follows the loop nests of a plan in order, to find each array's reuse distance."""

    def __init__(self, arena_bytes: int) -> None:
        self._arena_bytes = arena_bytes
        # The bytes that the nests so far have touched: of temporaries, and of all else.
        self._clock, self._last_nest_bytes = (0.0, 0.0), 0.0
        self._last_touch: dict[object, tuple[float, float]] = {}
        self._outside_arena: dict[object, int] = {}

    @property
    def footprint(self) -> int:
        return self._arena_bytes + sum(self._outside_arena.values())

    def touch(self, nest: LoopNest, counts: Sequence[Counts]) -> list[list[Transfer]]:
        """Return the transfers of each command of `nest`, and advance past it."""
        sizes: dict[Buffer, int] = {}
        firsts: list[list[tuple[Access, int]]] = []
        for command, (_, _, depth) in zip(nest.commands, counts, strict=True):
            firsts.append([])
            for x in command.arrays:  # Within a nest, a later command finds the tile in cache.
                if not nest.keeps_in_scratch(x.buffer) and x.buffer not in sizes:
                    sizes[x.buffer] = _bytes_touched(command, x, depth)
                    firsts[-1].append((x, sizes[x.buffer]))
        total = sum(sizes.values())
        temporary = sum(size for buffer, size in sizes.items() if buffer.is_temporary)
        middle = (self._clock[0] + temporary / 2, self._clock[1] + (total - temporary) / 2)
        transfers = [
            [
                Transfer(
                    size,
                    self._distance(x.buffer, middle, total),
                    _kind(command, x),
                    command.is_contraction and x is command.weights,
                )
                for x, size in accesses
            ]
            for command, accesses in zip(nest.commands, firsts, strict=True)
        ]
        for buffer, size in sizes.items():
            self._last_touch[key := _identity(buffer)] = middle
            if not buffer.is_temporary:
                self._outside_arena[key] = max(size, self._outside_arena.get(key, 0))
        self._clock = (self._clock[0] + temporary, self._clock[1] + total - temporary)
        self._last_nest_bytes = total
        return transfers

    def _distance(self, buffer: Buffer, now: tuple[float, float], nest_bytes: int) -> float | None:
        if (then := self._last_touch.get(_identity(buffer))) is not None:
            return min(now[0] - then[0], self._arena_bytes) + now[1] - then[1]
        # A new temporary takes the place of one that was in use not long ago.
        return nest_bytes + self._last_nest_bytes / 2 if buffer.is_temporary else None


def _kind(command: Command, x: Access) -> Kind:
    is_walked = isinstance(command.microkernel, ElementwiseKernel | TransposeKernel)
    if (
        is_walked
        and abs(actual(x.column_stride)) > 2 * CACHE_LINE
        and actual(x.columns) > _MAX_STREAMS
    ):
        return "strided"
    return "write" if x is command.output else "reload" if x.buffer.is_temporary else "read"


def _identity(buffer: Buffer) -> object:
    """Return a key that is the same for all uses of one constant, as in an unrolled loop."""
    if buffer.constant is None:
        return buffer
    return buffer.pack_key if buffer.pack else id(buffer.constant)


def _bytes_touched(command: Command, x: Access, depth: int) -> int:
    """Return the distinct bytes of `x` that `command` reads or writes."""
    distinct_rows = math.prod(
        actual(size)
        for size, step in zip(command.rows, x.row_strides, strict=False)
        if actual(step)
    )
    size = distinct_rows * actual(x.columns) * x.itemsize
    if command.is_contraction and x is command.weights:
        size = distinct_rows * actual(command.reused_bytes)
    elif x.reach == "any":
        size = max(size, actual(command.row_count) * depth)
    return int(min(size, actual(x.buffer.size)))
