"""Turns the counters of a profiled native plan into times for the kernels that it came from.

A plan counts the wall time of each phase, and the CPU time of each command on whichever threads ran
it. The commands of a phase take turns tile by tile, so each kernel is shown as one interval, whose
length is its share of the phase.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt_ops.core.symbolic import defer, same


@attrs.frozen(eq=False)
class RegionOrigins:
    """Maps the counters of one native plan to ops. An *origin* is an index into `ops`."""

    ops: Sequence[Op]  # Each op that was lowered, repeated if it was unrolled or called twice.
    loop_trips: Mapping[int, int]  # For the origins inside a native loop.
    function_runs: Mapping[str, int]  # How often each function is entered.

    @staticmethod
    def of(origins: Sequence[tuple[Op, int]], function_runs: Mapping[str, int]) -> RegionOrigins:
        """Return the origins of a lowered region. They are symbolic if any count of runs is."""
        in_loops = {origin: runs for origin, (_, runs) in enumerate(origins) if not same(runs, 1)}
        ops = [op for op, _ in origins]
        return defer(RegionOrigins, ops, _as_dict(in_loops), _as_dict(function_runs))


def _as_dict(counts: Mapping[Any, int]) -> Mapping[Any, int]:
    """Return `counts` as one symbolic value, if any count is symbolic."""
    return defer(_zip_to_dict, list(counts), *counts.values())


def _zip_to_dict(keys: Sequence[Any], *values: int) -> dict[Any, int]:
    return dict(zip(keys, values, strict=True))


@attrs.frozen(eq=False)
class NativePartEnded:
    """The event for one part of a native plan. Its detail is the array of all the counters."""

    origins: RegionOrigins
    op_ids: Mapping[Op, OpId]
    run: object  # The same for every part of one run.
    counter_origins: Sequence[int]  # For each counter: the origin of a command, or -1 for a phase.
    counters: range  # The indices of the counters that this part used.
    # The trips of a conditional loop that ended in this part. Every origin but 0 is inside it.
    trips: int | None

    def intervals(self, start: int, end: int, times: Any) -> Iterator[tuple[int, int, int]]:
        """Yield (origin, start, end) for each kernel that had commands in this part."""
        phases: list[tuple[int, defaultdict[int, int]]] = []
        for counter in self.counters:
            # Where there is no clock to read, all get the same share.
            origin, counted = self.counter_origins[counter], max(1, times[counter])
            if origin < 0:
                phases.append((counted, defaultdict(int)))
            else:
                phases[-1][1][origin] += counted
        total = sum(wall for wall, _ in phases)
        # What the plan did not count was spent in Python, unless it counted nothing at all.
        scale = (end - start) / total if total == len(phases) else min(1, (end - start) / total)
        now = float(start)
        for wall, by_origin in phases:
            rate = scale * wall / sum(by_origin.values())
            for origin, share in by_origin.items():
                yield origin, round(now), round(now := now + share * rate)
