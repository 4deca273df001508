"""Runs the plans of several calls in lockstep, with one pass over each constant weight matrix.

A product of a few rows with constant weights spends its time on reading the weights. A plan that is
assembled for sharing has each such product in a phase of its own, called a *shared product*. The
phases before, between and after the products are its *stages*.

To run several calls together, a *lockstep plan* alternates between two kinds of phase. In the
first, each call runs its own next stage, and lists the addresses of its rows of the next product.
In the second, the product runs once, on all the listed rows, which stay in the calls' own buffers.
No row of a product depends on the others, so every call gets the very bits that it would get alone.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dtypes import I64, Array
from mlrt_ops.core.size_program import MISS, SizeProgram
from mlrt_ops.core.symbolic import ShapeEnv, actual, any_symbolic, is_symbolic, nominal, same
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.encoding import WORD_BYTES, CallRecord, CommandRecord, RowAddresses, StageParams
from mlrt_ops.cpu.microkernels import GemmKernel, StageKernel
from mlrt_ops.cpu.thread_pool import Segment
from mlrt_ops.lowering.views import View

# A product of more rows than this is bound by its arithmetic, and gains more from fusion.
_MAX_ROWS = 64
_MAX_PLANS = 16  # For each sequence of products: a few sizes of batch recur.
_NOMINAL_CALLS, _NOMINAL_ROWS = 8, 48


def mark_shared_products(commands: CommandList) -> None:
    """Gives each product that calls can share a phase of its own. Those in loops are left out."""
    for step in commands.steps:
        if isinstance(step, Command) and _can_share(step):
            step.runs_alone = step.is_shared = True


def heaviest_trip_bytes(commands: CommandList) -> int:
    """The most weights that one trip of a native loop reads, and that calls could have shared."""
    trips = (filter(_can_share, loop.body) for loop in commands.loops)
    return max((sum(command.reused_bytes for command in trip) for trip in trips), default=0)


def _can_share(command: Command) -> bool:
    """Whether `command` multiplies a few evenly spaced rows with constant weights."""
    if not command.is_contraction or len(command.rows) > 1 or command.overwrites:
        return False
    if nominal(command.row_count) > _MAX_ROWS:
        return False
    a, *constants, c = command.arrays
    sizes = [command.columns, command.reused_bytes, *command.params, a.columns, c.columns]
    if any_symbolic(sizes) or not all(map(_is_weight, constants)):
        return False
    return _is_own_row(a) and _is_own_row(c)


def _is_weight(x: Access) -> bool:
    constant = x.buffer.constant
    is_fixed = constant is not None and not is_symbolic(constant) and not is_symbolic(x.offset)
    return is_fixed and same(x.row_strides[0], 0) and same(x.trip_stride, 0)


def _is_own_row(x: Access) -> bool:
    """Whether each row of the command touches just one contiguous row of `x`."""
    is_contiguous = x.columns == 1 or same(x.column_stride, x.itemsize)
    return x.reach != "any" and is_contiguous and x.buffer.constant is None


class _Product:
    """A shared product, without its number of rows or any call's buffers."""

    def __init__(self, command: Command, stage_ns: float) -> None:
        self.stage_ns = stage_ns  # Of the stage before it, for one call.
        self._row_ns = nominal(command.ns) / max(1, nominal(command.row_count))
        self._itemsize = command.output.itemsize
        assert isinstance(command.microkernel, GemmKernel)
        self._command = attrs.evolve(
            command,
            microkernel=attrs.evolve(command.microkernel, indirect=True),
            rows=(0,),
            arrays=command.inputs[1:],  # The constants.
            ns=0,
            is_shared=False,
        )

    def on_rows(self, row_table: View) -> Command:
        """The command for the rows whose `RowAddresses` are in `row_table`."""
        a, c, rows = Access(row_table, "row"), Access(row_table, "row"), row_table.shape[0]
        a.follows_columns, c.column_stride = False, self._itemsize
        arrays = [a, *(x.copy() for x in self._command.arrays), c]
        return attrs.evolve(self._command, rows=(rows,), arrays=arrays, ns=rows * self._row_ns)


def _key(command: Command) -> Hashable:
    """A key that is equal for products that can be shared with one another."""
    arrays = [
        (x.buffer.pack_key or id(x.buffer.constant), x.offset) if _is_weight(x) else x.columns
        for x in command.arrays
    ]
    return command.microkernel, command.columns, *command.params, *arrays


class Participant(NamedTuple):
    """One call's part in a lockstep run."""

    run: SharedRun
    encoding: Array
    arrays: tuple[Array, ...]
    cancel_flag: Any
    times: Any = None  # If it is profiled, the counters that its own stages add to.

    @property
    def rows(self) -> Array:
        """Its rows in each product."""
        return self.encoding[self.run.row_positions]

    @property
    def product_counters(self) -> list[int]:
        """The index of each product's profiling counter."""
        offset = CommandRecord._fields.index("counter") - len(CommandRecord._fields)
        return self.encoding[self.run.row_positions + offset].tolist()  # type: ignore[no-any-return]


