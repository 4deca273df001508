"""Context managers that say how to use them, when they are used without their block."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, NoReturn, TypeVar

Value = TypeVar("Value")


class _Misuses:
    def __init__(self, usage: str) -> None:
        self._usage = usage

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"this is a context manager: write {self._usage}")

    def __getattr__(self, name: str) -> NoReturn:
        advice = "" if name.startswith("_") else f": write {self._usage}"
        raise AttributeError(f"this is a context manager, which has no {name!r}{advice}")

    __iter__ = __aiter__ = _refuse


class AsyncBlock(_Misuses, Generic[Value]):
    """Wraps an async context manager, so that misusing it gives an error that shows `usage`."""

    def __init__(self, manager: AbstractAsyncContextManager[Value], usage: str) -> None:
        super().__init__(usage)
        self._manager = manager

    # These return the manager's own coroutines, so that Ctrl-C finds no frame of theirs later.
    def __aenter__(self) -> Any:
        return self._manager.__aenter__()

    def __aexit__(self, *exception: Any) -> Any:
        return self._manager.__aexit__(*exception)

    __enter__ = __exit__ = _Misuses._refuse


class Block(_Misuses, Generic[Value]):
    """Like `AsyncBlock`, for a synchronous context manager."""

    def __init__(self, manager: AbstractContextManager[Value], usage: str) -> None:
        super().__init__(usage)
        self._manager = manager

    def __enter__(self) -> Value:
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._manager.__exit__(*exception)

    __aenter__ = __aexit__ = _Misuses._refuse
