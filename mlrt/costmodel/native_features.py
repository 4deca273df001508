"""Describes a tape's calls in the terms of a calibration. Nothing is compiled for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import attrs

from mlrt.costmodel.features import LONE, NATIVE, TAPED, CostFeatures
from mlrt_ops.core import dtypes
from mlrt_ops.cpu import assembler
from mlrt_ops.cpu.commands import Call, CommandList, HostCallback
from mlrt_ops.cpu.microkernels import Product
from mlrt_ops.cpu.tiling import Repeat, Stage, schedule
from mlrt_ops.lowering.groups import NumpyCost

_LARGE_WEIGHTS = 1 << 14


@attrs.frozen
class PlanFeatures:
    by_origin: dict[int, CostFeatures]  # By origin, for one run of it.
    serial_origins: set[int]  # The origins that no helper can share.
    arena_bytes: int
    ns: float  # What the scheduler is told.


def _moved(call: Call, stage: Stage | None) -> int:
    """The bytes that leave the stage's own tiles."""
    arrays = (x for x in call.arrays if not stage or x.buffer not in stage.local)
    return sum(min(x.buffer.size, call.count * x.width * x.itemsize + call.reused) for x in arrays)


def plan_features(
    commands: CommandList,
    workers: int,
    describe: Callable[[int], tuple[str, NumpyCost]],
    weights: int,
) -> PlanFeatures:
    """`describe` gives an origin's kernel and work; `weights` is the program's constant bytes."""
    scheduled = schedule(commands.steps, workers)
    found: defaultdict[int, list[tuple[Call, Stage]]] = defaultdict(list)
    loads: dict[int, CostFeatures] = {}
    shared: set[int] = set()
    for item in scheduled:
        if isinstance(item, HostCallback):
            name, work = describe(item.origin)
            dtype = dtypes.NAMES[item.result.dtype]
            loads[item.origin] = CostFeatures(name, dtype, work.flops, work.bytes, item.ns)
            continue
        for wave in item.waves if isinstance(item, Repeat) else [item]:
            for stage in wave.nests:
                for call in stage.commands:
                    found[call.origin].append((call, stage))
                    if workers == 1 or wave.is_parallel:
                        shared.add(call.origin)
    for origin, calls in found.items():
        (name, work), main = describe(origin), max((c for c, _ in calls), key=lambda c: c.ns)
        kind = main.routine.combining if isinstance(main.routine, Product) else ""
        ns = sum(call.ns for call, _ in calls)
        moved = sum(_moved(*pair) for pair in calls)
        packed = main.reused > _LARGE_WEIGHTS and main.arrays[1].buffer.constant is not None
        loads[origin] = CostFeatures(
            name if main.reused else NATIVE,
            kind or "tiled" * (len(found) > 1),
            work.flops,
            moved,
            ns,
            row=main.columns,
            depth=main.reused // (4 * main.columns) or 2 - main.by_columns,
            growth=moved / sum(_moved(call, None) for call, _ in calls),
            terms=ns * 16 / (main.count * main.columns),
            weights=weights * packed,
            form=TAPED if len(found) > 1 else LONE,
        )
    total = assembler.total_ns(scheduled)
    serial = found.keys() - (shared if total >= assembler.WORTH_HELP_NS else set())
    return PlanFeatures(loads, serial, assembler.plan_arena(scheduled)[1], total)
