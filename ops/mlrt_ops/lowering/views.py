"""Tensors during lowering: strided views of buffers that have no address yet.

Offsets and strides are in bytes. Slicing, transposing and broadcasting only make new views, and so
cost nothing when the plan runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt_ops.core.dtypes import Array, DType

Sizes: TypeAlias = tuple[int, ...]
Margins: TypeAlias = Sequence[tuple[int, int]]  # The padding before and after each axis.


class Buffer:
    """A block of memory: a constant, an operand or result of the region, or a temporary."""

    __slots__ = (
        "size",
        "constant",
        "slot",
        "loop_carried",
        "pack",
        "pack_key",
        "row_length",
        "overread",
    )

    def __init__(self, size: int) -> None:
        self.size = size
        self.constant: Array | None = None  # Offsets count from this array's first element.
        self.slot: int | None = None  # The position among the region's operands, then results.

        # The rest are the back end's notes, which lowering rules never read.
        self.loop_carried = False  # The contents must survive from one trip of a loop to the next.
        # If set, the contents are `pack()`, a rearrangement of `constant`. All buffers with the
        # same `pack_key` share one packed copy.
        self.pack: Callable[[], Array] | None = None
        self.pack_key: Hashable = None
        self.row_length = 0  # In elements, if a single command writes the whole buffer.
        self.overread = False  # A microkernel reads a little past the end, so pad the buffer.

    @property
    def is_temporary(self) -> bool:
        return self.constant is None and self.slot is None


def dense_strides(shape: Sequence[int], itemsize: int) -> Sizes:
    """The strides of a C-contiguous array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])


def coalesce_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) axes that visit the same addresses in the same order."""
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
    """A strided tensor in a `Buffer`. A view is never changed once it is made."""

    __slots__ = ("buffer", "offset", "dtype", "shape", "strides")

    def __init__(
        self, buffer: Buffer, offset: int, dtype: DType, shape: Sizes, strides: Sizes
    ) -> None:
        self.buffer, self.offset, self.dtype = buffer, offset, dtype
        self.shape, self.strides = shape, strides

    @staticmethod
    def new(dtype: DType, shape: Sizes, order: Sequence[int] | None = None) -> View:
        """A dense view of a new temporary. `order` lists the axes in memory, outermost first."""
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= shape[axis]
        return View(Buffer(step), 0, dtype, shape, tuple(strides))

    @staticmethod
    def of(constant: Any) -> View:
        """A view of a constant array or scalar."""
        array = np.asarray(constant)
        buffer = Buffer(array.nbytes)
        buffer.constant = array
        return View(buffer, 0, array.dtype, array.shape, array.strides)

    @staticmethod
    def zero(dtype: DType) -> View:
        return View.of(np.zeros((), dtype))

    @staticmethod
    def operand(slot: int, dtype: DType, shape: Sizes, strides: Sizes) -> View:
        """A view of the region's operand at position `slot`."""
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
    def is_contiguous(self) -> bool:
        return coalesce_axes(self.shape, self.strides) in ([], [(self.size, self.dtype.itemsize)])

    @property
    def has_strided_rows(self) -> bool:
        """Whether the last axis has several elements, which are not adjacent in memory."""
        return bool(self.shape) and self.shape[-1] > 1 and self.strides[-1] != self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes in memory order, outermost first. Axes of size 1 keep their positions."""
        long_axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        by_stride = iter(sorted(long_axes, key=lambda axis: -abs(self.strides[axis])))
        return [next(by_stride) if size > 1 else axis for axis, size in enumerate(self.shape)]

    @property
    def value(self) -> Array:
        """The elements of a constant view."""
        base = self.buffer.constant
        assert base is not None
        layout = self.dtype, self.shape, self.strides
        if not self.offset and layout == (base.dtype, base.shape, base.strides):
            return base
        return self.as_array(base)

    def as_array(self, memory: Array, start: int = 0) -> Array:
        """The view as an array, if its buffer begins `start` bytes after `memory[0, ..., 0]`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if memory.flags.c_contiguous:
            raw = memory.reshape(-1).view(np.uint8)
            return np.ndarray(self.shape, self.dtype, raw, start + self.offset, self.strides)
        address = memory.__array_interface__["data"][0] + start + self.offset
        return np.asarray(_ArrayInterface(memory, address, self)).view(self.dtype)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        """Any other view of the buffer, which starts `skip` bytes after this one."""
        return View(self.buffer, self.offset + skip, self.dtype, tuple(shape), tuple(strides))

    def reinterpret(self, dtype: DType) -> View:
        """The same bits as another dtype of the same size."""
        return View(self.buffer, self.offset, dtype, self.shape, self.strides)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.as_strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def broadcast(self, shape: Sequence[int]) -> View:
        """The view in a broadcast shape. Axes that had size 1 get a stride of 0."""
        if shape == self.shape and 1 not in shape:
            return self
        axes = zip(self.shape, self.strides, strict=True)
        strides = [stride if size > 1 else 0 for size, stride in axes]
        return self.as_strided(shape, [0] * (len(shape) - len(strides)) + strides)

    def index(self, axis: int, key: slice | int) -> View:
        """Indexes one axis as NumPy would. An integer drops the axis, and must be in range."""
        shape, strides = list(self.shape), list(self.strides)
        selected, stride = range(shape[axis])[key], strides[axis]
        if isinstance(selected, int):
            del shape[axis], strides[axis]
            return self.as_strided(shape, strides, selected * stride)
        shape[axis] = len(selected)
        if shape[axis] > 1:  # A step that is never taken may be too large for 64 bits.
            strides[axis] = stride * selected.step
        return self.as_strided(shape, strides, selected.start * stride if selected else 0)

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if that needs a copy."""
        axes, strides = coalesce_axes(self.shape, self.strides), []
        remaining, step = 1, self.dtype.itemsize
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, step = axes.pop()
            if remaining % size:
                return None
            strides.append(step)
            remaining, step = remaining // size, step * size
        return self.as_strided(shape, strides[::-1])

    def split_margins(self, margins: Margins) -> tuple[View, list[View]]:
        """The interior of a padded tensor, and disjoint views that cover its margins."""
        interior, borders = self, []
        for axis in self.order:
            before, after = margins[axis]
            end = self.shape[axis] - after
            if before:
                borders.append(interior.index(axis, slice(before)))
            if after:
                borders.append(interior.index(axis, slice(end, None)))
            interior = interior.index(axis, slice(before, end))
        return interior, borders


class _ArrayInterface:
    """Presents a view of non-contiguous memory to NumPy, and keeps the memory's owner alive."""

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
