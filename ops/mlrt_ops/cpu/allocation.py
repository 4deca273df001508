"""The allocation policies of native plans."""

from __future__ import annotations

import enum


class Allocation(enum.Enum):
    """Where a plan keeps its temporary buffers."""

    ARENA = enum.auto()  # In one block, allocated when the run starts. This is the fastest.
    # Each is allocated before its first write and freed after its last use, and no more is live
    # than if the kernels ran one by one. That is what a memory budget is planned for.
    PER_BUFFER = enum.auto()
