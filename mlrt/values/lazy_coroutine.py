"""The result of an async function that untraced code has called, and may or may not await."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeAlias

import numpy as np

from mlrt.values import call_sites
from mlrt.values.call_sites import CallSite

AnyCoroutine: TypeAlias = Coroutine[Any, Any, Any]
_UNSET: Any = object()
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "ne", "gt", "ge")


class LazyCoroutine(AnyCoroutine):
    """A coroutine that also stands for its result.

    An event loop runs it as any other. If it is indexed, unpacked or used as an array instead, it
    is passed to `run`, which waits for its result.
    """

    def __init__(self, name: str, coroutine: AnyCoroutine, run: Callable[[AnyCoroutine], Any]):
        self._name, self._coroutine, self._run, self._value = name, coroutine, run, _UNSET

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.CoroutineType  # For `inspect.iscoroutine`.

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        if self.has_value():
            return call_sites.ready(self._value).__await__()
        return self._coroutine.__await__()

    def has_value(self) -> bool:
        return self._value is not _UNSET

    def value(self) -> Any:
        """The result as traced code gets it, for which this thread may have to wait."""
        if not self.has_value():
            with contextlib.closing(self):  # It may be cancelled before it starts.
                self._value = self._run(self._coroutine)
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (hasattr(np.ndarray, name) or hasattr(dict, name)):
            return getattr(self.value(), name)
        if name.startswith("cr_") or name in ("__name__", "__qualname__"):
            return getattr(self._coroutine, name)
        raise AttributeError(f"a call of {self._name} has no attribute {name!r}: await it")

    def __bool__(self) -> bool:
        return True  # As for any coroutine. Otherwise `__len__` would run it.

    def __eq__(self, other: object) -> Any:
        if not self.has_value() and CallSite.of_caller().operation() != call_sites.COMPARED:
            return NotImplemented  # A container is looking for a coroutine, as in `list.remove`.
        return self.value() == value_of(other)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        if not self.has_value():
            return f"<a call of {self._name}, which runs when it is awaited or used>"
        return repr(self._value)


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    """Give `LazyCoroutine` a special method that applies `function` to its value."""

    def method(self: LazyCoroutine, *others: Any) -> Any:
        operands = [self.value(), *map(value_of, others)]
        return function(*(reversed(operands) if reflected else operands))

    setattr(LazyCoroutine, name, method)


for _name in (*_ARITHMETIC, *_BITWISE):
    _forward(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _forward(f"__r{_name}__", getattr(operator, f"__{_name}__"), reflected=True)
for _name in (*_COMPARISONS, "neg", "pos", "abs", "invert", "index", "getitem", "setitem"):
    _forward(f"__{_name}__", getattr(operator, _name))
for _builtin in (iter, len, int, float):
    _forward(f"__{_builtin.__name__}__", _builtin)


def value_of(x: Any) -> Any:
    """The value of a `LazyCoroutine`, or else `x` itself."""
    return x.value() if isinstance(x, LazyCoroutine) else x
