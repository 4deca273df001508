"""Computes the results that need no commands, because they follow from constants and sizes.

A result that depends on symbolic sizes is computed again for each shape. Arithmetic on a few
integers stays symbolic element by element, so that a size which passes through a shape tensor is
still known to be the same size.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import constant_folding, dims, dtypes, symbolic, types
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.core.symbolic import is_symbolic
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import free
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import Progression, Sizes, View

# Every plan keeps its own folded constants, so larger ones are computed at each run.
_MAX_FOLDED_ELEMENTS = 256
_MAX_FOLDED_RANGE = 1 << 14  # The limit for a range of symbolic length, which has no native form.
_MAX_FLAGS = 8  # So few bools may be tests of a shape. Guards then make them constants.
_FAILS = "it fails on its constant operands"

_LINEAR_RULES: dict[str, Callable[..., Any]] = {
    "np.add": operator.add,
    "np.subtract": operator.sub,
    "np.negative": operator.neg,
    "np.astype": lambda x: x,
}
# What these kernels compute for one element, if operands and result are integers or bools.
_ELEMENT_RULES: dict[str, Callable[..., Any]] = _LINEAR_RULES | {
    "np.equal": operator.eq,
    "np.not_equal": operator.ne,
    "np.less": operator.lt,
    "np.less_equal": operator.le,
    "np.greater": operator.gt,
    "np.greater_equal": operator.ge,
    "np.maximum": max,
    "np.minimum": min,
    "np.abs": abs,
    "np.floor_divide": operator.floordiv,
    "np.remainder": operator.mod,
    "nn.divide": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "np.where": lambda condition, a, b: a if condition else b,
}


def fold(
    members: Sequence[Member], operands: Sequence[View], value_types: Sequence[TensorType]
) -> View | None:
    """The group's result as a known view, if it can be computed before the run."""
    result = value_types[-1]
    if result.values is not None and dims.static_size(result.values) is not None:
        return _of_integers(result.values, result)
    if not _is_foldable(members, operands, result):
        return _fold_empty(members[0], result)
    operand_types = value_types[: len(operands)]
    # A variable operand gets here only if the kernel reads just its shape.
    known = {position: x for position, x in enumerate(operands) if x.is_known}
    if len(members) == 1 and not all(x.is_constant for x in known.values()):
        inputs = [operands[position] for position in members[0].operands]
        if (elements := _fold_elements(members[0], inputs, result)) is not None:
            return _of_integers(elements, result)
    arguments = [
        known[position].value if position in known else symbolic.pack(x.shape)
        for position, x in enumerate(operands)
    ]
    run = functools.partial(_run_group, members, [type.dtype for type in operand_types])
    key = (id(members), *(_argument_key(x) for x in arguments))
    array: Any = symbolic.derive(run, *arguments, key=key)
    if symbolic.decide(operator.is_, array, None) if is_symbolic(array) else array is None:
        raise NotNative(_FAILS)
    if not is_symbolic(array):
        return View.of(array)
    view = View.of_derived(array, result.dtype, result.shape)  # type: ignore[arg-type]
    return _pin_flags(view) if _is_flags(result) else view


def _fold_empty(member: Member, result: TensorType) -> View | None:
    """Fold a copy or a view whose result is empty to a constant. Returns None for anything else.

    Other kernels have to run even then, since they may raise an error.
    """
    shape: Any = result.shape
    is_empty = any(symbolic.same(size, 0) for size in shape)
    if is_empty and member.kernel.kind in (KernelKind.COPY, KernelKind.VIEW):
        return View.zero(result.dtype).broadcast(shape)
    return None


def _argument_key(argument: Any) -> object:
    if is_symbolic(argument):
        return argument.key
    if isinstance(argument, tuple):
        return argument
    is_small = argument.size <= _MAX_FOLDED_ELEMENTS
    return (argument.dtype, argument.shape, argument.tobytes()) if is_small else object()


def _run_group(members: Sequence[Member], operand_dtypes: Sequence[DType], *operands: Any) -> Any:
    """The group's result in C order, or None if it fails. An operand is an array or a shape."""
    arrays = {i: x for i, x in enumerate(operands) if not isinstance(x, tuple)}
    operand_types = [
        types.constant_type(x) if position in arrays else TensorType(dtype, x)
        for position, (dtype, x) in enumerate(zip(operand_dtypes, operands, strict=True))
    ]
    folded = constant_folding.fold_group(members, operand_types, arrays)
    return None if folded is None else np.asarray(folded.value, order="C")


