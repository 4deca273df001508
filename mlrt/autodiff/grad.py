"""`mlrt.grad`, `mlrt.value_and_grad` and `mlrt.stop_gradient`."""

from __future__ import annotations

import functools
import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any

from mlrt import introspection
from mlrt.api.program import Program, unplaced_entries
from mlrt.api.specs import TensorSpec
from mlrt.api.variables import Variable, current_values
from mlrt.autodiff import boundary
from mlrt.autodiff.op_span import OpSpan
from mlrt.errors import InputError, escape_controls
from mlrt.ir import dim_labels
from mlrt.ir.graph import Value
from mlrt.tracing.errors import trace_error
from mlrt.tracing.function import MAX_TRACES
from mlrt.tracing.polymorphic_function import Function, signatures_of
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import TensorType, Type, UnrankedType
from mlrt_ops.kernels.polymorphic import STOP_GRADIENT


def grad(
    function: Callable[..., Any],
    /,
    argnums: int | str | Sequence[int | str] = 0,
    *,
    has_aux: bool = False,
) -> Function:
    """Make a function that computes the gradient of `function`, in reverse mode.

    Args:
        function: A traceable function, or a `Program` with one output, that returns one real float.
        argnums: The position or name of the argument to differentiate by, or a tuple of them. Such
            an argument may nest. Its leaves are floats, complex numbers, `TensorList`s of them,
            variables or None.
        has_aux: Whether `function` returns `(number, aux)`, where `aux` is anything else that you
            want back, such as metrics. Only the number is differentiated.

    Returns:
        A `Function` of the same arguments. It returns the gradient, which has the argument's
        nesting, shapes and dtypes, or a tuple of gradients if `argnums` is a tuple. With `has_aux`,
        it returns `(gradient, aux)`.

    Raises:
        InputError: If `function` is not callable, or `argnums` is malformed.
        TraceError: When the returned function is traced, if the result is not one real float, or
            depends on the argument through an op that has no gradient.

    Example:
        >>> mlrt.grad(lambda x: np.sum(x * x))(np.array([1.0, 2.0]))
        array([2., 4.])
    """

    def make_result(value: Any, gradient: Any) -> Any:
        return (gradient, value[1]) if has_aux else gradient

    return _gradient_function(function, argnums, has_aux, make_result)


def value_and_grad(
    function: Callable[..., Any],
    /,
    argnums: int | str | Sequence[int | str] = 0,
    *,
    has_aux: bool = False,
) -> Function:
    """Make a function that computes both the result of `function` and its gradient.

    Args:
        function: A traceable function, or a `Program` with one output, that returns one real float.
        argnums: The position or name of the argument to differentiate by, or a tuple of them.
        has_aux: Whether `function` returns `(number, aux)`. Only the number is differentiated.

    Returns:
        A `Function` of the same arguments that returns `(result, gradient)`, with the gradient as
        for `grad`. With `has_aux`, the result is `(number, aux)`.

    Raises:
        InputError: If `function` is not callable, or `argnums` is malformed.
        TraceError: When the returned function is traced, in the same cases as for `grad`.

    Example:
        >>> value, gradient = mlrt.value_and_grad(lambda x: np.sum(x * x))(np.array([1.0, 2.0]))
        >>> float(value), gradient.tolist()
        (5.0, [2.0, 4.0])
    """
    return _gradient_function(function, argnums, has_aux, lambda value, gradient: (value, gradient))


def stop_gradient(x: Any, /) -> Any:
    """Treat `x` as a constant, so that no derivative flows through it.

    The marker stays in a compiled or saved program, which may be differentiated later.

    Args:
        x: An array or a variable, or nested containers of them.

    Returns:
        The same values with the same nesting. A variable is replaced by its current value.

    Example:
        >>> mlrt.grad(lambda x: np.sum(x * mlrt.stop_gradient(x)))(np.array([1.0, 2.0]))
        array([1., 2.])
    """

    def stop_leaf(leaf: Any) -> Any:
        leaf = current_values(leaf) if isinstance(leaf, Variable) else leaf
        if ACTIVE.get() is None or not isinstance(leaf, Tracer):
            return leaf
        (value,) = current().emit(STOP_GRADIENT, [leaf.value], {})
        return make_tracer(value, weak=isinstance(leaf, WeakScalar))

    leaves, structure = pytrees.flatten(x)
    return pytrees.build(structure, map(stop_leaf, leaves))


