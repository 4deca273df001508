"""Where CPython and NumPy keep the fields that the driver reads straight from Python objects.

The driver is given the address of a tuple of arrays, which spares Python a loop over them.
"""

from __future__ import annotations

import ctypes

import numpy as np

# Offsets in bytes.
TUPLE_LENGTH = object.__basicsize__
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__  # In an array of NumPy's, and in one of ctypes.
BYTES_DATA = bytes.__basicsize__ - 1  # The basic size counts the final zero.


def is_as_expected() -> bool:
    """Checks the offsets on real objects."""
    probe = (np.empty(1),)

    def read(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    if (read(id(probe) + TUPLE_LENGTH), read(id(probe) + TUPLE_ITEMS)) != (1, id(probe[0])):
        return False
    words, text = (ctypes.c_uint64 * 1)(), bytes(range(8))
    addresses = [read(id(array) + ARRAY_DATA) for array in (probe[0], words)]
    if addresses != [probe[0].ctypes.data, ctypes.addressof(words)]:
        return False
    return ctypes.string_at(id(text) + BYTES_DATA, len(text)) == text
