"""Measures what a piece of work allocates, for the tests that bound it."""

import tracemalloc
from typing import NamedTuple


class HeapUse(NamedTuple):
    held: int
    peak: int


def heap_use(work):
    """The bytes that `work()` allocates, once it has imported and compiled what it needs.

    These are the least of two runs. Now and then CPython grows a table of its own, which is 2 to
    8 MB for interned strings, and charges that to whichever code added the last entry.
    """
    work()
    runs = []
    for _ in range(2):
        tracemalloc.start()
        try:
            work()
            runs.append(tracemalloc.get_traced_memory())
        finally:
            tracemalloc.stop()
    return HeapUse(*map(min, zip(*runs, strict=True)))
