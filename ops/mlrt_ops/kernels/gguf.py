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

_UNEVEN_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
)
_TWICE_FP4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()


def _field(blocks: Array, start: int, dtype: str = "<f2") -> Array:
    """One number from each block, as a column."""
    return blocks[:, start : start + np.dtype(dtype).itemsize].copy().view(dtype).astype(F32)


def _codes(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes gives its lowest `bits` bits first, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    planes = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return planes.reshape(len(data), -1).astype(np.int16)


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Any:
    """Each column of `scales` and `offsets` serves an equal share of the codes."""
    values = codes.astype(F32).reshape(*scales.shape, -1) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _five_bits(data: Array) -> Any:
    return _codes(data[:, 4:], 4, 16) + 16 * _codes(data[:, :4], 1, 1)


def _q2_k(b: Array) -> Any:
    scales, lows = np.hsplit(_codes(b[:, :16], 4, 16), 2)
    return _scaled(_codes(b[:, 16:80], 2, 32), _field(b, 80) * scales, -_field(b, 82) * lows)


def _q3_k(b: Array) -> Any:
    codes = _codes(b[:, 32:96], 2, 32) + 4 * _codes(b[:, :32], 1, 32) - 4
    scales = _codes(b[:, 96:104], 4, 8) + 16 * _codes(b[:, 104:108], 2, 4) - 32
    return _scaled(codes, _field(b, 108) * scales)


def _with_six_bit_scales(b: Array, codes: Array) -> Any:
    """Four scales have a byte each. The other four take its top bits, and a nibble."""
    nibbles = np.hsplit(_codes(b[:, 12:16], 4, 4), 2)
    scales, lows = (
        np.hstack([own & 63, nibble + 16 * (own >> 6)])
        for own, nibble in zip(np.hsplit(b[:, 4:12], 2), nibbles, strict=True)
    )
    return _scaled(codes, _field(b, 0) * scales, -_field(b, 2) * lows)


def _q5_k(b: Array) -> Any:
    return _with_six_bit_scales(b, _codes(b[:, 48:], 4, 32) + 16 * _codes(b[:, 16:48], 1, 32))


def _q6_k(b: Array) -> Any:
    codes = _codes(b[:, :128], 4, 64) + 16 * _codes(b[:, 128:192], 2, 32) - 32
    return _scaled(codes, _field(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: Array) -> Any:
    scales = _codes(b[:, 4:8], 4, 1) + 16 * _codes(b[:, 2:4], 2, 1) - 32
    return _scaled(_UNEVEN_LEVELS[_codes(b[:, 8:], 4, 16)], _field(b, 0) * scales)


def _tq1_0(b: Array) -> Any:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    digits = [
        (part * np.uint8(3**place)).astype(np.int16) * 3 >> 8
        for part, places in ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
        for place in range(places)
    ]
    return _scaled(np.hstack(digits) - 1, _field(b, 52))


def _mxfp4(b: Array) -> Any:
    scale = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _scaled(_TWICE_FP4[_codes(b[:, 1:], 4, 16)], scale)


def _nvfp4(b: Array) -> Any:
    scales = (b[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(F32)
    scales = np.where(b[:, :4] == 127, 0, np.nan_to_num(scales, nan=480)) / 2
    return _scaled(_TWICE_FP4[_codes(b[:, 4:], 4, 8)], scales)


# The elements and the bytes in a block, and how blocks, one to a row, are decoded.
FORMATS: dict[str, tuple[int, int, Callable[[Array], Any]]] = {
    "q1_0": (128, 18, lambda b: _scaled(2 * _codes(b[:, 2:], 1, 1) - 1, _field(b, 0))),
    "q2_0": (64, 18, lambda b: _scaled(_codes(b[:, 2:], 2, 1) - 1, _field(b, 0))),
    "q4_0": (32, 18, lambda b: _scaled(_codes(b[:, 2:], 4, 16) - 8, _field(b, 0))),
    "q4_1": (32, 20, lambda b: _scaled(_codes(b[:, 4:], 4, 16), _field(b, 0), _field(b, 2))),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _field(b, 0))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _field(b, 0), _field(b, 2))),
    "q8_0": (32, 34, lambda b: _scaled(b[:, 2:].view(np.int8), _field(b, 0))),
    "q8_1": (32, 36, lambda b: _scaled(b[:, 4:].view(np.int8), _field(b, 0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _codes(b[:, 16:], 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(b[:, 4:260].view(np.int8), _field(b, 0, "<f4"))),
    "iq4_nl": (32, 18, lambda b: _scaled(_UNEVEN_LEVELS[_codes(b[:, 2:], 4, 16)], _field(b, 0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_codes(b[:, :64], 2, 32) - 1, _field(b, 64))),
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
