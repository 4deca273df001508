"""Computes the values that are not in the body, in NumPy, for one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.ir.graph import Op, Value
from mlrt.plan.masks.flat_code import (
    CannotSkip,
    FlatCode,
    Part,
    concrete,
    kernel_of,
    known_elements,
    type_of,
)
from mlrt_ops.core import dims
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind


def constant_value(value: Value) -> Array:
    """Compute a value that follows from constants alone, such as dequantized weights."""
    if value.constant is not None:
        return value.constant
    assert value.op is not None
    run = kernel_of(value.op).bind(value.op.operand_types, value.op.attributes)
    return np.asarray(run(*map(constant_value, value.op.operands)))


def _is_check(op: Op) -> bool:
    return kernel_of(op).kind is KernelKind.CHECK


class Prelude:
    """The ops of a prelude, ready to run."""

    def __init__(self, code: FlatCode) -> None:
        self._code = code
        self._steps: list[tuple[Op, Callable[..., Any]]] = [
            (op, kernel_of(op).bind(op.operand_types, op.attributes))
            for op in code.ops
            if code.parts[op.results[0]] in (Part.SIZES, Part.INPUTS)
            or (_is_check(op) and not code.is_body(op.results[0]))
        ]
        # The elements that it writes, in terms of the sizes.
        self.elements = dims.total(
            dims.product(type_of(op.results[0]).shape)
            for op, _ in self._steps
            if not kernel_of(op).aliases
        )

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Values:
        """Compute every value. Raises `CannotSkip` if an op fails, as it will in the region too."""
        values = Values(zip(self._code.inputs, map(np.asarray, inputs), strict=True))
        for op, run in self._steps:
            result, type = op.results[0], type_of(op.results[0])
            if (elements := known_elements(result)) is not None and not _is_check(op):
                array = np.array(concrete(elements, sizes), type.dtype)
                values[result] = array.reshape(concrete(type.shape, sizes))
                continue
            try:
                values[result] = np.asarray(run(*[values[x] for x in op.operands]))
            except Exception as error:
                raise CannotSkip(f"fails: {error}", op) from None
        return values


class Values(dict[Value, Array]):
    """The values of a prelude in one call. Constants are looked up on demand."""

    def __missing__(self, value: Value) -> Array:
        array = self[value] = constant_value(value)
        return array
