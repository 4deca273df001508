"""Turns the counters of a profiled native plan into times for the kernels that it came from.

A plan counts the wall time of each phase, and the CPU time of each command on whichever threads ran
it. The commands of a phase take turns tile by tile, so each kernel is shown as one interval, whose
length is its share of the phase.
"""

from __future__ import annotations

from collections import Counter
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


@attrs.define(eq=False)
class NativeRun:
    """Maps the profiling counters of one run of a native plan to the ops that they time.

    A batch's lockstep plan comes from no ops, so for it only `counter_origins` is set.
    """

    counter_origins: Sequence[int]  # For each counter: the origin of a command, or -1 for a phase.
    origins: RegionOrigins | None = None
    op_ids: Mapping[Op, OpId] = attrs.Factory(dict)
    region: object = None

    def op_id(self, origin: int) -> OpId:
        """Return the op of an origin. In a lockstep plan that is a step, whose index it is."""
        if self.origins is None:
            return OpId("", origin, "shared pass", "", "other")
        return self.op_ids[self.origins.ops[origin]]

    def phases(self, counters: range, times: Any) -> list[tuple[int, Counter[int]]]:
        """Return the wall time of each phase among `counters`, with its time by origin."""
        phases: list[tuple[int, Counter[int]]] = []
        for counter in counters:
            # Where there is no clock to read, all get the same share.
            origin, counted = self.counter_origins[counter], max(1, times[counter])
            if origin < 0:
                phases.append((counted, Counter()))
            else:
                phases[-1][1][origin] += counted
        return phases


@attrs.define(eq=False)
class NativePartEnded:
    """The event for one part of a native plan. Its detail is the array of all the counters."""

    run: NativeRun
    counters: range  # The indices of the counters that this part used.
    # The trips of a conditional loop that ended in this part. Every origin but 0 is inside it.
    trips: int | None
    is_callback: bool

    def shares(self, ns: int, times: Any) -> Iterator[tuple[int, int]]:
        """Yield (origin, nanoseconds) for each kernel in each phase of a part that ran for `ns`."""
        phases = self.run.phases(self.counters, times)
        total = sum(wall for wall, _ in phases)
        # What the plan did not count was spent in Python, unless it counted nothing at all.
        scale = ns / total if total == len(phases) else min(1, ns / total)
        for wall, by_origin in phases:
            rate = scale * wall / by_origin.total()
            for origin, share in by_origin.items():
                yield origin, int(share * rate)


@attrs.define(eq=False)
class PassOffered:
    """The event for a part of a plan that may go on to run in lockstep with other calls' plans.

    Its detail is an array of counters, in which the lockstep run counts this call's own stages.
    """

    run: NativeRun
    counters: range
    products: Sequence[int]  # The counter of each shared product.

    def steps(self, times: Any) -> list[Counter[int]]:
        """Return the origins in each step of the lockstep plan, with their shares of its time.

        Stages and products alternate. A stage that is empty only copies rows for a product.
        """
        steps: list[Counter[int]] = [Counter()]
        products = set(self.products)
        for counter in self.counters:
            origin = self.run.counter_origins[counter]
            if counter in products:
                steps[-1] = steps[-1] or Counter({origin: 1})
                steps += Counter({origin: 1}), Counter()
            elif origin >= 0:
                steps[-1][origin] += max(1, times[counter])
        steps[-1] = steps[-1] or steps[-2]
        return steps
