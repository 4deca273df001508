"""Routes NumPy's functions, ufuncs, methods and operators on tracers to their implementations.

`mlrt.tracing.numpy` registers the implementations with the decorators here. An implementation gets
the user's arguments, and its signature names only those that it supports: any other is an error.
This module deals with `out=` and `like=`, and sends operators (in place too) to the ufuncs. A
TypeError, ValueError, IndexError or OverflowError from an implementation is reported at the user's
line.

Importing this module attaches NumPy's protocols and the operators to the tracer classes.
"""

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

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # By NumPy's function.
UFUNCS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {}  # By the ufunc and its method's name.
METHODS: dict[str, Callable[..., Any]] = {}  # By the name of the array's method or attribute.

_KERNEL_HINT = (
    "Write it with mlrt.nn and the functions in docs/kernel-table.md, or wrap it in @mlrt.kernel."
)
_cached_signature = functools.cache(inspect.signature)


def function(*functions: Any) -> Callable[[Implementation], Implementation]:
    """A decorator that registers the implementation of NumPy functions, such as `np.sum`."""
    return functools.partial(_register, FUNCTIONS, functions)


def ufunc(
    *ufuncs: np.ufunc, method: str = "__call__"
) -> Callable[[Implementation], Implementation]:
    """A decorator that registers the implementation of ufuncs, or of a method such as "reduce"."""
    return functools.partial(_register, UFUNCS, [(func, method) for func in ufuncs])


def method(*names: str) -> Callable[[Implementation], Implementation]:
    """A decorator that makes its function a method of `Tracer`, under each of these names."""
    return functools.partial(_attach, names, lambda call: call)


def attribute(*names: str) -> Callable[[Implementation], Implementation]:
    """A decorator that makes its function a property of `Tracer`, under each of these names."""
    return functools.partial(_attach, names, property)


def _register(table: dict[Any, Any], keys: Any, implementation: Implementation) -> Implementation:
    table.update(dict.fromkeys(keys, implementation))
    return implementation


def _attach(names: Any, wrap: Callable[..., Any], implementation: Implementation) -> Implementation:
    """Set `wrap(method)` on `Tracer` under each name, where the method runs `implementation`."""

    def make_method(name: str) -> Callable[..., Any]:
        label = "indexing" if name.endswith("item__") else f"`.{name}`"
        return lambda *args, **kwargs: call(label, implementation, args, kwargs)

    for name in names:
        setattr(Tracer, name, wrap(make_method(name)))
    return _register(METHODS, names, implementation)


