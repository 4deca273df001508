"""Reads and writes JSON, and reads a large request in short steps.

A JSON library holds the GIL for a whole document: a second or more for 50 MB. So the `data` arrays
of a large request are cut out of its text, by searching for punctuation. The rest, its *envelope*,
is parsed at once. Each array is parsed later, piece by piece.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import msgspec
import numpy as np

from mlrt.errors import InputError
from mlrt.serving.errors import RequestError
from mlrt.serving.pacing import Steps
from mlrt_ops.core.types import RuleError

Text: TypeAlias = bytes | bytearray

PIECE_BYTES = 32 << 10  # So much text takes about a millisecond to become an array.
MAX_ENVELOPE_BYTES = 1 << 20
_WINDOW_BYTES = 8 * PIECE_BYTES  # Masking strings is that much quicker than parsing.
_DATA_KEY = re.compile(rb'"data"\s{0,999}:\s{0,999}\[(?!\s{0,999}\])')  # Unless it is empty.
_NESTED = re.compile(rb"\[\s{0,9999}\[")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def loads(text: Text) -> Any:
    """Parse `text`, or raise `InputError`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass  # It refuses NaN, Infinity, lone surrogates and a BOM, all of which clients send.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def dumps(value: Any) -> bytes:
    """Return compact JSON, with `NaN` and `Infinity` for floats that are not finite."""
    try:
        text = msgspec.json.encode(value)
        if b"null" not in text:  # Which is how msgspec writes those floats.
            return text
    except UnicodeEncodeError:  # A lone surrogate.
        pass
    return json.dumps(value, separators=(",", ":")).encode()


@attrs.frozen
class ArrayText:
    """An array that is not parsed yet: `text[start:end]`. In `masked`, strings are blank."""

    text: Text = attrs.field(repr=False)
    masked: Text = attrs.field(repr=False)
    start: int
    end: int

    def __len__(self) -> int:
        """An upper bound on the number of its elements."""
        return self.end - self.start

    def pieces(self, shape: Sequence[int]) -> Iterator[list[Any]]:
        """Yield the elements in flat lists. Raises `RuleError` if they nest unlike `shape`."""
        is_nested = _NESTED.match(self.masked, self.start, self.end)
        expected = self._punctuation(shape) if is_nested else b""
        position, checked, depth = self.start, 0, 0
        while position < self.end:
            cut = _find(self.masked, b",", position + PIECE_BYTES, self.end)
            is_last = cut == self.end
            next_depth = 0 if is_last else 1
            if is_nested:
                marks = self.masked[position : cut + (not is_last)].translate(
                    None, _NOT_PUNCTUATION
                )
                if not expected.startswith(marks, checked):
                    raise not_nested_error(shape)
                checked += len(marks)
                next_depth = depth + marks.count(b"[") - marks.count(b"]")
            # Brackets are added to reopen the arrays that the last cut was in, and to close these.
            items = loads(b"[" * depth + self.text[position:cut] + b"]" * next_depth)
            if is_last and next_depth:
                raise not_nested_error(shape)
            if not items and (depth or not is_last):
                raise InputError("the request is not valid JSON: an array has a stray comma")
            for _ in shape[1:] if is_nested else ():
                items = list(itertools.chain.from_iterable(items))
            yield items
            position, depth = cut + 1, next_depth

    def _punctuation(self, shape: Sequence[int]) -> bytes:
        """Return the brackets and commas of an array that is nested as `shape` says."""
        row = b""
        for size in reversed(shape):
            if size * (len(row) + 1) > len(self):
                raise not_nested_error(shape)
            row = b"".join([b"[", (row + b",") * (size - 1), row if size else b"", b"]"])
        return row


def not_nested_error(shape: Sequence[int]) -> RuleError:
    return RuleError(f"its data is not nested as shape {list(shape)} says")


def load_request(text: Text, length: int) -> Steps[Any]:
    """Parse `text[:length]`. If that is long, each input's `data` array is left an `ArrayText`."""
    if length <= PIECE_BYTES:
        return loads(text[:length])
    masked = yield from _mask_strings(text, length)
    arrays: dict[str, ArrayText] = {}  # By the string that stands for each in the envelope.
    envelope, copied, colon = bytearray(), 0, -1
    while True:
        previous, colon = colon, _find(masked, b":", colon + 1, length)
        if len(envelope) + colon - copied > MAX_ENVELOPE_BYTES:
            raise RequestError(
                413, f"the JSON has over {MAX_ENVELOPE_BYTES} bytes besides its tensors' data"
            )
        if colon == length:
            break
        if array := _data_array(text, masked, previous + 1, colon):
            arrays[name := f"the array at byte {array.start}"] = array
            envelope += text[copied : array.start] + dumps(name)
            copied = array.end
        yield
    request = loads(envelope + text[copied:length])
    inputs = request.get("inputs") if isinstance(request, dict) else None
    for tensor in inputs if isinstance(inputs, list) else ():
        if isinstance(tensor, dict) and isinstance(data := tensor.get("data"), str):
            tensor["data"] = arrays.get(data, data)
    return request


def _find(text: Text, mark: bytes, start: int, end: int) -> int:
    """Like `text.find`, but returns `end` if there is no `mark`."""
    position = text.find(mark, start, end)
    return end if position < 0 else position


def _data_array(text: Text, masked: Text, start: int, colon: int) -> ArrayText | None:
    """Return the value after `colon`, if its key is "data" and it is an array without objects."""
    key = masked.rfind(b'"', start, colon) - len('"data')
    if key < start or masked[key] != ord('"') or not (match := _DATA_KEY.match(text, key)):
        return None
    opening, limit = match.end() - 1, len(masked)
    for mark in (b":", b"}"):  # One of these comes soon after the array's end.
        limit = _find(masked, mark, opening, limit)
    closing = masked.rfind(b"]", opening, limit)
    if closing < 0 or masked.find(b"{", opening, limit) >= 0:
        return None
    return ArrayText(text, masked, opening, closing + 1)


def _mask_strings(text: Text, length: int) -> Steps[bytearray]:
    """Copy `text[:length]`, blanking what is between quotes so that it cannot seem punctuation."""
    masked, in_string = bytearray(), False
    while (start := len(masked)) < length:
        window = text[start : min(start + _WINDOW_BYTES, length)]
        if in_string or b'"' in window:
            window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if window.endswith(b"\\") and len(window) > 1:  # The next window gets the whole escape.
                window = window[:-1]
            codes = np.frombuffer(window, np.uint8)
            is_quote = codes == ord('"')
            is_inside = np.logical_xor.accumulate(is_quote) ^ in_string
            window = np.where(is_inside & ~is_quote, np.uint8(ord("_")), codes).tobytes()
            in_string = bool(is_inside[-1])
        masked += window
        yield
    return masked
