"""A region's native plan for one layout, and how its results become outputs and writes."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from mlrt.eventlog.native_counters import RegionOrigins
from mlrt.execution.context import Context
from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.plan.borrowed_outputs import Borrowed
from mlrt.plan.native_region import Extent, LoweredRegion, NativeRegion
from mlrt_ops.core.symbolic import collect, defer

if TYPE_CHECKING:
    from mlrt_ops.cpu.native_plan import NativePlan


@attrs.frozen(eq=False)
class CompiledRegion:
    """A native plan, whose results are a region's outputs and then the new values of `written`."""

    plan: NativePlan
    borrowed: Sequence[tuple[int, Borrowed]]  # The outputs that `plan` does not give, by position.
    written: Sequence[Cell]
    # Each variable that is updated atomically, and the position of the operand that it was read as.
    updated: Sequence[tuple[Cell, int]]
    origins: RegionOrigins | None  # For profiles. A single kernel is timed by its caller.

    @staticmethod
    def assemble(
        region: NativeRegion, lowered: LoweredRegion, workers: int, cancel_flag: Any
    ) -> Generator[int, None, CompiledRegion]:
        """A frame that compiles `lowered`. Its result is symbolic if any size is."""
        from mlrt_ops.cpu.assembler import assemble

        plan = yield from assemble(lowered.commands, workers, region.allocation, cancel_flag)
        borrowed = [
            defer(_borrowed_at, position, x.operand, x.view and x.view.concrete(), x.needs_copy)
            for position, x in enumerate(lowered.outputs)
            if isinstance(x, Borrowed)
        ]
        updated = [
            (cell, position)
            for position, cell in enumerate(region.variables, len(region.inputs))
            if cell in lowered.updated
        ]
        origins = None
        if region.extent is not Extent.KERNEL:
            origins = RegionOrigins.of(lowered.origins, lowered.function_runs)
        return defer(CompiledRegion, plan, collect(borrowed), lowered.written, updated, origins)

    def finish(self, call: Context, results: list[Any], operands: Sequence[Any]) -> bool:
        """Turn the plan's `results` into the region's outputs, in place, and make its writes.

        The writes are made all at once. There are none, and this returns False, if the call has
        stopped or another has changed a variable that the region updates.
        """
        if self.written:
            values = results[-len(self.written) :]
            del results[-len(self.written) :]
            expected = [(cell, operands[position]) for cell, position in self.updated]
            if not cells.commit(self.written, values, expected, call):
                return False
        for position, (operand, view, needs_copy) in self.borrowed:
            if operand is None:
                assert view is not None
                results.insert(position, view.value.copy() if needs_copy else view.value)
            else:
                array = operands[operand]
                results.insert(position, array if view is None else view.as_array(array))
        return True


def _borrowed_at(position: int, *fields: Any) -> tuple[int, Borrowed]:
    return position, Borrowed(*fields)
