"""The execution plan: what the planner decided, as data for code generation and the cost model.

A function's body is a list of steps. A step that tries native code always has another way to
run, because a region accepts or declines only at run time, from its operands' real shapes:

    RegionStep   a native region of several kernels; else the steps of its `fallback`
    KernelRun    fusion groups whose total work the scheduler is told in advance; each is a
      KernelStep   a single-kernel native region; else a tuned kernel; else plain NumPy
    OpStep       a control op or a user's kernel
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from mlrt.bytecode.registers import Bytecode, Instruction
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.ir.op_ids import OpId, op_ids_of
from mlrt.ir.source_functions import SourceFunction
from mlrt.plan import thresholds
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.native_mode import NativeMode
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Tuned
from mlrt_ops.core.types import Type


@attrs.frozen
class SizeBinding:
    """Tells generated code to read the size named `symbol` from `value.shape[axis]`."""

    symbol: str
    value: Value
    axis: int


@attrs.frozen(eq=False)
class KernelStep:
    """Runs one fusion group. With `min_work_ns` of work, it tries `region` and `tuned` first."""

    group: FusionGroup
    region: NativeRegion | None  # Shared by equal groups. Its inputs are `group.variable_inputs`.
    tuned: Tuned | None
    min_work_ns: int
    reason: str | None  # Why the group is in no larger region, if the planner can tell.
    sizes: Sequence[SizeBinding]


@attrs.frozen(eq=False)
class KernelRun:
    """Consecutive fusion groups, whose total work is announced to the scheduler before they run."""

    kernels: Sequence[KernelStep]
    # A polynomial in the sizes bound so far. None for a single group that needs a `WorkMeter`.
    work_ps: Dim | None


@attrs.frozen(eq=False)
class OpStep:
    """Runs one control op or user's kernel."""

    instruction: Instruction
    reason: str | None  # Why the op is in no native region, if the planner can tell.
    sizes: Sequence[SizeBinding]


@attrs.frozen(eq=False)
class WorkGuard:
    """A run-time test that a region's work, `work_ps`, comes to at least `min_work_ns`."""

    sizes: Mapping[str, tuple[int, int]]  # For each symbol: the position of an input, and an axis.
    work_ps: Dim
    min_work_ns: int

    def holds(self, inputs: Sequence[Array]) -> bool:
        sizes = {
            name: inputs[position].shape[axis] for name, (position, axis) in self.sizes.items()
        }
        work_ps = dims.substitute(self.work_ps, sizes)
        return isinstance(work_ps, int) and work_ps >= self.min_work_ns * 1000


@attrs.frozen(eq=False)
class CountGuard:
    """A run-time test that the integers which bound a region's loops allow `min_trips`."""

    positions: Sequence[int]  # Among the inputs.
    min_trips: int

    def holds(self, inputs: Sequence[Array]) -> bool:
        return sum(abs(inputs[position].item()) for position in self.positions) >= self.min_trips


@attrs.frozen(eq=False)
class RegionAttempt:
    """A native region, with the test that its inputs must pass before it is tried."""

    region: NativeRegion
    guard: WorkGuard | CountGuard | None  # Saves small inputs the cost of getting a native plan.


@attrs.frozen(eq=False)
class RegionStep:
    """Runs several ops as a native region, or as the steps of `fallback` if that declines."""

    attempt: RegionAttempt
    fallback: Sequence[Step]
    released: Sequence[Value]  # The region's inputs that nothing uses afterwards.
    sizes: Sequence[SizeBinding]


Step: TypeAlias = KernelRun | OpStep | RegionStep


def leaf_steps(steps: Sequence[Step]) -> Iterator[KernelStep | OpStep]:
    """Yield every kernel and op in order, replacing each `RegionStep` by its fallback."""
    for step in steps:
        if isinstance(step, RegionStep):
            yield from leaf_steps(step.fallback)
        elif isinstance(step, KernelRun):
            yield from step.kernels
        else:
            yield step


