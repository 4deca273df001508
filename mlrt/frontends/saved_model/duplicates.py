"""Recognises functions that compute the same thing.

Keras exports each model under two signatures, through separate copies of its functions. Without
this, the compiler would optimise both, and fold and save their weights twice.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from mlrt.ir.graph import Function
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import STRING

_MAX_COMPARED_BYTES = 1 << 16  # Larger constants are equal only if they are the same array.


def structure_of(function: Function, functions: Mapping[str, Function]) -> Hashable:
    """A key that is equal for functions that differ only in their names and locations."""

    def key_of(attribute: Any) -> Hashable:
        if isinstance(attribute, FunctionRef):
            return structure_of(functions[attribute.name], functions)
        if isinstance(attribute, tuple):
            return tuple(map(key_of, attribute))
        if not isinstance(attribute, np.ndarray):
            return attribute  # type: ignore[no-any-return]
        if attribute.nbytes > _MAX_COMPARED_BYTES:
            return id(attribute)
        return tuple(attribute.flat) if attribute.dtype == STRING else attribute.tobytes()

    values = [*function.params, *(result for op in function.ops for result in op.results)]
    numbers = {value: number for number, value in enumerate(values)}
    ops = tuple(
        (op.definition, *(numbers[x] for x in op.operands), key_of(tuple(op.attributes.items())))
        for op in function.ops
    )
    value_types = tuple(value.type for value in values)
    return ops, value_types, tuple(numbers[value] for value in function.returns)