def _is_foldable(members: Sequence[Member], operands: Sequence[View], result: TensorType) -> bool:
    """Whether the group's result is the same in every run, and worth storing as a constant."""
    kernel = members[0].kernel
    if not kernel.reads_data:
        return True
    if not all(x.is_known for x in operands):
        return False
    if kernel.work is free and kernel.lowering is not None:
        return False  # The rule returns a view of the constant, so plans share its packed copy.
    # An impure kernel that gives one bool is a check. If it passes now, it always will.
    is_check = result.dtype == dtypes.BOOL and not result.rank
    if not (is_check or all(member.kernel.effects.pure for member in members)):
        return False
    size: Any = dims.static_size(result.shape)
    if not is_symbolic(size):
        return bool(size <= _MAX_FOLDED_ELEMENTS)
    return kernel.kind is KernelKind.CREATION and not kernel.lowering and size <= _MAX_FOLDED_RANGE


def _is_flags(type: TensorType) -> bool:
    size = dims.static_size(type.shape)
    return type.dtype == dtypes.BOOL and types.has_few_elements(size) and (size or 0) <= _MAX_FLAGS


def _pin_flags(view: View) -> View:
    return View.of(np.array(list(map(bool, view.integers))).reshape(view.shape))


def _of_integers(elements: Sequence[Any], type: TensorType) -> View:
    shape: Any = type.shape
    return View.of_integers(list(map(symbolic.simplify, elements)), type.dtype, shape)


def counting(shape: Sizes) -> View:
    """A known view of 0, 1, 2, ... in int64, laid out in `shape`."""
    array = symbolic.derive(np.arange, 0, math.prod(shape), 1, dtypes.I64)
    return View.of_derived(array, dtypes.I64, shape)


def is_few_integers(x: View) -> bool:
    return x.dtype.kind in "iub" and types.has_few_elements(x.size) and x.is_known


def _fits(dtype: DType, *numbers: int) -> bool:
    lowest, highest = dtypes.limits(dtype)
    return all(lowest <= number <= highest for number in numbers)


def _fold_elements(member: Member, inputs: Sequence[View], result: TensorType) -> Sizes | None:
    """The elements of a small integer result, by Python's arithmetic. None if that cannot tell."""
    is_integer = result.dtype.kind in "iu" and types.has_few_elements(
        dims.static_size(result.shape)
    )
    if not (is_integer or _is_flags(result)) or not all(map(is_few_integers, inputs)):
        return None
    kernel = member.kernel
    try:
        if (rule := _ELEMENT_RULES.get(kernel.name)) is not None:
            arrays = [np.array(x.integers, object).reshape(x.shape) for x in inputs]
            columns = (array.flat for array in np.broadcast_arrays(*arrays))
            elements: Any = list(map(rule, *columns))
        elif kernel.symbolic_operands is not None and is_integer:
            # Type inference follows the elements of int64 tensors only.
            widened = [TensorType(dtypes.I64, x.shape, x.integers) for x in inputs]
            elements = kernel.infer(widened, member.attributes)[0].values  # type: ignore[union-attr]
        else:
            return None
    except (RuleError, ZeroDivisionError):
        return None
    if not is_integer:
        return tuple(map(bool, elements))
    return tuple(elements) if elements is not None and _fits(result.dtype, *elements) else None


def progression_of(
    members: Sequence[Member], operands: Sequence[View], dtypes_of_members: Sequence[DType]
) -> Progression | None:
    """The values of a group's result in the trips of a loop, if it is linear in a counter."""
    counter = next(filter(None, (x.buffer.progression for x in operands)), None)
    if counter is None or not all(symbolic.same(x.size, 1) for x in operands):
        return None
    if not all(x.buffer.progression or is_few_integers(x) for x in operands):
        return None
    values = [
        x.buffer.progression or counter._replace(start=x.integers[0], step=0) for x in operands
    ]
    for member, dtype in zip(members, dtypes_of_members, strict=True):
        rule = _LINEAR_RULES.get(member.kernel.name)
        if rule is None or dtype.kind not in "iu":
            return None
        starts, steps, _ = zip(*(values[index] for index in member.operands), strict=True)
        values.append(Progression(rule(*starts), rule(*steps), counter.trips))
        if not _fits(dtype, values[-1].start, values[-1].last):
            return None
    return values[-1]
