"""The sizes of the host's data caches, which tiles are fitted to.

They only decide where loops are cut, and never the order of a sum, so no result depends on them.
Which commands are fused does not depend on them either, and so is the same on every machine.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

_SYSFS = Path("/sys/devices/system/cpu/cpu0/cache")
_UNITS = {"K": 1 << 10, "M": 1 << 20}


class CacheSizes(NamedTuple):
    """The bytes of a core's data caches."""

    l1: int
    l2: int

    @property
    def l1_budget(self) -> int:
        """What a tile may fill of the L1 cache."""
        return self.l1 * 3 // 4

    @property
    def l2_budget(self) -> int:
        """What one array of a tile may fill of the L2 cache, which also holds its weights."""
        return self.l2 // 4


REFERENCE = CacheSizes(32 << 10, 512 << 10)  # It also stands in for a host that does not tell.
# Virtual machines may report anything, and some cores share a large L2 cache.
_SMALLEST, _LARGEST = CacheSizes(16 << 10, 256 << 10), CacheSizes(64 << 10, 1280 << 10)


@functools.cache
def host() -> CacheSizes:
    return read(_SYSFS)


def read(folder: Path) -> CacheSizes:
    """The sizes in a folder of Linux's sysfs, with the reference's for any that it lacks."""
    sizes = dict(enumerate(REFERENCE, 1))
    for cache in folder.glob("index*"):
        try:
            level, kind, size = (
                (cache / name).read_text().strip() for name in ("level", "type", "size")
            )
            if kind != "Instruction":
                sizes[int(level)] = int(size[:-1]) * _UNITS[size[-1:]]
        except (OSError, ValueError, KeyError):
            continue
    return CacheSizes(*map(min, map(max, (sizes[1], sizes[2]), _SMALLEST), _LARGEST))
