"""The types of TFLite's tensors, and the arrays that its constants stand for."""

from __future__ import annotations

import itertools
import math

import numpy as np

from mlrt.frontends.limits import check_tensor_size
from mlrt.frontends.tflite.records import Sparsity, Tensor
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.types import RuleError, TensorType

# What a file's sparse, packed and variable tensors may take in memory, in all.
_SPARE_BYTES = 1 << 28
_EXPANSION = 64


def dtype_of(tensor: Tensor) -> DType:
    if tensor.dtype is None:
        raise RuleError(f"tensor {tensor.name!r} is a resource or a variant, not data")
    return tensor.dtype


def declared_type(tensor: Tensor) -> TensorType:
    shape = tuple(UNKNOWN if size == -1 else size for size in tensor.shape_signature)
    type = TensorType(dtype_of(tensor), shape)
    check_tensor_size(type)
    return type


def is_constant(tensor: Tensor) -> bool:
    """A constant that has no elements, or is sparse and all zero, has no data either."""
    return bool(tensor.data.size or tensor.sparsity or 0 in tensor.shape)


class Constants:
    """Decodes each tensor once."""

    def __init__(self, file_size: int) -> None:
        self._allowance = _SPARE_BYTES + _EXPANSION * file_size
        self._arrays: dict[Tensor, Array] = {}

    def get(self, tensor: Tensor) -> Array:
        """A constant's elements, or those that a variable tensor starts with."""
        if tensor not in self._arrays:
            try:
                self._arrays[tensor] = self._decode(tensor)
            except RuleError as error:
                raise RuleError(f"tensor {tensor.name!r}: {error}") from None
        return self._arrays[tensor]

    def _decode(self, tensor: Tensor) -> Array:
        type, data = TensorType(dtype_of(tensor), tensor.shape), tensor.data
        count = math.prod(tensor.shape)
        if tensor.is_variable or tensor.sparsity:
            self.spend(count, type)
        if tensor.is_variable:
            zero = tensor.scheme.zero_point if type.dtype == np.int8 else 0
            return np.broadcast_to(np.array(zero, type.dtype), tensor.shape)
        if tensor.sparsity:
            values = self._elements(data, data.size * 8 // _bits(type.dtype), type)
            return _densified(values, tensor.shape, tensor.sparsity)
        return self._elements(data, count, type).reshape(tensor.shape)

    def spend(self, count: int, type: TensorType) -> None:
        self._allowance -= count * type.dtype.itemsize
        if self._allowance < 0:
            raise RuleError(f"it is declared as {type}, which is enormous for a file of this size")

    def _elements(self, data: Array, count: int, type: TensorType) -> Array:
        dtype, bits = type.dtype, _bits(type.dtype)
        if not count:
            return np.empty(0, dtype)
        if dtype == dtypes.STRING:
            self.spend(data.size, type)
            return _strings(data, count)
        size = -(-count * bits // 8)
        if data.size < size:
            raise RuleError(f"it is declared as {type}, but holds only {data.size} bytes")
        data = data[:size]
        if bits == 8 and dtype != dtypes.BOOL:
            return data.view(dtype)
        if bits > 8 and data.view(dtype).flags.aligned:
            return data.view(dtype)
        self.spend(count, type)
        if bits >= 8:
            return data != 0 if dtype == dtypes.BOOL else data.copy().view(dtype)
        packed = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)  # Low bits come first.
        return np.asarray(packed & (1 << bits) - 1).reshape(-1)[:count].view(dtype)


def _bits(dtype: DType) -> int:
    if not dtypes.is_integer(dtype):
        return dtype.itemsize * 8
    low, high = dtypes.limits(dtype)
    return int(high - low).bit_length()


def _strings(data: Array, count: int) -> Array:
    """The data is the count, where each string starts, where the last ends, and then the bytes."""
    header = data[: min(4 * (count + 2), data.size // 4 * 4)].view("<i4").tolist()
    bounds = header[1:]
    whole = len(header) == count + 2 and header[0] == count
    if not whole or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > data.size:
        raise RuleError(f"its data is not {count} strings")
    try:
        texts = [data[start:end].tobytes().decode() for start, end in itertools.pairwise(bounds)]
    except UnicodeDecodeError:
        raise RuleError("its strings are not UTF-8") from None
    return np.array(texts, object)


def _densified(values: Array, shape: tuple[int, ...], sparsity: Sparsity) -> Array:
    order, blocked, levels = sparsity.order, sparsity.blocked, sparsity.levels
    rank, damaged = len(shape), RuleError("its sparse indices do not fit its shape and its data")
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise damaged
    # For each dimension, and then each block: how many steps it has, and how far one goes.
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)].size
        if not 0 <= axis < rank or size < 1 or extents[axis] % size:
            raise damaged
        extents, strides = [*extents, size], [*strides, strides[axis]]
        extents[axis], strides[axis] = extents[axis] // size, strides[axis] * size
    places = np.zeros(int(bool(values.size)), I64)
    for level, axis in zip(levels, order, strict=True) if values.size else ():
        if level.segments is None or level.indices is None:
            places = (places[:, None] + np.arange(extents[axis]) * strides[axis]).reshape(-1)
            continue
        lengths, indices = np.diff(level.segments), level.indices
        if len(lengths) != len(places) or (lengths < 0).any() or lengths.sum() != len(indices):
            raise damaged
        if ((indices < 0) | (indices >= extents[axis])).any() or (lengths > extents[axis]).any():
            raise damaged
        places = places.repeat(lengths) + indices * strides[axis]
    if len(places) > len(values):
        raise damaged
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values[: len(places)]
    return dense.reshape(shape)
