"""LAPACK's work on stacks of matrices.

A kernel has one result, so a decomposition gives its factors flattened and joined along the last
axis, in NumPy's order and in one dtype. `FACTORS` has their shapes.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, Attributes, Kind, one_of
from mlrt_ops.core.axis_maps import AxisMapRule
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Example, KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import decompositions as gradients
from mlrt_ops.host import blas

_POSITIVE = np.array([[[4.0, 1.0], [1.0, 3.0]]] * 3)
_THREADLESS_ELEMENTS = 1024  # LAPACK starts threads sooner than a matrix product does.
_AS_THEY_ARE = contextlib.nullcontext()
_CALL_FLOPS = 600_000  # NumPy's checks take as long as this many, whatever the size.

# From the rows, the columns, the lesser of the two, and the attributes.
FACTORS: dict[str, Callable[..., Sequence[tuple[Any, ...]]]] = {
    "slogdet": lambda m, n, k: [(), ()],
    "eigh": lambda m, n, k, UPLO: [(n,), (n, n)],
    "eig": lambda m, n, k: [(n,), (n, n)],
    "qr": lambda m, n, k, mode: {
        "reduced": [(m, k), (k, n)],
        "complete": [(m, m), (m, n)],
        "r": [(k, n)],
    }[mode],
    "svd": lambda m, n, k, full_matrices: (
        [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]
    ),
}


def _inexact(*operands: DType, **attributes: Any) -> DType:
    """Unlike NumPy, which refuses narrow floats, we work in float32 and round back."""
    if len(set(operands)) == 1 and operands[0].char in "fdFD":
        return operands[0]
    whole = [x.kind != "c" and not dtypes.is_float(x) for x in type_rules.numeric(*operands)]
    return type_rules.promoted(
        *(dtypes.F64 if w else x for w, x in zip(whole, operands, strict=True))
    )


def _real(x: DType, **attributes: Any) -> DType:
    return dtypes.real_part(_inexact(x))


def _complex(x: DType) -> DType:
    return np.result_type(dtypes.widened(np.empty(0, _inexact(x))), np.complex64)


def _matrices(x: Shape, square: bool) -> tuple[Dim, Dim, Dim]:
    if len(x) < 2 or (square and dims.differ(*x[-2:])):
        raise RuleError(f"needs {'square ' * square}matrices, got shape {list(x)}")
    m, n = x[-2:]
    return m, n, m if square else dims.least(m, n)


def _threads_for(*operands: Array) -> Any:
    few = sum([x.size for x in operands]) < _THREADLESS_ELEMENTS
    return _AS_THEY_ARE if few else blas.one_thread


def _require_finite(matrices: Array) -> None:
    """LAPACK's singular value decomposition can loop for ever on an infinity."""
    if not np.isfinite(matrices).all():
        raise np.linalg.LinAlgError("SVD cannot converge: the matrix holds an infinity or a NaN")


def _lapack(
    name: str,
    flops: int,
    shape: Callable[..., Shape] | None = None,
    dtype: Callable[..., DType] = _inexact,
    square: bool = True,
    *,
    arity: tuple[int, int] = (1, 1),
    attributes: Mapping[str, Kind] | None = None,
    axis_map: AxisMapRule | None = None,
    examples: Sequence[Example] | None = None,
) -> None:
    """`flops` is for each element and column, at the speed of a matrix product."""
    function = getattr(np.linalg, name)

    def run(*operands: Array, **attributes: Any) -> Any:
        first = operands[0]
        wanted = dtype(*[x.dtype for x in operands])
        wide = [dtypes.widened(x.astype(wanted)) if wanted.itemsize < 4 else x for x in operands]
        if name == "svd":
            _require_finite(wide[0])
        with _threads_for(*operands):
            result = function(*wide, **attributes)
        if name not in FACTORS:
            return result.astype(wanted, copy=False)
        stack = first.shape[:-2]
        factors = result if isinstance(result, tuple) else (result,)
        flat = [x.reshape(*stack, math.prod(x.shape[len(stack) :])) for x in factors]
        return np.concatenate(flat, -1).astype(wanted, copy=False)

    def prepare(*operands: TensorType, **attributes: Any) -> Any:
        sizes = dims.static_size((dims.total(x.size for x in operands),))
        plain = (
            name not in FACTORS
            and dtype is not _complex
            and all(x.dtype.char in "fdFD" for x in operands)
        )
        if not plain or sizes is None or sizes >= _THREADLESS_ELEMENTS:
            return None
        return functools.partial(function, **attributes)

    def shaped(x: Shape, *others: Shape, **attributes: Any) -> Shape:
        sizes = _matrices(x, square)
        if shape is not None:
            return shape(x, *others)
        return (*x[:-2], dims.total(map(dims.product, FACTORS[name](*sizes, **attributes))))

    def work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
        each = dims.total(x.size for x in operands) * operands[0].shape[-1]
        return Work(
            (each + operands[0].size * 300) * flops + _CALL_FLOPS, traffic(*operands), "matrix"
        )

    if examples is None:
        examples = [example(_POSITIVE)] if square else [example(_POSITIVE), example((2, 4, 3))]
    define(
        f"np.linalg.{name}",
        kind=KernelKind.LINEAR_ALGEBRA,
        run=run,
        type_rule=tensor_rule(shaped, dtype),
        arity=arity,
        attributes=attributes or {},
        work=work,
        prepare=prepare,
        axis_map=axis_map,
        gradient=gradients.RULES[name],
        examples=examples,
    )


