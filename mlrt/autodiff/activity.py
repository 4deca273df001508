"""Which values a derivative can flow between, through kernels, functions, futures and state."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from mlrt.autodiff.loop_lowering import lowered, unbatch
from mlrt.errors import TraceError, printable
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Trace
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.gradient_rule import NotDifferentiable, ZeroGradient
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, TENSOR, is_inexact


@attrs.frozen
class Written:
    """What has been put in a variable or a queue. It is followed only in order to refuse."""

    place: Cell | str


# A variable stands for all its reads. A future stands for its promise too.
Key: TypeAlias = Value | Cell | Written
Link: TypeAlias = tuple[Key, Sequence[Key]]  # An output, and the inputs that it depends on.
# An int is the position of a parameter, or of one of `outlets`.
End: TypeAlias = int | Cell | Written
Summary: TypeAlias = dict[End, set[End]]

LOOPS = (control.WHILE, control.MAP_FN)
CALLS = (control.CALL, control.COND, control.CASE, control.TRY, control.ASYNC)
_SENDS = (control.SET_PROMISE, control.PROMISE_FUTURE)
_HANDS_ON = (control.AWAIT, control.AWAIT_ALL, control.CAST)
_READS = (control.READ_VARIABLE, control.DEQUEUE, control.DEQUEUE_OR)
_WRITES = (*control.WRITES, control.ENQUEUE)
_DATALESS = (
    *(control.ALLOCATE, control.AWAIT_HANDLE, control.AWAIT_ALL_HANDLE, control.CLOSE_QUEUE),
    *(control.ALLOCATE_CONTROL, control.PROMISE_CONTROL),
    *(control.AWAIT_CONTROL, control.AWAIT_ALL_CONTROL),
)
_CHOOSERS = (control.COND, control.CASE, *LOOPS)
UNDEFINED = "none is defined; give it one with @mlrt.kernel(..., gradient=...)"


def carries(value: Value) -> bool:
    return is_inexact(value.type) or types.innermost(value.type) in (TENSOR, FUTURE)


def _can_disguise(value: Value) -> bool:
    dtype = types.dtype_of(types.innermost(value.type))
    return dtype is not None and not is_inexact(value.type) and dtype != dtypes.BOOL


def _disguise(op: Op) -> str | None:
    """Why the integers or text that this kernel makes of floats are no constants, if so."""
    assert isinstance(op.definition, Kernel)
    if isinstance(rule := op.definition.gradient, NotDifferentiable):
        return rule.reason
    if not op.definition.builtin:
        return UNDEFINED if rule is None else None
    is_text = any(types.dtype_of(value.type) == dtypes.STRING for value in op.results)
    return "it writes floats as text" if is_text else None


def no_gradient(op: Op, reason: str) -> TraceError:
    return TraceError(
        printable(
            f"{op.location}: {op.name} has no gradient: {reason}\n"
            "To treat its result as a constant, pass that through mlrt.stop_gradient."
        )
    )


def check_passes(op: Op, inputs: Iterable[Key]) -> None:
    """For a control op that calls nothing, whose result depends on a source by `inputs`."""
    places = [key.place for key in inputs if isinstance(key, Written)]
    if op.definition is control.UPDATE_VARIABLE:
        places.append(op.attributes["variable"])
    for place in places:
        what = str(place) if isinstance(place, Cell) else f"queue {types.quote(place)}"
        raise no_gradient(
            op, f"{what} has been written to, and gradients do not flow through state"
        )


def channel(promise: Value) -> Value:
    """Its future, if this function made the two; else the promise itself."""
    if promise.op is None:
        return promise
    made = promise.op.results
    return made[made.index(promise) + len(made) // 2]


def arguments(op: Op) -> Sequence[Value]:
    """What the op's functions take. The count of a map stands in for the index."""
    return op.operands[op.definition in _CHOOSERS and op.definition is not control.MAP_FN :]


def outlets(results: Sequence[Value], taken: Sequence[Value]) -> list[Value]:
    """Where values come out of a function or a call: its results, and then its promises."""
    return [*results, *(channel(value) for value in taken if value.type == PROMISE)]


def outlets_of(op: Op) -> list[Value]:
    return outlets(() if op.definition is control.ASYNC else op.results, arguments(op))


