"""Decodes GGUF's block formats. A block holds small codes, and the scales that they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from mlrt_ops.core import dims
from mlrt_ops.core.attributes import STRING
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_result

# The values of the 4-bit codes in the "iq4" formats and, doubled, in the FP4 ones.
_UNEVEN_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
)
_TWICE_FP4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()


def _read_field(blocks: Array, start: int, dtype: str = "<f2") -> Array:
    """The number at byte `start` of each block, as a float32 column."""
    return blocks[:, start : start + np.dtype(dtype).itemsize].copy().view(dtype).astype(F32)


def _unpack(data: Array, bits: int, run_bytes: int) -> Array:
    """Split each row's bytes into codes of `bits` bits.

    Each run of `run_bytes` bytes gives the lowest bits of all its bytes first, then the next
    lowest, and so on.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    planes = data.reshape(len(data), -1, 1, run_bytes) >> shifts & (1 << bits) - 1
    return planes.reshape(len(data), -1).astype(np.int16)


def _apply_scales(codes: Array, scales: Array, offsets: Array | None = None) -> Any:
    """`codes * scales + offsets`, where each column of the last two serves as many codes."""
    values = codes.astype(F32).reshape(*scales.shape, -1) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _unpack_five_bits(data: Array) -> Any:
    return _unpack(data[:, 4:], 4, 16) + 16 * _unpack(data[:, :4], 1, 1)


def _q2_k(blocks: Array) -> Any:
    scales, lows = np.hsplit(_unpack(blocks[:, :16], 4, 16), 2)
    return _apply_scales(
        _unpack(blocks[:, 16:80], 2, 32),
        _read_field(blocks, 80) * scales,
        -_read_field(blocks, 82) * lows,
    )


def _q3_k(blocks: Array) -> Any:
    codes = _unpack(blocks[:, 32:96], 2, 32) + 4 * _unpack(blocks[:, :32], 1, 32) - 4
    scales = _unpack(blocks[:, 96:104], 4, 8) + 16 * _unpack(blocks[:, 104:108], 2, 4) - 32
    return _apply_scales(codes, _read_field(blocks, 108) * scales)


def _with_six_bit_scales(blocks: Array, codes: Array) -> Any:
    """Decode a block that has eight 6-bit scales and as many offsets.

    The first four of each are the low bits of a byte. The others are that byte's top bits and a
    nibble.
    """
    nibbles = np.hsplit(_unpack(blocks[:, 12:16], 4, 4), 2)
    scales, lows = (
        np.hstack([byte & 63, nibble + 16 * (byte >> 6)])
        for byte, nibble in zip(np.hsplit(blocks[:, 4:12], 2), nibbles, strict=True)
    )
    return _apply_scales(codes, _read_field(blocks, 0) * scales, -_read_field(blocks, 2) * lows)


def _q5_k(blocks: Array) -> Any:
    return _with_six_bit_scales(
        blocks, _unpack(blocks[:, 48:], 4, 32) + 16 * _unpack(blocks[:, 16:48], 1, 32)
    )