def call(label: str, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an implementation on the user's arguments. Errors name it as `label`.

    The result is stored in `out=`, unless the implementation has that parameter itself.
    """
    items = (item for argument in (*args, *kwargs.values()) for item in _items(argument))
    runs_user_code = any(map(callable, items))  # For example, np.piecewise takes functions.
    return call_with_observation(runs_user_code, _call, label, implementation, args, kwargs)


def _items(argument: Any) -> Sequence[Any]:
    return argument if type(argument) in (list, tuple) else [argument]


def _call(label: str, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Do the work of `call`: check the arguments, run the implementation, and handle `out=`."""
    signature = _cached_signature(implementation)
    out = None if "out" in signature.parameters else kwargs.pop("out", None)
    args = current_values(args)
    kwargs = {name: current_values(argument) for name, argument in kwargs.items()}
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
    is_array = isinstance(result, Tracer) and not isinstance(result, WeakScalar)
    if is_array and kwargs.get("out") is None and any(result is argument for argument in args):
        # The implementation returned its argument, where NumPy may have made a copy.
        return tracer.possible_view(result.value, result)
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


def array_function(self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """`Tracer.__array_function__`, which NumPy calls for a function that is not a ufunc."""
    label = f"{getattr(func, '__module__', 'numpy')}.{func.__name__}".replace("numpy", "np", 1)
    if func not in FUNCTIONS:
        raise uncatchable_error(f"{label} cannot be traced", _KERNEL_HINT)
    if func in (np.zeros, np.empty):
        _claim_sizes(args[0] if args else kwargs.get("shape"))
    return call(label, FUNCTIONS[func], args, {k: v for k, v in kwargs.items() if k != "like"})


def _claim_sizes(shape: Any) -> None:
    """Withdraw the errors that `Tracer.__index__` left when NumPy converted `shape`."""
    is_vector = isinstance(shape, Tracer) and shape.ndim
    count = len(shape) if is_vector else sum(isinstance(size, Tracer) for size in _items(shape))
    if count:
        del current().trace.unclaimed_sizes[-count:]


def array_ufunc(self: Any, func: np.ufunc, method_name: str, *args: Any, **kwargs: Any) -> Any:
    """`Tracer.__array_ufunc__`, which NumPy calls for a ufunc or an operator."""
    is_numpys = getattr(np, func.__name__, None) is func  # SciPy has ufuncs too.
    label = f"np.{func.__name__}" if is_numpys else f"the ufunc {func.__name__}"
    if method_name != "__call__":
        label += f".{method_name}"
    if (func, method_name) not in UFUNCS:
        raise uncatchable_error(f"{label} cannot be traced", _KERNEL_HINT)
    trace = current().trace
    if trace.fatal_error is not None and str(trace.fatal_error).startswith(f"{user_location()}: "):
        # NumPy's own operators try to convert an operand to a number before they come here.
        trace.fatal_error = None
    return call(label, UFUNCS[func, method_name], args, kwargs)


def _in_place_operator(name: str) -> Callable[..., Any]:
    """An operator such as `+=`, which writes to an array but makes a new scalar."""
    write_in_place = getattr(Tracer, f"__i{name}__")

    def apply(self: Tracer, other: Any) -> Any:
        if is_scalar(self):
            return getattr(self, f"__{name}__")(other)
        return write_in_place(self, other)

    return apply


def _size_comparison(test: Callable[[int, int], bool]) -> Callable[[Dim, Dim], Any]:
    """A comparison of symbolic sizes, which gives UNKNOWN unless they differ by a constant."""

    def compare(a: Dim, b: Dim) -> Any:
        difference = a - b
        return test(difference, 0) if isinstance(difference, int) else UNKNOWN

    return compare


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The operators that can be evaluated on symbolic sizes while tracing. Each may give UNKNOWN.
_SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: _size_comparison(getattr(operator, name)) for name in _COMPARISONS},
    "floordiv": dims.exact_quotient,
}


def _is_size(x: Any) -> bool:
    return isinstance(x, Size) or type(x) is int


def _is_python_number(x: Any) -> bool:
    return isinstance(x, WeakScalar) or type(x) in (bool, int, float, complex)


def _weak_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator of `WeakScalar`: between Python numbers, the result is a Python number too."""
    array_operator = getattr(Tracer, f"__r{name}__" if reflected else f"__{name}__")

    def apply(*operands: Any) -> Any:
        if name in _SIZE_OPERATORS and all(map(_is_size, operands)):
            in_order = operands[::-1] if reflected else operands
            dim = _SIZE_OPERATORS[name](*map(tracer.dim_of, in_order))
            if dim is not UNKNOWN:
                return tracer.size_of(dim)
        if not all(map(_is_python_number, operands)):
            return array_operator(*operands)
        first, *rest = operands
        if name == "pow" and not reflected and type(rest[0]) is int and rest[0] < 0:
            rest = [float(rest[0])]  # In Python, 2 ** -1 is 0.5.
        if first.dtype == bool and name not in ("and", "or", "xor"):  # In Python, True + True is 2.
            first = WeakScalar(tracer.asarray(first, np.int64).value)
        result = array_operator(first, *rest)
        if name == "divmod":
            return tuple(WeakScalar(part.value) for part in result)
        return WeakScalar(result.value)

    return apply


def _install_operators() -> None:
    """Attach NumPy's protocols and the operators to `Tracer` and `WeakScalar`."""
    binary = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
    Tracer.__array_function__ = array_function  # type: ignore[attr-defined]
    Tracer.__array_ufunc__ = array_ufunc  # type: ignore[method-assign]
    for name in binary:
        setattr(Tracer, f"__i{name}__", _in_place_operator(name))
    for name in (*binary, "divmod"):
        setattr(WeakScalar, f"__r{name}__", _weak_operator(name, reflected=True))
    for name in (*binary, "divmod", "neg", "pos", "abs", *_COMPARISONS):
        setattr(WeakScalar, f"__{name}__", _weak_operator(name))


_install_operators()
