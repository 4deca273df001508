"""Describes a native plan's commands as cost features, for a calibration. Nothing is compiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from mlrt.costmodel.features import IN_LARGER_PLAN, NATIVE, SINGLE_KERNEL, CostFeatures
from mlrt_ops.core import dtypes
from mlrt_ops.core.symbolic import actual
from mlrt_ops.cpu.commands import Command, CommandList
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.cpu.memory_plan import plan_arena
from mlrt_ops.cpu.microkernels import GemmKernel, NarrowGemmKernel, StencilKernel
from mlrt_ops.cpu.scheduling import loop_nests, phases_of, schedule, total_ns
from mlrt_ops.cpu.segments import HELPER_WAKEUP_NS
from mlrt_ops.lowering.fusion_groups import NumpyCost

_LARGE_WEIGHT_BYTES = 1 << 14  # The time to read more depends on which cache holds the model.
_WEIGHT_ITEMSIZE = 4  # Depth is estimated as if weights were float32.
_FLOPS_PER_NS = 16  # A rough rate, to turn a command's estimated time into flops.
# What saved calibrations call these modes of the microkernels. The others keep their names.
_SAVED_MODE_NAMES = {"gemm": "matrix", "int16_gemm": "pairs", "gemv": "dots", "depthwise": "taps"}
# Calibration does not time narrow weights, so those modes are priced as their nearest relatives.
_SAVED_MODE_NAMES |= {"widening_gemm": "matrix", "block_gemm": "matrix", "int8_gemm": "pairs"}
_SAVED_MODE_NAMES["split_int8_gemm"] = "pairs"
_UNCACHED_BYTES = 1 << 25  # Only float products are timed with so many weights, read from memory.


@attrs.frozen
class PlanFeatures:
    """The cost features of one native plan. An *origin* identifies a kernel of its region."""

    by_origin: dict[int, CostFeatures]  # For one run of each kernel that has any work to do.
    serial_origins: set[int]  # The kernels that no helper thread shares.
    arena_bytes: int
    ns: float  # The plan's own estimate, which the scheduler is told.


class _ScheduledCommand(NamedTuple):
    command: Command
    nest: LoopNest


def plan_features(
    commands: CommandList,
    workers: int,
    describe: Callable[[int], tuple[str, NumpyCost]],
    weights: int,
) -> PlanFeatures:
    """Schedule `commands` for `workers`, and return the features of each kernel in the plan.

    `describe(origin)` gives a kernel's name and its cost in NumPy. `weights` is the bytes of all
    the program's constants.
    """
    scheduled = schedule(commands.steps, workers)
    native: defaultdict[int, list[_ScheduledCommand]] = defaultdict(list)
    parallel: set[int] = set()
    for phase in phases_of(scheduled):
        for nest in loop_nests([phase]):
            for command in nest.commands:
                native[command.origin].append(_ScheduledCommand(command, nest))
                if workers == 1 or actual(phase.parallel_tasks):
                    parallel.add(command.origin)
    features: dict[int, CostFeatures] = {}
    for callback in commands.host_callbacks:
        name, cost = describe(callback.origin)
        dtype = dtypes.NAMES[callback.result.dtype]
        features[callback.origin] = CostFeatures(
            name, dtype, cost.flops, cost.bytes, actual(callback.ns)
        )
    for origin, members in native.items():
        features[origin] = _kernel_features(members, *describe(origin), weights, len(native) == 1)
    ns = actual(total_ns(scheduled))
    serial = native.keys() - parallel if ns >= HELPER_WAKEUP_NS else set(native)
    return PlanFeatures(features, serial, actual(plan_arena(scheduled).size), ns)


def _kernel_features(
    members: Sequence[_ScheduledCommand],
    name: str,
    cost: NumpyCost,
    weights: int,
    is_single_kernel: bool,
) -> CostFeatures:
    """Return the features of one kernel's commands, taking their shape from the slowest."""
    main = max((member.command for member in members), key=lambda command: actual(command.ns))
    ns = sum(actual(member.command.ns) for member in members)
    rows, columns, reused_bytes = map(actual, (main.row_count, main.columns, main.reused_bytes))
    traffic = sum(_bytes_touched(command, nest) for command, nest in members)
    unfused_traffic = sum(_bytes_touched(command, nest=None) for command, _ in members)
    if isinstance(main.microkernel, GemmKernel | StencilKernel):
        variant = _SAVED_MODE_NAMES.get(main.microkernel.mode, main.microkernel.mode)
    else:
        variant = "" if is_single_kernel else "tiled"
    if isinstance(main.microkernel, NarrowGemmKernel) and (
        variant == "matrix" or weights > _UNCACHED_BYTES
    ):
        name, variant = "np.matmul", "matrix"
    has_large_constant = (
        reused_bytes > _LARGE_WEIGHT_BYTES and main.weights.buffer.constant is not None
    )
    # A contraction's depth is its reduction axis. For the rest, 2 marks work on whole rows.
    depth = reused_bytes // (_WEIGHT_ITEMSIZE * columns or 1) or (1 if main.splits_columns else 2)
    return CostFeatures(
        name if reused_bytes else NATIVE,
        variant,
        cost.flops,
        traffic,
        ns,
        row=columns,
        depth=depth,
        growth=traffic / (unfused_traffic or 1),
        terms=ns * _FLOPS_PER_NS / max(1, rows * columns),
        weights=weights if has_large_constant else 0,
        form=SINGLE_KERNEL if is_single_kernel else IN_LARGER_PLAN,
    )


def _bytes_touched(command: Command, nest: LoopNest | None) -> int:
    """Return the bytes that `command` reads and writes, without the scratch tiles of `nest`."""
    return sum(
        min(
            actual(x.buffer.size),
            actual(command.row_count * x.columns * x.itemsize + command.reused_bytes),
        )
        for x in command.arrays
        if nest is None or not nest.keeps_in_scratch(x.buffer)
    )