class Flows:
    """What is known of the functions of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._functions: dict[str, Function] = {}
        self._summaries: dict[str, Summary | None] = {}
        # The functions that give `Region.disguised` values, and the state that is given some.
        self.disguises: dict[str | Written, Op] = {}
        self._open: set[str] = set()

    def function(self, name: str) -> Function:
        if name not in self._functions:
            self._functions[name] = lowered(self.trace, self.trace.functions[name])
        return self._functions[name]

    @contextlib.contextmanager
    def inside(self, name: str, caller: Op) -> Iterator[None]:
        """While the derivative of this function is made."""
        if name in self._open:
            raise no_gradient(caller, f"@{name} calls itself; write it as a loop")
        self._open.add(name)
        try:
            yield
        finally:
            self._open.remove(name)

    def of_callees(self, op: Op) -> Summary:
        merged: Summary = {}
        for name in op.callees():
            for end, inputs in self._summary(name).items():
                merged.setdefault(end, set()).update(inputs)
        if op.definition is control.WHILE:  # It may make no trip, and its condition is no output.
            for index in range(len(op.results)):
                merged.setdefault(index, set()).add(index)
            merged.pop(len(op.results), None)
        if op.definition in LOOPS:
            _close(merged, carried=op.definition is control.WHILE)
        return merged

    def _summary(self, name: str) -> Summary:
        if name in self._summaries:
            known = self._summaries[name]
            return self._pessimistic(name) if known is None else known
        self._summaries[name] = None
        function = self.function(name)
        region = Region(self, function.ops)
        ends: list[End] = [*range(len(function.params)), *region.state()]
        keys = [function.params[end] if isinstance(end, int) else end for end in ends]
        marks = {key: 1 << bit for bit, key in enumerate(keys)}
        region.spread(marks)
        outputs: dict[End, Key] = {key: key for key in keys if isinstance(key, Written)}
        outputs.update(enumerate(outlets(function.returns, function.params)))
        for key in outputs.values():
            if isinstance(key, Value) and key in region.disguised:
                self.disguises[name] = region.disguised[key]
        summary = {
            end: {ends[bit] for bit in _bits(marks.get(key, 0))} for end, key in outputs.items()
        }
        self._summaries[name] = summary
        return summary

    def _pessimistic(self, name: str) -> Summary:
        """Of a function that calls itself: everything depends on everything."""
        function = self.trace.functions[name]
        count = len(outlets(function.returns, function.params))
        return {end: set(range(len(function.params))) for end in range(count)}


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _close(summary: Summary, carried: bool) -> None:
    """What one trip gives, the next takes."""
    for inputs in summary.values():
        pending = list(inputs)
        while pending:
            if carried or not isinstance(pending[-1], int):
                found = summary.get(pending.pop(), set()) - inputs
                inputs |= found
                pending += found
            else:
                pending.pop()


class Region:
    """A run of ops, with the links of each."""

    def __init__(self, flows: Flows, ops: Sequence[Op]) -> None:
        self._flows = flows
        unbatch(flows.trace, ops)
        # Floats in disguise, such as quantized integers or text, and the op that made them.
        self.disguised: dict[Value, Op] = {}
        self.links = {op: self._links(op) for op in ops}
        self.is_concurrent = any(op.definition in (control.ASYNC, control.ALLOCATE) for op in ops)

    def state(self) -> list[Cell | Written]:
        keys = (key for links in self.links.values() for out, ins in links for key in (out, *ins))
        return list({key: None for key in keys if not isinstance(key, Value)})

    def spread(self, marks: dict[Key, int]) -> dict[Op, set[Key]]:
        """Pass marks on from inputs to outputs. Gives each op's inputs that have some by then."""
        marked: dict[Op, set[Key]] = {}
        changed = True
        while changed:
            changed = False
            for op, links in self.links.items():
                if found := {key for _, inputs in links for key in inputs if marks.get(key)}:
                    marked[op] = found
                    for output, inputs in links:
                        old = marks.get(output, 0)
                        masks = (marks.get(key, 0) for key in inputs)
                        marks[output] = functools.reduce(operator.or_, masks, old)
                        # Streams do not run in the order in which they are written.
                        changed |= self.is_concurrent and marks[output] != old
        return marked

    def needed_for(self, targets: Iterable[Key]) -> set[Key]:
        needed, count = set(targets), -1
        while len(needed) != count:
            count = len(needed)
            for links in reversed(self.links.values()):
                needed.update(*(inputs for output, inputs in links if output in needed))
        return needed

    def refuse_disguised(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if isinstance(key, Value) and (origin := self.disguised.get(key)):
                raise no_gradient(origin, str(_disguise(origin)))

    def _links(self, op: Op) -> list[Link]:
        if isinstance(op.definition, Kernel):
            return self._kernel_links(op, op.definition)
        links = dict(self._control_links(op))
        taken = [value for value in op.operands if value in self.disguised]
        inner = next(filter(None, map(self._flows.disguises.get, op.callees())), None)
        origin = inner or (self.disguised[taken[0]] if taken else None)
        # Which of a function's results hold them is not followed.
        for output in outlets(op.results, op.operands) if origin else ():
            is_sent = output.type in (FUTURE, PROMISE) and (inner or not any(op.callees()))
            if origin and (is_sent or _can_disguise(output)):
                self.disguised[output] = origin
            if carries(output) or output in self.disguised:
                made_from = filter(carries, op.operands if inner else ())
                links[output] = [*links.get(output, ()), *taken, *made_from]
        return list(links.items())

    def _control_links(self, op: Op) -> list[Link]:
        definition = op.definition
        given = [value for value in op.operands if carries(value) or value in self.disguised]
        if definition in _SENDS:
            return [(channel(op.operands[0]), given)]
        if definition in _HANDS_ON:
            pairs = zip(op.results, op.operands, strict=True)
            return [(result, [operand]) for result, operand in pairs if carries(result)]
        if definition in (*_READS, *_WRITES):
            return self._state_links(op, given)
        if definition in (*CALLS, *LOOPS):
            return self._call_links(op)
        if definition in _DATALESS:
            return []
        raise no_gradient(op, "what flows through it is not known")

    def _state_links(self, op: Op, given: Sequence[Value]) -> list[Link]:
        place = op.attributes.get("variable", op.attributes.get("queue"))
        written, hidden = Written(place), self._flows.disguises
        hidden.update((written, self.disguised[x]) for x in given if x in self.disguised)
        if written in hidden:
            self.disguised.update((x, hidden[written]) for x in op.results if _can_disguise(x))
        inputs: list[Key] = [*given, written, *([place] if isinstance(place, Cell) else [])]
        outputs: list[Key] = [x for x in op.results if carries(x) or x in self.disguised]
        return [(key, inputs) for key in (*outputs, *[written] * (op.definition in _WRITES))]

    def _kernel_links(self, op: Op, kernel: Kernel) -> list[Link]:
        if isinstance(kernel.gradient, ZeroGradient) or not kernel.reads_data:
            return []
        given = [value for value in op.operands if carries(value) or value in self.disguised]
        origin = next((self.disguised[value] for value in given if value in self.disguised), None)
        origin = origin or (op if given and _disguise(op) else None)
        for value in op.results if origin else ():
            if origin and _can_disguise(value):
                self.disguised[value] = origin
        return [(x, given) for x in op.results if given and (carries(x) or x in self.disguised)]

    def _call_links(self, op: Op) -> list[Link]:
        if any(value.type == PROMISE for value in op.results):
            raise no_gradient(op, "its function returns a promise")
        taken, outputs = arguments(op), outlets_of(op)
        links: list[Link] = []
        for end, ends in self._flows.of_callees(op).items():
            inputs = [taken[each] if isinstance(each, int) else each for each in ends]
            inputs = [
                key
                for key in inputs
                if not isinstance(key, Value) or carries(key) or key in self.disguised
            ]
            output = outputs[end] if isinstance(end, int) and inputs else end
            if not isinstance(output, int) and (
                not isinstance(output, Value) or output.type == PROMISE or carries(output)
            ):
                links.append((output, inputs))
        return links

    def in_order(self) -> Iterable[Op]:
        """The ops as written, except that whatever sets a promise precedes what awaits it."""
        if not self.is_concurrent:
            return self.links
        makers = {out: op for op, links in self.links.items() for out, _ in links}
        makers = {key: op for key, op in makers.items() if isinstance(key, Value)}
        order: list[Op] = []
        seen: set[Op] = set()
        stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter(self.links))]
        while stack:
            if (op := next((op for op in stack[-1][1] if op not in seen), None)) is not None:
                seen.add(op)
                needs = [makers[k] for _, inputs in self.links[op] for k in inputs if k in makers]
                stack.append((op, iter(needs)))
            elif (finished := stack.pop()[0]) is not None:
                order.append(finished)
        return order
