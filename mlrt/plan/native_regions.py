"""Runs a whole pure function as a tape, where that is quicker than kernel by kernel.

A tape says nothing of what went wrong. If it fails, the function's ordinary code runs from the
start, as a pure function may, and raises the error in its proper place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from mlrt.eventlog.native_counters import Ledger
from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op
from mlrt.ir.source_functions import SourceFunction
from mlrt.plan import fusion_groups
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.layout_cache import finish, remember
from mlrt_ops.core.threads import NEVER_CANCELLED, KernelCancelled
from mlrt_ops.core.types import TensorType
from mlrt_ops.cpu.failure import NativeFailure
from mlrt_ops.cpu.native_plan import Allocation, NativePlan
from mlrt_ops.cpu.single_kernel import is_available
from mlrt_ops.kernels.shapes import CONST
from mlrt_scheduler.policy import HEAVY_NS

if TYPE_CHECKING:
    from mlrt.ir.op_ids import OpId
    from mlrt.plan.listings import Listing
    from mlrt.plan.specialization import Drafter
    from mlrt_ops.lowering.views import View

LEAST_NS = 30_000  # A function that NumPy does sooner is left to it, and compiles nothing.
KERNEL_NS = 1_000  # What a tape saves on each kernel.
_PAUSE_NS = 8_000  # And what it loses on one that has no routine.
_FREE_NODES = 3_000  # Some 2 s of compiling. A function may have one more for each µs it computes.
_FEW_OPS, _MOST_OPS = 64, 20_000
_FOLLOWED = (control.CALL, control.COND, control.CASE, control.WHILE, control.CAST)


def candidates(
    functions: Sequence[Function], family_of: Mapping[str, SourceFunction]
) -> dict[str, int]:
    """The functions that may have tapes, with the number of ops in each and in its callees.

    `functions` has callees first.
    """
    sizes: dict[str, int] = {}
    reading: set[str] = set()  # A variable is an operand of a tape, so only its root may read one.
    for function in functions:
        family, callees = family_of[function.name], {n for op in function.ops for n in op.callees()}
        own = [
            op
            for op in function.ops
            if not family.is_compiler_op(op) and op.definition is not CONST
        ]
        reads = [op.definition is control.READ_VARIABLE for op in own]
        followed = all(
            read or op.definition in _FOLLOWED or (fusion_groups.builtin(op) and not op.fixed_cost)
            for op, read in zip(own, reads, strict=True)
        )
        inherited = {name for name in callees & reading if family_of[name].name != family.name}
        if followed and callees <= sizes.keys() and not inherited:
            sizes[function.name] = len(own) + sum(sizes[name] for name in callees)
            if any(reads) or callees & reading:
                reading.add(function.name)
    return {
        function.name: sizes[function.name]
        for function in functions
        if 1 < sizes.get(function.name, 0) <= _MOST_OPS and not function.signature.is_stream
        if function.returns
        if all(types.is_tensor(value.type) for value in (*function.params, *function.returns))
    }


def _grows(code: Listing) -> bool:
    """Whether a result is an operand made longer, like a decoder's cache.

    Then no layout comes twice, and a tape would take longer to make than it saves.
    """
    growing = {v for v in code.params if dims.static_size(getattr(v.type, "shape", ())) is None}
    return any(
        line.op.name == "np.concatenate" and line.results[0] in code.returns
        for line in code.lines
        if not growing.isdisjoint(line.operands) and len(set(line.operands) - growing) > 0
    )


@attrs.frozen(eq=False)
class Planned:
    tape: NativePlan
    passed: Sequence[tuple[int, int]]  # The positions of results that are operands, and theirs.
    ledger: Ledger | None


class Drafts:
    """Drafts the tapes of one module's functions."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.frugal = any(each.signature.scheduled for each in module.functions.values())
        self.listing: Callable[[str], Listing] = functools.cache(self._listing)

    def _listing(self, name: str) -> Listing:
        from mlrt.plan.listings import listing

        return listing(self._module, name)

    def cells(self, name: str) -> list[Any]:
        """The variables that the function reads, in any of its streams."""
        own = [self._module.functions[name]]
        for part in own:
            callees = (self._module.functions[n] for op in part.ops for n in op.callees())
            own += [
                callee for callee in callees if callee.signature.is_stream and callee not in own
            ]
        reads = (op for f in own for op in f.ops if op.definition is control.READ_VARIABLE)
        return list(dict.fromkeys(op.attributes["variable"] for op in reads))

    def draft(
        self,
        name: str,
        layouts: Sequence[Any],
        cells: Sequence[Any],
        cancel_flag: Any = NEVER_CANCELLED,
    ) -> tuple[Drafter, list[View | int]] | None:
        """`layouts` has each operand's dtype, shape and strides. None if no tape is worth it."""
        from mlrt.plan.specialization import draft_of
        from mlrt_ops.lowering import errors, views

        if _grows(self.listing(name)) or any(dtype.hasobject for dtype, _, _ in layouts):
            return None
        operands = [views.View.operand(slot, *layout) for slot, layout in enumerate(layouts)]
        try:
            drafter, results = draft_of(
                self._module, self.listing, name, operands, cells, cancel_flag
            )
        except errors.NotNative:
            return None
        commands = drafter.commands
        if self.frugal and commands.has_loop:
            return None  # A native loop cannot free its buffers, but its body's own tape does.
        hosted = [callback.ns for callback in commands.host_callbacks]
        dispatch_ns, compute_ns = drafter.kernels * KERNEL_NS, drafter.compute_ns
        # Streams overlap what a tape would do in turn, and a lone kernel knows its own best way.
        worth = (
            dispatch_ns + compute_ns >= LEAST_NS
            and (commands.native_kernel_count > 1 or dispatch_ns >= LEAST_NS)
            and sum(ns for ns in hosted if ns > HEAVY_NS) <= compute_ns / 8
            and sum(hosted) <= compute_ns / 2 + dispatch_ns
            and len(hosted) * _PAUSE_NS <= dispatch_ns / 2 + compute_ns / 4
            and commands.scalar_expr_nodes <= _FREE_NODES + compute_ns / 1000
        )
        return (drafter, results) if worth else None


