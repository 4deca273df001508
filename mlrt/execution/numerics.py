"""The checks behind `check_numerics=True`, which find the op that first gives a NaN or infinity.

Ops that only move or select elements cannot make one, and are not checked. So a NaN that marks a
missing input is harmless until something computes with it. Masks are written with -inf, so an op
may pass that on from an operand. But whatever leaves the call has to be finite.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.ir.kernel_errors import kernel_error
from mlrt.passes.rejoin import original_order
from mlrt.plan.data_dependence import DataDependence, Dependence
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import TensorList

_KINDS_THAT_MOVE = {
    *(KernelKind.VIEW, KernelKind.COPY, KernelKind.GATHER, KernelKind.SEARCH, KernelKind.LIST),
    *(KernelKind.CREATION, KernelKind.SHAPE, KernelKind.CHECK, KernelKind.SCATTER),
}
_KERNELS_THAT_MOVE = {"np.where", "mlrt.stop_gradient", "mlrt.select"}
_KERNELS_THAT_MOVE |= {"mlrt.optional", "mlrt.optional_get"}
# No mask goes through these, so an infinite operand is no excuse for them.
_KINDS_WITHOUT_MASKS = (KernelKind.CONTRACTION, KernelKind.LINEAR_ALGEBRA)
# Exporters also write a mask as the lowest float, which these may then round to -inf.
_KERNELS_THAT_APPLY_MASKS = ("np.add", "np.subtract", "np.astype")
_MAX_DESCRIBED_OPERANDS = 8


class CheckedOps:
    """Finds the kernels of a module that could give a NaN or an infinity that no operand has."""

    def __init__(self, module: Module) -> None:
        # A value may be made in one of a function's streams, and used in another.
        self._across_streams: dict[Op, bool] = {}
        for function in module.functions.values():
            self._across_streams |= _special_cases(function, *original_order(module, function))

    def of(self, function: Function) -> set[Op]:
        """Those of a function of the module, or of a copy in which its streams are rejoined."""
        special = _special_cases(function, function.ops, lambda value: value)
        return {
            op
            for op in function.ops
            if self._across_streams.get(
                op, special.get(op, _has_float_result(op) and _computes(op))
            )
        }


def _special_cases(
    function: Function, ops: Sequence[Op], source: Callable[[Value], Value]
) -> dict[Op, bool]:
    """Whether to check each op for which its kernel alone does not tell.

    Attention gives NaNs for a row that is wholly masked, and exporters then replace them. So where
    only an `np.where` takes a softmax's values, that is checked in its place.

    What follows from shapes and constants alone counts as a constant, as it would be one if the
    shapes were fixed. T5 takes the logarithm of each distance between tokens, and drops that of 0.
    """
    dependence, returned = DataDependence(function, ops, source), set(map(source, function.returns))
    cases: dict[Op, bool] = {}
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in ops:
        if op.results and dependence.of_value(op.results[0]) is Dependence.SHAPES:
            cases[op] = False
        for value in op.operands if op.name != "np.isnan" else ():
            readers[source(value)].append(op)
    for softmax in (op for op in ops if op.name == "nn.softmax"):
        guards = readers[weights := softmax.results[0]]
        if {op.name for op in guards} == {"np.where"} and weights not in returned:
            cases |= {softmax: False} | dict.fromkeys(guards, True)
    return cases


def _has_float_result(op: Op) -> bool:
    result_dtypes = (types.dtype_of(result.type) for result in op.results)
    return any(dtype is None or _is_inexact(dtype) for dtype in result_dtypes)


def _computes(op: Op) -> bool:
    """Whether `op` is a kernel that does more than move or select elements."""
    kernel = op.definition
    if not isinstance(kernel, Kernel) or kernel.name in _KERNELS_THAT_MOVE:
        return False
    combines = kernel.kind is KernelKind.SCATTER and op.attributes.get("combine", "set") != "set"
    return combines or kernel.kind not in _KINDS_THAT_MOVE


def _is_inexact(dtype: DType) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def _float_arrays(value: Any) -> Iterator[Array]:
    """Yield the tensors of floats in a tensor, a list or an optional."""
    for item in value.items() if isinstance(value, TensorList) else [value]:
        if isinstance(item, np.ndarray | np.generic) and _is_inexact(item.dtype):
            yield np.asarray(item)


def check_results(op: Op, results: Sequence[Any], *operands: Any) -> None:
    """Raise `FloatingPointError` if a kernel has given a NaN, or an infinity that is no mask."""
    for position, result in enumerate(results):
        for array in _float_arrays(result):
            if (finite := np.isfinite(array)).all():
                continue
            if (is_wrong := ~finite & ~_is_passed_on(op, array, operands)).any():
                index = _first_index(is_wrong)
                subject = "it gives" if len(results) == 1 else f"its result {position} has"
                causes = _describe_operands(op, operands, array.shape, index)
                raise FloatingPointError(
                    "; ".join([f"{subject} {_describe_elements(array, is_wrong)}", *causes])
                )


def check_item(*leaves: Any) -> None:
    """Raise `FloatingPointError` unless what a call is about to emit is finite."""
    for leaf in leaves:
        _require_finite("the item", leaf)


def check_output(signature: Signature, position: int, value: Any) -> None:
    """Raise `KernelError` unless a call's output is finite."""
    try:
        _require_finite(f"output {signature.results[position].name!r}", value)
    except FloatingPointError as error:
        raise kernel_error("return", signature.location, [value], error) from error


