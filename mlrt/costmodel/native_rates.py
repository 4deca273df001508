"""Prices native commands from calibrated *rates*: the nanoseconds that each counted event takes.

A command's arithmetic and its transfers overlap in part, so its time is a norm of the two. The time
to move a byte is interpolated between calibrated reuse distances, which spares knowing the caches.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlrt.costmodel.native_features import CommandFeatures

DISTANCE_BITS = (15, 19, 20, 20.5, 21, 22, 24, 25, 26, 27, 28)  # Any nearer, a byte is free.

# Where a fit starts, and what serves for an event that no probe had. By event, or "family.event".
_USUAL_RATES = {
    "multiply_add": 0.2,
    "broadcast": 0.03,
    "stall": 0.1,
    "weight_load": 0.03,
    "unpacked": 0.1,
    "nibbles": 0.2,
    "register_tile": 3,
    "store": 0.4,
    "masked_store": 0.3,
    "epilogue": 0.3,
    "run": 2,
    "row": 1,
    "call": 8,
    "reread": 0.003,
    "block": 0.3,
    "op": 0.2,
    "integer": 0.2,
    "comparison": 0.3,
    "division": 4,
    "integer_division": 2,
    "fixed_point": 2,
    "reduced": 1,
    "reduction": 5,
    "latency": 0.3,
    "input": 10,
    "output": 10,
    "byte": 0.02,
    "element": 0.2,
    "edge": 0.6,
    "estimate": 1,
    "gather.row": 5,
    "gather.element": 1,
    "driver.tile": 6,
    "driver.address": 1,
    "memory.new_page": 0.2,
    "transfers": 1,  # A factor on the time of a family's transfers.
    "overlap": 0.5,  # The norm's exponent, less 1.
    "parallel.compute": 1.05,  # Factors on a thread's share of a phase: of its time alone,
    "parallel.transfer": 0.1,  # and of the time of its transfers.
    "parallel.exchange": 0.02,  # For each byte of temporaries, which may be in another core.
    "parallel.barrier": 500,
    "parallel.wake": 5000,
    "python.input": 500,
    "python.output": 500,
    "python.alias_check": 500,
    "python.copy": 1500,
    "python.slot": 8000,
    "python.cold_call": 20000,
    "python.region": 2000,
    "python.arena": 1500,
    "python.operand": 300,
    "python.result": 300,
    "python.commit": 1500,
    "python.variable": 300,
    "python.callback": 8000,
    "python.cold_region": 10000,
    "loop.inline": 30000,
    "loop.inline_wake": 20000,
    "loop.scheduled": 60000,
    "loop.member": 30000,
    "loop.timer": 600000,
    "loop.warm_job": 30000,
    "loop.cold_job": 80000,
    "loop.warm_wake": 50000,
    "loop.cold_wake": 150000,
    "loop.warm_member_wake": 200000,
    "loop.cold_member_wake": 300000,
    "loop.warm_crowded": 200000,
    "loop.cold_crowded": 300000,
    "loop.warm_batch": 300000,
    "loop.cold_batch": 500000,
    "idle.bytes": 1,  # That others push through the caches in each nanosecond of a pause.
    "profile.clock": 30,
    "gemm.best": 0.2,  # For a multiply-add with all that surrounds it. It is only for reports.
    "calibration.clock": 30,
    "calibration.call": 2000,
}
_USUAL_RATE = 0.3
_USUAL_NS_PER_BYTE = (0.004, 0.01, 0.015, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08, 0.09, 0.1)
_TRANSFER_FACTORS = {"read": 1, "reload": 1, "write": 1, "strided": 3}


def usual_rate(name: str) -> float:
    family, _, event = name.partition(".")
    if family in _TRANSFER_FACTORS:
        return _USUAL_NS_PER_BYTE[DISTANCE_BITS.index(float(event))] * _TRANSFER_FACTORS[family]
    return _USUAL_RATES.get(name) or _USUAL_RATES.get(event, _USUAL_RATE)


def scaled(rates: Mapping[str, float], factor: float) -> dict[str, float]:
    """Return the rates of a core that computes `factor` times as slowly, with the same memory."""
    ratios = ("transfers", "overlap", "parallel.compute", "parallel.transfer", "timer", "bytes")
    return {
        name: rate
        if name.endswith(ratios) or name.startswith(tuple(_TRANSFER_FACTORS))
        else rate * factor
        for name, rate in rates.items()
    }


def transfer_counts(
    command: CommandFeatures, footprint: float, weight_readers: float = 1
) -> dict[str, float]:
    """Return the command's bytes, shared out among the nearest calibrated reuse distances.

    `footprint` is the distance for what was last touched in its plan's previous run.
    """
    counts: defaultdict[str, float] = defaultdict(float)
    for once, distance, kind, is_weights in command.transfers:
        size = once * weight_readers if is_weights else once
        bits = math.log2(max(1, footprint if distance is None else min(distance, footprint)))
        if size and (above := bisect.bisect(DISTANCE_BITS, bits)):
            lower = DISTANCE_BITS[above - 1]
            upper = DISTANCE_BITS[min(above, len(DISTANCE_BITS) - 1)]
            part = (bits - lower) / (upper - lower) if upper > lower else 0
            counts[f"{kind}.{lower}"] += size * (1 - part)
            counts[f"{kind}.{upper}"] += size * part
    return counts


def overlapped(compute_ns: Any, transfer_ns: Any, overlap: Any) -> Any:
    """Return the time of work that overlaps not at all if `overlap` is 0, and fully if large."""
    exponent = 1 + overlap
    return (compute_ns**exponent + transfer_ns**exponent) ** (1 / exponent)


class CommandTime(NamedTuple):
    """A command's nanoseconds on all its threads, and those that its transfers alone would take."""

    ns: float
    transfer_ns: float


