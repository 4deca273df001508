"""Keeps large weights at their stored width, where constant folding would widen them.

The simplifier puts off each cast or dequantization of a large constant, and any transpose of that.
A matmul then takes the weights as they are stored, and a gather converts only what it selects. For
any other user they are folded after all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.constant_folding import inferred_elements
from mlrt_ops.core.dtypes import F32, I64, Array
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES
from mlrt_ops.core.quantized_weights import MIN_NARROW_ELEMENTS
from mlrt_ops.core.types import TensorType
from mlrt_ops.host import spill
from mlrt_ops.kernels import KERNELS
from mlrt_ops.kernels.casts import ASTYPE
from mlrt_ops.kernels.layout import TRANSPOSE
from mlrt_ops.kernels.matmul import MATMUL

# emit(kernel's name, *operands, **attributes). An operand may be an array.
Emit: TypeAlias = Callable[..., Value]

_DEQUANTIZE, _TAKE = KERNELS["nn.dequantize"], KERNELS["np.take"]
CONVERSIONS = (ASTYPE, _DEQUANTIZE, TRANSPOSE)
_MIN_BLOCK = 8  # With shorter blocks along k, the scales would outweigh the codes.
_SIGN_BIT = 8  # Of a 4-bit integer.


@attrs.frozen(eq=False)
class NarrowWeights:
    """A float32 tensor, as a narrow constant and the parameters that convert it.

    Attributes:
        parameters: A scale and a zero point, or nothing for 16-bit floats. Each is a scalar, or has
            the rank of `stored`. It broadcasts, but for having an entry a block along `block_axis`.
    """

    stored: Array
    parameters: tuple[Array, ...] = ()
    block_axis: int | None = None
    block_size: int | None = None

    def transposed(self, axes: Sequence[int]) -> NarrowWeights:
        return NarrowWeights(
            self.stored.transpose(axes),
            tuple(x.transpose(axes) if x.ndim else x for x in self.parameters),
            None if self.block_axis is None else list(axes).index(self.block_axis),
            self.block_size,
        )

    @property
    def suits_matmul(self) -> bool:
        """Whether quantized weights are a matrix whose scales change seldom along k, if at all."""
        if self.stored.ndim != 2:
            return False
        if self.block_size is not None:
            return self.block_axis == 0 and self.block_size >= _MIN_BLOCK
        return all(x.shape[:1] in ((), (1,)) for x in self.parameters)

    @functools.cached_property
    def matmul_operands(self) -> list[Array]:
        """The codes, scale and zero point for `nn.matmul_quantized`."""
        codes, scale, zero = (x.T for x in (self.stored, *self.parameters))
        if dtypes.is_extension(codes.dtype):
            codes, zero = _pack_pairs(_unsigned_codes(codes)), _unsigned_codes(zero)
        operands = codes, _narrowest(scale) if self.block_size else scale, zero
        return [self._as_constant(x) for x in operands]

    def _as_constant(self, x: Array) -> Array:
        sources = (self.stored, *self.parameters)
        x = spill.derived(x, sources) if x.flags.c_contiguous else spill.derived(x.T, sources).T
        x.flags.writeable = False
        return x


def _unsigned_codes(x: Array) -> Array:
    """Integers of up to 4 bits as uint8, with 8 added to signed ones."""
    shift = _SIGN_BIT if dtypes.limits(x.dtype)[0] < 0 else 0
    return np.asarray(x.astype(np.int8) + np.int8(shift)).view(np.uint8)


def _pack_pairs(codes: Array) -> Array:
    """Packs each row of 4-bit codes two to a byte, the low bits first."""
    packed = codes[:, ::2].copy("K")
    packed[:, : codes.shape[1] // 2] |= codes[:, 1::2] * np.uint8(16)
    return packed


def _narrowest(scales: Array) -> Array:
    """Float32 scales in 16 bits if that loses nothing, as when a model stores them so."""
    with np.errstate(all="ignore"):
        for name in ("f16", "bf16"):
            if ((narrow := scales.astype(dtypes.BY_NAME[name])) == scales).all():
                return narrow
    return scales


class WeightFinder:
    """Recognises the conversions of one module's weights. Equal ones give one `NarrowWeights`."""

    def __init__(self) -> None:
        # Each entry holds its arrays, so that their `id`s stay unique.
        self._converted: dict[object, tuple[NarrowWeights | None, object]] = {}

    def convert(
        self, op: Op, source: NarrowWeights | Array | None, parameters: Sequence[Any]
    ) -> NarrowWeights | None:
        """The result of one of `CONVERSIONS`, if it can stay narrow.

        `source` and `parameters` are its operands, with None for one that is not constant.
        """
        if any(x is None for x in (source, *parameters)):
            return None
        if isinstance(source, np.ndarray) and source.size < MIN_NARROW_ELEMENTS:
            return None
        identities = [id(x) if x.ndim else (x.dtype, x.tobytes()) for x in parameters]
        key = (op.definition, id(source), *identities, *op.attributes.items())
        if key not in self._converted:
            self._converted[key] = _convert(op, source, parameters), (source, parameters)
        return self._converted[key][0]


