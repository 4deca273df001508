"""Decides whether a lowered region of several kernels would be faster than those kernels in NumPy.

The factors are in `thresholds`. Each reason for declining is shown to the user by `explain`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mlrt.plan import thresholds
from mlrt_ops.core.symbolic import actual, decide
from mlrt_scheduler.policy import HEAVY_NS

if TYPE_CHECKING:
    from mlrt_ops.cpu.commands import CommandList

TOO_SMALL = "it has too little work to gain from native code; larger inputs or batches would"
LONG_UPDATE = "an update runs again if another call writes first, so no long region includes one"
LARGE_SCATTER = "it updates part of a large tensor, which NumPy can do in place"


def why_unprofitable(
    commands: CommandList, kernel_runs: int, layers: int, compute_ns: Callable[[], float]
) -> str | None:
    """Return the reason to leave a region to NumPy, or None if native code pays.

    Args:
        commands: The lowered region.
        kernel_runs: How many kernels NumPy would call in its place.
        layers: How many of its ops multiply with constant weights.
        compute_ns: Gives how long those kernels would compute, without their dispatch.
    """
    # A symbolic time is worked out again for every new shape, so it is asked for only if need be.
    saved_dispatch_ns = kernel_runs * thresholds.DISPATCH_SAVING_NS
    is_model = thresholds.is_model(kernel_runs, layers)
    saves_little = not is_model and saved_dispatch_ns < thresholds.MIN_REGION_NS
    if saves_little and saved_dispatch_ns + compute_ns() < thresholds.MIN_REGION_NS:
        return TOO_SMALL
    callback_ns = [callback.ns for callback in commands.host_callbacks]
    if callback_ns and decide(
        _callbacks_outweigh_gain, saved_dispatch_ns, compute_ns(), *callback_ns
    ):
        heaviest = max(commands.host_callbacks, key=lambda callback: actual(callback.ns))
        return f"too much of the work around it has no native form: {heaviest.reason}"
    if commands.native_kernel_count <= 1 and saves_little:
        return TOO_SMALL  # The one native kernel does better as a single-kernel region.
    if any(x.size > thresholds.MAX_COPIED_FOR_UPDATE_BYTES for x in commands.copied_for_updates):
        return LARGE_SCATTER
    if any(loop.ns > thresholds.MAX_LOOP_NS for loop in commands.loops):
        return "its loop is too long for one plan"
    unearned_nodes = commands.scalar_expr_nodes - thresholds.FREE_EXPRESSION_NODES
    if (
        unearned_nodes > 0
        and compute_ns() < unearned_nodes * thresholds.WORK_NS_PER_EXPRESSION_NODE
    ):
        return "it has so many different expressions that compiling them would not pay"
    return None


def _callbacks_outweigh_gain(
    saved_dispatch_ns: float, compute_ns: float, *callback_ns: float
) -> bool:
    """Whether the kernels that the region hands back to NumPy cost it more than it gains."""
    heavy_ns = sum(ns for ns in callback_ns if ns > HEAVY_NS)
    loses_overlap = heavy_ns > compute_ns * thresholds.MAX_HEAVY_CALLBACK_SHARE
    is_mostly_numpy = (
        sum(callback_ns) > compute_ns * thresholds.MAX_CALLBACK_SHARE + saved_dispatch_ns
    )
    overhead_ns = len(callback_ns) * thresholds.HOST_CALLBACK_NS
    max_overhead_ns = (
        saved_dispatch_ns * thresholds.CALLBACK_OVERHEAD_SHARE_OF_SAVING
        + compute_ns * thresholds.CALLBACK_OVERHEAD_SHARE_OF_COMPUTE
    )
    return loses_overlap or is_mostly_numpy or overhead_ns > max_overhead_ns
