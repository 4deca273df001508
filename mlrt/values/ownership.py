"""Ensures that a call's results share no memory with its inputs, constants or each other.

A kernel writes only to an operand that nothing else can read (see `mlrt.plan.buffer_reuse`), so
inside a call values may share memory freely. Copies are made only where a value crosses to or from
user code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.ir.graph import Function
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorList


def copy_value(value: Any) -> Any:
    """Return a C-contiguous deep copy of a tensor, a list or an optional."""
    if isinstance(value, TensorList):
        return TensorList([copy_value(item) for item in value.items()])
    return None if value is None else np.array(value, order="C")


def copy_for_user(value: Any) -> Any:
    """Return a deep copy in the form that users get, with Python lists for `TensorList`s.

    A tensor on a device cannot be written, and so is not copied.
    """
    if type(value) is DeviceTensor:
        return value.array
    return (
        list(map(copy_for_user, value.items()))
        if isinstance(value, TensorList)
        else copy_value(value)
    )


def size_in_bytes(value: Any) -> int:
    """Return how much a copy of a tensor, a list or an optional has to move."""
    if isinstance(value, TensorList):
        return sum(map(size_in_bytes, value.items()))
    return getattr(value, "nbytes", 0)


def has_fresh_results(function: Function) -> bool:
    """Whether each result is certainly a new buffer that no other shares."""
    return len(set(function.returns)) == len(function.returns) and all(
        value.op is not None
        and isinstance(value.op.definition, Kernel)
        and not value.op.definition.aliases
        for value in function.returns
    )


def detach(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Return the results of a finished call, copying each unless it is its memory's only user."""
    owners_in_use: set[int] = set()
    for argument in arguments:
        for array in argument.items() if isinstance(argument, TensorList) else (argument,):
            owners_in_use.add(id(_memory_owner(array)))

    def detach_value(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, TensorList):
            return [detach_value(item) for item in value.items()]
        owner = _memory_owner(value)
        if (
            value.flags.writeable  # Constants and variables are read-only.
            and value.flags.c_contiguous
            and id(owner) not in owners_in_use
            and isinstance(owner, np.ndarray)
            and owner.flags.owndata
            and owner.size == value.size  # A small view would keep a large buffer alive.
        ):
            owners_in_use.add(id(owner))
            return value
        return copy_value(value)

    return [detach_value(value) for value in results]


def _memory_owner(array: Any) -> Any:
    """Return the array at the end of a chain of views."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array
