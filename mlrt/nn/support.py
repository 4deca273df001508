"""What the functions of `mlrt.nn` share, so that each takes tracers and plain arrays alike."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mlrt.errors import InputError
from mlrt.tracing import dispatch, scope, tracer
from mlrt_ops.core import attributes, dtypes, types
from mlrt_ops.kernels import KERNELS

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """Decorate a public function, so that it reports wrong arguments as mlrt's errors.

    Like a program, the function then does not warn of overflow.
    """
    name = f"mlrt.nn.{function.__name__}"

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if is_traced(*args, *named.values()):
            result = dispatch.call(name, function, args, named)
            return tracer.copy(result) if isinstance(result, tracer.Tracer) else result
        try:
            with np.errstate(all="ignore"):
                return function(*args, **named)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"{name}: {error}") from error

    return call  # type: ignore[return-value]


def on_floats(function: _Function) -> _Function:
    """Decorate a public function that computes in floats. This includes `public`.

    The function gets its first argument as an array of at least float32, and its result is cast
    back to that argument's dtype, or to float64 for integers.
    """

    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if not args:  # The first argument is given by name, or is missing.
            bound = signature.bind(**named)
            args, named = bound.args, bound.kwargs
        x = as_array(args[0])
        if x.dtype.kind in dtypes.COMPLEX_OR_STRING_KINDS:
            raise TypeError(f"needs real numbers, got {x.dtype}")
        dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.F64
        wide = cast(x, dtypes.F32 if dtype.itemsize < 4 else dtype)
        return cast(function(wide, *args[1:], **named), dtype)

    return public(call)  # type: ignore[return-value]


def as_array(x: Any) -> Any:
    return tracer.asarray(x) if is_traced(x) else np.asarray(x)


def is_traced(*values: Any) -> bool:
    return scope.ACTIVE.get() is not None and tracer.holds_tracers(values)


def cast(x: Any, dtype: Any) -> Any:
    x = as_array(x)
    return x if x.dtype == dtype else x.astype(dtype)


def check_rank(x: Any, lowest: int) -> None:
    """Raise unless `x`, a (batch, channel, spatial...) array, has at least `lowest` axes."""
    if x.ndim < lowest:
        raise ValueError(
            f"needs a (batch, channel, spatial...) array of at least {lowest} dimensions, "
            f"got {x.ndim}; add the missing axes with `x[None]`"
        )


def call_kernel(name: str, *operands: Any, **options: Any) -> Any:
    """Record the kernel `name` if any argument is traced, and otherwise run it now."""
    if is_traced(*operands, *options.values()):
        return tracer.emit(name, *operands, **options)
    kernel, operand_types = KERNELS[name], list(map(types.type_of, operands))
    options = attributes.normalize(options, kernel.attributes)
    kernel.infer(operand_types, options)  # Checks the operands.
    return kernel.bind(operand_types, options)(*operands)


def affine(x: Any, scale: Any, bias: Any, trailing: int = 0) -> Any:
    """Return `x * scale + bias`. Either may be None, and `trailing` axes of `x` follow theirs."""
    for combine, operand in ((operator.mul, scale), (operator.add, bias)):
        if operand is not None:
            operand = cast(operand, x.dtype)
            x = combine(x, operand[(..., *[None] * trailing)] if trailing else operand)
    return x