def _convert(op: Op, source: Any, parameters: Sequence[Any]) -> NarrowWeights | None:
    attributes = with_defaults(op.attributes, op.definition.attributes)
    if types.dtype_of(op.results[0].type) is not F32:
        return None
    if isinstance(source, NarrowWeights):
        if op.definition is not TRANSPOSE:
            return source if op.definition is ASTYPE else None
        rank = source.stored.ndim
        return source.transposed([axis % rank for axis in attributes["axes"] or range(rank)[::-1]])
    if op.definition is ASTYPE:
        return NarrowWeights(source) if source.dtype in FLOAT16_DTYPES else None
    is_narrow = dtypes.is_integer(source.dtype) and source.dtype.itemsize == 1
    return _dequantized(source, *parameters, **attributes) if is_narrow else None


def _dequantized(
    codes: Array, scale: Array, zero: Array, axis: int | None, block_size: int | None
) -> NarrowWeights:
    def aligned(x: Array) -> Array:
        if (x == x.flat[0]).all():
            return x[(0,) * x.ndim + (...,)]
        if axis is not None and block_size is None:
            x = x.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))
        return x.reshape((1,) * (codes.ndim - x.ndim) + x.shape)

    parameters = aligned(scale), aligned(zero)
    if axis is None or block_size is None or not any(x.ndim for x in parameters):
        return NarrowWeights(codes, parameters)
    return NarrowWeights(codes, parameters, axis % codes.ndim, block_size)


def rewrite(op: Op, operands: Sequence[Value | NarrowWeights], emit: Emit) -> Value | None:
    """Emits an equivalent of `op` that takes its weights narrow. Returns None if there is none."""
    if op.definition is MATMUL:
        return _matmul(emit, *operands)
    if op.definition is _TAKE and op.attributes.get("axis") is not None:
        table, indices = operands
        if isinstance(table, NarrowWeights) and isinstance(indices, Value):
            return _take(emit, table, indices, op.attributes["axis"] % table.stored.ndim)
    if len(op.results) == 1 and (shape := inferred_elements(op.results[0].type)) is not None:
        return emit("np.astype", shape, dtype=shape.dtype)  # It reads only their shape.
    return None


def _matmul(emit: Emit, a: Value | NarrowWeights, b: Value | NarrowWeights) -> Value | None:
    x, weights = (b, a) if isinstance(a, NarrowWeights) else (a, b)
    # A product of two constants is folded.
    if not isinstance(x, Value) or x.constant is not None or types.dtype_of(x.type) is not F32:
        return None
    assert isinstance(weights, NarrowWeights)
    if not weights.parameters:
        if x is a:
            return emit("np.matmul", x, weights.stored)
        return emit("np.matmul", weights.stored, x) if weights.stored.ndim == 2 else None
    if x is b or not weights.suits_matmul:
        return None
    attributes = {"depth": weights.stored.shape[0]}
    if dtypes.is_extension(weights.stored.dtype):
        attributes["bits"] = 4
    if weights.block_size is not None:
        attributes["block_size"] = weights.block_size
    return emit("nn.matmul_quantized", x, *weights.matmul_operands, **attributes)


def _take(emit: Emit, table: NarrowWeights, indices: Value, axis: int) -> Value | None:
    """Gathers the stored elements and their parameters, and then converts those."""
    if not isinstance(indices.type, TensorType):
        return None
    rank, selected = indices.type.rank, emit("np.take", table.stored, indices, axis=axis)
    if not table.parameters:
        return emit("np.astype", selected, dtype=F32)
    layout = {}
    if table.block_axis == axis:
        size, block_size = (np.array(n, I64) for n in (table.stored.shape[axis], table.block_size))
        positions = emit("np.remainder", emit("np.astype", indices, dtype=I64), size)
        indices = emit("np.floor_divide", positions, block_size)
    elif table.block_axis is not None:
        block_axis = table.block_axis + (rank - 1) * (table.block_axis > axis)
        layout = {"axis": block_axis, "block_size": table.block_size}

    def select(x: Array) -> Value | Array:
        if x.ndim and (x.shape[axis] > 1 or table.block_size):
            return emit("np.take", x, indices, axis=axis)
        return x.reshape(x.shape[:axis] + (1,) * rank + x.shape[axis + 1 :]) if x.ndim else x

    return emit("nn.dequantize", selected, *map(select, table.parameters), **layout)
