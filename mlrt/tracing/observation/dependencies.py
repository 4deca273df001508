"""Decides which of a run's nondeterministic reads and context variables its program depends on."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from mlrt.ir.graph import Location
from mlrt.tracing.observation.flowgraph import FlowGraph, Position
from mlrt.tracing.observation.observer import CodeOffset, Observer, Source
from mlrt.tracing.observation.taint import TaintAnalysis


class FrozenRead(NamedTuple):
    """A nondeterministic read whose value reaches the program, which would keep it for ever."""

    source: Source
    read_at: Location
    used_at: Location
    is_certain: bool  # The analysis made no guess on the way.
    codes: set[CodeType]  # The functions that the value was followed through.


def frozen_reads(observer: Observer) -> Iterator[FrozenRead]:
    """The observed reads of the clock or of entropy that reach the program, or that may."""
    if not observer.nondeterministic_reads:
        return
    graph = FlowGraph(observer)
    durations = _duration_positions(graph, observer)
    for call, source in observer.nondeterministic_reads.items():
        if source is Source.ENTROPY and _is_overwritten(graph, call, observer.none_locals[call]):
            continue
        is_timestamp = source is Source.CLOCK
        analysis = TaintAnalysis(graph, durations).follow([call], is_timestamp)
        if analysis.sinks:
            sink = max(analysis.sinks, key=lambda sink: sink.is_certain)
            read_at, used_at = graph.location(graph.position(call)), graph.location(sink.position)
            yield FrozenRead(source, read_at, used_at, sink.is_certain, analysis.codes)


def _duration_positions(graph: FlowGraph, observer: Observer) -> set[Position]:
    """The instructions that subtract one timestamp from another.

    Timers keep and compare such durations freely, so they are not followed. One that does reach the
    program makes two runs differ, and is caught that way.
    """
    reads = observer.nondeterministic_reads.items()
    clock_calls = [call for call, source in reads if source is Source.CLOCK]
    operands = TaintAnalysis(graph).follow(clock_calls, is_timestamp=True).subtraction_operands
    return {position for position, depth in operands if (position, 1 - depth) in operands}


def _is_overwritten(graph: FlowGraph, entropy_call: CodeOffset, none_locals: set[str]) -> bool:
    """Whether this call is one in which NumPy seeds a generator, only to replace its state.

    `none_locals` has the local variables that were None at the call.
    """
    bytecode, pc = graph.bytecode(entropy_call.code), graph.position(entropy_call).pc
    callee, call = bytecode.callee(pc), bytecode.instructions[pc]
    if callee == "RandomState":  # It reads entropy even when it is given a seed.
        seed = bytecode.instructions[pc - 2 if bytecode.keywords(pc) else pc - 1]
        seed_is_none = (seed.name, seed.argument) == ("LOAD_CONST", None) or (
            seed.name in ("LOAD_FAST", "LOAD_DEREF") and seed.argument in none_locals
        )
        return (call.name, call.argument) != ("CALL", 0) and not seed_is_none
    return callee in ("jumped", None) or (callee == "Philox" and "key" in bytecode.keywords(pc))


def context_variables(observer: Observer) -> list[contextvars.ContextVar[Any]]:
    """The context variables that the program may depend on.

    A variable that is only logged is left out, so that a new value of it causes no new trace.
    """
    if not observer.context_reads:
        return []
    graph = FlowGraph(observer)

    def may_reach_program(call: CodeOffset, is_users_own_get: bool) -> bool:
        analysis = TaintAnalysis(graph).follow([call])
        if is_users_own_get:
            return bool(analysis.sinks) or analysis.has_escaped
        # A library's decorator may read a variable for itself, and return the user's result.
        return bool(analysis.sinks) and graph.position(call) not in graph.op_positions

    return [
        variable
        for variable, reads in observer.context_reads.items()
        if any(may_reach_program(*read) for read in reads.items())
    ]
