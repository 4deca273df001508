"""Constant folding: finds a built-in kernel's result before the program runs.

The simplifier, the lowering of native plans and the cost model all fold through this module. Each
of them decides only which results are small enough to be worth computing.

Folding never raises and never warns. Where a kernel fails, the op is left for the real run, which
reports the error with its location.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core import dims
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.symbolic import all_same
from mlrt_ops.core.types import RuleError, TensorType, Type


@attrs.frozen(eq=False)
class Folded:
    """A folded result. It is wrapped because None, the empty optional, is a valid result."""

    value: Any


def inferred_elements(type: Type) -> Array | None:
    """Return the elements of a tensor of `type`, if type inference knows all of them."""
    if not isinstance(type, TensorType) or type.values is None:
        return None
    if dims.static_size(type.values) is None or dims.static_size(type.shape) is None:
        return None
    shape: Any = type.shape
    return np.array(type.values, type.dtype).reshape(shape)


def placeholder(type: Type) -> Array:
    """Return zeros of `type` that take no memory, for an operand whose elements are not read."""
    if not isinstance(type, TensorType):
        raise RuleError(f"nothing is known of this {type}")
    shape: Any = type.shape
    return np.broadcast_to(np.zeros((), type.dtype), shape)


def fold_kernel(
    kernel: Kernel,
    attributes: Attributes,
    operand_types: Sequence[Type],
    constants: Mapping[int, Any],
) -> Folded | None:
    """Run one kernel with NumPy, and return its result, or None if it fails. See `fold_group`."""
    member = Member(kernel, attributes, tuple(range(len(operand_types))))
    return fold_group([member], operand_types, constants)


def fold_group(
    members: Sequence[Member], operand_types: Sequence[Type], constants: Mapping[int, Any]
) -> Folded | None:
    """Run a fusion group with NumPy, and return its last member's result, or None if it fails.

    `constants` has the values of the group's operands, by position. An operand that is missing
    gets a `placeholder`, so the result is meaningful only if no member reads its elements.
    """
    value_types = list(operand_types)
    try:
        values = [
            constants[position] if position in constants else placeholder(type)
            for position, type in enumerate(operand_types)
        ]
        with np.errstate(all="ignore"):
            for number, member in enumerate(members, 1):
                input_types = [value_types[position] for position in member.operands]
                run = member.kernel.bind(input_types, member.attributes)
                values.append(run(*[values[position] for position in member.operands]))
                if number < len(members):  # Only later members need this result's type.
                    value_types += member.kernel.infer(input_types, member.attributes)
    except Exception:
        return None
    return Folded(values[-1])


def identity_operand(
    kernel: Kernel,
    operand_types: Sequence[Type],
    constants: Sequence[Array | None],
    result_type: Type,
) -> int | None:
    """Return the position of an operand that the kernel returns unchanged, or None.

    An example is a cast to the operand's own dtype. `constants` has None for each operand whose
    elements are not known.
    """
    if kernel.identity_operand is None or not isinstance(result_type, TensorType):
        return None
    position = kernel.identity_operand(*constants)
    if position is None or not isinstance(operand := operand_types[position], TensorType):
        return None
    is_unchanged = operand.dtype == result_type.dtype and all_same(operand.shape, result_type.shape)
    return position if is_unchanged else None
