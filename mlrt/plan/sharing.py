"""Adapts a lowered region of a batched function, whose calls share their passes over weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlrt.plan import thresholds
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.lowering.errors import NotNative

if TYPE_CHECKING:
    from mlrt_ops.cpu.commands import CommandList


def prepare_for_sharing(region: NativeRegion, commands: CommandList) -> None:
    """Mark the products that calls can share. Raises `NotNative` if a loop would hide too many."""
    from mlrt_ops.cpu import shared_passes

    if shared_passes.heaviest_trip_bytes(commands) >= thresholds.MIN_SHARED_TRIP_BYTES:
        raise NotNative("calls can share the trips of its loop only if Python drives it")
    if region.allocation is Allocation.ARENA:
        shared_passes.mark_shared_products(commands)