def _require_finite(subject: str, value: Any) -> None:
    for array in _float_arrays(value):
        if not (finite := np.isfinite(array)).all():
            raise FloatingPointError(
                f"{subject} has {_describe_elements(array, ~finite)}; no op computed that from "
                "finite numbers, so it comes from an input, a constant or a variable"
            )


def _is_passed_on(op: Op, result: Array, operands: Sequence[Any]) -> Any:
    """Where `result` has a -inf or, for a cast, any such value, that an operand accounts for."""
    assert isinstance(op.definition, Kernel)
    kind, arrays = op.definition.kind, [x for value in operands for x in _float_arrays(value)]
    if kind is KernelKind.REDUCTION and arrays and not arrays[0].size:
        return np.isinf(result)  # The extreme of no elements.
    passed: Any = np.False_
    for array in arrays if kind not in _KINDS_WITHOUT_MASKS else ():
        is_mask = np.isinf(array)
        if op.name in _KERNELS_THAT_APPLY_MASKS and array.dtype.kind != "c":
            is_mask |= array == dtypes.limits(array.dtype)[0]
        is_aligned = kind is KernelKind.ELEMENTWISE and _broadcasts(array, result.shape)
        passed = passed | (is_mask if is_aligned else is_mask.any())
    passed = passed & (result == -np.inf)
    return passed | ~np.isfinite(arrays[0]) if op.name == "np.astype" and arrays else passed


def _broadcasts(array: Array, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    return array.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def _first_index(flags: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))


def _describe_elements(array: Array, is_wrong: Array) -> str:
    """Such as "nan at [0, 2], and 3 more of its 6 elements are not finite"."""
    index, others = _first_index(is_wrong), np.count_nonzero(is_wrong) - 1
    text = f"{array[index]} at {list(index)}" if index else str(array[index])
    return f"{text}, and {others} more of {array.size} elements" if others else text


def _describe_operands(
    op: Op, operands: Sequence[Any], shape: tuple[int, ...], index: tuple[int, ...]
) -> Iterator[str]:
    """Yield for each numeric operand its element at `index`, if that applies, or else its range."""
    assert isinstance(op.definition, Kernel)
    described = list(zip(op.operands, operands, strict=True))[:_MAX_DESCRIBED_OPERANDS]
    for position, (value, operand) in enumerate(described):
        if not isinstance(operand, np.ndarray | np.generic) or not operand.size:
            continue
        array, origin = np.asarray(operand), _origin(value)
        subject = f"operand {position}{f' ({origin})' if origin else ''}"
        if op.definition.kind is KernelKind.ELEMENTWISE and _broadcasts(array, shape):
            element = np.broadcast_to(array, shape)[index]
            already = "already " if _is_inexact(array.dtype) and not np.isfinite(element) else ""
            yield f"{subject} is {already}{element!s}{' there' if array.ndim else ''}"
        elif _is_inexact(array.dtype) and not (finite := np.isfinite(array)).all():
            yield f"{subject} already has {_describe_elements(array, ~finite)}"
        elif dtypes.is_float(array.dtype) or dtypes.is_integer(array.dtype):
            yield f"{subject} is from {array.min()!s} to {array.max()!s}"


def _origin(value: Value) -> str:
    """What the user knows a value as, looking back through views of it. Empty if nothing."""
    while (op := value.op) and isinstance(op.definition, Kernel) and op.operands:
        if op.definition.kind is not KernelKind.VIEW and op.name != "np.getitem":
            break
        value = op.operands[0]
    if value.constant is not None:
        return "a constant"
    if op is not None and op.definition is control.READ_VARIABLE:
        return f"variable {op.attributes['variable'].name!r}"
    return repr(value.name) if value.name else ""
