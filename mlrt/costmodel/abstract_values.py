"""Abstract values: what the cost model knows of a value in a call that it only simulates.

An abstract value has a type with fixed sizes. Its elements are known only where they are cheap to
compute and may decide control flow, as shapes, counters and flags do, or the positions that are
skipped, as ids and masks do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.graph import Op
from mlrt_ops.core import constant_folding, dims, dtypes, types
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import ListType, OptionalType, TensorList, TensorType, Type
from mlrt_ops.kernels.layout import TRANSPOSE

UNKNOWN: Any = object()  # The `data` of a value whose elements are not known.
# Limits on constant folding, which keep a prediction from allocating much memory.
_MAX_FOLDED_ELEMENTS = types.MAX_KNOWN_VALUES
MAX_MASK_ELEMENTS = 1 << 16
MAX_LIST_ITEMS = 1 << 20  # That a loop which is not followed trip by trip adds to a list.
_MAX_FOLDED_LIST_BYTES = 1 << 26
_MAX_FOLDED_SIZE_OPERAND = 4096
_LIGHT_KINDS = (KernelKind.ELEMENTWISE, KernelKind.VIEW, KernelKind.COPY, KernelKind.CREATION)


class Buffer:
    """A token for one allocation. The simulation logs a release when Python frees this object."""

    __slots__ = ("__weakref__",)


@attrs.frozen(eq=False)
class AbstractValue:
    """A tensor, list or optional in a simulated call."""

    type: Type  # With every size fixed.
    data: Any = UNKNOWN  # The elements. For a list, a `TensorList` of placeholders.
    memory: object = None  # A `Buffer`, or nested lists of them, which this value keeps alive.
    # For a strided view, how many consecutive elements are adjacent in memory. None if all are.
    contiguous_run: int | None = None
    strides: tuple[int, ...] | None = None  # In bytes. Only `warm_up` follows them.

    @staticmethod
    def of(value: Any, memory: object = None) -> AbstractValue:
        """Return the abstract value of a real tensor, list or empty optional."""
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            return AbstractValue(types.constant_type(array), array, memory)
        type = OptionalType(types.TENSOR) if value is None else types.type_of(value)
        return AbstractValue(type, value, memory)

    @property
    def nbytes(self) -> int:
        """The bytes of a tensor, and 0 for any other value."""
        type = self.type
        return size_of(type) * type.dtype.itemsize if isinstance(type, TensorType) else 0

    def data_or_placeholder(self) -> Any:
        """Return `data` if it is known, and otherwise zeros of this type that take no memory."""
        return constant_folding.placeholder(self.type) if self.data is UNKNOWN else self.data

    def as_integer(self) -> int | None:
        """Return the value as a condition, an index or a count, or None if it is not known."""
        is_integer = getattr(self.data, "size", 0) == 1 and self.data.dtype.kind in "biu"
        return int(self.data.item()) if is_integer else None

    def without_elements(self) -> AbstractValue:
        """Return a tensor with its elements made unknown, or any other value as it is."""
        if not isinstance(self.type, TensorType):
            return self
        return attrs.evolve(self, type=attrs.evolve(self.type, values=None), data=UNKNOWN)


def extended(items: AbstractValue, stacked: AbstractValue) -> AbstractValue:
    """Return the list `items`, with each row of `stacked` appended."""
    rows = stacked.without_elements().data_or_placeholder()
    added = [rows[0, ...]] * min(len(rows), MAX_LIST_ITEMS) if len(rows) else []
    earlier = items.data.items() if isinstance(items.data, TensorList) else []
    return AbstractValue.of(TensorList(earlier + added), [items.memory, stacked.memory])


def with_size(value: AbstractValue, axis: int, size: int) -> AbstractValue:
    """Return a tensor with this `size` along `axis`; or `value` itself if `axis` is negative."""
    if axis < 0 or not isinstance(value.type, TensorType):
        return value
    shape = value.type.shape
    return AbstractValue(TensorType(value.type.dtype, (*shape[:axis], size, *shape[axis + 1 :])))


def size_of(type: Type) -> int:
    """Return the number of elements: 0 if a size is unknown, and 1 for a type with no shape."""
    return dims.static_size(types.shape_of(type)) or 0


def list_bytes(items: TensorList) -> int:
    """Return the bytes of all the tensors in a list, including those in nested lists."""
    return sum(list_bytes(x) if isinstance(x, TensorList) else x.nbytes for x in items.items())


def is_fixed(type: Type) -> bool:
    """Whether `type` is a tensor type with all its sizes known."""
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


def is_fixed_by(type: Type, sizes: dict[str, int]) -> bool:
    """Whether the sizes of the named dimensions are enough to make `type` fixed."""
    return is_fixed(types.map_dims(type, lambda dim: dims.substitute(dim, sizes)))


def with_known_sizes(type: Type, known: Type) -> Type:
    """Return `type` with the sizes that `known` has, if that is a tensor type which fits it."""
    if isinstance(type, OptionalType | ListType):
        return attrs.evolve(
            type, element=with_known_sizes(type.element, types.innermost_type(known))
        )
    if not (isinstance(known, TensorType) and types.is_tensor(type)) or is_fixed(type):
        return type
    if not isinstance(type, TensorType):
        return TensorType(types.dtype_of(type) or known.dtype, known.shape)
    if type.rank != known.rank:
        return type
    pairs = zip(type.shape, known.shape, strict=True)
    shape = (b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)
    return TensorType(type.dtype, tuple(shape))


def guess_type(type: Type, operands: Sequence[AbstractValue], sizes: dict[str, int]) -> Type:
    """Fix the sizes of an op's result `type`, from `sizes` or else from its largest operand.

    An unknown size is copied from that operand where their axes correspond. Otherwise it is chosen
    to give the result about as many elements. An optional is assumed to have a value.
    """
    if isinstance(type, OptionalType | ListType):
        element = guess_type(type.element, operands, sizes)
        return element if isinstance(type, OptionalType) else ListType(element)
    if not types.is_tensor(type) or is_fixed(type):
        return type
    tensors = [operand.type for operand in operands if isinstance(operand.type, TensorType)]
    largest = max(tensors, key=size_of, default=TensorType(dtypes.F32, (1,)))
    if not isinstance(type, TensorType):
        return TensorType(types.dtype_of(type) or largest.dtype, largest.shape)
    return _guess_sizes(type, largest, sizes)


def _guess_sizes(type: TensorType, operand: TensorType, sizes: dict[str, int]) -> TensorType:
    shape = [dims.substitute(dim, sizes) for dim in type.shape]
    known_elements = math.prod(dim for dim in shape if isinstance(dim, int)) or 1
    unknown_axes = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    lacks_only_batch = unknown_axes == [0] and type.rank > 1 and operand.rank > 0
    for axis in unknown_axes:
        if operand.rank == type.rank or lacks_only_batch:
            shape[axis] = operand.shape[axis]
        else:
            missing_factor = size_of(operand) / known_elements
            shape[axis] = max(1, round(missing_factor ** (1 / len(unknown_axes))))
    return TensorType(type.dtype, tuple(shape))


def evaluate(member: Member, operands: Sequence[AbstractValue], result_type: Type) -> Any:
    """Return the `data` of a kernel's result if it is cheap to compute, and otherwise UNKNOWN."""
    if (elements := constant_folding.inferred_elements(result_type)) is not None:
        return elements
    if not _is_worth_folding(member.kernel, operands, result_type):
        return UNKNOWN
    operand_types = [operand.type for operand in operands]
    constants = {index: x.data for index, x in enumerate(operands) if x.data is not UNKNOWN}
    folded = constant_folding.fold_kernel(
        member.kernel, member.attributes, operand_types, constants
    )
    return UNKNOWN if folded is None else folded.value


