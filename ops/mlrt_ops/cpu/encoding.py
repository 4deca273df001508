"""The 64-bit words of a tape, as `tape` writes them and `native.driver` reads them.

A wave is followed by its stages, and a stage by its calls. A call is followed by the sizes of its
axes of rows, its arrays, every array's stride along each axis, and then what its routine reads.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum

import numpy as np

WaveWord = IntEnum("WaveWord", "LENGTH PIECES SHARED COUNTER", start=0)
StageWord = IntEnum(
    "StageWord", "LENGTH PIECES TILES GRAIN PERIOD HEIGHT DOWN WIDTH ACROSS", start=0
)
CallWord = IntEnum("CallWord", "LENGTH ROUTINE COUNTER ARRAYS RANK COLUMNS MULTIPLE", start=0)
ArrayWord = IntEnum("ArrayWord", "SLOT OFFSET COLUMN TRIP", start=0)
SegmentWord = IntEnum("SegmentWord", "FIRST END FIRST_TRIP END_TRIP", start=0)

# What an array's offset counts from. The operands and the results follow the arena.
SCRATCH, ABSOLUTE, ARENA = -2, -1, 0
MAX_ARRAYS = 255
BOARD_WORDS = 256
SCRATCH_BYTES = 320 << 10  # Each thread's memory for the tiles that stay inside a stage.

# Where CPython keeps a tuple's length and items, and NumPy an array's data pointer.
LENGTH, ITEMS, DATA = object.__basicsize__, tuple.__basicsize__, object.__basicsize__


def objects_lie_as_expected() -> bool:
    probe = (np.empty(1),)

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    if (word(id(probe) + LENGTH), word(id(probe) + ITEMS)) != (1, id(probe[0])):
        return False
    return bool(word(id(probe[0]) + DATA) == probe[0].ctypes.data)
