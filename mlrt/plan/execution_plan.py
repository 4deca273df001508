"""The execution plan: what the planner decided, as data for code generation and the cost model.

A function's body is a list of steps. A step that tries native code always has another way to
run, because the last word on a region is had at run time, from its operands' real shapes:

    RegionStep   a native region of several kernels; else the steps of its `fallback`
    KernelRun    fusion groups whose work is announced to the scheduler together, each of them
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
from mlrt_ops.core.kernel import Tuned
from mlrt_ops.core.types import Type


@attrs.frozen
class SizeBinding:
    """From here on, the size named `symbol` is known: it is `value.shape[axis]`."""

    symbol: str
    value: Value
    axis: int


@attrs.frozen(eq=False)
class KernelStep:
    """One fusion group. `region`, and then `tuned`, are tried from `min_work_ns` of work."""

    group: FusionGroup
    region: NativeRegion | None  # Equal groups share one. It takes `group.variable_inputs`.
    tuned: Tuned | None
    min_work_ns: int
    reason: str | None  # Why it is in no larger region, if that is known before it runs.
    sizes: Sequence[SizeBinding]


@attrs.frozen(eq=False)
class KernelRun:
    kernels: Sequence[KernelStep]
    # In terms of sizes that are known at its start. None for one kernel that has to be measured.
    work_ps: Dim | None


@attrs.frozen(eq=False)
class OpStep:
    instruction: Instruction
    reason: str | None  # Why it is in no native region, if that is known before it runs.
    sizes: Sequence[SizeBinding]


@attrs.frozen(eq=False)
class WorkGuard:
    """Holds if `work_ps` comes to at least `min_work_ns`."""

    sizes: Mapping[str, tuple[int, int]]  # For each symbol: the position of an input, and an axis.
    work_ps: Dim
    min_work_ns: int

    def holds(self, input_shapes: Sequence[Sequence[int]]) -> bool:
        sizes = {name: input_shapes[at][axis] for name, (at, axis) in self.sizes.items()}
        work_ps = dims.substitute(self.work_ps, sizes)
        return isinstance(work_ps, int) and work_ps >= self.min_work_ns * 1000


@attrs.frozen(eq=False)
class RegionAttempt:
    region: NativeRegion
    guard: WorkGuard | None  # It spares small inputs the cost of asking the region.


@attrs.frozen(eq=False)
class RegionStep:
    attempt: RegionAttempt
    fallback: Sequence[Step]
    released: Sequence[Value]  # The region's inputs that nothing uses afterwards.
    sizes: Sequence[SizeBinding]


Step: TypeAlias = KernelRun | OpStep | RegionStep


def leaf_steps(steps: Sequence[Step]) -> Iterator[KernelStep | OpStep]:
    """Every kernel and op, in order, as if no region of several kernels were native."""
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
    sizes: Sequence[SizeBinding]  # Of its parameters.
    steps: Sequence[Step]
    spare_operands: Mapping[Op, Sequence[int]]  # Those that an op may overwrite with its result.

    @functools.cached_property
    def positions(self) -> dict[Op, int]:
        """Each op's place in the function, from 1."""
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
        """The most work with which a call runs inline, on an idle runtime."""
        budget_ns = thresholds.blocking_budget_ns(timeout_s)
        return budget_ns if may_block else min(budget_ns, self.light_budget_ns)

    def is_short(self, sizes: Mapping[str, int], type_of: Callable[[Value], Type]) -> bool:
        """Whether a serial body is taken, given its parameters' named sizes and real types."""
        total = self.total_work
        assert total is not None
        if isinstance(total, FusionGroup):
            work_ps = total.work_ps_for(list(map(type_of, total.inputs)))
        else:
            work_ps = dims.substitute(total, sizes)
        return isinstance(work_ps, int) and work_ps // 1000 < thresholds.MAX_SERIAL_NS


@attrs.frozen(eq=False)
class FunctionPlan:
    """A call tries `whole`, then a serial `inline` plan if there is one, and then runs `body`."""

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
        return self.inline.body if self.inline and self.inline.is_serial else None

    @property
    def can_retry_inline(self) -> bool:
        """Whether its arguments are intact after its inline form has given up."""
        return self.inline is not None and not (
            self.owned_params and self.inline.total_work is None
        )


@attrs.frozen(eq=False)
class ModulePlan:
    module: Module  # Its streams may differ from those of the module that was planned.
    roots: Sequence[str]
    functions: Mapping[str, FunctionPlan]  # Callees first.
    mode: NativeMode
    code: ModuleCode

    def op_ids(self, roots: Sequence[str]) -> dict[Op, OpId]:
        """An id for every op that the functions `roots` reach, in any of their bodies."""
        op_ids = op_ids_of(self.module, list(roots))
        for function in self.module.bottom_up(list(roots)):
            if (serial := self.functions[function.name].serial_body) is not None:
                unsplit = Module({function.name: serial.bytecode.function})
                op_ids |= op_ids_of(unsplit, [function.name])
        return op_ids
