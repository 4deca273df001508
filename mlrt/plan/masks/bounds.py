"""Bounds the values of a body, by interval arithmetic, without computing them.

A skipped term is zero only if its other factor is finite, and an additive mask excludes a score
only if it outweighs it. Plain intervals would grow with each layer. They stay small because a
value that is divided by its own norm is bounded whatever it was, and `_Norm` tracks that.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mlrt.ir.graph import Op, Value
from mlrt.plan.masks.axes import Axes
from mlrt.plan.masks.flat_code import (
    FlatCode,
    Part,
    attributes_of,
    concrete,
    data_operands,
    kernel_of,
    type_of,
)
from mlrt.plan.masks.prelude import constant_value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.host import mapped_pages

MAXIMA = ("np.max", "nn.reduce_max")
DIVISIONS = ("np.divide", "nn.divide")
_SLACK = 1.01  # For the rounding of a sum.
_BLOCK_ELEMENTS = 1 << 18
_finfo: Any = ml_dtypes.finfo


class _Norm(NamedTuple):
    """States that `abs(base) <= factor * value ** (1 / power)`, element by element."""

    base: Value
    power: float
    factor: float
    is_of_rows: bool = False  # Whether the same holds for the L2 norm along the last axis.


class Bound(NamedTuple):
    """What is known of a tensor's elements."""

    low: float
    high: float
    row_norm: float = math.inf  # Of the L2 norm along the last axis.
    column_norm: float = math.inf  # The same along the first axis, for a constant matrix.
    norm: _Norm | None = None

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


UNBOUNDED = Bound(-math.inf, math.inf)  # Its elements may be NaN too.


def _between(ends: Sequence[float]) -> Bound:
    return Bound(min(ends), max(ends)) if all(map(math.isfinite, ends)) else UNBOUNDED


def _symmetric(magnitude: float) -> Bound:
    return _between((-magnitude, magnitude))


def bound_of_input(x: Array) -> Bound:
    """Return a bound on `x` in powers of two, so that most calls have the same one."""
    if not x.size or x.dtype.kind == "c":
        return UNBOUNDED
    x = x[tuple(slice(None if stride else 1) for stride in x.strides)]  # Undoes a broadcast.
    exact = _between((float(x.min()), float(x.max())))
    if not exact.is_finite or exact.magnitude > 2.0**1000:
        return UNBOUNDED

    def rounded_up(end: float) -> float:
        if not end:
            return 0
        exponent = math.log2(abs(end))
        return 2.0 ** math.ceil(exponent) if end > 0 else -(2.0 ** math.floor(exponent))

    return Bound(-rounded_up(-exact.low), rounded_up(exact.high))


