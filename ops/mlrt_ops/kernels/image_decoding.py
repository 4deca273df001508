"""Decodes image files, with Pillow."""

from __future__ import annotations

import importlib
import io

import numpy as np

from mlrt_ops.core.attributes import BOOL
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _decode(data: Array, gray: bool) -> Array:
    no_pixels = np.empty((0, 0, 1 if gray else 3), np.uint8)
    if not data.size:
        return no_pixels
    pillow = importlib.import_module("PIL.Image")
    try:
        with pillow.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as image:
            return np.atleast_3d(np.array(image.convert("L" if gray else "RGB")))
    except (OSError, SyntaxError, ValueError):
        return no_pixels


def _dtype(data: DType, gray: bool) -> DType:
    if data != np.uint8:
        raise RuleError("needs the bytes of a file, as ui8")
    return data


define(
    "nn.decode_image",  # To (height, width, channel). An invalid file gives an empty image.
    kind=KernelKind.CODING,
    run=_decode,
    type_rule=tensor_rule(lambda data, gray: (UNKNOWN, UNKNOWN, 1 if gray else 3), _dtype),
    attributes={"gray": BOOL(False)},
    work=per_operand(500),
    shape_operands=slice(1),
    examples=[example(np.zeros(0, np.uint8))],
)
