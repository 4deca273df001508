"""The ways to compile a Python function: `mlrt.trace`, `@mlrt.function` and `mlrt.export`.

`trace` and `export` give a `Program` at once. `function` gives a `Function`, which traces when it
is called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import (
    Any,
    ParamSpec,
    TypeVar,
    overload,
)

from mlrt.api.program import (
    Program,
    module_of,
    unplaced_entries,
)
from mlrt.api.runtime import Runnable
from mlrt.errors import InputError
from mlrt.option_checks import check_count
from mlrt.tracing import linking, record
from mlrt.tracing.polymorphic_function import Function, selector_of, signatures_of
from mlrt.tracing.scope import Trace
from mlrt.tracing.trace_selection import overload_names

__all__ = ["MAX_TRACES", "Function", "export", "function", "trace"]

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

MAX_TRACES = 64  # The default. More usually means that a changing size or int needs a signature.


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Program:
    """Compile a NumPy function into a program, for arguments like the examples.

    Whatever else the function reads, such as a global array, is copied as it is now.

    Args:
        function: The function to trace. It may be an `async def`.
        *examples: Arrays, numbers, strings or `TensorSpec`s, which may nest in tuples, lists, dicts
            and dataclasses. Each becomes an input. An array fixes that input's dtype and shape, so
            use a spec for sizes that vary.
        **named: The same, for arguments by name.

    Returns:
        A program with an input for each array in the arguments, and an output for each in the
        result. They are named by their paths, such as "batch.ids" or "output_0".

    Raises:
        InputError: The examples do not fit the function's parameters, or cannot be traced.
        TraceError: The function does something that a program cannot.

    Example:
        >>> program = mlrt.trace(lambda x: x.sum(axis=1), mlrt.TensorSpec(("n", 3), "float64"))
        >>> program.run_sync(np.ones((2, 3)))
        {'output_0': array([3., 3.])}
    """
    if isinstance(function, Function) and not signatures_of(function):
        function = selector_of(function).function  # So that errors name the user's line.
    return record.program_of(record.trace_of(function, *examples, **named))


@overload
def function(
    python: Callable[_Params, _Result], /, *, signatures: Any = ..., max_traces: int = ...
) -> Function[_Params, _Result]: ...
@overload
def function(
    *, signatures: Any = ..., max_traces: int = ...
) -> Callable[[Callable[_Params, _Result]], Function[_Params, _Result]]: ...
def function(
    python: Callable[..., Any] | None = None,
    /,
    *,
    signatures: Any = (),
    max_traces: int = MAX_TRACES,
) -> Any:
    """Decorate a NumPy function or method, so that it is traced and compiled when it is called.

    Tracing runs the function on placeholders for its arrays, and records what it computes. So its
    Python code, such as `print`, runs while it is traced and not at each call, and it branches on
    an array's values with `mlrt.cond`. docs/tracing.md has the rules.

    Arrays and floats among the arguments are inputs. Without `signatures`, ints, bools and strings
    are constants, so each new value is traced again, and a list is a container, not an array.

    Args:
        python: The function. Leave it out to get a decorator with the other options.
        signatures: A list of signatures, each a tuple of `TensorSpec`s or a dict of them by name. A
            call takes the first that it fits. Without any, each new dtype or shape is traced.
        max_traces: How many traces to keep. The least recently used is evicted.

    Returns:
        A `Function`; or, without `python`, a decorator that makes one.

    Raises:
        InputError: `python` is not callable, or an option is not valid.

    Example:
        >>> @mlrt.function(signatures=[(mlrt.TensorSpec(("n",), "float64"),)])
        ... def centre(x):
        ...     return x - x.mean()
        >>> centre([1, 2, 6]).tolist()
        [-2.0, -1.0, 3.0]
    """
    if not isinstance(signatures, list | tuple) or not all(
        isinstance(signature, list | tuple | Mapping) for signature in signatures
    ):
        raise InputError("signatures is a list of tuples, such as [(mlrt.TensorSpec(...),)]")
    limit = check_count("max_traces", max_traces, 1)
    decorate = functools.partial(Function, signatures=list(signatures), max_traces=limit)
    return decorate if python is None else decorate(python)


def export(functions: Mapping[str, Runnable], /) -> Program:
    """Put several functions and programs in one program, where they share variables and constants.

    Args:
        functions: What to export, by name. A `Function` is traced for its `signatures`, of which
            the second is exported as "name#1", and so on. One without any is traced for a call with
            no arguments if it can be, and otherwise for the arguments of its latest trace.

    Returns:
        A program in which `program[name]` selects a function.

    Raises:
        InputError: A name is empty or has a "#", or a value cannot be exported.
        TraceError: A function does something that a program cannot.

    Example:
        >>> vector = mlrt.TensorSpec(("n",), "int64")
        >>> total = mlrt.function(lambda x: x.sum(), signatures=[(vector,)])
        >>> both = mlrt.export({"total": total, "negate": mlrt.trace(lambda x: -x, vector)})
        >>> both["negate"].run_sync([1, 2])
        {'output_0': array([-1, -2])}
    """
    if not isinstance(functions, Mapping) or not functions:
        raise InputError('export takes a dict, such as {"encode": encode, "decode": decode}')
    combined = Trace(reserved_names=functions)
    for name, callee in functions.items():
        if not isinstance(name, str) or not name or "#" in name:
            raise InputError(f"{name!r} cannot name a function: use a string without '#'")
        if isinstance(callee, Program):
            for entry, exported in zip(
                unplaced_entries(callee), overload_names(name), strict=False
            ):
                linking.link(combined, module_of(callee), entry.name, exported)
        elif isinstance(callee, Function):
            selector_of(callee).export(combined, name)
        else:
            raise InputError(
                f"{name!r} must be a Function or a Program, not {type(callee).__name__}"
            )
    return record.program_of(combined)
