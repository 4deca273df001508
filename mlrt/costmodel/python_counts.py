"""Counts the Python work around a call and around a native plan, which `native_rates` prices.

It is most of the time of a small model, and grows with the model's inputs, outputs and variables.
"""

from __future__ import annotations

from mlrt.costmodel.step_features import RegionModel
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.cpu.native_plan import TINY_NS

COLD_BYTES = 1 << 22  # After this much other memory traffic, Python's code has left the caches.


def coldness(traffic: float) -> float:
    """Return how far `traffic` bytes push code out of the caches, from 0 to 1."""
    return min(1, traffic / COLD_BYTES)


def of_call(inputs: int, outputs: int, cold: float, takes_slot: bool) -> dict[str, float]:
    """Return what a call adds to one of one input and one output, that needs no worker slot."""
    return {
        "python.input": max(0, inputs - 1),
        "python.output": max(0, outputs - 1),
        "python.slot": takes_slot,
        "python.cold_call": cold,
    }


def of_copies(ports: int, copied: int) -> dict[str, float]:
    """Return what it takes to copy some outputs, after checking all the `ports` for aliases."""
    return {"python.alias_check": ports if copied else 0, "python.copy": copied}


def of_region(region: NativeRegion, model: RegionModel, cold: float) -> dict[str, float]:
    """Return what it takes to find a region's plan, launch it, and commit its writes."""
    lowered = model.lowered
    return {
        "python.region": 1,
        "python.arena": model.features.ns >= TINY_NS,
        "python.operand": len(region.inputs) + len(region.variables),
        "python.result": len(lowered.commands.results),
        "python.commit": bool(lowered.written),
        "python.variable": len(lowered.written),
        "python.callback": len(model.callbacks),
        "python.cold_region": cold,
    }
