"""The placement of buffers in an arena."""

import itertools
import random

import pytest

from mlrt_ops.cpu import arena
from mlrt_ops.lowering.views import Buffer


@pytest.mark.parametrize("unit", [1, 1 << 16], ids=["small", "large"])
def test_buffers_that_live_at_once_never_overlap_and_little_is_wasted(unit):
    rng = random.Random(0)
    for _ in range(20):
        starts = [rng.randrange(40) for _ in range(60)]
        live_ranges = {
            Buffer(rng.randint(1, 999) * unit): (start, start + rng.randrange(9))
            for start in starts
        }
        uses = [[b for b, life in live_ranges.items() if time in life] for time in range(50)]
        offsets, size = arena.place(uses)
        needed = 0
        for time in range(50):
            live = [b for b, (first, last) in live_ranges.items() if first <= time <= last]
            spans = sorted((offsets[b], offsets[b] + b.size) for b in live)
            assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (size, size)]))
            needed = max(needed, sum(b.size + arena.CACHE_LINE for b in live))
        assert size < (1.3 if unit > 1 else 1.6) * needed
