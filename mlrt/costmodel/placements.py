"""Records where each op of a simulated call ran, and why: the raw material of `explain`."""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.types import Type


class Backend(enum.StrEnum):
    """What runs an op, in the words of `explain`."""

    NATIVE = "native"
    NUMPY = "numpy"
    USER = "user"  # A user's kernel.
    CONTROL = "control"  # A branch, a loop or an op of the scheduler's, run from Python.
    XLA = "xla"  # A launch on a device.
    TRANSFER = "transfer"  # To or from a device.


@attrs.frozen
class Placement:
    """Where some ops ran. Neighbours with equal placements form one region of a report."""

    function: str  # As the user wrote it.
    backend: Backend
    reason: str | None  # Why the ops are not native, or None if they are.
    native: object = None  # Identifies the native region, so that neighbours do not merge.


@attrs.define
class PlacedOp:
    """One op in one placement, with the time that it spent there."""

    placement: Placement
    op: Op
    op_id: OpId
    order: tuple[int, ...]  # Its place among the ops of `placement.function`.
    compute_ns: float = 0
    wait_ns: float = 0


class Placements:
    """The `PlacedOp` records of one simulated call."""

    def __init__(self) -> None:
        self.native_runs: Counter[NativeRegion] = Counter()  # How often each region was simulated.
        self.input_types: dict[NativeRegion, Sequence[Type]] = {}  # In each one's last run.
        self._ops: dict[object, PlacedOp] = {}

    def add(self, placement: Placement, op: Op, op_id: OpId, order: tuple[int, ...]) -> PlacedOp:
        """Return the record to add the time of `op` to. An op that runs in two ways has two."""
        key = (placement, op, order)
        if key not in self._ops:
            self._ops[key] = PlacedOp(placement, op, op_id, order)
        return self._ops[key]

    def regions(self) -> Iterator[list[PlacedOp]]:
        """Yield the ops of each region: functions in order of entry, each in program order."""
        functions = dict.fromkeys(placed.placement.function for placed in self._ops.values())
        rank = {function: index for index, function in enumerate(functions)}
        ordered = sorted(self._ops.values(), key=lambda x: (rank[x.placement.function], x.order))
        for _, ops in itertools.groupby(ordered, lambda placed: placed.placement):
            yield list(ops)
