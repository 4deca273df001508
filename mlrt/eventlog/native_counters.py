"""What a profile logs of a tape, and the kernels' times that follow from that.

The tape itself counts each wave's time, and each call's on whichever threads ran it. The calls of
a wave take turns tile by tile, so each is shown as one stretch, with its share of the wave.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from mlrt.ir.op_ids import OpId


@attrs.frozen(eq=False)
class Ledger:
    sites: Sequence[tuple[OpId, int]]  # For each origin of calls, with its runs.
    entries: Mapping[str, int]  # How often each function is entered.
    origins: Sequence[int]  # For each counter: the origin of a call, or -1 for a wave.


@attrs.frozen(eq=False)
class Played:
    """The event for one part of a tape. Its detail is the counters, of which it used some."""

    ledger: Ledger
    run: object  # The same for every part of one run.
    counters: range

    def stretches(self, start: int, end: int, times: Any) -> Iterator[tuple[int, int, int]]:
        """Each origin that had calls, with a start and an end."""
        waves: list[tuple[int, defaultdict[int, int]]] = []
        for counter in self.counters:
            # Where there is no clock to read, all get the same share.
            origin, taken = self.ledger.origins[counter], max(1, times[counter])
            if origin < 0:
                waves.append((taken, defaultdict(int)))
            else:
                waves[-1][1][origin] += taken
        counted = sum(taken for taken, _ in waves)
        # What the tape did not count was spent in Python, unless it counted nothing.
        scale = (
            (end - start) / counted if counted == len(waves) else min(1, (end - start) / counted)
        )
        now = float(start)
        for taken, calls in waves:
            rate = scale * taken / sum(calls.values())
            for origin, share in calls.items():
                yield origin, round(now), round(now := now + share * rate)
