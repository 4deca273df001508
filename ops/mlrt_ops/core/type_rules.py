"""Shape and dtype rules that several kernel families share.

A function that takes `**attributes` can be passed to `tensor_rule` as it is. A `require_` function
raises `RuleError`, or else returns the dtype of a kernel's usual result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dtypes, symbolic
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError


def broadcast(*shapes: Shape, **attributes: Any) -> Shape:
    """The shape that `shapes` broadcast to, as in NumPy."""
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or symbolic.all_same(shape, result):
            continue
        rank = max(len(result), len(shape))
        left, right = ((1,) * (rank - len(s)) + s for s in (result, shape))
        for a, b in zip(left, right, strict=True):
            if isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b):
                raise RuleError(
                    f"cannot broadcast shape {list(result)} with {list(shape)}: {a} is not {b}"
                )
        result = tuple(map(_broadcast_dim, left, right))
    return result


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    """The size that two dimensions broadcast to, or UNKNOWN if it depends on their values."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Sym) and isinstance(b, Sym):
        # Either may turn out to be 1, so neither is the result, unless one bounds the other.
        return a if b.clamps == a else b if a.clamps == b else UNKNOWN
    return a if isinstance(a, int) else b


def same_shape(shape: Shape, *others: Shape, **attributes: Any) -> Shape:
    return shape


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise RuleError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def normalize_axes(axes: Sequence[Dim], rank: int) -> list[int] | None:
    """Non-negative axes in the order given, or None if some are known only at run time."""
    static = [normalize_axis(axis, rank) for axis in axes if isinstance(axis, int)]
    if len(set(static)) < len(static) or len(axes) > rank:
        raise RuleError(f"axes {list(axes)} name a dimension twice")
    return static if len(static) == len(axes) else None


def single_size(name: str, sizes: Sequence[Dim]) -> Any:
    """The only integer of attribute `name`, which is a list so that an operand may give it."""
    if len(sizes) != 1:
        raise RuleError(f"{name} must be one integer, got {list(sizes)}")
    return sizes[0]


def require_integer_indices(x: DType, indices: DType, *others: DType, **attributes: Any) -> DType:
    """The dtype rule of a kernel whose operands are `x` and integer indices into `x`."""
    if not dtypes.is_integer(indices):
        raise RuleError(f"indices must be integers, got {format_dtypes([indices])}")
    return x


def probe_dtype(run: Callable[..., Any], *operands: DType) -> DType:
    """The dtype of the result when `run` is called on one-element arrays of these dtypes."""
    try:
        with np.errstate(all="ignore"):
            result: DType = run(*(np.ones(1, dtype) for dtype in require_numeric(*operands))).dtype
    except TypeError:
        raise RuleError(f"is not defined for {format_dtypes(operands)}") from None
    if result not in dtypes.NAMES:
        raise RuleError(f"is not defined for {format_dtypes(operands)}")
    return result


def promote(*operands: DType, **attributes: Any) -> DType:
    """NumPy's common dtype of `operands`. Strings mix with no other dtype."""
    if len(set(operands)) == 1:
        return operands[0]
    try:
        return np.result_type(*require_numeric(*operands))
    except TypeError:
        raise RuleError(f"{format_dtypes(operands)} have no common type") from None


def require_numeric(*operands: DType) -> tuple[DType, ...]:
    if dtypes.STRING in operands:
        raise RuleError("needs numbers, got strings")
    return operands


def require_real(x: DType, **attributes: Any) -> DType:
    if x.kind in dtypes.COMPLEX_OR_STRING_KINDS:
        raise RuleError(f"needs real numbers, got {format_dtypes([x])}")
    return x


def require_one_float(*operands: DType, **attributes: Any) -> DType:
    """The float dtype that all `operands` have."""
    if len(set(operands)) > 1 or not dtypes.is_float(operands[0]):
        raise RuleError(f"needs floats of one type, got {format_dtypes(operands)}")
    return operands[0]


def format_dtypes(operands: Sequence[DType]) -> str:
    """The dtypes' names, for an error message."""
    return " and ".join(dtypes.NAMES.get(dtype, str(dtype)) for dtype in operands)


def require_vectors(*shapes: Shape) -> None:
    if any(len(shape) != 1 for shape in shapes):
        raise RuleError(f"needs one dimension, got shapes {[list(shape) for shape in shapes]}")
