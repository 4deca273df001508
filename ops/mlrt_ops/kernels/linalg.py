"""The `np.linalg` kernels: LAPACK's decompositions and solvers, on stacks of matrices.

A kernel has one result, so a decomposition returns its factors flattened and joined along the last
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
from mlrt_ops.gradients import linalg as gradients
from mlrt_ops.host import blas

_POSITIVE_DEFINITE = np.array([[[4.0, 1.0], [1.0, 3.0]]] * 3)
_THREADLESS_ELEMENTS = 1024  # LAPACK starts threads sooner than a matrix product does.
_NO_THREAD_LIMIT = contextlib.nullcontext()
_CALL_FLOPS = 600_000  # NumPy's checks take as long as this many flops, whatever the size.

# The shapes of each decomposition's factors, from the rows m, the columns n, k = min(m, n), and
# the attributes.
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
# Arithmetic on small matrices is slow, so the cost rules count each row as this much longer.
_ROW_OVERHEAD = 300
_LSTSQ_ROW_OVERHEAD = 20
_LSTSQ_FLOPS = 25  # As the `flops` of `_define_lapack`.
_LSTSQ_CALL_FLOPS = 3 * _CALL_FLOPS
_LAPACK_DTYPE_CHARS = "fdFD"  # float32, float64, complex64 and complex128.


def _inexact_dtype(*operands: DType, **attributes: Any) -> DType:
    """The common dtype, counting integers as float64.

    NumPy refuses floats narrower than float32. Here they are computed in float32 and rounded back.
    """
    if len(set(operands)) == 1 and operands[0].char in _LAPACK_DTYPE_CHARS:
        return operands[0]
    is_exact = [
        x.kind != "c" and not dtypes.is_float(x) for x in type_rules.require_numeric(*operands)
    ]
    return type_rules.promote(
        *(dtypes.F64 if exact else x for exact, x in zip(is_exact, operands, strict=True))
    )


def _real_dtype(x: DType, **attributes: Any) -> DType:
    return dtypes.real_part(_inexact_dtype(x))


def _complex_dtype(x: DType) -> DType:
    return np.result_type(dtypes.widen(np.empty(0, _inexact_dtype(x))), np.complex64)


def _matrix_sizes(x: Shape, square: bool) -> tuple[Dim, Dim, Dim]:
    """The rows, the columns, and the smaller of the two."""
    if len(x) < 2 or (square and dims.differ(*x[-2:])):
        expected = "square matrices" if square else "matrices"
        raise RuleError(f"needs {expected}, got shape {list(x)}")
    m, n = x[-2:]
    return m, n, m if square else dims.minimum(m, n)


def _limit_blas_threads(*operands: Array) -> Any:
    """A context that keeps LAPACK on one thread, if the operands are large enough to start more."""
    is_small = sum([x.size for x in operands]) < _THREADLESS_ELEMENTS
    return _NO_THREAD_LIMIT if is_small else blas.one_thread


def _require_finite(matrices: Array) -> None:
    """Raise `LinAlgError` on an infinity or a NaN, on which LAPACK's SVD can loop for ever."""
    if not np.isfinite(matrices).all():
        raise np.linalg.LinAlgError("SVD cannot converge: the matrix holds an infinity or a NaN")


def _define_lapack(
    name: str,
    flops: int,
    shape: Callable[..., Shape] | None = None,
    dtype: Callable[..., DType] = _inexact_dtype,
    square: bool = True,
    *,
    arity: tuple[int, int] = (1, 1),
    attributes: Mapping[str, Kind] | None = None,
    axis_map: AxisMapRule | None = None,
    examples: Sequence[Example] | None = None,
) -> None:
    """Define `np.linalg.<name>`.

    `flops` is the work for each element and column of the operands, at the rate of a matmul.
    `shape` is the shape rule, or None for a decomposition in `FACTORS`.
    """
    function = getattr(np.linalg, name)

    def run(*operands: Array, **attributes: Any) -> Any:
        """Call NumPy in a dtype that LAPACK has, on one thread, and join any factors."""
        first = operands[0]
        result_dtype = dtype(*[x.dtype for x in operands])
        wide = [
            dtypes.widen(x.astype(result_dtype)) if result_dtype.itemsize < 4 else x
            for x in operands
        ]
        if name == "svd":
            _require_finite(wide[0])
        with _limit_blas_threads(*operands):
            result = function(*wide, **attributes)
        if name not in FACTORS:
            return result.astype(result_dtype, copy=False)
        stack = first.shape[:-2]
        factors = result if isinstance(result, tuple) else (result,)
        flat = [x.reshape(*stack, math.prod(x.shape[len(stack) :])) for x in factors]
        return np.concatenate(flat, -1).astype(result_dtype, copy=False)

    def prepare(*operands: TensorType, **attributes: Any) -> Any:
        """Return NumPy's function itself if `run` would add nothing to it, and else None.

        That holds for operands that are too small to start threads and have LAPACK's own dtypes, if
        the result needs no joining of factors and no conversion to complex.
        """
        size = dims.static_size((dims.total(x.size for x in operands),))
        is_plain_call = (
            name not in FACTORS
            and dtype is not _complex_dtype
            and all(x.dtype.char in _LAPACK_DTYPE_CHARS for x in operands)
        )
        if not is_plain_call or size is None or size >= _THREADLESS_ELEMENTS:
            return None
        return functools.partial(function, **attributes)

    def result_shape(x: Shape, *others: Shape, **attributes: Any) -> Shape:
        sizes = _matrix_sizes(x, square)
        if shape is not None:
            return shape(x, *others)
        return (*x[:-2], dims.total(map(dims.product, FACTORS[name](*sizes, **attributes))))

    def work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
        steps = dims.total(x.size for x in operands) * operands[0].shape[-1]
        return Work(
            (steps + operands[0].size * _ROW_OVERHEAD) * flops + _CALL_FLOPS,
            traffic(*operands),
            "matrix",
        )

    if examples is None:
        examples = [example(_POSITIVE_DEFINITE)]
        if not square:
            examples.append(example((2, 4, 3)))
    define(
        f"np.linalg.{name}",
        kind=KernelKind.LINEAR_ALGEBRA,
        run=run,
        type_rule=tensor_rule(result_shape, dtype),
        arity=arity,
        attributes=attributes or {},
        work=work,
        prepare=prepare,
        axis_map=axis_map,
        gradient=gradients.RULES[name],
        examples=examples,
    )


