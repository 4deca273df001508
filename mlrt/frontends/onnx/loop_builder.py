"""Emits an `mlrt.while` loop, given a Python function that emits one iteration.

The body can use outer values freely: they are captured, and carried round the loop unchanged.
As in ONNX, a *scan output* is a value that each iteration gives and that the loop collects.
The loop's state is: the index, the carried values, a list per scan output, and the captures.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.onnx.narrow_floats import deferred_dtype, narrow_deferred, widen_deferred
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.static_info import constant_value, dtype
from mlrt.ir.control import INDEX
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import ListType, TensorType, Type


@attrs.frozen
class Iteration:
    """The results of one iteration of a loop."""

    carried: Sequence[Value]  # The next iteration's carried values.
    scan_outputs: Sequence[Value] = ()
    condition: Value | None = None  # Whether to go on. None leaves that to the trip count.


# Takes the node to emit into, the iteration's index and the carried values.
BodyBuilder: TypeAlias = Callable[[Node, Value, Sequence[Value]], Iteration]


@attrs.frozen
class ScanOutput:
    """One scan output, as collected over all the iterations of a loop."""

    items: Value  # A list with a tensor per iteration.
    # The shape of an item in the first iteration, in terms of the dimensions outside the loop.
    item_shape: Sequence[Dim] | None
    dtype: DType
    deferred_dtype: DType | None = None  # The model's dtype, if the items are kept in float32.

    def stack(self, node: Node, axis: int = 0, declared: Type | None = None) -> Value:
        """Stack the items along a new axis.

        After zero iterations the result is empty. A dimension that only an iteration could have
        given is then taken from `declared`, the type that the model states for an item, or is 0.
        """
        declared_shape = declared.shape if isinstance(declared, TensorType) else ()
        sizes = list(declared_shape if self.item_shape is None else self.item_shape)
        for index, size in enumerate(sizes):
            if self.item_shape is None or node.scope.dims_vector([size], node.location) is None:
                hint = declared_shape[index] if len(declared_shape) == len(sizes) else 0
                sizes[index] = hint if isinstance(hint, int) else 0
        sizes.insert(axis % (len(sizes) + 1), 0)
        zero = node.zero(self.dtype)
        empty = node.emit("np.full", zero, node.scope.dims_vector(sizes, node.location))
        stack = node.emit("mlrt.list_stack", self.items, empty, axis=axis)
        return stack if self.deferred_dtype is None else node.narrow(stack, self.deferred_dtype)


@attrs.frozen
class _Body:
    """A loop body whose ops have been emitted, but whose function is not finished."""

    node: Node
    index: Value
    params: list[Value]  # The carried values on entry.
    iteration: Iteration
    deferred: list[DType | None]  # For each carried value, its dtype if it is carried in float32.


def emit_loop(
    node: Node,
    build_body: BodyBuilder,
    initial: Sequence[Value],
    trip_count: Value | None,
    condition: Value | None = None,
    will_stack: bool = True,
) -> tuple[Sequence[Value], list[ScanOutput]]:
    """Emit a loop of at most `trip_count` iterations, which starts only if `condition` is true.

    Returns the final carried values and the scan outputs. Pass `will_stack=False` to use the
    scan outputs' lists directly: their items then keep the model's dtype.
    """
    body = _build_until_types_converge(node, build_body, initial)
    inner, scope, iteration = body.node, body.node.scope, body.iteration
    initial = widen_deferred(node, initial, body.deferred)

    # Append this iteration's scan outputs to their lists.
    items_deferred = [
        deferred_dtype([(inner, item)]) if will_stack else None for item in iteration.scan_outputs
    ]
    items = widen_deferred(inner, iteration.scan_outputs, items_deferred)
    item_types = [types.erase_dim_names(item.type) for item in items]
    lists = [scope.parameter(ListType(type)) for type in item_types]
    next_lists = [inner.emit("mlrt.list_append", *pair) for pair in zip(lists, items, strict=True)]

    # Finish the body, which returns the next state and whether to go on.
    next_index = inner.add(body.index, 1)
    go_on = scope.capture(_loop_condition(inner, next_index, trip_count, iteration.condition))
    captures = list(scope.captured)
    capture_params = list(map(scope.capture, captures))
    callee = scope.finish_private(
        "body",
        [body.index, *body.params, *lists, *capture_params],
        [next_index, *iteration.carried, *next_lists, *capture_params, go_on],
    )

    zero = node.constant(0)
    empty_lists = [node.emit("mlrt.list", element=type) for type in item_types]
    start = _loop_condition(node, zero, trip_count, condition)
    operands = [start, zero, *initial, *empty_lists, *captures]
    _, *results = node.scope.emit("mlrt.while", operands, {"body": callee}, node.location)
    finals, final_lists = results[: len(initial)], results[len(initial) :][: len(lists)]

    arguments = list(map(node.scope.capture, [*initial, *captures]))
    outer_dims = _bind_dims([*body.params, *capture_params], arguments)
    scan_outputs = [
        ScanOutput(final_list, _substitute_shape(item.type, outer_dims), dtype(item), deferred)
        for final_list, item, deferred in zip(final_lists, items, items_deferred, strict=True)
    ]
    return narrow_deferred(node, finals, body.deferred), scan_outputs


def _build_until_types_converge(
    node: Node, build_body: BodyBuilder, initial: Sequence[Value]
) -> _Body:
    """Build the body again and again, until the carried values keep the types of their parameters.

    A carried value may change shape, so its type is generalised to cover what the body returns.
    The body is also rebuilt when a narrow float turns out to be better carried in float32.
    """
    param_types = [types.erase_dim_names(x.type) for x in initial]
    deferred: list[DType | None] = [None] * len(initial)
    while True:
        inner = node.in_new_scope(types.erase_dim_names)
        index, *params = map(inner.scope.parameter, [INDEX, *param_types])
        iteration = build_body(inner, index, narrow_deferred(inner, params, deferred))
        carried = list(map(inner.scope.capture, iteration.carried))
        scan_outputs = list(map(inner.scope.capture, iteration.scan_outputs))
        new_deferred = [
            deferred_dtype([(node, first), (inner, x)]) if element is None else element
            for element, first, x in zip(deferred, initial, carried, strict=True)
        ]
        if any(old is not new for old, new in zip(deferred, new_deferred, strict=True)):
            deferred = new_deferred
            param_types = [
                types.erase_dim_names(x.type) for x in widen_deferred(node, initial, deferred)
            ]
            continue
        carried = widen_deferred(inner, carried, deferred)
        joined_types = [
            types.erase_dim_names(types.join(type, x.type))
            for type, x in zip(param_types, carried, strict=True)
        ]
        if joined_types == param_types:
            iteration = Iteration(carried, scan_outputs, iteration.condition)
            return _Body(inner, index, params, iteration, deferred)
        param_types = joined_types


def _loop_condition(
    node: Node, index: Value, trip_count: Value | None, condition: Value | None
) -> Value:
    """Whether to run iteration `index`: `index < trip_count and condition`, each if present."""
    if trip_count is None:
        return node.constant(True, dtypes.BOOL) if condition is None else node.to_scalar(condition)
    in_range = node.emit("np.less", index, trip_count)
    if condition is None or constant_value(condition):
        return in_range
    return node.emit("np.logical_and", in_range, node.to_scalar(condition))


def _bind_dims(params: Sequence[Value], arguments: Sequence[Any]) -> dict[str, Dim]:
    """Map each symbolic dimension of the body's parameters to that dimension of the argument."""
    return {
        inside.name: outside
        for param, argument in zip(params, arguments, strict=True)
        if isinstance(param.type, TensorType)
        for inside, outside in zip(param.type.shape, argument.type.shape, strict=True)
        if isinstance(inside, Sym) and inside.name
    }


def _substitute_shape(type: Type, bindings: dict[str, Dim]) -> list[Dim] | None:
    if not isinstance(type, TensorType):
        return None
    return [dims.substitute(size, bindings) for size in type.shape]
