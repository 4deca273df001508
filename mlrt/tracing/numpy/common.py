"""What the families share: registration, casts, axes and sizes."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import DType

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

# Results are Any, since NumPy's stubs say that its functions take and give only its own arrays.
emit: Callable[..., Any] = tracer.emit
array: Callable[..., Any] = tracer.asarray
axis_of = normalize_axis_index
MISSING: Any = object()


def implements(
    *functions: Any, method: str = "", shares: bool = False
) -> Callable[[Implementation], Implementation]:
    """Register for functions, and as a method. Results are new arrays unless it `shares`."""

    def register(implementation: Implementation) -> Implementation:
        @functools.wraps(implementation)
        def fresh(*args: Any, **kwargs: Any) -> Any:
            return _apart(implementation(*args, **kwargs))

        chosen = implementation if shares else fresh
        dispatch.function(*functions)(chosen)
        dispatch.method(*method.split())(chosen)
        return implementation

    return register


def _apart(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))(map(_apart, result))
    is_array = isinstance(result, Tracer) and not isinstance(result, WeakScalar)
    return tracer.copy(result) if is_array else result


def dtype_of(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found.kind in "UT" and found in (np.dtype(str), np.dtypes.StringDType()):
        return dtypes.STRING
    if found not in dtypes.NAMES:
        raise TypeError(f"programs have no dtype {found}")
    return found


def cast(x: Any, dtype: Any) -> Any:
    """`x` as a traced array of `dtype`, or of its own for None. A Python integer must fit."""
    if dtype is None:
        return array(x)
    dtype = dtype_of(dtype)
    if (
        isinstance(x, WeakScalar)
        and x.dtype.kind == "i"
        and dtypes.is_integer(dtype)
        and dtype != x.dtype
    ):
        low, high = dtypes.limits(dtype)
        fits = np.logical_and(x >= low, x <= high)
        x = ensure(array(x), fits, f"an integer is out of bounds for {dtype}")
    return array(x, dtype)


def promote(*operands: Any) -> list[Any]:
    dtype = tracer.result_type(*operands)
    return [cast(x, dtype) for x in operands]


def inexact(x: Any) -> Any:
    """`x` in float64, unless it is of floats or complex numbers."""
    x = array(x)
    return x if is_inexact(x) else cast(x, dtypes.F64)


def is_inexact(x: Any) -> bool:
    return is_complex(x) or dtypes.is_float(x.dtype)


def is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def widened(x: Any) -> Any:
    """`x` in float32 if it is a narrower float."""
    return cast(x, dtypes.widened(np.empty(0, x.dtype)).dtype)


def dtype_from(
    function: Callable[..., Any], *operands: Any, rank: int = 1, **options: Any
) -> DType:
    """The dtype that NumPy's own `function` gives, tried on operands of one element."""

    def sample(x: Any) -> Any:
        kind = tracer.operand_type(x)
        return np.ones((1,) * rank, kind) if isinstance(kind, np.dtype) else kind(1)

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return dtype_of(np.asarray(function(*map(sample, operands), **options)).dtype)


def ensure(x: Any, condition: Any, message: str) -> Any:
    """`x`, once `condition` has held: checked now if it can be, and else when the program runs."""
    if isinstance(condition, Tracer):
        return emit("mlrt.ensure", x, condition, message=message)
    if not np.all(condition):
        raise ValueError(message)
    return x


def known(x: Any) -> Any:
    """`x` as a NumPy array, unless it depends on traced values."""
    return array(x) if tracer.holds_tracers(x) else np.asarray(x)


def only(name: str, given: Any, *supported: Any) -> None:
    if isinstance(given, Tracer | np.ndarray) or given not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"{name}={given!r} cannot be traced; it must be {choices}")


def any_layout(order: Any = "K", device: Any = None) -> None:
    """A program chooses how its arrays lie in memory, and has one device."""
    only("order", order, "K", "A", "C", None)
    only("device", device, "cpu", None)


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def integer(size: Any) -> Any:
    """A Python integer, or a traced one."""
    if not isinstance(size, Tracer):
        return operator.index(size)
    if size.ndim or not dtypes.is_integer(size.dtype):
        raise TypeError(f"an integer is needed, not {size.type}")
    dim = tracer.dim_of(size)
    return WeakScalar(array(size, dtypes.I64).value) if dim is UNKNOWN else tracer.size_of(dim)


def integers(sizes: Any) -> tuple[Any, ...]:
    """A shape, which may be given as one integer."""
    several = isinstance(sizes, Sequence) or getattr(sizes, "ndim", 0) > 0
    return tuple(map(integer, sizes if several else [sizes]))


def product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, sizes, 1)


def larger(a: Any, b: Any) -> Any:
    """The larger of two integers."""
    for first, second in ((a, b), (b, a)):
        if dims.nonnegative(tracer.dim_of(first) - tracer.dim_of(second)):
            return first
    return integer(np.maximum(a, b))


def smaller(a: Any, b: Any) -> Any:
    return -larger(-a, -b)


def reshaped(x: Any, shape: Sequence[Any]) -> Any:
    wanted = list(map(tracer.dim_of, shape))
    if len(wanted) == x.ndim and all(map(dims.same, wanted, x.dims)):
        return x
    return emit("np.reshape", x, shape=list(shape))


def flat(x: Any) -> Any:
    x = array(x)
    return x if x.ndim == 1 else emit("np.reshape", x, shape=[-1])


def flat_or_along(x: Any, axis: Any) -> tuple[Any, int]:
    """The array and the axis, for functions that take `axis=None` to mean flattened."""
    x = array(x)
    return (
        (flat(x), axis_of(axis or 0, 1))
        if axis is None or not x.ndim
        else (x, axis_of(axis, x.ndim))
    )


def along(x: Any, axis: int, part: Any) -> Any:
    return x[(slice(None),) * axis + (part,)]


def last(x: Any, axes: Sequence[int]) -> Any:
    """`x` with `axes` moved to the end, and merged into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), product([x.shape[axis] for axis in axes])]
    return reshaped(np.transpose(x, [*kept, *axes]), shape)


def count_up(count: Any) -> Any:
    return emit("np.arange", 0, count, 1)


def filled(shape: Sequence[Any], value: Any, dtype: Any) -> Any:
    return emit("np.full", cast(value, dtype), shape=list(shape))


def stretched(x: Any, shape: Sequence[Any]) -> Any:
    wanted = tuple(map(tracer.dim_of, shape))
    return x if wanted == x.dims else emit("np.broadcast_to", x, shape=list(shape))