def _solve_shape(a: Shape, b: Shape) -> Shape:
    rows = b[-2:][:1]
    if not rows or dims.differ(a[-1], rows[0]):
        raise RuleError(f"cannot solve matrices of shape {list(a)} for shape {list(b)}")
    return a[:-1] if len(b) == 1 else (*type_rules.broadcast(a[:-2], b[:-2]), *b[-2:])


def _least_squares(a: Array, b: Array, rcond: Array) -> Array:
    """Run `np.linalg.lstsq`, and return its four results flattened and joined.

    They are the solution, a residual for each column (0 if NumPy gives none), the rank of `a`, and
    its singular values.
    """
    result_dtype = _inexact_dtype(a.dtype, b.dtype)
    wide = [
        dtypes.widen(x.astype(result_dtype)) if result_dtype.itemsize < 4 else x for x in (a, b)
    ]
    _require_finite(wide[0])
    with _limit_blas_threads(a, b):
        x, residuals, rank, singular = np.linalg.lstsq(*wide, float(rcond))  # type: ignore[call-overload]
    residuals = residuals if residuals.size else np.zeros(b.shape[1])
    return np.concatenate((x, residuals, rank, singular), None).astype(result_dtype, copy=False)


def _least_squares_shape(a: Shape, b: Shape, rcond: Shape) -> Shape:
    if (len(a), len(b), rcond) != (2, 2, ()) or dims.differ(a[0], b[0]):
        raise RuleError(f"needs two matrices of one height, got shapes {list(a)} and {list(b)}")
    return ((a[1] + 1) * b[1] + 1 + dims.minimum(*a),)


def _least_squares_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    a, b, _ = operands
    flops_per_element = (a.shape[1] + _LSTSQ_ROW_OVERHEAD) * _LSTSQ_FLOPS
    return Work((a.size + b.size) * flops_per_element + _LSTSQ_CALL_FLOPS, traffic(a, b), "matrix")


define(
    "np.linalg.lstsq",
    kind=KernelKind.LINEAR_ALGEBRA,
    run=_least_squares,
    type_rule=tensor_rule(_least_squares_shape, lambda a, b, rcond: _inexact_dtype(a, b)),
    arity=(3, 3),
    work=_least_squares_work,
    gradient=gradients.least_squares,
    examples=[example((5, 3), (5, 2), np.float64(1e-6)), example((2, 3), (2, 1), np.float64(-1))],
)

_TRIANGLE = {"UPLO": one_of("L", "U")}
_define_lapack("det", 3, lambda x: x[:-2], axis_map=axis_maps.over_matrices)
_define_lapack("slogdet", 3)
_define_lapack("inv", 10, type_rules.same_shape, axis_map=axis_maps.over_matrices)
_define_lapack(
    "cholesky",
    2,
    type_rules.same_shape,
    attributes={"upper": BOOL(False)},
    axis_map=axis_maps.over_matrices,
)
_define_lapack(
    "solve",
    4,
    _solve_shape,
    arity=(2, 2),
    examples=[example(_POSITIVE_DEFINITE, s) for s in ((2,), (2, 4))],
)
_define_lapack("eigh", 30, attributes=_TRIANGLE)
_define_lapack(
    "eigvalsh",
    12,
    lambda x: x[:-1],
    _real_dtype,
    attributes=_TRIANGLE,
    axis_map=axis_maps.over_matrices,
)
# NumPy gives real eigenvalues where it can, but a type cannot depend on the data.
_define_lapack("eig", 150, dtype=_complex_dtype)
_define_lapack("eigvals", 90, lambda x: x[:-1], _complex_dtype)
_define_lapack("qr", 15, square=False, attributes={"mode": one_of("reduced", "complete", "r")})
_define_lapack("svd", 70, square=False, attributes={"full_matrices": BOOL(True)})
_define_lapack(
    "svdvals",
    25,
    lambda x: (*x[:-2], dims.minimum(*x[-2:])),
    _real_dtype,
    square=False,
    axis_map=axis_maps.over_matrices,
)
