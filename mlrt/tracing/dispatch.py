"""Routes NumPy's functions, ufuncs, methods and operators on traced values to implementations."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mlrt.api.variables import Variable, current_values
from mlrt.tracing import tracer
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.scope import call_with_observation, current, uncatchable_error
from mlrt.tracing.tracer import Size, Tracer, WeakScalar, is_scalar
from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN, Dim

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
UFUNCS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}  # Attributes too.

_KERNEL_HINT = "Write it with the functions in docs/kernel-table.md, or wrap it in @mlrt.kernel."
_signature = functools.cache(inspect.signature)


def function(*functions: Any) -> Callable[[Implementation], Implementation]:
    return functools.partial(_register, FUNCTIONS, functions)


def ufunc(
    *ufuncs: np.ufunc, method: str = "__call__"
) -> Callable[[Implementation], Implementation]:
    return functools.partial(_register, UFUNCS, [(each, method) for each in ufuncs])


def method(*names: str) -> Callable[[Implementation], Implementation]:
    return functools.partial(_attach, names, lambda call: call)


def attribute(*names: str) -> Callable[[Implementation], Implementation]:
    return functools.partial(_attach, names, property)


def _register(table: dict[Any, Any], keys: Any, implementation: Implementation) -> Implementation:
    table.update(dict.fromkeys(keys, implementation))
    return implementation


def _attach(names: Any, wrap: Callable[..., Any], implementation: Implementation) -> Implementation:
    def bound(name: str) -> Callable[..., Any]:
        label = "indexing" if name.endswith("item__") else f"`.{name}`"
        return lambda *args, **kwargs: call(label, implementation, args, kwargs)

    for name in names:
        setattr(Tracer, name, wrap(bound(name)))
    return _register(METHODS, names, implementation)


def call(label: str, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an implementation, dealing with `out=` unless it does so, and reporting its errors."""
    items = (x for arg in (*args, *kwargs.values()) for x in _items(arg))
    runs_user_code = any(map(callable, items))  # As np.piecewise does.
    return call_with_observation(runs_user_code, _call, label, implementation, args, kwargs)


def _items(argument: Any) -> Sequence[Any]:
    return argument if type(argument) in (list, tuple) else [argument]


def _call(label: str, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    signature = _signature(implementation)
    out = None if "out" in signature.parameters else kwargs.pop("out", None)
    args, kwargs = (
        current_values(args),
        {name: current_values(given) for name, given in kwargs.items()},
    )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise uncatchable_error(
            f"{label} cannot be traced with these arguments: {error}", _KERNEL_HINT
        ) from None
    try:
        result = implementation(*args, **kwargs)
        if out is not None:
            return store(out, result, kwargs.get("casting", "same_kind"))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise trace_error(f"{label}: {error}") from error
    if (
        isinstance(result, Tracer)
        and not isinstance(result, WeakScalar)
        and kwargs.get("out") is None
        and any(result is x for x in args)
    ):
        return tracer.possible_view(result.value, result)  # NumPy may have made a copy.
    return result


def store(out: Any, result: Any, casting: Any = "same_kind") -> Any:
    """Write `result` to `out`, as `out=` does. Either may be a tuple."""
    if isinstance(out, tuple):
        pairs = zip(out, result if isinstance(result, tuple) else (result,), strict=True)
        stored = tuple(new if old is None else store(old, new, casting) for old, new in pairs)
        return stored if len(stored) > 1 else stored[0]
    if isinstance(out, Variable):
        raise trace_error("a variable is not written to in place", "Use its assign or assign_add.")
    if not isinstance(out, Tracer):
        raise uncatchable_error(
            "this writes a traced value into a NumPy array",
            "Write `a = a + x` for `a += x`, or make the array with `like=`: np.zeros(n, like=x).",
        )
    result = tracer.asarray(result)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the result from {result.dtype} to {out.dtype}")
    result = tracer.asarray(result, out.dtype)
    if result.dims != out.dims:
        result = tracer.emit("np.broadcast_to", result, shape=out.dims)
    out.write(result)
    return out


def array_function(self: Any, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    label = f"{getattr(func, '__module__', 'numpy')}.{func.__name__}".replace("numpy", "np", 1)
    if func not in FUNCTIONS:
        raise uncatchable_error(f"{label} cannot be traced", _KERNEL_HINT)
    return call(label, FUNCTIONS[func], args, {k: v for k, v in kwargs.items() if k != "like"})


def array_ufunc(self: Any, func: np.ufunc, how: str, *args: Any, **kwargs: Any) -> Any:
    label = f"np.{func.__name__}" + f".{how}" * (how != "__call__")
    if (func, how) not in UFUNCS:
        raise uncatchable_error(f"{label} cannot be traced", _KERNEL_HINT)
    trace = current().trace
    if trace.refused is not None and str(trace.refused).startswith(f"{user_location()}: "):
        trace.refused = None  # NumPy's operators try an operand as a number before they come here.
    return call(label, UFUNCS[func, how], args, kwargs)


def _in_place(name: str) -> Callable[..., Any]:
    written = getattr(Tracer, f"__i{name}__")

    def apply(self: Tracer, other: Any) -> Any:
        if is_scalar(self):
            return getattr(self, f"__{name}__")(other)
        return written(self, other)

    return apply


def _compare(test: Callable[[int, int], bool]) -> Callable[[Dim, Dim], Any]:
    return lambda a, b: test(d, 0) if isinstance(d := a - b, int) else UNKNOWN


_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: _compare(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "floordiv": dims.exact_quotient,
}


def _on_numbers(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator of `WeakScalar`: between Python numbers, the result is a Python number too."""
    on_arrays = getattr(Tracer, f"__{'r' * reflected}{name}__")

    def apply(*operands: Any) -> Any:
        if name in _ON_SIZES and all(isinstance(x, Size) or type(x) is int for x in operands):
            known = _ON_SIZES[name](*map(tracer.dim_of, operands[:: -1 if reflected else 1]))
            if known is not UNKNOWN:
                return tracer.size_of(known)
        if not all(
            isinstance(x, WeakScalar) or type(x) in (bool, int, float, complex) for x in operands
        ):
            return on_arrays(*operands)
        first, *rest = operands
        if name == "pow" and not reflected and type(rest[0]) is int and rest[0] < 0:
            rest = [float(rest[0])]
        if first.dtype == bool and name not in ("and", "or", "xor"):  # In Python, True + True is 2.
            first = WeakScalar(tracer.asarray(first, np.int64).value)
        result = on_arrays(first, *rest)
        return (
            tuple(WeakScalar(x.value) for x in result)
            if name == "divmod"
            else WeakScalar(result.value)
        )

    return apply


def _install() -> None:
    binary = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
    Tracer.__array_function__ = array_function  # type: ignore[attr-defined]
    Tracer.__array_ufunc__ = array_ufunc  # type: ignore[method-assign]
    for name in binary:
        setattr(Tracer, f"__i{name}__", _in_place(name))
    for name in (*binary, "divmod"):
        setattr(WeakScalar, f"__r{name}__", _on_numbers(name, reflected=True))
    for name in (*binary, "divmod", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(WeakScalar, f"__{name}__", _on_numbers(name))


_install()
