"""`mlrt.grad`, `value_and_grad` and `stop_gradient`."""

from __future__ import annotations

import functools
import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from mlrt.api.program import Program
from mlrt.api.specs import TensorSpec
from mlrt.api.variables import Variable, current_values
from mlrt.autodiff import boundary
from mlrt.errors import InputError, printable
from mlrt.ir import labels
from mlrt.tracing.errors import trace_error
from mlrt.tracing.function import MAX_TRACES, Function
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import TensorType, UnrankedType
from mlrt_ops.kernels.polymorphic import STOP_GRADIENT

Python: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | str | Sequence[int | str]


def grad(function: Python, /, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """The gradient of a function that gives one number, as a function of the same arguments.

    `argnums` has the position or name of the argument to differentiate by, or is a tuple of them.
    With `has_aux`, the function gives `(number, anything)`, and this `(gradient, anything)`.
    """

    def keep(value: Any, gradient: Any) -> Any:
        return (gradient, value[1]) if has_aux else gradient

    return _differentiated(function, argnums, has_aux, keep)


def value_and_grad(function: Python, /, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """As `grad`, but it gives `(result, gradient)`."""
    return _differentiated(function, argnums, has_aux, lambda *both: both)


def _differentiated(function: Python, argnums: Argnums, has_aux: bool, keep: Python) -> Function:
    chosen: list[Any] = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not chosen or not all(type(each) in (int, str) for each in chosen):
        raise InputError(f"argnums is a position, a name, or a tuple of them, not {argnums!r}")
    python, names = as_python(function), _names(function)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        places = [_place(names, each, given, len(args)) for each in chosen]
        keys = {}
        for place in dict.fromkeys(places):
            given[place], keys[place] = boundary.sources(given[place], f"argument {place}")
        stretch = boundary.Stretch()
        taken = [boundary.snapshot(given[place]) for place in places]
        positional = [given.pop(index) for index in range(len(args))]
        result = invoke(python, *positional, **given)
        target = _target(result, has_aux)
        wanted = [key for place in places for key in keys[place]]
        found = boundary.gradients(stretch.scope, stretch.ops(), wanted, [target], [None])
        nested = boundary.traced(found, tuple(taken))
        return keep(result, nested if isinstance(argnums, list | tuple) else nested[0])

    functools.update_wrapper(differentiated, python, updated=())
    signatures = getattr(function, "_signatures", [])
    if isinstance(function, Program) and (specs := _specs(function)):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in names]
        vars(differentiated)["__signature__"] = inspect.Signature(parameters)
        # Equal sizes spare the gradient its checks for broadcasting, so they are tried first.
        signatures = list(dict.fromkeys([_specs(function, labels.label_of), specs]))
    return Function(differentiated, signatures, MAX_TRACES)


def _specs(
    program: Program, name_of: Callable[[Dim], str | None] = dims.public_name
) -> tuple[TensorSpec, ...]:
    """Of its inputs, if Python can name them. With these, one trace serves every size."""
    specs = []
    for port in program._entry.signature.params if len(program._chosen) == 1 else ():
        is_name = port.name.isidentifier() and not keyword.iskeyword(port.name)
        if not is_name or not isinstance(port.type, TensorType):
            return ()
        shape = [n if isinstance(n, int) else name_of(n) for n in port.type.shape]
        specs.append(TensorSpec(shape, port.type.dtype))
    return tuple(specs)


def as_python(function: Python) -> Python:
    """For a program, a function of its inputs that gives its output, or else a tuple of them."""
    if not callable(function):
        raise InputError(f"only a function has a derivative, not a {type(function).__name__}")
    if not isinstance(function, Program):
        return function

    def program(*args: Any, **kwargs: Any) -> Any:
        outputs = tuple(function(*args, **kwargs).values())
        return outputs[0] if len(outputs) == 1 else outputs

    return program


def _names(function: Python) -> list[str]:
    """Of the arguments that a call may give by position."""
    if isinstance(function, Program):
        return list(function.input_names)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have none.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _place(names: list[str], wanted: int | str, given: dict[Any, Any], count: int) -> int | str:
    """Where a call has this argument, which it may give by position or by name."""
    choices: list[int | str] = [wanted]
    if isinstance(wanted, str):
        choices += [names.index(wanted)] if wanted in names else []
    elif -count <= wanted < 0:
        choices.append(wanted + count)
    elif 0 <= wanted < len(names):
        choices.append(names[wanted])
    for choice in choices:
        if choice in given:
            return choice
    raise trace_error(printable(f"argnums has {wanted!r}, but the call gives no such argument"))


def _target(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise trace_error("with has_aux, the function must return a pair: one number, and anything")
    target = result[0] if has_aux else result
    if pytrees.parts(target):
        raise trace_error(
            f"a gradient is of one number, but the function returns a {type(target).__name__}",
            "Pick the number out, or return `(number, rest)` and pass has_aux=True.",
        )
    (value,) = boundary.outputs(target)
    if value is not None and isinstance(value.type, UnrankedType):  # The run checks its size.
        scalar = TensorType(value.type.dtype, ())
        (value,) = current().emit("np.reshape", [value], {"shape": ()}, [scalar])
    if value is None or not boundary.is_one_number(value) or types.dtype_of(value.type).kind == "c":  # type: ignore[union-attr]
        shown = getattr(lift(target), "type", type(target).__name__)
        raise trace_error(
            f"a gradient is of one real float, but the function returns a {shown}",
            "Sum it, or use mlrt.vjp.",
        )
    return value


def stop_gradient(x: Any, /) -> Any:
    """`x`, which may nest, as a constant: no derivative flows through it."""

    def stopped(leaf: Any) -> Any:
        leaf = current_values(leaf) if isinstance(leaf, Variable) else leaf
        if ACTIVE.get() is None or not isinstance(leaf, Tracer):
            return leaf
        (value,) = current().emit(STOP_GRADIENT, [leaf.value], {})
        return make_tracer(value, weak=isinstance(leaf, WeakScalar))

    leaves, structure = pytrees.flatten(x)
    return pytrees.build(structure, map(stopped, leaves))
