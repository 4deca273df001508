"""Finds the counters of a `while` loop, and its trip count as a formula in their first values.

A *counter* (an induction variable) is a carried integer to which every trip adds a constant. Unlike
`trip_counts`, which runs a loop's condition trip by trip, this works on symbolic sizes, and takes
no longer for a long loop.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.symbolic import minimum

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "np.add": operator.add,
    "np.subtract": operator.sub,
    "np.multiply": operator.mul,
    "np.negative": operator.neg,
}
# For each comparison of a and b, a number that is negative just where the comparison holds.
_DEFICITS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "np.less": lambda a, b: a - b,
    "np.less_equal": lambda a, b: a - b - 1,
    "np.greater": lambda a, b: b - a,
    "np.greater_equal": lambda a, b: b - a - 1,
}


class _Linear(NamedTuple):
    """An integer that is `first + slope * trip`."""

    first: Dim  # In terms of the first trip's parameters and their sizes.
    slope: int


class _Bound(NamedTuple):
    """A test that lets the loop go on while `deficit`, which grows, is negative."""

    deficit: _Linear
    # The arithmetic that leads to the test. The bound holds only if none of it wraps around.
    intermediates: Sequence[tuple[_Linear, DType]]


def _name_of(position: int) -> str:
    return f"#{position}"


@attrs.frozen
class Induction:
    """The counters of a loop's body, and the bounds that its condition puts on them.

    Attributes:
        steps: By position, what each trip adds to a carried integer. It is 0 for an invariant.
        is_counted: Whether the bounds are the whole condition.
    """

    steps: Mapping[int, int]
    is_counted: bool
    _bounds: Sequence[_Bound]
    _axes: Mapping[str, tuple[int, int]]  # For each named size: a parameter's position and an axis.

    @staticmethod
    def of(body: Function) -> Induction:
        """Analyse `body`, which has no streams."""
        values = _integer_values(body)
        steps = {}
        for position, (param, returned) in enumerate(zip(body.params, body.returns, strict=False)):
            step = values.get(returned, UNKNOWN) - values.get(param, UNKNOWN)
            if isinstance(step, int) and types.forget_values(returned.type) == param.type:
                steps[position] = step
        axes = {
            dim.name: (position, axis)
            for position, param in enumerate(body.params)
            for axis, dim in enumerate(types.shape_of(param.type))
            if isinstance(dim, Sym) and dim.name
        }
        slopes = {_name_of(position): step for position, step in steps.items()}
        slopes |= dict.fromkeys(axes, 0)  # A native loop keeps its shapes.
        bounds = [_bound(test, values, slopes) for test in _conjuncts(body.returns[-1])]
        return Induction(steps, None not in bounds, list(filter(None, bounds)), axes)

    @property
    def has_bounds(self) -> bool:
        return bool(self._bounds)

    @property
    def deciding_params(self) -> list[int]:
        """The positions of the carried integers that the bounds read."""
        integers = [bound.deficit for bound in self._bounds]
        integers += [x for bound in self._bounds for x, _ in bound.intermediates]
        names = {name for x in integers for name in getattr(x.first, "names", ())}
        return [position for position in self.steps if _name_of(position) in names]

    def trip_count(
        self, integers: Mapping[int, int], shapes: Mapping[int, Sequence[int]]
    ) -> int | None:
        """Return the trips that the bounds allow a loop that is entered, or None if a test wraps.

        By position, `integers` has the first values of `deciding_params`, and `shapes` has
        those of the carried tensors. Any may be symbolic.
        """
        sizes = {_name_of(position): value for position, value in integers.items()}
        sizes |= {name: shapes[position][axis] for name, (position, axis) in self._axes.items()}
        counts = []
        for (deficit, slope), _ in self._bounds:
            first: Any = dims.substitute(deficit, sizes)
            counts.append(1 if first > 0 else 1 + dims.ceil_div(-first, slope))
        trips: int = functools.reduce(minimum, counts)
        for (start, slope), dtype in (x for bound in self._bounds for x in bound.intermediates):
            first, (lowest, highest) = dims.substitute(start, sizes), dtypes.limits(dtype)
            if not all(lowest <= x <= highest for x in (first, first + slope * (trips - 1))):
                return None
        return trips


def _is_one_integer(value: Value) -> bool:
    type = value.type
    is_single = isinstance(type, types.TensorType) and dims.static_size(type.shape) == 1
    return is_single and types.dtype_of(type).kind in "iu"  # type: ignore[union-attr]


def _passes_through(op: Op) -> bool:
    """Whether `op` gives the one element of its first operand unchanged."""
    if op.definition is control.CAST:
        return True
    if not op.operands or dims.static_size(types.shape_of(op.operands[0].type)) != 1:
        return False
    kernel = builtin_kernel(op)
    if op.name == "np.astype":
        source, target = types.dtype_of(op.operands[0].type), op.attributes["dtype"]
        return source is not None and source.kind == target.kind == "i" and source <= target
    return kernel is not None and kernel.reshapes


def _inferred(integer: Value) -> Dim:
    """Return the element of a single integer, as far as its type tells."""
    elements: Sequence[Dim] = getattr(integer.type, "values", None) or [UNKNOWN]
    return elements[0]


def _integer_values(body: Function) -> dict[Value, Dim]:
    """Express the body's single integers as polynomials in its parameters and their sizes."""
    values: dict[Value, Dim] = {
        param: dims.symbol(_name_of(position))
        for position, param in enumerate(body.params)
        if _is_one_integer(param)
    }
    for op in body.ops:
        if len(op.results) != 1 or not _is_one_integer(result := op.results[0]):
            continue
        operands = [values.get(value, UNKNOWN) for value in op.operands]
        if (inferred := _inferred(result)) is not UNKNOWN:
            values[result] = inferred
        elif _passes_through(op):
            values[result] = operands[0]
        elif builtin_kernel(op) and op.name in _ARITHMETIC:
            values[result] = _ARITHMETIC[op.name](*operands)
    return values