def _solved(a: Shape, b: Shape) -> Shape:
    rows = b[-2:][:1]
    if not rows or dims.differ(a[-1], rows[0]):
        raise RuleError(f"cannot solve matrices of shape {list(a)} for shape {list(b)}")
    return a[:-1] if len(b) == 1 else (*type_rules.broadcast(a[:-2], b[:-2]), *b[-2:])


def _least_squares(a: Array, b: Array, rcond: Array) -> Array:
    """The solution, a residual for each column (0 if NumPy gives none), the rank, and `a`'s
    singular values."""
    wanted = _inexact(a.dtype, b.dtype)
    wide = [dtypes.widened(x.astype(wanted)) if wanted.itemsize < 4 else x for x in (a, b)]
    _require_finite(wide[0])
    with _threads_for(a, b):
        x, residuals, rank, singular = np.linalg.lstsq(*wide, float(rcond))  # type: ignore[call-overload]
    residuals = residuals if residuals.size else np.zeros(b.shape[1])
    return np.concatenate((x, residuals, rank, singular), None).astype(wanted, copy=False)


def _fitted(a: Shape, b: Shape, rcond: Shape) -> Shape:
    if (len(a), len(b), rcond) != (2, 2, ()) or dims.differ(a[0], b[0]):
        raise RuleError(f"needs two matrices of one height, got shapes {list(a)} and {list(b)}")
    return ((a[1] + 1) * b[1] + 1 + dims.least(*a),)


def _fitting_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    a, b, _ = operands
    return Work(
        (a.size + b.size) * (a.shape[1] * 25 + 500) + 3 * _CALL_FLOPS, traffic(a, b), "matrix"
    )


define(
    "np.linalg.lstsq",
    kind=KernelKind.LINEAR_ALGEBRA,
    run=_least_squares,
    type_rule=tensor_rule(_fitted, lambda a, b, rcond: _inexact(a, b)),
    arity=(3, 3),
    work=_fitting_work,
    gradient=gradients.least_squares,
    examples=[example((5, 3), (5, 2), np.float64(1e-6)), example((2, 3), (2, 1), np.float64(-1))],
)

_TRIANGLE = {"UPLO": one_of("L", "U")}
_lapack("det", 3, lambda x: x[:-2], axis_map=axis_maps.over_matrices)
_lapack("slogdet", 3)
_lapack("inv", 10, type_rules.same_shape, axis_map=axis_maps.over_matrices)
_lapack(
    "cholesky",
    2,
    type_rules.same_shape,
    attributes={"upper": BOOL(False)},
    axis_map=axis_maps.over_matrices,
)
_lapack("solve", 4, _solved, arity=(2, 2), examples=[example(_POSITIVE, s) for s in ((2,), (2, 4))])
_lapack("eigh", 30, attributes=_TRIANGLE)
_lapack(
    "eigvalsh", 12, lambda x: x[:-1], _real, attributes=_TRIANGLE, axis_map=axis_maps.over_matrices
)
# NumPy gives real eigenvalues where it can, but a type cannot depend on the data.
_lapack("eig", 150, dtype=_complex)
_lapack("eigvals", 90, lambda x: x[:-1], _complex)
_lapack("qr", 15, square=False, attributes={"mode": one_of("reduced", "complete", "r")})
_lapack("svd", 70, square=False, attributes={"full_matrices": BOOL(True)})
_lapack(
    "svdvals",
    25,
    lambda x: (*x[:-2], dims.least(*x[-2:])),
    _real,
    square=False,
    axis_map=axis_maps.over_matrices,
)
