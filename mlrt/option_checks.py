"""Checks of the options that users pass, which several layers share."""

from __future__ import annotations

from typing import Any

from mlrt.errors import InputError

_NO_LIMIT = 2**62  # Any count still fits an int64 attribute of a program.


def check_count(name: str, value: Any, low: int, high: int = _NO_LIMIT) -> int:
    """Return the option `name` as an int. Raises `InputError` unless it is one, and in range."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        span = f"from {low} to {high}" if high < _NO_LIMIT else f"of at least {low}"
        raise InputError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    """Return the option `name` as a bool. Raises `InputError` unless it is True or False."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)
