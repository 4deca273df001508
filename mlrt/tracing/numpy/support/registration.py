"""`implements` registers the traced implementation of a NumPy function or an array method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.tracer import Tracer, WeakScalar

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

MISSING: Any = object()  # The default of a parameter for which None has a meaning.


def implements(
    *functions: Any, method: str | tuple[str, ...] = (), may_alias: bool = False
) -> Callable[[Implementation], Implementation]:
    """A decorator that registers its function as the implementation of NumPy's `functions`.

    `method` is the name of an array method to register too, or a tuple of names. Unless
    `may_alias`, the user gets results that share memory with nothing, even if the implementation
    returns views.
    """

    def register(implementation: Implementation) -> Implementation:
        @functools.wraps(implementation)
        def with_copied_results(*args: Any, **kwargs: Any) -> Any:
            return _copy_arrays(implementation(*args, **kwargs))

        registered = implementation if may_alias else with_copied_results
        dispatch.function(*functions)(registered)
        method_names = (method,) if isinstance(method, str) else method
        dispatch.method(*method_names)(registered)
        return implementation

    return register


def _copy_arrays(result: Any) -> Any:
    """Copy the traced arrays in a result, which may be a list, a tuple or a named tuple."""
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))(map(_copy_arrays, result))
    is_array = isinstance(result, Tracer) and not isinstance(result, WeakScalar)
    return tracer.copy(result) if is_array else result
