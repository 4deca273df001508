"""Judges which of a run's readings and context variables its program depends on."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from mlrt.ir.graph import Location
from mlrt.tracing.observation.flowgraph import FlowGraph
from mlrt.tracing.observation.observer import Observer, Site, Source
from mlrt.tracing.observation.taint import Search


class Frozen(NamedTuple):
    """A reading that reaches the program, which would keep its one value."""

    source: Source
    read: Location
    used: Location
    is_certain: bool
    codes: set[CodeType]  # The functions that it was followed through.


def frozen_readings(observer: Observer) -> Iterator[Frozen]:
    if not observer.readings:
        return
    graph = FlowGraph(observer)
    # The difference of two timestamps is a duration, which timers keep and compare freely.
    # One that does reach the program differs between two runs.
    clocks = [site for site, source in observer.readings.items() if source is Source.CLOCK]
    operands = Search(graph).follow(clocks, is_timestamp=True).subtracted
    durations = {place for place, depth in operands if (place, 1 - depth) in operands}
    for site, source in observer.readings.items():
        if source is Source.ENTROPY and _is_overwritten(graph, site, observer.unset[site]):
            continue
        search = Search(graph, durations).follow([site], source is Source.CLOCK)
        if search.sinks:
            used, is_certain = max(search.sinks, key=lambda sink: sink[1])
            places = graph.location(graph.position(site)), graph.location(used)
            yield Frozen(source, *places, is_certain, search.codes)


def _is_overwritten(graph: FlowGraph, entropy: Site, unset: set[str]) -> bool:
    """NumPy seeds some generators from the system, only to replace their state.

    `unset` has the local variables that were None at the call.
    """
    bytecode, at = graph.bytecode(entropy.code), graph.position(entropy).at
    callee, call = bytecode.callee(at), bytecode.instructions[at]
    if callee == "RandomState":
        seed = bytecode.instructions[at - 1 - bool(bytecode.keywords(at))]
        is_none = (seed.name, seed.argument) == ("LOAD_CONST", None) or (
            seed.name in ("LOAD_FAST", "LOAD_DEREF") and seed.argument in unset
        )
        return (call.name, call.argument) != ("CALL", 0) and not is_none
    return callee in ("jumped", None) or (callee == "Philox" and "key" in bytecode.keywords(at))


def context_variables(observer: Observer) -> list[contextvars.ContextVar[Any]]:
    """Those that the program may depend on. One that is only logged must cause no new trace."""
    if not observer.context_reads:
        return []
    graph = FlowGraph(observer)

    def matters(site: Site, is_direct: bool) -> bool:
        search = Search(graph).follow([site])
        if is_direct:
            return bool(search.sinks) or search.has_escaped
        # A library's decorator may read its own, and return what the user's function does.
        return bool(search.sinks) and graph.position(site) not in graph.op_positions

    reads = observer.context_reads.items()
    return [variable for variable, sites in reads if any(map(matters, sites, sites.values()))]
