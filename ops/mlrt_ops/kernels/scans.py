"""Running totals, and reductions by any binary ufunc."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, index_expr, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes, Kind, one_of
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.gradient_rule import VJPRule
from mlrt_ops.core.kernel import KERNELS, Example, KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result
from mlrt_ops.gradients import reduction as reduction_gradients
from mlrt_ops.gradients import scans as gradients
from mlrt_ops.kernels.reduction import reduced_shape

UFUNCS = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("maximum", "minimum", "fmax", "fmin", "logaddexp", "logaddexp2", "hypot", "gcd", "lcm"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("equal", "not_equal", "left_shift", "right_shift", "arctan2", "copysign", "float_power"),
)
_SMALL = np.arange(6, dtype=np.int16).reshape(2, 3)


def _scanned(x: Shape, axis: Shape, **attributes: Any) -> Shape:
    type_rules.normalize_axes([type_rules.single("axis", axis)], len(x))
    return x


def _steps(x: TensorType, given: Attributes, least: int) -> Work:
    """One step of the ufunc for each element, which takes at least so many flops."""
    own = KERNELS[f"np.{given.get('ufunc', 'add')}"].work([x], x, {})
    return Work(own.flops + x.size * least, own.bytes)


def _scan_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    along_rows = given["axis"] in ((-1,), (result.rank - 1,))
    return _steps(operands[0], given, 25 if along_rows else 70)


def _scan(
    name: str,
    run: Callable[..., Any],
    gradient: VJPRule,
    examples: Sequence[Example],
    **attributes: Kind,
) -> None:
    define(
        name,
        kind=KernelKind.SCAN,
        run=run,
        type_rule=tensor_rule(
            _scanned, lambda x, axis, **given: type_rules.probed(lambda x: run(x, (0,), **given), x)
        ),
        attributes={"axis": SIZES((0,)), **attributes},
        work=_scan_work,
        axis_map=axis_maps.along_axis,
        gradient=gradient,
        examples=examples,
    )


def _accumulate(x: Array, axis: Shape, ufunc: str) -> Any:
    return getattr(np, ufunc).accumulate(x, type_rules.single("axis", axis))


for _name, _ufunc in (("np.cumsum", "add"), ("np.cumprod", "multiply")):
    _scan(
        _name,
        lambda x, axis, ufunc=_ufunc: _accumulate(x, axis, ufunc),
        gradients.scan(_ufunc),
        [example((2, 3), axis=-1), example(_SMALL, np.int64(1))],
    )
_scan(
    "np.accumulate",
    _accumulate,
    gradients.ACCUMULATE,
    [example((2, 3), ufunc="maximum")],
    ufunc=one_of(*UFUNCS),
)


def _reduce_at(x: Array, starts: Array, axis: int, ufunc: str) -> Any:
    return getattr(np, ufunc).reduceat(x, index_expr.positions(starts), axis)


def _segments(x: Shape, starts: Shape, axis: int, ufunc: str) -> Shape:
    axis = type_rules.normalize_axis(axis, len(x))
    if len(starts) != 1:
        raise RuleError(f"the indices must have one dimension, got shape {list(starts)}")
    return (*x[:axis], *starts, *x[axis + 1 :])


define(
    "np.reduceat",
    kind=KernelKind.REDUCTION,
    run=_reduce_at,
    type_rule=tensor_rule(
        _segments,
        lambda x, starts, axis, ufunc: type_rules.probed(
            getattr(np, ufunc).reduce, type_rules.indexed(x, starts)
        ),
    ),
    arity=(2, 2),
    attributes={"axis": INT(0), "ufunc": one_of(*UFUNCS)},
    work=lambda operands, result, given: _steps(operands[0], given, 15),
    axis_map=axis_maps.along_axis,
    gradient=reduction_gradients.REDUCE_AT,
    examples=[example((5, 3), np.array([0, 3, 1])), example(_SMALL, np.array([1]), axis=1)],
)


def _reduce(x: Array, axis: Shape | None, keepdims: bool, ufunc: str) -> Any:
    return getattr(np, ufunc).reduce(x, axis, keepdims=keepdims)


define(
    "np.reduce",
    kind=KernelKind.REDUCTION,
    run=_reduce,
    type_rule=tensor_rule(
        reduced_shape,
        lambda x, ufunc, **_: type_rules.probed(getattr(np, ufunc).reduce, x),
    ),
    attributes={"axis": SIZES(None), "keepdims": BOOL(False), "ufunc": one_of(*UFUNCS)},
    work=lambda operands, result, given: _steps(operands[0], given, 3),
    axis_map=axis_maps.reduction,
    gradient=reduction_gradients.REDUCE,
    examples=[example((2, 3), ufunc="fmax"), example(_SMALL, axis=0, ufunc="bitwise_xor")],
)


def _recurred_shape(factors: Shape, terms: Shape, axis: int) -> Shape:
    type_rules.normalize_axis(axis, len(terms))
    if len(factors) != len(terms) or any(map(dims.differ, factors, terms)):
        raise RuleError(f"needs operands of one shape, got {list(factors)} and {list(terms)}")
    return terms


def _recur(factors: Array, terms: Array, axis: int) -> Array:
    """Each round doubles how far back an element has looked."""
    _recurred_shape(factors.shape, terms.shape, axis)
    dtype = type_rules.promoted(factors.dtype, terms.dtype)
    result = dtypes.widened(terms.astype(dtype))
    a, total = factors.astype(result.dtype).swapaxes(0, axis), result.swapaxes(0, axis)
    reach = 1
    while reach < len(total):
        total[reach:] += a[reach:] * total[:-reach]
        a[reach:] = a[reach:] * a[:-reach]
        reach *= 2
    return result.astype(dtype, copy=False)


define(
    "mlrt.recur",  # y[t] = factors[t] * y[t - 1] + terms[t], where y[0] = terms[0].
    kind=KernelKind.SCAN,
    run=_recur,
    type_rule=tensor_rule(
        _recurred_shape, lambda *both, axis: type_rules.promoted(*type_rules.numeric(*both))
    ),
    arity=(2, 2),
    attributes={"axis": INT(0)},
    work=per_result(100),
    gradient=gradients.RECUR,
    examples=[example((5, 2), (5, 2)), example((2, 3), (2, 3), axis=-1)],
)
