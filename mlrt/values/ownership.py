"""Keeps results apart from inputs, constants and each other.

Kernels write only to spare operands (see `reuse`), so inside a call values may share memory freely.
Copies are made only where a value crosses to or from user code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.ir.graph import Function
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorList


def copy_value(value: Any) -> Any:
    if isinstance(value, TensorList):
        return TensorList([copy_value(item) for item in value.items()])
    return None if value is None else np.array(value, order="C")


def copy_for_user(value: Any) -> Any:
    """A copy, in the form that users get."""
    return (
        list(map(copy_for_user, value.items()))
        if isinstance(value, TensorList)
        else copy_value(value)
    )


def has_fresh_results(function: Function) -> bool:
    """Whether each result is certainly a new buffer that no other shares."""
    return len(set(function.returns)) == len(function.returns) and all(
        value.op is not None
        and isinstance(value.op.definition, Kernel)
        and not value.op.definition.aliases
        for value in function.returns
    )


def detach(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """The results of a finished call, copied unless nothing else can see their memory."""
    taken: set[int] = set()
    for argument in arguments:
        for array in argument.items() if isinstance(argument, TensorList) else (argument,):
            taken.add(id(_owner(array)))

    def own(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, TensorList):
            return [own(item) for item in value.items()]
        owner = _owner(value)
        # Constants are read-only. A small view is copied so that it keeps no large buffer alive.
        alone = value.flags.writeable and value.flags.c_contiguous and id(owner) not in taken
        if (
            alone
            and isinstance(owner, np.ndarray)
            and owner.flags.owndata
            and owner.size == value.size
        ):
            taken.add(id(owner))
            return value
        return copy_value(value)

    return [own(value) for value in results]


def _owner(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array
