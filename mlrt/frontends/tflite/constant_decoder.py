"""Decodes the data of constant tensors: dense, bit-packed, sparse and strings."""

from __future__ import annotations

import itertools
import math

import numpy as np

from mlrt.frontends.tflite.schema import SparseLevel, Sparsity, Tensor
from mlrt.frontends.tflite.tensor_types import declared_dtype
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.types import RuleError, TensorType

# Sparse, packed and variable tensors take more memory than their bytes in the file. Together they
# may take _SPARE_BYTES plus _EXPANSION times the file's size.
_SPARE_BYTES = 1 << 28
_EXPANSION = 64
_BAD_SPARSE_INDICES = "its sparse indices do not fit its shape and its data"


class ConstantDecoder:
    """Decodes each tensor once, within a memory budget."""

    def __init__(self, file_size: int) -> None:
        self._budget = _SPARE_BYTES + _EXPANSION * file_size
        self._arrays: dict[Tensor, Array] = {}

    def get(self, tensor: Tensor) -> Array:
        """The value of a constant tensor, or the initial value of a variable tensor."""
        if tensor not in self._arrays:
            try:
                self._arrays[tensor] = self._decode(tensor)
            except RuleError as error:
                raise RuleError(f"tensor {tensor.name!r}: {error}") from None
        return self._arrays[tensor]

    def _decode(self, tensor: Tensor) -> Array:
        type, data = TensorType(declared_dtype(tensor), tensor.shape), tensor.data
        count = math.prod(tensor.shape)
        if tensor.is_variable or tensor.sparsity:
            self.charge(count, type)
        if tensor.is_variable:
            zero = tensor.quantization.zero_point if type.dtype == np.int8 else 0
            return np.broadcast_to(np.array(zero, type.dtype), tensor.shape)
        if tensor.sparsity:
            values = self._elements(data, data.size * 8 // _bits_per_element(type.dtype), type)
            return _densify(values, tensor.shape, tensor.sparsity)
        return self._elements(data, count, type).reshape(tensor.shape)

    def charge(self, count: int, type: TensorType) -> None:
        """Charge `count` elements of `type` against the memory budget."""
        self._budget -= count * type.dtype.itemsize
        if self._budget < 0:
            raise RuleError(f"it is declared as {type}, which is enormous for a file of this size")

    def _elements(self, data: Array, count: int, type: TensorType) -> Array:
        """The first `count` elements of `data`. A view where possible, and otherwise a copy."""
        dtype, bits = type.dtype, _bits_per_element(type.dtype)
        if not count:
            return np.empty(0, dtype)
        if dtype == dtypes.STRING:
            self.charge(data.size, type)
            return _decode_strings(data, count)
        size = ceil_div(count * bits, 8)
        if data.size < size:
            raise RuleError(f"it is declared as {type}, but holds only {data.size} bytes")
        data = data[:size]
        if bits == 8 and dtype != dtypes.BOOL:
            return data.view(dtype)
        if bits > 8 and data.view(dtype).flags.aligned:
            return data.view(dtype)
        self.charge(count, type)
        if bits >= 8:
            return data != 0 if dtype == dtypes.BOOL else data.copy().view(dtype)
        packed = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)  # Low bits come first.
        return np.asarray(packed & (1 << bits) - 1).reshape(-1)[:count].view(dtype)


def _bits_per_element(dtype: DType) -> int:
    if not dtypes.is_integer(dtype):
        return dtype.itemsize * 8
    low, high = dtypes.limits(dtype)
    return int(high - low).bit_length()


def _decode_strings(data: Array, count: int) -> Array:
    """Decode a string tensor: int32s for the count, each start and the last end, then the bytes."""
    header = data[: min(4 * (count + 2), data.size // 4 * 4)].view("<i4").tolist()
    bounds = header[1:]
    header_is_valid = len(header) == count + 2 and header[0] == count
    if not header_is_valid or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > data.size:
        raise RuleError(f"its data is not {count} strings")
    try:
        texts = [data[start:end].tobytes().decode() for start, end in itertools.pairwise(bounds)]
    except UnicodeDecodeError:
        raise RuleError("its strings are not UTF-8") from None
    return np.array(texts, object)


def _densify(values: Array, shape: tuple[int, ...], sparsity: Sparsity) -> Array:
    """Scatter a sparse tensor's stored `values` into a dense array."""
    extents, strides = _blocked_layout(shape, sparsity)
    dense = np.zeros(math.prod(shape), values.dtype)
    if values.size:
        offsets = np.zeros(1, I64)
        for level, axis in zip(sparsity.levels, sparsity.traversal_order, strict=True):
            offsets = _expand_level(offsets, level, extents[axis], strides[axis])
        if len(offsets) > len(values):
            raise RuleError(_BAD_SPARSE_INDICES)
        dense[offsets] = values[: len(offsets)]
    return dense.reshape(shape)


def _blocked_layout(shape: tuple[int, ...], sparsity: Sparsity) -> tuple[list[int], list[int]]:
    """The extent and the dense stride of each dimension, followed by those within each block."""
    order, levels, rank = sparsity.traversal_order, sparsity.levels, len(shape)
    if sorted(order) != list(range(rank + len(sparsity.block_map))) or len(levels) != len(order):
        raise RuleError(_BAD_SPARSE_INDICES)
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(sparsity.block_map):
        block_size = levels[order.index(rank + block)].size
        if not 0 <= axis < rank or block_size < 1 or extents[axis] % block_size:
            raise RuleError(_BAD_SPARSE_INDICES)
        extents.append(block_size)
        strides.append(strides[axis])
        extents[axis] //= block_size
        strides[axis] *= block_size
    return extents, strides


def _expand_level(offsets: Array, level: SparseLevel, extent: int, stride: int) -> Array:
    """Replace each flat offset with the offsets of the entries that `level` stores under it."""
    if level.segments is None or level.indices is None:
        return np.ravel(offsets[:, None] + np.arange(extent) * stride)
    lengths, indices = np.diff(level.segments), level.indices
    if len(lengths) != len(offsets) or (lengths < 0).any() or lengths.sum() != len(indices):
        raise RuleError(_BAD_SPARSE_INDICES)
    if ((indices < 0) | (indices >= extent)).any() or (lengths > extent).any():
        raise RuleError(_BAD_SPARSE_INDICES)
    return np.asarray(offsets.repeat(lengths) + indices * stride)