class SharedWeights:
    """A sequence of shared products. Plans that have the same one can run in lockstep."""

    def __init__(self, commands: Sequence[Command], stage_ns: Sequence[float]) -> None:
        self._products = list(map(_Product, commands, stage_ns))
        self.size = sum(command.reused_bytes for command in commands)  # In bytes.
        self._last_stage_ns = stage_ns[-1]
        self._templates: LruCache[SizeProgram] = LruCache()
        self._plans: LruCache[Any] = LruCache()

    @staticmethod
    def of(commands: Sequence[Command], stage_ns: Sequence[float]) -> SharedWeights:
        """The one object for these products. `stage_ns` estimates each stage, for sizing tasks."""
        key = tuple(map(_key, commands))
        return _known.get(key) or _known.setdefault(key, SharedWeights(commands, stage_ns))

    def prepare(
        self, participants: Sequence[Participant], workers: int, assemble: Callable[..., Any]
    ) -> Generator[int, None, tuple[Any, Array]]:
        """Returns the lockstep plan, and its one operand: a `CallRecord` for each participant.

        The generator yields as `assemble` does, which it calls if it has no template that fits.
        """
        rows = np.array([participant.rows for participant in participants])
        ends = rows.cumsum(0)
        table = np.concatenate([list(map(_call_record, participants)), ends - rows], axis=1)
        return (yield from self.plan(len(participants), ends[-1], workers, assemble)), table

    def plan(
        self, call_count: int, rows: Array, workers: int, assemble: Callable[..., Any]
    ) -> Generator[int, None, Any]:
        """Returns the lockstep plan for calls that together have these `rows` in each product."""
        # Most products have the same rows, and then share the work of patching.
        totals, kinds = np.unique(rows, return_inverse=True)
        key, sizes = (workers, kinds.tobytes()), [call_count, *totals.tolist()]
        if (plan := self._plans.get(exact := (*key, *sizes))) is not None:
            return plan  # Each step of a generation has the same sizes.
        template = self._templates.get(key)
        if template is not None and (plan := template.run(sizes)) is not MISS:
            return self._plans.put(exact, plan, _MAX_PLANS)
        env = ShapeEnv()
        try:
            calls = env.input(sizes[0], _NOMINAL_CALLS)
            symbols = [env.input(total, _NOMINAL_ROWS) for total in sizes[1:]]
            commands = self._lockstep_commands(calls, [symbols[kind] for kind in kinds])
            plan = yield from assemble(commands, workers)
            self._templates.put(key, SizeProgram(env, plan))
            return actual(plan)
        finally:
            env.close()

    def _lockstep_commands(self, calls: int, rows: Sequence[int]) -> CommandList:
        width = len(CallRecord._fields) + len(rows)
        table = View.operand(0, I64, (calls, width), (width * WORD_BYTES, WORD_BYTES))
        commands = CommandList()
        for index, product in enumerate(self._products):
            row_table = View.new(I64, (rows[index], len(RowAddresses._fields)))
            commands.add(_stage_command(table, index, row_table, product.stage_ns))
            commands.origin += 1  # A profile knows each step by its position.
            commands.add(product.on_rows(row_table))
            commands.origin += 1
        commands.add(_stage_command(table, len(rows), None, self._last_stage_ns))
        return commands


_known: weakref.WeakValueDictionary[Hashable, SharedWeights] = weakref.WeakValueDictionary()


def _call_record(participant: Participant) -> CallRecord:
    return CallRecord(
        encoding=participant.encoding.ctypes.data,
        arrays=id(participant.arrays),
        stages=participant.run.stages_address,
        cancel_flag=ctypes.addressof(participant.cancel_flag),
        times=0 if participant.times is None else ctypes.addressof(participant.times),
        status=0,
    )


def statuses(table: Array) -> list[int]:
    """The `failure.Status` of each participant, after the lockstep plan has run on `table`."""
    return table[:, CallRecord._fields.index("status")].tolist()  # type: ignore[no-any-return]


def _stage_command(table: View, index: int, row_table: View | None, ns: float) -> Command:
    """The command in which each call runs a stage, and lists its rows of any product after it."""
    calls = table.shape[0]
    listed = View((table if row_table is None else row_table).buffer, 0, I64, (calls, 1), (0, 0))
    return Command(
        StageKernel(),
        (calls,),
        1,
        [Access(listed, "any"), Access(table, "row")],
        ns * calls,
        StageParams(stage=index, has_product=int(row_table is not None)),
        splits_columns=False,
        runs_alone=True,
    )


@attrs.frozen(eq=False)
class Stages:
    """Where the stages and the shared products are in the encoding of a run of phases."""

    weights: SharedWeights
    records: Array  # A `StageRecord` for each stage.
    row_positions: Array  # Of each product's number of rows.


class SharedRun:
    """The part of a plan that may run in lockstep with others. Alone, it is just its `segments`."""

    __slots__ = ("weights", "row_positions", "stages_address", "segments", "ns", "_stages")

    def __init__(self, stages: Stages, segments: Sequence[Segment]) -> None:
        self.weights, self.row_positions = stages.weights, stages.row_positions
        self.stages_address, self._stages = stages.records.ctypes.data, stages
        self.segments, self.ns = segments, sum([segment.ns for segment in segments])

    def run_alone(
        self, launch: Callable[..., object], arrays: Sequence[Array]
    ) -> Generator[int, None, None]:
        """Runs this part without other calls, yielding each segment's cost to the scheduler."""
        for segment in self.segments:
            yield int(segment.ns)
            launch(segment, arrays)
