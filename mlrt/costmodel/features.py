"""Describes what a group does with operands of known shapes, in the terms of a calibration."""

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

NATIVE = "native"  # Stands for every routine but those of products, whatever its kernels.
LONE, TAPED = "lone", "taped"  # The forms of a kernel that is a whole tape, or a part of one.
BROADCAST = "broadcast"  # What NumPy spends to line up operands of different shapes.
RELAYOUT = "relayout"  # A copy of a strided view.


@attrs.frozen
class CostFeatures:
    """One call of one kernel, or of one fused loop."""

    kernel: str
    dtype: str = ""
    flops: int = 0
    bytes: int = 0
    reference_ns: float = 0  # What the kernel's own work rule makes of those two.
    row: int = 1  # The length of the result's rows,
    depth: int = 1  # and of the first operand's,
    growth: float = 1  # and how much larger the result is than that operand.
    terms: float = 1  # Flops for each element of the result.
    broadcasts: bool = False
    weights: int = 0  # If it reads a large constant: the bytes of all the program's constants.
    form: str = ""  # See `form_of`.


def form_of(kernel: Kernel, operands: Sequence[Type], given: Attributes) -> str:
    """What decides a kernel's fixed time: how many operands, and whether their types are known."""
    general = kernel.prepare is not None and kernel.specialize(operands, given) is None
    return "general" if general else str(len(operands))


def _load(
    name: str, work: Work, operands: Sequence[TensorType], result: TensorType, weights: int = 0
) -> CostFeatures:
    flops, moved, picoseconds = (
        number if isinstance(number, int) else 0
        for number in (work.flops, work.bytes, work.picoseconds)
    )
    first = operands[0] if operands else result
    sizes = [dims.static_size(x.shape) or 1 for x in (result, first)]
    row, depth = (dims.static_size(x.shape[-1:]) or 1 for x in (result, first))
    typical = next((x for x in operands if x.dtype != dtypes.BOOL), first)  # Not a mask.
    dtype = dtypes.NAMES[typical.dtype]
    shape = row, depth, sizes[0] / sizes[1], flops / sizes[0]
    return CostFeatures(name, dtype, flops, moved, picoseconds / 1000, *shape, weights=weights)


def relayout(view: TensorType, run: int) -> CostFeatures:
    """`run` elements at a time lie side by side."""
    load = _load(RELAYOUT, Work(0, traffic(view, view)), [view], view)
    return attrs.evolve(load, row=run, depth=run)


def without_copy(load: CostFeatures) -> CostFeatures:
    work = Work(load.flops, min(load.bytes, load.flops * 16))
    assert isinstance(work.picoseconds, int) and isinstance(work.bytes, int)
    return attrs.evolve(load, bytes=work.bytes, reference_ns=work.picoseconds / 1000)


def is_elementwise(kernel: Kernel) -> bool:
    fusable = kernel.scalar_expr is not None and "axis" not in kernel.attributes
    return fusable or isinstance(kernel.run, np.ufunc)


def _member(member: Member, known: Sequence[Type], result: Type, weights: int) -> CostFeatures:
    kernel = member.kernel
    data, attributes = kernel.resolve([known[i] for i in member.operands], member.attributes)
    tensors = [type for type in data if isinstance(type, TensorType)]
    if kernel.work is free or not isinstance(result, TensorType):
        return CostFeatures(kernel.name)
    if len(tensors) < len(data):  # It takes a list.
        return _load(kernel.name, Work(0, traffic(result, result)), [], result)
    load = _load(kernel.name, kernel.work(tensors, result, attributes), tensors, result, weights)
    if is_elementwise(kernel):
        run, shapes = _run_length(tensors, result), {x.shape for x in tensors if x.rank}
        return attrs.evolve(load, row=run, depth=run, growth=1, broadcasts=len(shapes) > 1)
    return load


def _run_length(operands: Sequence[TensorType], result: TensorType) -> int:
    """How many elements an elementwise loop covers before broadcasting makes it start again."""
    run, pattern = 1, None
    for axis in range(-1, -result.rank - 1, -1):
        if result.shape[axis] != 1:
            spans = [x.rank >= -axis and x.shape[axis] != 1 for x in operands]
            if pattern not in (None, spans):
                break
            run, pattern = run * (dims.static_size((result.shape[axis],)) or 1), spans
    return run


def forms_of(group: FusionGroup) -> tuple[str, ...]:
    pairs = zip(group.members, group.instructions, strict=True)
    return tuple(form_of(m.kernel, i.op.operand_types, m.attributes) for m, i in pairs)


def of_members(
    group: FusionGroup, known: Sequence[Type], forms: Sequence[str], program_weights: int
) -> list[CostFeatures]:
    """`known` has the types of the group's inputs, and then of each member's result."""
    constants = [value.constant for value in group.inputs]
    heavy = any(c is not None and c.ndim > 1 and c.size > 64 for c in constants)
    weights = program_weights if heavy and group.members[0].kernel.tune else 0
    results = known[len(group.inputs) :]
    return [
        attrs.evolve(_member(member, known, result, weights), form=form)
        for member, result, form in zip(group.members, results, forms, strict=True)
    ]