def as_python_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `Program` to return its only output, or a tuple. Other callables are unchanged."""
    if not callable(function):
        raise InputError(f"only a function has a derivative, not a {type(function).__name__}")
    if not isinstance(function, Program):
        return function

    def program(*args: Any, **kwargs: Any) -> Any:
        outputs = tuple(function(*args, **kwargs).values())
        return outputs[0] if len(outputs) == 1 else outputs

    return program


def _gradient_function(
    function: Callable[..., Any],
    argnums: int | str | Sequence[int | str],
    has_aux: bool,
    make_result: Callable[[Any, Any], Any],
) -> Function:
    """Build the `Function` that returns `make_result(function's result, gradient)`."""
    is_tuple = isinstance(argnums, list | tuple)
    selectors: list[Any] = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not selectors or not all(type(selector) in (int, str) for selector in selectors):
        raise InputError(f"argnums is a position, a name, or a tuple of them, not {argnums!r}")
    primal_function, names = as_python_function(function), _positional_names(function)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [_argument_key(selector, names, arguments, len(args)) for selector in selectors]
        sources_by_key = {}
        for key in dict.fromkeys(keys):
            arguments[key], sources_by_key[key] = boundary.prepare_sources(
                arguments[key], f"argument {key}"
            )
        span = OpSpan()
        primals = tuple(boundary.copy_containers(arguments[key]) for key in keys)
        positional = [arguments.pop(index) for index in range(len(args))]
        result = invoke(primal_function, *positional, **arguments)
        target = _scalar_target(result, has_aux)
        sources = [source for key in keys for source in sources_by_key[key]]
        values = boundary.emit_gradients(
            span.scope, span.ops(), sources, targets=[target], seeds=[None]
        )
        gradients = boundary.tracers_like(values, primals)
        return make_result(result, gradients if is_tuple else gradients[0])

    functools.update_wrapper(differentiated, primal_function, updated=())
    signatures = signatures_of(function)
    if isinstance(function, Program) and (specs := _input_specs(function)):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in names]
        vars(differentiated)["__signature__"] = inspect.Signature(parameters)
        # The first signature assumes that sizes with one label are equal, which spares the gradient
        # its run-time checks for broadcasting. The second accepts whatever the program does.
        signatures = list(dict.fromkeys([_input_specs(function, dim_labels.label_of), specs]))
    return Function(differentiated, signatures, MAX_TRACES)


def _input_specs(
    program: Program, name_of: Callable[[Dim], str | None] = dims.public_name
) -> tuple[TensorSpec, ...]:
    """Specs of the program's inputs, with which one trace serves every size.

    Empty unless the program has one entry point, whose inputs are ranked tensors with names that
    Python allows for parameters.
    """
    entry, *other_entries = unplaced_entries(program)
    if other_entries:
        return ()
    specs = []
    for port in entry.signature.params:
        is_identifier = port.name.isidentifier() and not keyword.iskeyword(port.name)
        if not is_identifier or not isinstance(port.type, TensorType):
            return ()
        shape = [dim if isinstance(dim, int) else name_of(dim) for dim in port.type.shape]
        specs.append(TensorSpec(shape, port.type.dtype))
    return tuple(specs)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that a call may give by position."""
    if isinstance(function, Program):
        return list(function.input_names)
    try:
        parameters = introspection.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _argument_key(
    selector: int | str, names: list[str], arguments: dict[Any, Any], num_positional: int
) -> int | str:
    """The key in `arguments`, a position or a keyword, that an item of `argnums` refers to."""
    candidates: list[int | str] = [selector]
    if isinstance(selector, str):
        if selector in names:
            candidates.append(names.index(selector))
    elif -num_positional <= selector < 0:
        candidates.append(selector + num_positional)
    elif 0 <= selector < len(names):
        candidates.append(names[selector])
    for key in candidates:
        if key in arguments:
            return key
    raise trace_error(
        escape_controls(f"argnums has {selector!r}, but the call gives no such argument")
    )


def _scalar_target(result: Any, has_aux: bool) -> Value:
    """The value to differentiate in a function's result. Raises unless it is one real float."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise trace_error("with has_aux, the function must return a pair: one number, and anything")
    target = result[0] if has_aux else result
    if pytrees.parts(target):
        raise trace_error(
            f"a gradient is of one number, but the function returns a {type(target).__name__}",
            "Pick the number out, or return `(number, rest)` and pass has_aux=True.",
        )
    (value,) = boundary.inexact_values(target)
    if value is not None and isinstance(value.type, UnrankedType):
        scalar = TensorType(value.type.dtype, ())  # The reshape checks the size at run time.
        (value,) = current().emit("np.reshape", [value], {"shape": ()}, [scalar])
    if value is None or not _is_one_real_number(value.type):
        shown = getattr(lift(target), "type", type(target).__name__)
        raise trace_error(
            f"a gradient is of one real float, but the function returns a {shown}",
            "Sum it, or use mlrt.vjp.",
        )
    return value


def _is_one_real_number(type: Type) -> bool:
    return (
        isinstance(type, TensorType)
        and all(size == 1 for size in type.shape)
        and type.dtype.kind != "c"
    )
