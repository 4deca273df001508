"""The decoding of strings that hold numbers, images, sound or Base64."""

from __future__ import annotations

import string
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32, ValueLike
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, DType
from mlrt_ops.core.types import RuleError

_U8 = np.dtype(np.uint8)
_BASE64_DIGITS = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
_PNG_DEPTH_BYTE = 24  # Where a PNG file has its bits for each channel.
_WAV_HEADER_BYTES, _CHUNK_HEADER_BYTES = 12, 8


def _bytes(node: Node, x: Value) -> tuple[Value, Value]:
    """The bytes of all the strings, and how many each string has."""
    return node.emit("nn.string_encode", x), node.emit("nn.string_encode", x, part="lengths")


@operator("DecodeRaw")
def decode_raw(node: Node, x: Value, *, out_type: DType, little_endian: bool) -> Value:
    codes, lengths = _bytes(node, x)
    size = rows.longest(node, lengths)
    codes = node.ensure(codes, node.emit("np.equal", lengths, size), "the strings differ in length")
    count = node.compute_size("np.floor_divide", size, out_type.itemsize)
    items = node.reshape(codes, [*node.sizes(x), count, out_type.itemsize])
    items = items if little_endian else node.getitem(items, [..., slice(None, None, -1)])
    return node.emit("np.squeeze", node.emit("np.view", items, dtype=out_type), axis=-1)


@operator("DecodeBase64")
def decode_base64(node: Node, x: Value) -> Value:
    """Decode Base64's web-safe form, with or without padding."""
    table = np.full(256, -1, I32)
    table[list(_BASE64_DIGITS.encode())] = range(len(_BASE64_DIGITS))
    codes, lengths = _bytes(node, node.emit("nn.regex_replace", x, pattern=r"={1,2}\z"))
    digits = node.emit("np.take", table, codes)
    digits = node.ensure(
        digits, node.emit("np.greater_equal", digits, 0), "a string is not web-safe Base64"
    )
    sizes = node.emit("np.floor_divide", node.emit("np.multiply", lengths, 3), 4)
    row_ids, positions = rows.coordinates(node, node.reshape(sizes, [-1]))
    # Byte number n of a string is made of the digits number n + n // 3 and the next.
    starts = node.emit("np.take", rows.splits_of(node, node.reshape(lengths, [-1])), row_ids)
    first = node.emit(
        "np.add", node.emit("np.add", starts, positions), node.emit("np.floor_divide", positions, 3)
    )
    high, low = (node.emit("np.take", digits, node.emit("np.add", first, step)) for step in (0, 1))
    pair = node.emit("np.bitwise_or", node.emit("np.left_shift", high, 6), low)
    shifts = node.emit("np.take", np.array([4, 2, 0], I32), node.emit("np.remainder", positions, 3))
    return node.emit(
        "nn.string_decode", node.cast(node.emit("np.right_shift", pair, shifts), _U8), sizes
    )


@operator("DecodeJpeg", "DecodePng", "DecodeImage")
def decode_image(
    node: Node, x: Value, *, channels: int, ratio: int = 1, dtype: DType = _U8
) -> Value:
    if channels not in (1, 3) or ratio != 1 or dtype not in (_U8, F32):
        raise RuleError("it needs channels=1 or channels=3, uint8 or float32, and the full size")
    data = node.emit("nn.string_encode", x)
    header = node.emit("np.pad", data, 0, before=[0], after=[_PNG_DEPTH_BYTE + 1])
    marks = node.emit("np.take", header, np.array([1, 2, 3, _PNG_DEPTH_BYTE]))
    is_shallow = node.emit(
        "np.any", node.emit("np.not_equal", marks, np.frombuffer(b"PNG\x10", _U8))
    )
    data = node.ensure(data, is_shallow, "a PNG image of 16 bits is not supported")
    image = node.emit("nn.decode_image", data, gray=channels == 1)
    is_valid = node.emit("np.greater", node.size(image, 0), 0)
    image = node.ensure(image, is_valid, "the string is not a JPEG, PNG, BMP or WebP image")
    return image if dtype == _U8 else node.emit("np.divide", node.cast(image, F32), 255)


@operator("DecodeWav")
def decode_wav(
    node: Node, x: Value, *, desired_channels: int, desired_samples: int
) -> Sequence[Value]:
    """Decode 16-bit PCM to (sample, channel), padding with zeros and repeating the last channel."""
    data = node.emit("nn.string_encode", x)

    def number(start: ValueLike, size: int) -> Value:
        digits = node.emit("np.take", data, node.emit("np.add", np.arange(size), start))
        return node.emit(
            "np.sum", node.emit("np.multiply", node.to_int64(digits), 256 ** np.arange(size))
        )

    def find_chunk(name: bytes) -> Value:
        """The offset of the contents of the first chunk called `name`."""

        def is_other(start: Value) -> Value:
            return node.emit("np.not_equal", number(start, 4), int.from_bytes(name, "little"))

        def skip(carried: Sequence[Value]) -> Sequence[Value]:
            end = node.emit("np.add", carried[0], number(node.emit("np.add", carried[0], 4), 4))
            following = node.emit("np.add", end, _CHUNK_HEADER_BYTES)
            return [following, is_other(following)]

        first = node.constant(_WAV_HEADER_BYTES)
        (start,) = node.context.module.emit_while(node, is_other(first), [first], skip)
        return node.emit("np.add", start, _CHUNK_HEADER_BYTES)

    is_wav = node.emit("np.equal", number(8, 4), int.from_bytes(b"WAVE", "little"))
    data = node.ensure(data, is_wav, "the string is not a WAV file")
    form, start = find_chunk(b"fmt "), find_chunk(b"data")
    encoding, channels, rate, bits = (
        number(node.emit("np.add", form, offset), size)
        for offset, size in ((0, 2), (2, 2), (4, 4), (14, 2))
    )
    is_supported = node.emit("np.equal", node.emit("np.stack", encoding, bits), np.array([1, 16]))
    channels = node.ensure(channels, is_supported, "the WAV file is not 16-bit PCM")
    size = number(node.emit("np.subtract", start, 4), 4)
    count = node.emit("np.floor_divide", size, node.emit("np.multiply", channels, 2))
    end = node.emit(
        "np.add", start, node.emit("np.multiply", node.emit("np.multiply", count, channels), 2)
    )
    pairs = node.reshape(node.getitem(data, [slice(start, end)]), [count, channels, 2])
    samples = node.getitem(node.emit("np.view", pairs, dtype=np.dtype(np.int16)), [..., 0])
    if desired_channels >= 0:
        chosen = node.emit(
            "np.minimum",
            rows.count_up_to(node, desired_channels),
            node.emit("np.subtract", channels, 1),
        )
        samples = node.emit("np.take", samples, chosen, axis=1)
    if desired_samples >= 0:
        padded = node.emit("np.pad", samples, 0, before=[0, 0], after=[desired_samples, 0])
        samples = node.reshape(
            node.getitem(padded, [slice(desired_samples)]), [desired_samples, node.size(samples, 1)]
        )
    return [node.emit("np.divide", node.cast(samples, F32), 2**15), node.cast(rate, I32)]