def _bound_of_constant(x: Array) -> Bound:
    """Read `x` in blocks, and let its pages go again if it is mapped from a file."""
    if not x.size or x.dtype.kind in "cOSUT":
        return UNBOUNDED
    matrix = x if x.ndim == 2 else x.reshape(-1, x.shape[-1] if x.ndim else 1)
    is_transposed = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    stored = matrix.T if is_transposed else matrix
    step = max(1, _BLOCK_ELEMENTS // stored.shape[1])
    ends: list[float] = []
    across, down = np.zeros(len(stored)), np.zeros(stored.shape[1])
    for start in range(0, len(stored), step):
        block = stored[start : start + step].astype(np.float64)
        mapped_pages.release(stored[start : start + step])
        ends += block.min(), block.max()
        block *= block
        across[start : start + step] = block.sum(1)
        down += block.sum(0)
    rows, columns = (down, across) if is_transposed else (across, down)
    bound = _between(list(map(float, ends)))
    column_norm = math.sqrt(columns.max()) if x.ndim == 2 else math.inf
    return bound._replace(row_norm=math.sqrt(rows.max()), column_norm=column_norm)


class BoundFinder:
    """Finds the bounds of a body's values. The first time, it reads every weight.

    `gated` holds the softmaxes, exponentials and maxima whose operands may have infinite masks.
    Their gates show that each row has a finite largest element.
    """

    def __init__(self, code: FlatCode, axes: Axes, gated: Collection[Op]) -> None:
        self._code, self._gated = code, gated
        self._constants: dict[Value, Bound] = {}
        self._terms = dict.fromkeys(code.body, dims.product(()))  # How many each op sums.
        for crossing in axes.crossings:
            if crossing.axes:
                self._terms[crossing.op] *= crossing.factor.size

    def find(self, prelude: Mapping[Value, Bound], sizes: Mapping[str, int]) -> dict[Value, Bound]:
        """Return bounds that hold for these sizes, and for smaller ones."""
        bounds = dict(prelude)
        for op, terms in self._terms.items():
            values = data_operands(op)
            for value in values:
                if self._code.parts[value] is Part.CONSTANT:
                    if value not in self._constants:
                        self._constants[value] = _bound_of_constant(constant_value(value))
                    bounds[value] = self._constants[value]
            operands = _Operands(
                op, [bounds[x] for x in values], concrete([terms], sizes)[0], sizes
            )
            bounds[op.results[0]] = _within_dtype(self._result(operands), op.results[0])
        return bounds

    def _result(self, x: _Operands) -> Bound:
        op, kernel = x.op, kernel_of(x.op)
        if op in self._gated and op.name not in MAXIMA:
            return Bound(0, 1)
        if not all(bound.is_finite for bound in x.bounds):
            return UNBOUNDED
        try:
            if rule := _RULES.get(op.name):
                return rule(x)
            if op.name in _INCREASING:
                return _increasing(x)
        except (ArithmeticError, ValueError):
            return UNBOUNDED
        if op.name in _RANGES:
            return Bound(*_RANGES[op.name])
        if kernel.kind is KernelKind.GATHER or kernel.copies_elements or op.name in _SELECTIONS:
            return _hull(x.bounds[:1])
        return UNBOUNDED


def _within_dtype(bound: Bound, value: Value) -> Bound:
    dtype = type_of(value).dtype
    if dtype.kind == "b":
        return Bound(0, 1)
    if dtype.kind in "iu":  # It may have wrapped around.
        return Bound(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    if not dtypes.is_float(dtype) or dtype.itemsize == 1:  # A byte rounds by more than the slack.
        return UNBOUNDED
    return bound if bound.is_finite and bound.magnitude <= float(_finfo(dtype).max) else UNBOUNDED


class _Operands(NamedTuple):
    """What a rule is given."""

    op: Op
    bounds: Sequence[Bound]
    terms: int  # How many the op sums for each element.
    sizes: Mapping[str, int]

    def row_norm(self, position: int) -> float:
        """Bound the L2 norm of an operand's rows, at the width of the result or a contraction."""
        bound, shape = self.bounds[position], type_of(self.op.operands[position]).shape
        width = (
            shape[-1:] if self.op.name == "np.matmul" else type_of(self.op.results[0]).shape[-1:]
        )
        by_elements = bound.magnitude * math.sqrt(math.prod(concrete(width, self.sizes)))
        return min(bound.row_norm, by_elements) if shape[-1:] == width else by_elements


def _hull(bounds: Sequence[Bound]) -> Bound:
    return _between([end for bound in bounds for end in bound[:2]])


def _corners(function: Callable[..., float], bounds: Sequence[Bound]) -> Bound:
    """Bound a function that is monotonic in each operand, whatever the others are."""
    return _between([function(*ends) for ends in itertools.product(*(x[:2] for x in bounds))])


def _increasing(x: _Operands) -> Bound:
    run = kernel_of(x.op).bind(x.op.operand_types, x.op.attributes)
    return _corners(lambda *ends: float(run(*map(np.array, ends))), x.bounds)


def _add(x: _Operands) -> Bound:
    a, b = x.bounds
    norm = a.norm if b.low >= 0 else None
    norm = norm or (b.norm if a.low >= 0 else None)
    return _corners(operator.add, x.bounds)._replace(
        row_norm=x.row_norm(0) + x.row_norm(1), norm=norm if norm and norm.power > 0 else None
    )


def _normalized(norm: _Norm | None, value: Value, power: int) -> Bound | None:
    """Bound `value` over its norm, if `norm` says that the other operand is that to `power`."""
    if norm is None or norm.base is not value or norm.power != power:
        return None
    factor = norm.factor * _SLACK
    return Bound(-factor, factor, factor if norm.is_of_rows else math.inf)


def _multiply(x: _Operands) -> Bound:
    (a, b), (first, second) = x.bounds, x.op.operands
    if first is second:
        return _square(x)
    row_norm = min(x.row_norm(0) * b.magnitude, x.row_norm(1) * a.magnitude)
    return (
        _normalized(b.norm, first, -1)
        or _normalized(a.norm, second, -1)
        or _corners(operator.mul, x.bounds)._replace(row_norm=row_norm)
    )


def _divide(x: _Operands) -> Bound:
    a, b = x.bounds
    if b.low <= 0 <= b.high:
        return UNBOUNDED
    if a[:2] == (1, 1):
        return _reciprocal(x._replace(bounds=[b]))
    norm = None
    if a.norm and a.norm.power > 0 and b.low > 0:  # As when a sum of squares is made a mean.
        norm = a.norm._replace(factor=a.norm.factor * b.high ** (1 / a.norm.power))
    quotient = _corners(operator.truediv, x.bounds)._replace(norm=norm)
    return _normalized(b.norm, x.op.operands[0], 1) or quotient


def _raised(x: _Operands, exponent: float) -> Bound:
    a = x.bounds[0]
    if exponent < 0 and a.low <= 0:
        return UNBOUNDED
    ends = [math.pow(end, exponent) for end in (a.low, a.high, min(max(0, a.low), a.high))]
    norm = a.norm and a.norm._replace(power=a.norm.power * exponent)
    return _between(ends)._replace(norm=_Norm(x.op.operands[0], 2, 1) if exponent == 2 else norm)


def _square(x: _Operands) -> Bound:
    return _raised(x, 2)


def _reciprocal(x: _Operands) -> Bound:
    return _raised(x, -1)


def _power(x: _Operands) -> Bound:
    low, high = x.bounds[1][:2]
    return _raised(x, low) if low == high and low else UNBOUNDED


def _reduced_norm(x: _Operands, divisor: int) -> _Norm | None:
    """Return the norm of a sum of squares over `divisor`, if it keeps its axes."""
    norm, attributes = x.bounds[0].norm, attributes_of(x.op)
    if norm is None or norm.power != 2 or not attributes["keepdims"]:
        return None
    is_last = attributes["axis"] in ((-1,), (type_of(x.op.operands[0]).rank - 1,))
    return norm._replace(factor=norm.factor * math.sqrt(divisor), is_of_rows=is_last)


def shifted_operand(op: Op) -> tuple[Value, Op] | None:
    """If `op` is `exp(x - max(x))` with the maximum's axes kept, return `x` and the maximum."""
    difference = op.operands[0].op if op.name == "np.exp" else None
    if difference is None or difference.name != "np.subtract":
        return None
    x, maximum = difference.operands[0], difference.operands[1].op
    if maximum is None or maximum.name not in MAXIMA or maximum.operands[0] is not x:
        return None
    return (x, maximum) if attributes_of(maximum)["keepdims"] else None


def _sum(x: _Operands) -> Bound:
    a, source = x.bounds[0], x.op.operands[0].op
    low, high = min(a.low, a.low * x.terms * _SLACK), max(a.high, a.high * x.terms * _SLACK)
    shifted = source and shifted_operand(source)
    if shifted and attributes_of(shifted[1])["axis"] == attributes_of(x.op)["axis"]:
        low = 1  # One term is exp(0).
    return _between((low, high))._replace(norm=_reduced_norm(x, 1))


def _mean(x: _Operands) -> Bound:
    if not _within_dtype(_symmetric(x.bounds[0].magnitude * x.terms), x.op.results[0]).is_finite:
        return UNBOUNDED
    return _hull(x.bounds)._replace(norm=_reduced_norm(x, x.terms))


def _exp(x: _Operands) -> Bound:
    return Bound(0, 1) if shifted_operand(x.op) else _corners(math.exp, x.bounds)


def _layer_norm(x: _Operands) -> Bound:
    (a, scale, bias), attributes = x.bounds, attributes_of(x.op)
    shape = type_of(x.op.operands[0]).shape[attributes["axis"] :]
    count = math.prod(concrete(shape, x.sizes))
    if attributes["epsilon"] < 1e-37 or a.magnitude * count > 1e37:
        return UNBOUNDED
    scaled = math.sqrt(count) * scale.magnitude * _SLACK
    return _symmetric(scaled + bias.magnitude)._replace(row_norm=scaled + x.row_norm(2))


def _product(x: _Operands) -> Bound:
    magnitude = math.prod(bound.magnitude for bound in x.bounds) * x.terms
    if x.op.name == "np.matmul":  # By the Cauchy-Schwarz inequality.
        magnitude = min(magnitude, x.row_norm(0) * x.bounds[1].column_norm)
    return _symmetric(magnitude * _SLACK)


def _dequantize(x: _Operands) -> Bound:
    codes, scale, *zero = x.bounds
    return _symmetric((codes.magnitude + sum(z.magnitude for z in zero)) * scale.magnitude * _SLACK)


def _quantized_product(x: _Operands) -> Bound:
    """A code is under 256, and rounding may take an element as far as its block's largest."""
    a, _, scale, zero, *_ = x.bounds
    weight = (256 + zero.magnitude) * scale.magnitude
    return _symmetric(a.magnitude * weight * attributes_of(x.op)["depth"] * _SLACK)


_RULES: dict[str, Callable[[_Operands], Bound]] = {
    "np.add": _add,
    "np.subtract": lambda x: _corners(operator.sub, x.bounds),
    "np.negative": lambda x: _corners(operator.neg, x.bounds),
    "np.multiply": _multiply,
    **dict.fromkeys(DIVISIONS, _divide),
    "np.square": _square,
    "np.sqrt": lambda x: _raised(x, 0.5),
    "np.reciprocal": _reciprocal,
    "np.power": _power,
    "np.exp": _exp,
    "np.sum": _sum,
    "np.mean": _mean,
    "nn.layer_norm": _layer_norm,
    "np.matmul": _product,
    "np.einsum": _product,
    "nn.matmul_quantized": _quantized_product,
    "nn.dequantize": _dequantize,
    "np.where": lambda x: _hull(x.bounds[1:]),
    "np.concatenate": lambda x: _hull(x.bounds),
    "np.stack": lambda x: _hull(x.bounds),
    "np.astype": lambda x: x.bounds[0]._replace(column_norm=math.inf, norm=None),
    "nn.gelu": lambda x: Bound(-1, max(0, x.bounds[0].high)),
    **dict.fromkeys(("np.abs", "np.absolute"), lambda x: Bound(0, x.bounds[0].magnitude)),
}
_INCREASING = frozenset(
    ("np.maximum", "np.minimum", "np.clip", "nn.relu", "np.log", "np.log1p", "np.logaddexp")
)
_RANGES: dict[str, Any] = {
    **dict.fromkeys(("np.tanh", "nn.erf", "np.sin", "np.cos", "np.sign"), (-1, 1)),
    **dict.fromkeys(("nn.sigmoid", "nn.softmax"), (0, 1)),
}
# Other kernels whose elements are all among those of their first operand.
_SELECTIONS = frozenset((*MAXIMA, "np.min", "nn.reduce_min", "nn.slice", "np.repeat", "np.tile"))
