"""`np.where`, `np.select` and `np.piecewise`, which choose each element by a condition."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import emit
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    cast,
    promote,
)
from mlrt.tracing.numpy.support.registration import MISSING, implements
from mlrt_ops.core import dtypes


@implements(np.where)
def where(condition: Any, x: Any = MISSING, y: Any = MISSING, /) -> Any:
    if x is MISSING and y is MISSING:
        return np.nonzero(condition)
    if x is MISSING or y is MISSING:
        raise ValueError("either both or neither of x and y should be given")
    return emit("np.where", condition, *promote(x, y))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promote(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        if as_tracer(condition).dtype != dtypes.BOOL:
            raise TypeError("conditions must hold booleans")
        result = where(condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    x = as_tracer(x)
    is_sequence = isinstance(condlist, list | tuple) or condlist.ndim > x.ndim
    conditions = [cast(condition, bool) for condition in (condlist if is_sequence else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    result = np.zeros_like(x)
    for condition, function in zip(conditions, funclist, strict=True):
        result[condition] = (
            function(x[condition], *args, **options) if callable(function) else function
        )
    return result