def parallel_counts(command: CommandFeatures, total: CommandTime) -> dict[str, float]:
    """Return the counts that give the time of a command whose phase has helpers."""
    exchanged = sum(x.bytes for x in command.transfers if x.distance is not None)
    return {
        "parallel.compute": total.ns * command.share,
        "parallel.transfer": total.transfer_ns * command.share,
        "parallel.exchange": exchanged * command.share,
        "parallel.barrier": command.barriers,
    }


class NativeRates:
    """One machine's rates. With none at all, commands take what the back end estimates."""

    def __init__(self, rates: Mapping[str, float]) -> None:
        self._rates = dict(rates)

    def __getitem__(self, name: str) -> float:
        if name not in self._rates:
            if not self._rates:
                return 0
            self._rates[name] = usual_rate(name)
        return self._rates[name]

    def total(self, counts: Mapping[str, float]) -> float:
        return sum([self[name] * number for name, number in counts.items()])

    def alone(self, command: CommandFeatures, footprint: float) -> CommandTime:
        return self._time(command, footprint, weight_readers=1)

    def shared_out(self, command: CommandFeatures, footprint: float) -> CommandTime:
        """Return the work of all the threads that run the command, if none slowed another."""
        return self._time(command, footprint, command.weight_readers)

    def _time(
        self, command: CommandFeatures, footprint: float, weight_readers: float
    ) -> CommandTime:
        if not self._rates:
            return CommandTime(command.estimate_ns, 0)
        family, events = command.transfer_family, command.counts.events
        transfers = transfer_counts(command, footprint, weight_readers)
        transfer_ns = self.total(transfers) * self[f"{family}.transfers"]
        ns = overlapped(self.total(events), transfer_ns, self[f"{family}.overlap"])
        return CommandTime(ns, transfer_ns)

    def with_helpers(self, command: CommandFeatures, footprint: float) -> float:
        """Return the command's part of the time of a phase that has helpers."""
        total = self.shared_out(command, footprint)
        if not self._rates:
            return total.ns * command.share
        return self.total(parallel_counts(command, total))
