"""`mlrt.map`, which applies a function to each row of its operands, and stacks the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.option_checks import check_count
from mlrt.tracing import untraced
from mlrt.tracing.control_flow.branches import cond
from mlrt.tracing.control_flow.trees import (
    snapshot,
)
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.traced_list import TracedList, make_tracer
from mlrt.tracing.tracer import (
    Tracer,
    asarray,
    emit,
)
from mlrt.tracing.user_functions import check_functions, invoke_trip, lift
from mlrt.values import pytrees
from mlrt.values.call_sites import use_of_result
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.types import TensorType, Type


def map(function: Callable[..., Any], items: Any, /, *, limit: int = 32) -> Any:
    """Apply a function to each row of `items`, and stack the results.

    In a program the function is traced once, and rows run concurrently. They run one at a time, in
    order, if the function emits, writes to a variable or uses a resource.

    Args:
        function: A function of one row. Its result may nest.
        items: An array or a `TensorList`. Several of one length may be given in a tuple, list or
            dict, and `function` then gets one such container, with a row of each. To go over a
            Python list itself, use a `for` loop.
        limit: The most rows that a program runs at once.

    Returns:
        The function's result, with a new first axis on each array.

    Raises:
        InputError: `items` has no array, or `limit` is less than 1. Outside a trace, also if the
            lengths differ or are 0.
        TraceError: An item has no rows, the lengths differ, or the function changes a Python value
            of the code around it.

    Example:
        >>> row_maxima = mlrt.function(lambda x: mlrt.map(np.max, x))
        >>> row_maxima(np.array([[1, 2], [4, 3]])).tolist()
        [2, 4]
    """
    check_functions(function)
    limit = check_count("limit", limit, 1)
    columns, structure = pytrees.flatten(items)
    if not columns:
        raise InputError("mlrt.map needs an array or a TensorList to go over")
    if ACTIVE.get() is None:
        return untraced.run(use_of_result(), untraced.map_rows, function, columns, structure)
    outer = current()
    columns = [lift(column) for column in columns]
    count = _row_count(columns)
    scope = outer.inner()
    with scope.recording():
        index = Tracer(scope.builder.parameter(control.INDEX))
        row = pytrees.build(structure, iter([_row(column, index) for column in columns]))
        leaves, result_structure = pytrees.flatten(invoke_trip(function, row))
        leaves = [snapshot(lift(leaf)) for leaf in leaves]
        params = [index.value]
        returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    callee = scope.finish(function, [*params, *scope.captures.values()], returns)
    attributes = {"body": callee, "limit": 1 if outer.trace.has_ordered_effects(callee) else limit}
    lists = iter(outer.emit(control.MAP_FN, [asarray(count).value, *scope.captures], attributes))
    stacked = [
        _stack_rows(TracedList(next(lists)), leaf.type, count) if isinstance(leaf, Tracer) else leaf
        for leaf in leaves
    ]
    return pytrees.build(result_structure, iter(stacked))


def _row_count(columns: list[Any]) -> Any:
    """The common length of `columns`. Lengths that may differ are checked when the program runs."""
    for column in columns:
        if not isinstance(column, Tracer) or not (isinstance(column, TracedList) or column.ndim):
            raise trace_error(
                f"mlrt.map goes over arrays with rows, or TensorLists, not {column!r}"
            )
    lengths = [x.length() if isinstance(x, TracedList) else x.shape[0] for x in columns]
    count = next((length for length in lengths if isinstance(length, int)), lengths[0])
    for length in lengths:
        is_equal = length is count or length == count  # A tracer, if only the run can tell.
        if is_equal is False:
            raise trace_error(f"mlrt.map needs as many rows in each array, not {lengths}")
        if is_equal is not True:
            # This cast fails unless the difference is 0.
            gap = emit("np.broadcast_to", False, shape=[abs(length - count)])
            current().emit(control.CAST, [gap.value], {}, [TensorType(dtypes.BOOL, (0,))])
    return count


def _row(column: Tracer, index: Tracer) -> Tracer:
    """Emit row `index` of an array, as a read-only tracer, or item `index` of a list."""
    if isinstance(column, TracedList):
        return column[index]
    row = emit("np.take", column, index, axis=0)
    return make_tracer(row.value, "a row of mlrt.map" if row.ndim else "")


def _stack_rows(rows: TracedList, row_type: Type, count: Any) -> Tracer:
    """Stack `count` results of type `row_type`, keeping the sizes that the trace knows."""
    row_type = current().visible_type(row_type)
    if not isinstance(row_type, TensorType) or dims.UNKNOWN in row_type.shape:
        return rows.stack()
    shape = [count, *row_type.shape]
    if dims.static_size(row_type.shape) is not None:
        return emit("np.reshape", rows.stack(), shape=shape)
    # An empty list cannot say how large its rows would have been.
    empty = np.empty(0, row_type.dtype)
    result = cond(count > 0, rows.stack, lambda: emit("np.reshape", empty, shape=shape))
    return emit("np.reshape", result, shape=shape)
