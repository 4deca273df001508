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

    def finish(
        self, call: Context, results: list[Any], operands: Sequence[Any]
    ) -> list[Any] | None:
        """Make the region's writes, and return its outputs, given the plan's `results`.

        The writes are made all at once. There are none, and this returns None, if the call has
        stopped or another has changed a variable that the region updates.
        """
        if count := len(self.written):
            expected = [(cell, operands[at]) for cell, at in self.updated] if self.updated else ()
            if not cells.commit(self.written, results[-count:], expected, call):
                return None
            del results[-count:]
        if self.borrowed:
            results = list(results)  # They are no longer all fresh.
        for position, (operand, view, needs_copy) in self.borrowed:
            if operand is None:
                assert view is not None
                results.insert(position, view.value.copy() if needs_copy else view.value)
            else:
                array = operands[operand]
                results.insert(position, array if view is None else view.as_array(array))
        return results


def _borrowed_at(position: int, *fields: Any) -> tuple[int, Borrowed]:
    return position, Borrowed(*fields)
