"""Kernels that create tensors: constants, fills, ranges, and the sizes of other tensors."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules, types
from mlrt_ops.core.attributes import BOOL, DENSE, SIZES, STRINGS, Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import I64, Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.gradients import layout as gradients
from mlrt_ops.lowering import data_movement as lowering

CONST = define(
    "np.const",
    kind=KernelKind.CREATION,
    run=lambda value: value,
    type_rule=lambda _, attributes: (types.constant_type(attributes["value"]),),
    arity=(0, 0),
    attributes={"value": DENSE},
    cost=1,
    aliases=True,
    examples=[example(value=np.arange(3))],
)


def _shape_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    (x,) = operands
    if not types.is_tensor(x):
        raise RuleError(f"needs a tensor, got {x}")
    if isinstance(x, TensorType):
        return (TensorType(I64, (x.rank,), x.shape),)
    return (TensorType(I64, (UNKNOWN,)),)


define(
    "np.shape",
    kind=KernelKind.SHAPE,
    run=lambda x: np.array(x.shape, I64),
    type_rule=_shape_rule,
    work=free,
    reads_data=False,
    examples=[example((2, 3)), example(())],
)

_FACTOR = re.compile(r"d[0-9]{1,6}|-?[0-9]{1,19}")


@functools.lru_cache(maxsize=1024)
def _parse_size(text: str) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Parse a sum of products into (coefficient, positions of dimensions) terms."""
    terms = []
    for term in text.split("+"):
        factors = [factor.strip() for factor in term.split("*")]
        if len(text) > 4096 or not all(map(_FACTOR.fullmatch, factors)):
            raise RuleError(f'size {text[:80]!r} is not a sum of products, such as "2*d0*d1 + 1"')
        coefficient = math.prod(int(factor) for factor in factors if factor[0] != "d")
        terms.append((coefficient, tuple(int(f[1:]) for f in factors if f[0] == "d")))
    return tuple(terms)


def _evaluate(sizes: Sequence[str], dimensions: Shape) -> list[Dim]:
    """The value of each polynomial in `sizes`, where `d0`, `d1`, ... are `dimensions`."""
    result: list[Dim] = []
    for size in sizes:
        total: Dim = 0
        for coefficient, positions in _parse_size(size):
            term: Dim = coefficient
            for position in positions:
                term = term * dimensions[position]
            total = total + term
        result.append(total)
    return result


def _dims(*operands: Array, sizes: Sequence[str], scalar: bool) -> Array:
    values = _evaluate(sizes, sum((x.shape for x in operands), ()))
    return np.array(values[0] if scalar else values, I64)


def _prepare_dims(*operands: TensorType, sizes: Sequence[str], scalar: bool) -> Any:
    """A fast `run` for one operand, if each size is a number or a multiple of one dimension."""
    terms = [_parse_size(size) for size in sizes]
    picks = [term for term, *rest in terms if not rest and len(term[1]) <= 1]
    if len(operands) > 1 or len(picks) < len(terms):
        return None
    if scalar:
        ((factor, axes),) = picks
        return lambda x: np.array(factor * x.shape[axes[0]] if axes else factor, I64)
    return lambda x: np.array(
        [n * x.shape[positions[0]] if positions else n for n, positions in picks], I64
    )


def _dims_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    sizes, scalar = attributes["sizes"], attributes["scalar"]
    ranked = [x for x in operands if isinstance(x, TensorType)]
    if len(ranked) < len(operands) or (scalar and len(sizes) != 1):
        raise RuleError("needs operands of known rank, and exactly one size for a scalar")
    try:
        values = _evaluate(sizes, tuple(dim for x in ranked for dim in x.shape))
    except IndexError:
        raise RuleError("a size names a dimension that the operands do not have") from None
    if any(isinstance(value, int) and abs(value) >= 2**63 for value in values):
        raise RuleError("a size does not fit in 64 bits")
    elements = tuple(values) if len(values) <= types.MAX_KNOWN_VALUES else None
    return (TensorType(I64, () if scalar else (len(sizes),), elements),)


DIMS = define(
    # Evaluates `sizes`, which are polynomials in d0, d1, ...: the operands' dimensions, in order.
    "mlrt.dims",
    kind=KernelKind.SHAPE,
    run=_dims,
    prepare=_prepare_dims,
    type_rule=_dims_rule,
    arity=(1, None),
    attributes={"sizes": STRINGS, "scalar": BOOL(False)},
    work=free,
    reads_data=False,
    examples=[
        example((2, 3), (4,), sizes=["d0*d2 + -1", "7"]),
        example((2, 3), sizes=["2*d1"], scalar=True),
    ],
)


def _full(fill: Array, shape: Any) -> Array:
    result = np.empty(shape, fill.dtype)  # `np.full` takes twice as long for a small array.
    result[...] = fill
    return result


def _full_shape(fill: Shape, shape: Shape) -> Shape:
    if fill:
        raise RuleError(f"the fill value must be a scalar, got shape {list(fill)}")
    return shape


define(
    "np.full",
    kind=KernelKind.CREATION,
    run=_full,
    type_rule=tensor_rule(_full_shape),
    attributes={"shape": SIZES},
    replicates=True,
    size_attribute="shape",
    lowering=lowering.broadcast,
    gradient=gradients.FULL,
    examples=[example((), shape=[2, 3])],
)


def _arange_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    def shape(*shapes: Shape) -> Shape:
        if any(shapes):
            raise RuleError("start, stop and step must be scalars")
        match [x.values for x in operands if isinstance(x, TensorType)]:
            case [(int(start),), (int(stop),), (int(step),)] if step:
                return (max(0, -((start - stop) // step)),)
            case [(0,), (stop,), (1,)] if dims.is_nonnegative(stop):
                return (stop,)
        return (UNKNOWN,)

    def dtype(*bounds: dtypes.DType) -> dtypes.DType:
        if len(set(bounds)) > 1 or bounds[0].kind not in "iuf":
            raise RuleError(
                f"needs real numbers of one type, got {type_rules.format_dtypes(bounds)}"
            )
        return bounds[0]

    return tensor_rule(shape, dtype)(operands, attributes)


ARANGE = define(
    "np.arange",
    kind=KernelKind.CREATION,
    run=lambda start, stop, step: np.arange(
        start.item(), stop.item(), step.item(), dtype=start.dtype
    ),
    type_rule=_arange_rule,
    arity=(3, 3),
    shape_operands=slice(None),
    gradient=gradients.ARANGE,
    examples=[example(*np.array([7, 0, -2]))],
)
