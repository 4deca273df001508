"""Tensors as a tape sees them: strided views of buffers that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt_ops.core.dtypes import Array, DType

Sizes: TypeAlias = tuple[int, ...]


class Buffer:
    """Unless it is a constant, an operand or a result, it lives in the arena or on a stack."""

    __slots__ = ("size", "constant", "make", "key", "slot", "width", "overread", "pinned")

    def __init__(self, size: int) -> None:
        self.size = size
        self.constant: Array | None = None  # Offsets count from its first element.
        # With `make`, the buffer is a rearrangement of `constant`, shared by all with its `key`.
        self.make: Callable[[], Array] | None = None
        self.key: Hashable = None
        self.slot: int | None = None  # Its position among the tape's operands, then results.
        self.width = 0  # The length of its rows, if one call writes them all.
        self.overread = False  # A routine reads a little past its end, as only the arena allows.
        self.pinned = False  # A loop carries it from trip to trip.

    @property
    def is_temporary(self) -> bool:
        return self.constant is None and self.slot is None


def dense_strides(shape: Sequence[int], itemsize: int) -> Sizes:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])


def merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The same walk over memory with the fewest axes, as (size, stride)."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        else:
            axes.append((size, stride))
    return axes


class View:
    __slots__ = ("buffer", "offset", "dtype", "shape", "strides")

    def __init__(
        self, buffer: Buffer, offset: int, dtype: DType, shape: Sizes, strides: Sizes
    ) -> None:
        self.buffer, self.offset, self.dtype = buffer, offset, dtype
        self.shape, self.strides = shape, strides

    @staticmethod
    def new(dtype: DType, shape: Sizes, order: Sequence[int] | None = None) -> View:
        """Of a new buffer. `order` lists the axes as they lie in memory, outermost first."""
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= shape[axis]
        return View(Buffer(step), 0, dtype, shape, tuple(strides))

    @staticmethod
    def of(constant: Any) -> View:
        array = np.asarray(constant)
        buffer = Buffer(array.nbytes)
        buffer.constant = array
        return View(buffer, 0, array.dtype, array.shape, array.strides)

    @staticmethod
    def operand(slot: int, dtype: DType, shape: Sizes, strides: Sizes) -> View:
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        buffer.slot = slot
        return View(buffer, 0, dtype, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None

    @property
    def value(self) -> Array:
        """The elements of a view that is `known`."""
        whole = self.buffer.constant
        assert whole is not None
        layout = self.dtype, self.shape, self.strides
        if not self.offset and layout == (whole.dtype, whole.shape, whole.strides):
            return whole
        return self.over(whole)

    def over(self, memory: Array, start: int = 0) -> Array:
        """As an array, if the buffer begins `start` bytes after the first element of `memory`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if memory.flags.c_contiguous:
            raw = memory.reshape(-1).view(np.uint8)
            return np.ndarray(self.shape, self.dtype, raw, start + self.offset, self.strides)
        address = memory.__array_interface__["data"][0] + start + self.offset
        return np.asarray(_Alias(memory, address, self)).view(self.dtype)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        return View(self.buffer, self.offset + skip, self.dtype, tuple(shape), tuple(strides))

    def retyped(self, dtype: DType) -> View:
        return View(self.buffer, self.offset, dtype, self.shape, self.strides)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.as_strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def broadcast(self, shape: Sequence[int]) -> View:
        own = [step if size > 1 else 0 for size, step in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * (len(shape) - len(own)) + own)

    def index(self, axis: int, part: slice | int) -> View:
        """Sliced, or indexed and so without that axis. An index must be in range."""
        shape, strides = list(self.shape), list(self.strides)
        chosen, stride = range(shape[axis])[part], strides[axis]
        if isinstance(chosen, int):
            del shape[axis], strides[axis]
            return self.as_strided(shape, strides, chosen * stride)
        shape[axis], strides[axis] = len(chosen), stride * (chosen.step if chosen[1:] else 1)
        return self.as_strided(shape, strides, chosen.start * stride if chosen else 0)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if the elements would have to move."""
        axes, strides = merged(self.shape, self.strides), []
        left, step = 1, self.dtype.itemsize
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = axes.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.as_strided(shape, strides[::-1])

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first. Those of size 1 keep their places."""
        spread = [axis for axis, size in enumerate(self.shape) if size > 1]
        ranked = iter(sorted(spread, key=lambda axis: -abs(self.strides[axis])))
        return [next(ranked) if size > 1 else axis for axis, size in enumerate(self.shape)]

    @property
    def is_contiguous(self) -> bool:
        return merged(self.shape, self.strides) in ([], [(self.size, self.dtype.itemsize)])


class _Alias:
    """Shows NumPy a part of `owner`, and keeps that alive."""

    def __init__(self, owner: Array, address: int, view: View) -> None:
        self.owner = owner
        opaque = f"|V{view.dtype.itemsize}"
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": opaque,
            "descr": [("", opaque)],  # The default, but NumPy 2.1 crashes without it.
            "shape": view.shape,
            "strides": view.strides,
        }