def may_be_mask(value: AbstractValue) -> bool:
    """Whether `value` is known, and is ids or flags from which a mask could be computed."""
    data = value.data
    return (
        isinstance(data, np.ndarray) and data.dtype.kind in "biu" and data.size <= MAX_MASK_ELEMENTS
    )


def _is_worth_folding(kernel: Kernel, operands: Sequence[AbstractValue], result_type: Type) -> bool:
    """Whether the kernel can be run on these operands in little time and memory."""
    if not (types.is_tensor(result_type) and all(types.is_tensor(x.type) for x in operands)):
        # Kernels on lists and optionals run on placeholders, which tracks lengths and shapes.
        lists = (x.data for x in operands if isinstance(x.data, TensorList))
        return kernel.aliases or sum(map(list_bytes, lists)) < _MAX_FOLDED_LIST_BYTES
    is_light = kernel.kind in _LIGHT_KINDS and is_fixed(result_type)
    if is_light and size_of(result_type) <= MAX_MASK_ELEMENTS and all(map(may_be_mask, operands)):
        return True
    if any(x.data is UNKNOWN or x.data.size > _MAX_FOLDED_ELEMENTS for x in operands):
        return False
    if is_fixed(result_type):
        return size_of(result_type) <= _MAX_FOLDED_ELEMENTS
    # The operands' elements may be the result's sizes.
    arrays = (x.data for x in operands if x.data.dtype.kind in "iuf")
    return all(np.all(np.abs(array) < _MAX_FOLDED_SIZE_OPERAND) for array in arrays)


def contiguous_run_of_view(op: Op, operand: AbstractValue, result: Type) -> int | None:
    """Return the `AbstractValue.contiguous_run` of the view of `operand` that `op` gives."""
    source = operand.type
    if not (isinstance(source, TensorType) and isinstance(result, TensorType)):
        return None
    if op.definition is TRANSPOSE:
        run = _run_after_transpose(source, op.attributes.get("axes") or range(source.rank)[::-1])
    elif size_of(source) != size_of(result) and source.rank == result.rank:
        run = _run_after_slicing(source, result)
    else:
        run = None
    return min(filter(None, [run, operand.contiguous_run]), default=None)


def _run_after_transpose(source: TensorType, axes: Sequence[int]) -> int | None:
    """Return the size of the trailing axes that stay in place, ignoring axes of size 1."""
    order = [axis % source.rank for axis in axes if source.shape[axis] != 1]
    moved = [old for new, old in zip(order, sorted(order), strict=True) if new != old]
    return dims.static_size(source.shape[max(moved) + 1 :]) if moved else None


def _run_after_slicing(source: TensorType, result: TensorType) -> int | None:
    """Return the size of the last sliced axis and those after it, which stay contiguous."""
    last_sliced = max(axis for axis, dim in enumerate(source.shape) if dim != result.shape[axis])
    run = dims.static_size(result.shape[last_sliced:])
    return None if run == size_of(result) else run
