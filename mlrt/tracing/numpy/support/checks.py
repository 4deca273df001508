"""Checks of arguments, made while tracing or when the program runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.tracer import Tracer


def ensure(x: Any, condition: Any, message: str) -> Any:
    """Return `x`, checking that `condition` holds everywhere.

    A traced condition is checked when the program runs, provided that the result is used.
    """
    if isinstance(condition, Tracer):
        return tracer.emit("mlrt.ensure", x, condition, message=message)
    if not np.all(condition):
        raise ValueError(message)
    return x


def check_option(name: str, value: Any, *supported: Any) -> None:
    """Raise unless the argument `name` has one of the `supported` values."""
    if isinstance(value, Tracer | np.ndarray) or value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"{name}={value!r} cannot be traced; it must be {choices}")


def check_order_and_device(order: Any = "K", device: Any = None) -> None:
    """Accept only values that need no action: a program chooses its layouts, and uses the CPU."""
    check_option("order", order, "K", "A", "C", None)
    check_option("device", device, "cpu", None)