@attrs.frozen(eq=False)
class Body:
    """The steps of one function of bytecode."""

    bytecode: Bytecode
    sizes: Sequence[SizeBinding]  # The sizes to read from the parameters. Steps bind later ones.
    steps: Sequence[Step]
    spare_operands: Mapping[Op, Sequence[int]]  # The positions that each op may overwrite.

    @functools.cached_property
    def positions(self) -> dict[Op, int]:
        """Each op's position in the function, counting from 1."""
        return {op: position for position, op in enumerate(self.bytecode.function.ops, 1)}


@attrs.frozen(eq=False)
class InlinePlan:
    """How a function runs without the scheduler, within a budget of work.

    Attributes:
        body: The steps, or None if only the function's whole region can run inline.
        is_serial: Whether `body` is the function without its streams. Small inputs then take it
            under the scheduler too, so both ways give the same bits.
        total_work: The work of all of `body`, to check before any of it starts: picoseconds in
            terms of the parameters' sizes, or a group to measure. If None, the work is counted
            as it goes, and running out of budget wastes what has been done.
        light_budget_ns: The work that any thread may run, even an event loop's.
    """

    body: Body | None
    is_serial: bool
    total_work: Dim | FusionGroup | None
    light_budget_ns: int

    def budget_ns(self, timeout_s: float | None, may_block: bool) -> float:
        """Return the most work that a call may have and still run inline, on an idle runtime."""
        budget_ns = thresholds.blocking_budget_ns(timeout_s)
        return budget_ns if may_block else min(budget_ns, self.light_budget_ns)

    def is_short(self, sizes: Mapping[str, int], type_of: Callable[[Value], Type]) -> bool:
        """Whether a call has little enough work for the serial body, given its sizes and types."""
        total = self.total_work
        assert total is not None
        if isinstance(total, FusionGroup):
            work_ps = total.work_ps_for(list(map(type_of, total.inputs)))
        else:
            work_ps = dims.substitute(total, sizes)
        return isinstance(work_ps, int) and work_ps // 1000 < thresholds.MAX_SERIAL_NS


@attrs.frozen(eq=False)
class FunctionPlan:
    """How one function runs.

    A scheduled call tries `whole`, then `inline` if that is serial, and then runs `body`.
    """

    source: SourceFunction
    whole: RegionAttempt | None  # The function, with its streams and callees, as one region.
    inline: InlinePlan | None
    body: Body
    owned_params: Sequence[int]  # For a loop's body: the carried values that it writes in place.

    @property
    def function(self) -> Function:
        return self.body.bytecode.function

    @property
    def serial_body(self) -> Body | None:
        """The function's steps without its streams, if it is short enough to have them."""
        return self.inline.body if self.inline and self.inline.is_serial else None

    @property
    def can_retry_inline(self) -> bool:
        """Whether the arguments are intact after the inline form gives up, to run it again."""
        return self.inline is not None and not (
            self.owned_params and self.inline.total_work is None
        )


@attrs.frozen(eq=False)
class ModulePlan:
    """The plans of the functions `roots`, and of all that they call."""

    module: Module  # Its streams may differ from those of the module that was planned.
    original: Module  # That module.
    roots: Sequence[str]
    functions: Mapping[str, FunctionPlan]  # Callees first.
    mode: NativeMode
    code: ModuleCode

    def op_ids(self, roots: Sequence[str]) -> dict[Op, OpId]:
        """Return an id for every op that the functions `roots` reach, in any of their bodies."""
        op_ids = op_ids_of(self.module, list(roots))
        for function in self.module.bottom_up(list(roots)):
            if (serial := self.functions[function.name].serial_body) is not None:
                unsplit = Module({function.name: serial.bytecode.function})
                op_ids |= op_ids_of(unsplit, [function.name])
        return op_ids