def _q6_k(blocks: Array) -> Any:
    codes = _unpack(blocks[:, :128], 4, 64) + 16 * _unpack(blocks[:, 128:192], 2, 32) - 32
    return _apply_scales(codes, _read_field(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Array) -> Any:
    scales = _unpack(blocks[:, 4:8], 4, 1) + 16 * _unpack(blocks[:, 2:4], 2, 1) - 32
    return _apply_scales(
        _UNEVEN_LEVELS[_unpack(blocks[:, 8:], 4, 16)], _read_field(blocks, 0) * scales
    )


def _tq1_0(blocks: Array) -> Any:
    """Decode ternary blocks. A byte is a fraction of 256, whose digits in base 3 are the codes."""
    digits = [
        (part * np.uint8(3**place)).astype(np.int16) * 3 >> 8
        for part, places in ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
        for place in range(places)
    ]
    return _apply_scales(np.hstack(digits) - 1, _read_field(blocks, 52))


def _mxfp4(blocks: Array) -> Any:
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _apply_scales(_TWICE_FP4[_unpack(blocks[:, 1:], 4, 16)], scale)


def _nvfp4(blocks: Array) -> Any:
    scales = (blocks[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(F32)
    scales = np.where(blocks[:, :4] == 127, 0, np.nan_to_num(scales, nan=480)) / 2
    return _apply_scales(_TWICE_FP4[_unpack(blocks[:, 4:], 4, 8)], scales)


# For each format: the elements in a block, its bytes, and the function that decodes a matrix with
# one block in each row. The offsets follow the layouts of the blocks in ggml.
FORMATS: dict[str, tuple[int, int, Callable[[Array], Any]]] = {
    "q1_0": (
        128,
        18,
        lambda blocks: _apply_scales(2 * _unpack(blocks[:, 2:], 1, 1) - 1, _read_field(blocks, 0)),
    ),
    "q2_0": (
        64,
        18,
        lambda blocks: _apply_scales(_unpack(blocks[:, 2:], 2, 1) - 1, _read_field(blocks, 0)),
    ),
    "q4_0": (
        32,
        18,
        lambda blocks: _apply_scales(_unpack(blocks[:, 2:], 4, 16) - 8, _read_field(blocks, 0)),
    ),
    "q4_1": (
        32,
        20,
        lambda blocks: _apply_scales(
            _unpack(blocks[:, 4:], 4, 16), _read_field(blocks, 0), _read_field(blocks, 2)
        ),
    ),
    "q5_0": (
        32,
        22,
        lambda blocks: _apply_scales(_unpack_five_bits(blocks[:, 2:]) - 16, _read_field(blocks, 0)),
    ),
    "q5_1": (
        32,
        24,
        lambda blocks: _apply_scales(
            _unpack_five_bits(blocks[:, 4:]), _read_field(blocks, 0), _read_field(blocks, 2)
        ),
    ),
    "q8_0": (
        32,
        34,
        lambda blocks: _apply_scales(blocks[:, 2:].view(np.int8), _read_field(blocks, 0)),
    ),
    "q8_1": (
        32,
        36,
        lambda blocks: _apply_scales(blocks[:, 4:].view(np.int8), _read_field(blocks, 0)),
    ),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda blocks: _with_six_bit_scales(blocks, _unpack(blocks[:, 16:], 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (
        256,
        292,
        lambda blocks: _apply_scales(blocks[:, 4:260].view(np.int8), _read_field(blocks, 0, "<f4")),
    ),
    "iq4_nl": (
        32,
        18,
        lambda blocks: _apply_scales(
            _UNEVEN_LEVELS[_unpack(blocks[:, 2:], 4, 16)], _read_field(blocks, 0)
        ),
    ),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (
        256,
        66,
        lambda blocks: _apply_scales(_unpack(blocks[:, :64], 2, 32) - 1, _read_field(blocks, 64)),
    ),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


def _shape(data: Shape, format: str) -> Shape:
    elements, size, _ = FORMATS[format]
    blocks = dims.exact_quotient(dims.product(data), size)
    if blocks is UNKNOWN and dims.static_size(data) is not None:
        raise RuleError(f"{dims.product(data)} bytes do not divide into blocks of {size}")
    return (blocks * elements,)


def _dtype(data: DType, format: str) -> DType:
    if data != np.uint8 or format not in FORMATS:
        raise RuleError(f"needs ui8 data in one of the formats {', '.join(FORMATS)}")
    return F32


def _decode(data: Array, format: str) -> Any:
    _dtype(data.dtype, format)
    if _shape(data.shape, format) == (0,):
        return np.empty(0, F32)
    _, size, decode = FORMATS[format]
    return decode(data.reshape(-1, size)).reshape(-1)


define(
    "nn.decode_gguf",
    kind=KernelKind.CODING,
    run=_decode,
    type_rule=tensor_rule(_shape, _dtype),
    attributes={"format": STRING},
    work=per_result(50),
    examples=[example(np.arange(18, dtype=np.uint8), format="q4_0")],
)
