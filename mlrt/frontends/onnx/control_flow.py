"""Branches and loops, from Python functions that build their bodies.

Bodies use outer values freely; those become arguments. A narrow float that was computed in float32
goes in and out in float32, so that it is not rounded on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.onnx.registry import Node, dtype, narrow_dtype
from mlrt.frontends.onnx.scope import Mismatch, Scope, known
from mlrt.ir.control import INDEX
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import ListType, RuleError, TensorType, Type

Branch: TypeAlias = Callable[[Node], Sequence[Value]]


def _inside(node: Node, rename: Callable[[Type], Type] = types.public) -> Node:
    return attrs.evolve(node, scope=Scope(node.scope.functions, node.location, rename))


def _rounded_dtype(sources: Sequence[tuple[Node, Value]]) -> DType | None:
    """The narrow type of a value with these sources, if it is to be passed on in float32.

    One that has a twin, such as a cache of keys, is large and mostly narrow already.
    """
    kinds = {narrow_dtype(x) if types.is_tensor(x.type) else None for _, x in sources}
    computed = any(x in node.scope.functions.unrounded for node, x in sources)
    mixed = any(x in node.scope.twins for node, x in sources)
    return kinds.pop() if len(kinds) == 1 and computed and not mixed else None


def _widened(node: Node, values: Sequence[Value], kinds: Sequence[DType | None]) -> list[Value]:
    pairs = zip(values, kinds, strict=True)
    return [node.scope.local(x if kind is None else node.widened(x)) for x, kind in pairs]


def _narrowed(node: Node, values: Sequence[Value], kinds: Sequence[DType | None]) -> list[Value]:
    pairs = zip(values, kinds, strict=True)
    return [x if kind is None else node.narrowed(x, kind) for x, kind in pairs]


def choose(node: Node, selector: Value, branches: Sequence[Branch]) -> Sequence[Value]:
    """The results of one branch. A boolean selects the second when it is true.

    A branch that does not fit the types at hand is an error only in a run that takes it.
    """
    selector = node.scalar(selector)
    if (index := known(selector)) is not None and 0 <= int(index) < len(branches):
        return branches[int(index)](node)
    built: dict[int, tuple[Node, list[Value]]] = {}
    failed: dict[int, Mismatch] = {}
    for number, branch in enumerate(branches):
        inner = _inside(node)
        try:
            built[number] = inner, list(map(inner.scope.local, branch(inner)))
        except Mismatch as error:
            failed[number] = error
        except RuleError as error:
            failed[number] = Mismatch(str(node.location.error(str(error))))
    if not built:
        raise failed[len(branches) // 2]
    for number, failure in failed.items():
        node.require(node.emit("np.not_equal", selector, number), str(failure))
    if len({len(results) for _, results in built.values()}) > 1:
        raise RuleError("its branches give different numbers of results")
    sources = ([(inner, x) for x in results] for inner, results in built.values())
    kinds = list(map(_rounded_dtype, zip(*sources, strict=True)))
    shared = list(dict.fromkeys(x for inner, _ in built.values() for x in inner.scope.captured))
    callees = {
        number: inner.scope.finish(
            "branch", list(map(inner.scope.local, shared)), _widened(inner, results, kinds)
        )
        for number, (inner, results) in built.items()
    }
    first = next(iter(callees.values()))
    if len(callees) == 1:
        results = node.scope.emit("mlrt.call", shared, {"callee": first}, node.location)
    elif dtype(selector) == dtypes.BOOL:
        both = {"then": callees[1], "else": callees[0]}
        results = node.scope.emit("mlrt.cond", [selector, *shared], both, node.location)
    else:
        table = {"branches": [callees.get(number, first) for number in range(len(branches))]}
        results = node.scope.emit("mlrt.case", [selector, *shared], table, node.location)
    return _narrowed(node, results, kinds)


@attrs.frozen
class Trip:
    """What one trip round a loop gives."""

    carried: Sequence[Value]
    rows: Sequence[Value] = ()  # Each is collected over all trips.
    again: Value | None = None


@attrs.frozen
class Rows:
    """What a loop collected."""

    items: Value
    shape: Sequence[Dim] | None  # Of one item on the first trip, in the sizes outside the loop.
    dtype: DType
    narrow: DType | None = None  # The rows' type in the model, if they were collected in float32.

    def stacked(self, node: Node, axis: int = 0, declared: Type | None = None) -> Value:
        """After no trips, a size that only a trip could have told is as `declared`, or else 0."""
        stated = declared.shape if isinstance(declared, TensorType) else ()
        sizes = list(stated if self.shape is None else self.shape)
        for index, size in enumerate(sizes):
            if self.shape is None or node.scope.sizes([size], node.location) is None:
                hint = stated[index] if len(stated) == len(sizes) else 0
                sizes[index] = hint if isinstance(hint, int) else 0
        sizes.insert(axis % (len(sizes) + 1), 0)
        empty = node.emit("np.full", node.zero(self.dtype), node.scope.sizes(sizes, node.location))
        stack = node.emit("mlrt.list_stack", self.items, empty, axis=axis)
        return stack if self.narrow is None else node.narrowed(stack, self.narrow)


def repeat(
    node: Node,
    body: Callable[[Node, Value, Sequence[Value]], Trip],
    initial: Sequence[Value],
    count: Value | None,
    condition: Value | None = None,
    stacks: bool = True,
) -> tuple[Sequence[Value], list[Rows]]:
    """Loop over `body(node, index, carried)`, at most `count` times, if `condition` holds.

    `stacks` says that the caller will stack the rows, and not use their lists as they are.
    """
    # A carried value may change shape, so its type widens until the body keeps within it.
    declared = [types.anonymous(x.type) for x in initial]
    kinds: list[DType | None] = [None] * len(initial)
    while True:
        inner = _inside(node, types.anonymous)
        scope = inner.scope
        index, *carried = map(scope.parameter, [INDEX, *declared])
        trip = body(inner, index, _narrowed(inner, carried, kinds))
        updated, rows = (list(map(scope.local, part)) for part in (trip.carried, trip.rows))
        found = [
            _rounded_dtype([(node, first), (inner, x)]) if kind is None else kind
            for kind, first, x in zip(kinds, initial, updated, strict=True)
        ]
        if any(kind is not new for kind, new in zip(kinds, found, strict=True)):
            kinds = found
            declared = [types.anonymous(x.type) for x in _widened(node, initial, kinds)]
            continue
        updated = _widened(inner, updated, kinds)
        wider = [
            types.anonymous(types.either(type, x.type))
            for type, x in zip(declared, updated, strict=True)
        ]
        if wider == declared:
            break
        declared = wider
    initial = _widened(node, initial, kinds)
    row_kinds = [_rounded_dtype([(inner, row)]) if stacks else None for row in rows]
    rows = _widened(inner, rows, row_kinds)
    elements = [types.anonymous(row.type) for row in rows]
    lists = [scope.parameter(ListType(element)) for element in elements]
    longer = [inner.emit("mlrt.list_append", *pair) for pair in zip(lists, rows, strict=True)]
    following = inner.add(index, 1)
    again = scope.local(_goes_on(inner, following, count, trip.again))
    outer = list(scope.captured)
    fixed = list(map(scope.local, outer))
    callee = scope.finish(
        "body", [index, *carried, *lists, *fixed], [following, *updated, *longer, *fixed, again]
    )
    zero = node.constant(0)
    empty = [node.emit("mlrt.list", element=element) for element in elements]
    operands = [_goes_on(node, zero, count, condition), zero, *initial, *empty, *outer]
    results = node.scope.emit("mlrt.while", operands, {"body": callee}, node.location)[1:]
    sizes = _sizes_outside([*carried, *fixed], map(node.scope.local, [*initial, *outer]))
    collected = [
        Rows(items, _renamed(row.type, sizes), dtype(row), kind)
        for items, row, kind in zip(results[len(initial) :], rows, row_kinds, strict=False)
    ]
    return _narrowed(node, results[: len(initial)], kinds), collected


def _goes_on(node: Node, index: Value, count: Value | None, condition: Value | None) -> Value:
    if count is None:
        return node.constant(True, dtypes.BOOL) if condition is None else node.scalar(condition)
    within = node.emit("np.less", index, count)
    if condition is None or (known(condition) is not None and known(condition)):
        return within
    return node.emit("np.logical_and", within, node.scalar(condition))


def _sizes_outside(params: Sequence[Value], arguments: Any) -> dict[str, Dim]:
    return {
        inside.name: outside
        for param, argument in zip(params, arguments, strict=True)
        if isinstance(param.type, TensorType)
        for inside, outside in zip(param.type.shape, argument.type.shape, strict=True)
        if isinstance(inside, Sym) and inside.name
    }


def _renamed(type: Type, sizes: dict[str, Dim]) -> list[Dim] | None:
    if not isinstance(type, TensorType):
        return None
    return [dims.substitute(size, sizes) for size in type.shape]