class Taped:
    """One function's tapes. `work` is its picoseconds, if its parameters' types give that."""

    def __init__(
        self, drafts: Drafts, function: Function, ops: int, work: Dim, sites: Mapping[Op, OpId]
    ) -> None:
        self._drafts, self._function, self._ops, self._work = drafts, function, ops, work
        self._sites = sites
        self._cells = drafts.cells(function.name)
        self._plans: dict[object, Planned | None] = {}

    def _key(self, call: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
        return (call.threads.size, *[(x.dtype, x.shape, x.strides) for x in operands])

    def at_once(self, call: Any, *operands: Any) -> list[Any] | bool:
        """For a direct form: the results, or else whether to leave the call to the scheduler."""
        if self._cells:
            operands += tuple([cell.value for cell in self._cells])
        key = self._key(call, operands)
        planned = self._plans.get(key, _NEW)
        if planned is _NEW and self._is_slight(operands):
            planned = remember(self._plans, key, None)
        if planned is None:
            return False
        if planned is _NEW or planned.tape.ns >= HEAVY_NS:
            return True
        if planned.ledger is not None:
            return finish(self._play(call, planned, operands)) or True
        try:
            return _with_passed(planned.tape.run(call.threads, operands), planned, operands)
        except NativeFailure:
            return True

    def run(self, call: Any, *operands: Any) -> Generator[int, None, list[Any] | None]:
        """The results, or None if the ordinary code is to run."""
        if self._cells:
            operands += tuple([cell.value for cell in self._cells])
        key = self._key(call, operands)
        planned = self._plans.get(key, _NEW)
        if planned is _NEW:
            try:
                slight = self._is_slight(operands)
                planned = (
                    None if slight else (yield from self._plan(call.threads.cancel_flag, *key))
                )
            except KernelCancelled:
                return None
            remember(self._plans, key, planned)
        if planned is None:
            return None
        yield planned.tape.ns
        return (yield from self._play(call, planned, operands))

    def _is_slight(self, operands: Sequence[Any]) -> bool:
        sizes: dict[str, Dim] = {
            dim.name: size
            for value, x in zip(self._function.params, operands, strict=False)
            if isinstance(value.type, TensorType)
            for dim, size in zip(value.type.shape, x.shape, strict=True)
            if not isinstance(dim, int) and dim.name
        }
        return is_slight(self._ops, dims.substitute(self._work, sizes))

    def _plan(
        self, cancel_flag: Any, workers: int, *layouts: Any
    ) -> Generator[int, None, Planned | None]:
        from mlrt_ops.cpu.assembler import assemble

        if self._ops > _FEW_OPS:
            yield HEAVY_NS
        found = self._drafts.draft(self._function.name, layouts, self._cells, cancel_flag)
        if found is None:
            return None
        drafter, results = found
        yield HEAVY_NS  # It may have to compile.
        if not is_available():
            return None
        allocation = Allocation.PER_BUFFER if self._drafts.frugal else Allocation.ARENA
        tape = yield from assemble(drafter.commands, workers, allocation, cancel_flag)
        passed = [(at, x) for at, x in enumerate(results) if isinstance(x, int)]
        ledger = None
        if self._sites:
            sites = [(self._sites[op], runs) for op, runs in drafter.origins]
            ledger = Ledger(sites, drafter.entries, tape.counter_origins)
        return Planned(tape, passed, ledger)

    def _play(
        self, call: Any, planned: Planned, operands: Sequence[Any]
    ) -> Generator[int, None, list[Any] | None]:
        tape = planned.tape
        try:
            arrays = tape.allocate(call.threads, operands)
            advance = tape.advance
            if planned.ledger is not None:
                advance = call.trace.playing(
                    tape, planned.ledger, [arrays[0], *arrays[1 + len(operands) :]]
                )
            for part in tape.parts:
                advance(call.threads, part, arrays, None)
                if len(tape.parts) > 1:
                    yield 0
        except NativeFailure:
            return None
        return _with_passed(tape.collect_results(call.threads, arrays), planned, operands)


_NEW: Any = object()


def is_slight(ops: int, work: Dim) -> bool:
    return isinstance(work, int) and ops * KERNEL_NS + work // 1000 < LEAST_NS


def _with_passed(results: list[Any], planned: Planned, operands: Sequence[Any]) -> list[Any]:
    for at, position in planned.passed:
        results.insert(at, operands[position])
    return results
