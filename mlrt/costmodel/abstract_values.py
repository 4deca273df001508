"""Stand-ins for the values of a run that is only imagined, and what kernels make of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.graph import Op
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorList, TensorType, Type

UNKNOWN: Any = object()
_FEW = types.MAX_KNOWN_VALUES  # Shapes, counters and flags are worked out, since they steer.
_LIST_BYTES = 1 << 26


class Buffer:
    __slots__ = ("__weakref__",)


@attrs.frozen(eq=False)
class AbstractValue:
    type: Type  # With every size fixed.
    data: Any = UNKNOWN  # Its elements; for a list, a `TensorList` of `blank`s.
    memory: object = None  # Keeps its `Buffer`s alive.
    run: int | None = None  # For a strided view: how many elements at a time lie side by side.

    @staticmethod
    def of(value: Any, memory: object = None) -> AbstractValue:
        if isinstance(value, np.ndarray | np.generic):
            return AbstractValue(types.constant_type(np.asarray(value)), np.asarray(value), memory)
        return AbstractValue(
            OptionalType(types.TENSOR) if value is None else types.type_of(value), value, memory
        )

    @property
    def nbytes(self) -> int:
        type = self.type
        return size_of(type) * type.dtype.itemsize if isinstance(type, TensorType) else 0

    def blank(self) -> Any:
        """A value of its type that takes no memory, if its own is not known."""
        if self.data is not UNKNOWN:
            return self.data
        if not isinstance(self.type, TensorType):
            raise RuleError(f"nothing is known of this {self.type}")
        shape: Any = self.type.shape
        return np.broadcast_to(np.zeros((), self.type.dtype), shape)

    def number(self) -> int | None:
        """Its value as a condition, an index or a count, if that is known."""
        is_one = getattr(self.data, "size", 0) == 1 and self.data.dtype.kind in "biu"
        return int(self.data.item()) if is_one else None

    def forgotten(self) -> AbstractValue:
        if not isinstance(self.type, TensorType):
            return self
        return attrs.evolve(self, type=attrs.evolve(self.type, values=None), data=UNKNOWN)


def size_of(type: Type) -> int:
    return dims.static_size(getattr(type, "shape", ())) or 0


def is_fixed(type: Type) -> bool:
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


def follows(type: Type, sizes: dict[str, int]) -> bool:
    """Whether `guess` has nothing to guess."""
    return is_fixed(types.map_dims(type, lambda dim: dims.substitute(dim, sizes)))


def guess(type: Type, like: Sequence[AbstractValue], sizes: dict[str, int]) -> Type:
    """A type whose unknown sizes are as in the largest of `like`, or else make it as large."""
    if isinstance(type, OptionalType | ListType):
        inner = guess(type.element, like, sizes)
        return inner if isinstance(type, OptionalType) else ListType(inner)
    if not types.is_tensor(type) or is_fixed(type):
        return type
    tensors = [ghost.type for ghost in like if isinstance(ghost.type, TensorType)]
    model = max(tensors, key=size_of, default=TensorType(dtypes.F32, (1,)))
    if not isinstance(type, TensorType):
        return TensorType(types.dtype_of(type) or model.dtype, model.shape)
    shape = [dims.substitute(dim, sizes) for dim in type.shape]
    known = math.prod(dim for dim in shape if isinstance(dim, int)) or 1
    loose = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    for axis in loose:
        if model.rank == type.rank or (axis == 0 and model.rank and len(loose) == 1 < type.rank):
            shape[axis] = model.shape[axis]
        else:
            shape[axis] = max(1, round((size_of(model) / known) ** (1 / len(loose))))
    return TensorType(type.dtype, tuple(shape))


def evaluate(member: Member, operands: Sequence[AbstractValue], inferred: Type) -> Any:
    """The result itself, where that is quick to find and may steer the run; else UNKNOWN."""
    if isinstance(inferred, TensorType) and inferred.values is not None and is_fixed(inferred):
        shape: Any = inferred.shape
        if dims.static_size(inferred.values) is not None:
            return np.array(inferred.values, inferred.dtype).reshape(shape)
    every = [inferred, *(ghost.type for ghost in operands)]
    if not all(map(types.is_tensor, every)):
        worth_it = member.kernel.aliases or _held_bytes(operands) < _LIST_BYTES
    elif any(ghost.data is UNKNOWN or ghost.data.size > _FEW for ghost in operands):
        worth_it = False
    elif is_fixed(inferred):
        worth_it = size_of(inferred) <= _FEW
    else:  # The operands may be sizes.
        numbers = (ghost.data for ghost in operands if ghost.data.dtype.kind in "iuf")
        worth_it = all(np.all(np.abs(x) < 4096) for x in numbers)
    if not worth_it:
        return UNKNOWN
    try:
        with np.errstate(all="ignore"):
            run = member.kernel.bind([ghost.type for ghost in operands], member.attributes)
            return run(*(ghost.blank() for ghost in operands))
    except Exception:  # Blanks may not be valid, and a real run would report the rest.
        return UNKNOWN


def _held_bytes(operands: Sequence[AbstractValue]) -> int:
    lists = (ghost.data for ghost in operands if isinstance(ghost.data, TensorList))
    return sum(map(list_bytes, lists))


def list_bytes(items: TensorList) -> int:
    return sum(list_bytes(x) if isinstance(x, TensorList) else x.nbytes for x in items.items())


def view_run(op: Op, operand: AbstractValue, result: Type) -> int | None:
    """`AbstractValue.run` for a view of `operand`."""
    source = operand.type
    if not (isinstance(source, TensorType) and isinstance(result, TensorType)):
        return None
    if op.name == "np.transpose":
        axes = op.attributes.get("axes") or range(source.rank)[::-1]
        moved = [axis % source.rank for axis in axes if source.shape[axis] != 1]
        pairs = list(zip(moved, sorted(moved), strict=True))
        last = max((want for have, want in pairs if have != want), default=None)
        run = None if last is None else dims.static_size(source.shape[last + 1 :])
    elif size_of(source) != size_of(result) and source.rank == result.rank:
        cut = max(axis for axis, dim in enumerate(source.shape) if dim != result.shape[axis])
        run = dims.static_size(result.shape[cut:])
        run = None if run == size_of(result) else run
    else:
        run = None
    return min(filter(None, [run, operand.run]), default=None)
