"""Decoding of compressed images."""

from __future__ import annotations

import importlib.util

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.ir.graph import Value


@operator("ImageDecoder")
def image_decoder(node: Node, data: Value, *, pixel_format: str = "RGB") -> Value:
    if importlib.util.find_spec("PIL") is None:
        raise ValueError("decoding images needs Pillow: pip install pillow")
    gray = decode_enum(
        "pixel_format", pixel_format, {"RGB": False, "BGR": False, "Grayscale": True}
    )
    image = node.emit("nn.decode_image", data, gray=gray)
    return node.index(image, "..., ::-1") if pixel_format == "BGR" else image