def _conjuncts(condition: Value) -> list[Value]:
    """Return the tests whose logical and is `condition`."""
    pending, tests = [condition], []
    while pending:
        op = (value := pending.pop()).op
        if op is not None and _passes_through(op):
            pending.append(op.operands[0])
        elif op is not None and op.name in ("np.logical_and", "np.bitwise_and"):
            pending += op.operands
        else:
            tests.append(value)
    return tests


def _bound(test: Value, values: Mapping[Value, Dim], slopes: Mapping[str, int]) -> _Bound | None:
    """Return `test` as a bound, or None unless it compares counters in a way that ends the loop."""
    if test.op is None or test.op.name not in _DEFICITS:
        return None
    deficit = _DEFICITS[test.op.name](*(values.get(x, UNKNOWN) for x in test.op.operands))
    if (linear := _as_linear(deficit, slopes)) is None or linear.slope <= 0:
        return None
    intermediates = []
    for value in _arithmetic_behind(test.op.operands):
        if (intermediate := _as_linear(values[value], slopes)) is None:
            return None
        intermediates.append((intermediate, value.type.dtype))  # type: ignore[union-attr]
    return _Bound(linear, intermediates)


def _as_linear(value: Dim, slopes: Mapping[str, int]) -> _Linear | None:
    """Return `value` with what each trip adds to it, or None unless that is a constant."""
    if isinstance(value, int):
        return _Linear(value, 0)
    if value is UNKNOWN or not value.names <= slopes.keys():
        return None
    next_trip = {name: dims.symbol(name) + slopes[name] for name in value.names}
    slope = dims.substitute(value, next_trip) - value
    return _Linear(value, slope) if isinstance(slope, int) else None


def _arithmetic_behind(integers: Sequence[Value]) -> list[Value]:
    """Return the results of the arithmetic through which `_integer_values` followed `integers`."""
    pending = list(integers)
    results: dict[Value, None] = {}
    while pending:
        op = (value := pending.pop()).op
        if op is None or value in results or _inferred(value) is not UNKNOWN:
            continue
        if _passes_through(op):
            pending.append(op.operands[0])
        else:
            results[value] = None
            pending += op.operands
    return list(results)
