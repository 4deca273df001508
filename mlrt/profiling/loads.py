"""Describes what a unit does with operands of known shapes, in the terms of a calibration."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from mlrt.link import units
from mlrt.link.units import Unit
from mlrt_ops import dims, dtypes
from mlrt_ops.attributes import Attributes
from mlrt_ops.dtypes import Array
from mlrt_ops.formula import Unsupported, flatten
from mlrt_ops.fused import Member, apply_formula, stand_in
from mlrt_ops.kernel import Kernel
from mlrt_ops.types import RuleError, TensorType, Type
from mlrt_ops.work import Work, free, traffic

NATIVE = "native"  # Stands for every fused loop, whatever its kernels.
BROADCAST = "broadcast"  # What NumPy spends to line up operands of different shapes.
RELAYOUT = "relayout"  # A copy of a strided view.


@attrs.frozen
class Load:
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
) -> Load:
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
    return Load(name, dtype, flops, moved, picoseconds / 1000, *shape, weights=weights)


def relayout(view: TensorType, run: int) -> Load:
    """`run` elements at a time lie side by side."""
    load = _load(RELAYOUT, Work(0, traffic(view, view)), [view], view)
    return attrs.evolve(load, row=run, depth=run)


def without_copy(load: Load) -> Load:
    work = Work(load.flops, min(load.bytes, load.flops * 16))
    assert isinstance(work.picoseconds, int) and isinstance(work.bytes, int)
    return attrs.evolve(load, bytes=work.bytes, reference_ns=work.picoseconds / 1000)


def is_elementwise(kernel: Kernel) -> bool:
    fusable = kernel.formula is not None and "axis" not in kernel.attributes
    return fusable or isinstance(kernel.run, np.ufunc)


def _member(member: Member, known: Sequence[Type], result: Type, weights: int) -> Load:
    kernel = member.kernel
    data, attributes = kernel.resolve([known[i] for i in member.operands], member.attributes)
    tensors = [type for type in data if isinstance(type, TensorType)]
    if kernel.work is free or not isinstance(result, TensorType):
        return Load(kernel.name)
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


def _native(unit: Unit, known: Sequence[Type], constants: Sequence[Array | None]) -> Load | None:
    tensors = [type for type in known if isinstance(type, TensorType)]
    if len(tensors) < len(known):
        return None
    try:
        exprs = list(map(stand_in, range(len(constants)), tensors, constants))
        for member in unit.members:
            given = [known[index] for index in member.operands]
            operands = [exprs[index] for index in member.operands]
            exprs.append(apply_formula(member.kernel, member.attributes, given, operands))
    except (Unsupported, RuleError):
        return None
    nodes = flatten(exprs[-1])
    inputs = [tensors[node[3]] for node in nodes if node[0] == "input"]
    space = max(tensors, key=lambda type: dims.static_size(type.shape) or 0)
    steps = sum(_STEP_WEIGHTS.get(op, 1) * max(1, dtype.itemsize // 4) for op, _, dtype, _ in nodes)
    work = Work(space.size * math.ceil(steps / 4), traffic(*inputs, tensors[-1]))
    load = _load(NATIVE, work, [space], space)
    reduces = any(node[0].startswith("row_") for node in nodes)
    run = load.row if reduces else _run_length(inputs, space)
    return attrs.evolve(load, dtype="", row=run, depth=1 + reduces)


# Relative to one vector addition. Four of those take as long as one of NumPy's flops.
_STEP_WEIGHTS = {"literal": 0, "input": 0, "div": 4, "sqrt": 4, "row_sum": 6, "row_max": 6}


def forms_of(unit: Unit) -> tuple[str, ...]:
    pairs = zip(unit.members, unit.instructions, strict=True)
    return tuple(form_of(m.kernel, i.op.operand_types, m.attributes) for m, i in pairs)


def of_members(
    unit: Unit, known: Sequence[Type], forms: Sequence[str], program_weights: int
) -> list[Load]:
    """`known` has the types of the unit's inputs, and then of each member's result."""
    constants = [value.constant for value in unit.inputs]
    heavy = any(c is not None and c.ndim > 1 and c.size > 64 for c in constants)
    weights = program_weights if heavy and unit.members[0].kernel.tune else 0
    results = known[len(unit.inputs) :]
    return [
        attrs.evolve(_member(member, known, result, weights), form=form)
        for member, result, form in zip(unit.members, results, forms, strict=True)
    ]


def as_run(unit: Unit, known: Sequence[Type], members: list[Load]) -> list[Load]:
    """One native loop in place of `members`, where the linked code would choose that."""
    least = unit.least_fused_ns(units.TUNING_NS)
    if least is None or sum(load.reference_ns for load in members) < least:
        return members
    native = _native(unit, known, [value.constant for value in unit.inputs])
    return [native] if native else members
