"""The state of a built-in kernel's result, from those of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.batching.batch_axis import places
from mlrt.batching.batch_axis.axes import Use, rule_of
from mlrt.batching.batch_axis.states import (
    BATCH,
    EMPTY,
    EVERY,
    PLACES,
    SAME,
    SIZES,
    Mixes,
    Numbers,
    Rows,
    State,
    counts_rows,
    per_row,
)
from mlrt.ir.graph import Op
from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

_RESHAPES = ("np.reshape", "np.expand_dims", "np.squeeze")
_SPREADS = ("np.broadcast_to", "nn.expand", "np.full", "np.tile")
# The attribute that may hold the number of rows, as the size of the result's batch axis.
_SIZED = {"np.tile": "reps", "nn.slice": "ends", "nn.resize": "size", "nn.rescale": "size"}
_ITEMS = {"mlrt.list_append": 1, "mlrt.list_set": 2, "mlrt.list_insert": 2}

_ACROSS = "works across the rows of a batch"
_COUNTS = "uses the number of rows in the batch"
_UNKNOWN = "is not known to keep the rows of a batch apart"
_UNRANKED = "has a tensor whose number of dimensions is not known"


def state_of(op: Op, kernel: Kernel, states: Sequence[State]) -> State:
    """Raises `Mixes`. No operand is `Mixed`."""
    name, result = kernel.name, op.results[0].type
    if name == "nn.extent" and isinstance(states[0], Rows):
        raise Mixes("finds one range for a whole batch, as dynamic quantization does")
    if name == "nn.random":
        raise Mixes("draws numbers for a whole batch")
    if name == "mlrt.list" and not states:
        return EMPTY
    if all(state in (SAME, EMPTY) for state in states):
        return SAME
    if name in ("mlrt.assert", "mlrt.ensure"):
        # If a batch fails, each of its requests runs again alone.
        if not (isinstance(states[-1], Rows) or states[-1] in (SAME, EVERY)):
            raise Mixes(_COUNTS)
        return states[0] if name == "mlrt.ensure" else SAME
    if name.startswith("mlrt.list"):
        return _of_list(op, states)
    if not isinstance(result, TensorType):
        raise Mixes(_UNRANKED)
    if result.values is not None and UNKNOWN not in result.values:
        return SIZES if any(map(counts_rows, result.values or ())) else SAME
    if places.counted(op) == BATCH:
        return Numbers(Rows(0))
    data, given = kernel.resolve(op.operand_types, op.attributes)
    tensors = [x for x in data if isinstance(x, TensorType)]
    if len(tensors) < len(data):
        raise Mixes(_UNRANKED)
    if any(state not in (SAME, SIZES) for state in states[len(data) :]):
        raise Mixes("takes its sizes from the rows' values")
    states = states[: len(data)]
    for key, sizes in given.items():
        counted = isinstance(sizes, tuple) and any(map(counts_rows, sizes))
        if counted and key != _SIZED.get(name, "shape"):
            raise Mixes(_COUNTS)
    if SIZES in states or EVERY in states:
        raise Mixes(_COUNTS if SIZES in states else _ACROSS)
    if name == "np.all" and isinstance(states[0], Rows) and not result.rank:
        return EVERY
    use = Use(tensors, given, result, [value.constant for value in op.operands], {})
    numbers = None
    if any(isinstance(state, Numbers) for state in states):
        numbers = places.derived(op, states)
        use = use if numbers else places.picking(name, use, states)
    rows = _of_tensors(name, use, [x.rows if isinstance(x, Numbers) else x for x in states])
    return attrs.evolve(numbers, rows=rows) if numbers else rows


def _of_tensors(name: str, use: Use, rows: Sequence[State]) -> Rows:
    tensors, given, result = use.operands, use.given, use.result
    if name in _SPREADS and rows[0] is SAME:
        found = _spread(tensors[0].shape, result.shape)
    elif name in _RESHAPES and isinstance(rows[0], Rows):
        found = _reshaped(tensors[0].shape, rows[0], result.shape)
    else:
        found = _routed(name, use, rows)
    if any(counts_rows(size) for at, size in enumerate(result.shape) if at != found.axis):
        raise Mixes(_COUNTS)
    for at, size in enumerate(given.get(_SIZED.get(name, "shape")) or ()):
        # Inference may have lost a size that carries the count to another axis.
        if counts_rows(size) and _target(name, given, at, result.rank) != found.axis:
            raise Mixes(_COUNTS)
    return found


def _target(name: str, given: dict[str, Any], at: int, rank: int) -> int:
    """The axis of the result that place `at` of a list of sizes is for."""
    if given.get("axes") is not None:
        return int(given["axes"][at] % rank)
    return at if name == "nn.slice" else rank - len(given[_SIZED.get(name, "shape")]) + at


def _spread(x: Shape, result: Shape) -> Rows:
    """Each row gets the same."""
    for axis, size in enumerate(result):
        if per_row(size) is not UNKNOWN and ((1,) * len(result) + x)[len(x) + axis] == 1:
            return Rows(axis)
    raise Mixes(_COUNTS)


def _over(a: Dim, b: Dim) -> Dim:
    return 1 if dims.same(a, b) else dims.exact_quotient(a, b)


def _reshaped(x: Shape, rows: Rows, result: Shape) -> Rows:
    """The rows stay apart if as much comes before them, or after them, as did."""
    before = dims.product(x[: rows.axis]) * rows.outer
    after = dims.product(x[rows.axis + 1 :]) * _over(per_row(x[rows.axis]), rows.outer)
    for axis, size in enumerate(result):
        outer = _over(before, dims.product(result[:axis]))
        if outer is UNKNOWN:
            outer = _over(per_row(size), _over(after, dims.product(result[axis + 1 :])))
        if _over(per_row(size), outer) is not UNKNOWN:
            return Rows(axis, outer)
    raise Mixes("gives a shape in which the rows cannot be told apart")


def _routed(name: str, use: Use, states: Sequence[State]) -> Rows:
    if (rule := rule_of(name)) is None:
        raise Mixes(_UNKNOWN)
    routes = rule(use)
    found: set[Rows] = set()
    for x, route, state in zip(use.operands, routes, states, strict=True):
        if isinstance(state, Rows):
            to = route[state.axis]
            if to is None or not dims.same(x.shape[state.axis], use.result.shape[to]):
                raise Mixes(_ACROSS)
            found.add(Rows(to, state.outer))
    if len(found) != 1:
        raise Mixes(_ACROSS if found else _COUNTS)
    (rows,) = found
    for x, route, state in zip(use.operands, routes, states, strict=True):
        own = state.axis if isinstance(state, Rows) else None
        if any(to == rows.axis and at != own and x.shape[at] != 1 for at, to in enumerate(route)):
            raise Mixes(PLACES)
    return rows


def _of_list(op: Op, states: Sequence[State]) -> State:
    """A list's type forgets sizes, so its items must have exactly one slice for each row."""
    name, (first, *others) = op.name, states
    if name == "mlrt.list_length":
        return SAME
    if name in _ITEMS:
        item = others.pop(_ITEMS[name] - 1)
        first = item if first in (EMPTY, item) else EMPTY
    elif name in ("mlrt.list", "mlrt.list_stack"):
        others = [x for x in others if x != first and name == "mlrt.list"]
        first = EMPTY if others else first
    if not isinstance(first, Rows) or any(state is not SAME for state in others):
        raise Mixes("does not keep the rows in one place")
    for x, state in zip(op.operand_types, states, strict=True):
        if isinstance(x, TensorType) and isinstance(state, Rows) and x.shape[state.axis] != BATCH:
            raise Mixes(_UNKNOWN)
    if name in ("mlrt.list", "mlrt.list_get", "mlrt.list_erase", *_ITEMS):
        return first
    if name == "mlrt.list_unstack" and first.axis:
        return Rows(first.axis - 1)
    result = op.results[0].type
    if name == "mlrt.list_stack" and isinstance(result, TensorType):
        return Rows(first.axis + (first.axis >= op.attributes.get("axis", 0) % result.rank))
    raise Mixes(_UNKNOWN)
