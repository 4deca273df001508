"""Cost features: the numbers that describe one kernel call, from which `Machine` predicts its time.

This module derives them for kernels that run in NumPy. `native_features` does so for native plans.
The field names of `CostFeatures` and the strings below are saved in calibration files, so they
cannot be renamed.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from mlrt.plan.fusion_groups import FusionGroup
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.core.work import Work, free, traffic

# What a calibration times as if it were a kernel.
BROADCAST = "broadcast"  # NumPy's extra dispatch time for operands of different shapes.
RELAYOUT = "relayout"  # Copying a strided view into contiguous memory.

_IN_PLACE_BYTES_PER_FLOP = 16  # The most that an in-place update is assumed to move.
_MAX_SMALL_CONSTANT = 64  # Elements. A larger constant matrix counts as weights.


@attrs.frozen
class CostFeatures:
    """The description of one call of a kernel in NumPy, from which it is priced."""

    kernel: str  # The kernel's name, or `RELAYOUT`.
    dtype: str = ""  # The operands' dtype, unless the result is text.
    flops: int = 0
    bytes: int = 0  # Read and written.
    reference_ns: float = 0  # The time that the kernel's own work rule estimates.
    row: int = 1  # The length of the result's last axis.
    depth: int = 1  # The length of the first operand's last axis.
    growth: float = 1  # The result's size over the first operand's.
    terms: float = 1  # Flops for each element of the result.
    broadcasts: bool = False  # Whether the operands of an elementwise kernel differ in shape.
    # The bytes of all the program's constants if this call reads a large one, and otherwise 0.
    # That total decides which level of cache the constant comes from.
    weights: int = 0
    form: str = ""  # Selects among the kernel's dispatch times. See `form_of`.


def form_of(kernel: Kernel, operands: Sequence[Type], attributes: Attributes) -> str:
    """Return the `CostFeatures.form` of a NumPy call whose operands have these declared types.

    That is "general" if the kernel has a fast path (`Kernel.prepare`) that these types rule out,
    and otherwise the number of operands.
    """
    is_general = kernel.prepare is not None and kernel.specialize(operands, attributes) is None
    return "general" if is_general else str(len(operands))


def forms_of(group: FusionGroup) -> tuple[str, ...]:
    """Return the `form_of` each member of `group`."""
    return tuple(
        form_of(member.kernel, instruction.op.operand_types, member.attributes)
        for member, instruction in zip(group.members, group.instructions, strict=True)
    )


def of_members(
    group: FusionGroup, value_types: Sequence[Type], forms: Sequence[str], constant_bytes: int
) -> list[CostFeatures]:
    """Return the features of each member of `group`, when it runs kernel by kernel in NumPy.

    `value_types` has the types of the group's inputs, and then of each member's result.
    `constant_bytes` is the size of all the program's constants.
    """
    constants = [value.constant for value in group.inputs if value.constant is not None]
    reads_weights = any(x.ndim > 1 and x.size > _MAX_SMALL_CONSTANT for x in constants)
    weights = constant_bytes if reads_weights and group.members[0].kernel.tune else 0
    results = value_types[len(group.inputs) :]
    return [
        attrs.evolve(_member_features(member, value_types, result, weights), form=form)
        for member, result, form in zip(group.members, results, forms, strict=True)
    ]


def relayout(view: TensorType, contiguous_run: int) -> CostFeatures:
    """Return the features of copying a view whose elements are adjacent in runs of that length."""
    features = _from_work(RELAYOUT, Work(0, traffic(view, view)), [view], view)
    return attrs.evolve(features, row=contiguous_run, depth=contiguous_run)


def of_callback(
    name: str, work: Work, operands: Sequence[TensorType], result: TensorType, ns: float
) -> list[CostFeatures]:
    """Return the features of a kernel that a native plan calls back, and of storing its result."""
    run = dims.static_size(result.shape) or 1
    call = attrs.evolve(_from_work(name, work, operands, result), reference_ns=ns)
    return [call, relayout(result, run)]


def appended(features: CostFeatures, share: float) -> CostFeatures:
    """Return the features of a concatenation in place, which writes only `share` of its result."""
    return attrs.evolve(
        features, bytes=round(features.bytes * share), reference_ns=features.reference_ns * share
    )


def without_copy(features: CostFeatures) -> CostFeatures:
    """Return the features of the same call when it updates its operand in place."""
    work = Work(features.flops, min(features.bytes, features.flops * _IN_PLACE_BYTES_PER_FLOP))
    assert isinstance(work.picoseconds, int) and isinstance(work.bytes, int)
    return attrs.evolve(features, bytes=work.bytes, reference_ns=work.picoseconds / 1000)


def is_elementwise(kernel: Kernel) -> bool:
    """Whether the kernel costs what an elementwise loop does.

    A ufunc does, and so does a scalar expression that does not work along an axis.
    """
    is_pointwise_expr = kernel.scalar_expr is not None and "axis" not in kernel.attributes
    return is_pointwise_expr or isinstance(kernel.run, np.ufunc)


def _member_features(
    member: Member, value_types: Sequence[Type], result: Type, weights: int
) -> CostFeatures:
    kernel = member.kernel
    operand_types = [value_types[index] for index in member.operands]
    data, attributes = kernel.resolve(operand_types, member.attributes)
    tensors = [type for type in data if isinstance(type, TensorType)]
    if kernel.work is free or not isinstance(result, TensorType):
        return CostFeatures(kernel.name)
    if len(tensors) < len(data):  # A kernel that takes a list costs a copy of its result.
        return _from_work(kernel.name, Work(0, traffic(result, result)), [], result)
    work = kernel.work(tensors, result, attributes)
    features = _from_work(kernel.name, work, tensors, result, weights)
    if not is_elementwise(kernel):
        return features
    length = _inner_loop_length(tensors, result)
    broadcasts = len({operand.shape for operand in tensors if operand.rank}) > 1
    return attrs.evolve(features, row=length, depth=length, growth=1, broadcasts=broadcasts)


def _from_work(
    name: str, work: Work, operands: Sequence[TensorType], result: TensorType, weights: int = 0
) -> CostFeatures:
    """Return the features of a call that does `work`. An amount that is symbolic counts as 0."""
    flops, bytes_moved, picoseconds = (
        amount if isinstance(amount, int) else 0
        for amount in (work.flops, work.bytes, work.picoseconds)
    )
    first = operands[0] if operands else result
    first_non_mask = next((x for x in operands if x.dtype != dtypes.BOOL), first)
    result_size = dims.static_size(result.shape) or 1
    return CostFeatures(
        kernel=name,
        dtype=dtypes.NAMES[result.dtype if result.dtype == dtypes.STRING else first_non_mask.dtype],
        flops=flops,
        bytes=bytes_moved,
        reference_ns=picoseconds / 1000,
        row=dims.static_size(result.shape[-1:]) or 1,
        depth=dims.static_size(first.shape[-1:]) or 1,
        growth=result_size / (dims.static_size(first.shape) or 1),
        terms=flops / result_size,
        weights=weights,
    )


def _inner_loop_length(operands: Sequence[TensorType], result: TensorType) -> int:
    """Return how many elements the innermost loop of an elementwise kernel covers.

    NumPy merges trailing axes for as long as the same operands are broadcast along them.
    """
    length, inner_spans = 1, None
    for axis in range(-1, -result.rank - 1, -1):
        if result.shape[axis] == 1:
            continue
        spans = [x.rank >= -axis and x.shape[axis] != 1 for x in operands]
        if inner_spans not in (None, spans):
            break
        length *= dims.static_size((result.shape[axis],)) or 1
        inner_spans = spans
    return length
