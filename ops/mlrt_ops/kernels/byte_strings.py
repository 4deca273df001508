"""Kernels that treat strings as bytes, as TensorFlow does. See `mlrt_ops.core.byte_strings`.

Some need a library that is not a dependency of mlrt itself, and import it when they first run.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INTS, STRING, at_least, one_of
from mlrt_ops.core.byte_strings import all_from_bytes, all_to_bytes, to_bytes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import I32, I64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand, per_result
from mlrt_ops.kernels.strings import string_dtype_rule

_WORDS = np.array([["a b,c", "Über"], ["", " e  f, "]], object)
_U8, _U64 = np.dtype(np.uint8), np.dtype(np.uint64)
_REPLACEMENT_CHARACTER = 0xFFFD
_NUMBER_FORMAT = re.compile(r"%[-+ 0#]?[0-9]{0,4}(\.[0-9]{1,3})?[defg]")
# A bracketed set, perhaps repeated, with no negation, named class or escape that may leave ASCII.
_CHARACTER_SET = re.compile(r"\[(?!\^)(\\[\W_dnrstw]|\[(?!:)|[^][\\])+\]\+?")


class MissingPackageError(RuleError):
    """A kernel needs a library that is not installed."""


def _import(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise MissingPackageError(f"needs an extra: pip install {package}") from None


def _all_bytes(x: Array) -> Iterable[bytes]:
    return all_to_bytes(x.ravel().tolist())


def _strings(items: Iterable[bytes]) -> Array:
    return np.array(all_from_bytes(items), dtypes.STRING)


def _encode(x: Array, unit: str, part: str) -> Array:
    texts = x.ravel().tolist()
    if unit == "byte" and part == "codes":
        return np.frombuffer(to_bytes("".join(texts)), _U8).copy()
    if not all(map(str.isascii, texts)):
        texts = list(all_to_bytes(texts))
        if unit == "character":
            texts = [data.decode("utf-8", "replace") for data in texts]
    if part == "lengths":
        return np.fromiter(map(len, texts), I64, x.size).reshape(x.shape)
    return np.frombuffer("".join(texts).encode("utf-32-le"), "<i4").astype(I32)


def _encoded_dtype(x: DType, unit: str, part: str) -> DType:
    return string_dtype_rule(I64 if part == "lengths" else _U8 if unit == "byte" else I32)(x)


define(
    # The bytes or code points of all the strings in one vector, or else how many each has.
    # Bytes that are not UTF-8 count as the replacement character.
    "nn.string_encode",
    kind=KernelKind.CODING,
    run=_encode,
    type_rule=tensor_rule(
        lambda x, unit, part: x if part == "lengths" else (UNKNOWN,), _encoded_dtype
    ),
    attributes={"unit": one_of("byte", "character"), "part": one_of("codes", "lengths")},
    work=per_operand(2000),
    shape_operands=slice(1),
    examples=[example(_WORDS), example(_WORDS, unit="character", part="lengths")],
)


def _decode(codes: Array, lengths: Array) -> Array:
    edges = list(itertools.accumulate(lengths.ravel().tolist(), initial=0))
    if edges[-1] != codes.size or (lengths < 0).any():
        raise RuleError(f"the lengths do not add up to the {codes.size} codes")
    if codes.dtype == _U8:
        data = codes.tobytes()
        return _strings(data[a:b] for a, b in itertools.pairwise(edges)).reshape(lengths.shape)
    is_valid = (codes >= 0) & (codes <= 0x10FFFF) & (codes >> 11 != 0xD800 >> 11)
    valid = np.where(is_valid, codes, _REPLACEMENT_CHARACTER)
    text = valid.astype("<u4").tobytes().decode("utf-32-le")
    pieces = [text[a:b] for a, b in itertools.pairwise(edges)]
    return np.array(pieces, dtypes.STRING).reshape(lengths.shape)


def _decoded_dtype(codes: DType, lengths: DType) -> DType:
    if codes not in (_U8, I32):
        raise RuleError(f"needs bytes as ui8, or code points as i32, got {codes}")
    return type_rules.require_integer_indices(dtypes.STRING, lengths)


define(
    "nn.string_decode",  # The inverse of nn.string_encode, from its codes and its lengths.
    kind=KernelKind.CODING,
    run=_decode,
    type_rule=tensor_rule(lambda codes, lengths: lengths, _decoded_dtype),
    arity=(2, 2),
    work=per_result(2000),
    examples=[
        example(np.array([97, 195, 156, 98], _U8), np.array([3, 0, 1])),
        example(np.array([97, 220, -1], I32), np.array([[1], [2]])),
    ],
)


def _splitter(separator: bytes, any_of: bool, most: int) -> Callable[[bytes], list[bytes]]:
    if any_of and not separator:
        return lambda data: [data[index : index + 1] for index in range(len(data))]
    if any_of:
        pattern = re.compile(b"[" + re.escape(separator) + b"]")
        return lambda data: pattern.split(data, most) if data else []
    if separator or not most:
        return lambda data: data.split(separator or None, most or -1)
    # TensorFlow counts a cut after every word, so the rest that follows the last cut may be empty.
    return lambda data: (
        words + [b""] * (len(words) == most) if (words := data.split(None, most)) else []
    )


def _split(x: Array, separator: str, any_of: bool, most: int, skip_empty: bool, part: str) -> Array:
    rows: Iterable[list[bytes]] = map(_splitter(to_bytes(separator), any_of, most), _all_bytes(x))
    if skip_empty:
        rows = (list(filter(None, row)) for row in rows)
    if part == "lengths":
        return np.fromiter(map(len, rows), I64, x.size).reshape(x.shape)
    return _strings(itertools.chain.from_iterable(rows))


define(
    # The pieces of all the strings in one vector, or else how many each has. A string is cut at
    # most `most` times, unless that is 0. With `any_of`, each byte of the separator is one. An
    # empty separator then cuts between all bytes, and otherwise at runs of ASCII white space.
    "nn.string_pieces",
    kind=KernelKind.CODING,
    run=_split,
    type_rule=tensor_rule(
        lambda x, part, **_: x if part == "lengths" else (UNKNOWN,),
        lambda x, part, **_: string_dtype_rule(I64 if part == "lengths" else x)(x),
    ),
    attributes={
        "separator": STRING(""),
        "any_of": BOOL(False),
        "most": at_least(0, default=0),
        "skip_empty": BOOL(False),
        "part": one_of("pieces", "lengths"),
    },
    work=per_operand(16000),
    shape_operands=slice(1),
    examples=[
        example(_WORDS),
        example(_WORDS, separator=" ,", any_of=True, skip_empty=True, part="lengths"),
    ],
)


@functools.lru_cache(maxsize=256)
def _compile(pattern: str, rewrite: str) -> tuple[Any, list[bytes]]:
    """An RE2 pattern, and the parts of a rewrite: text, then what follows a backslash, in turn."""
    re2 = _import("re2", "google-re2")
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(to_bytes(pattern), options)
    except re2.error as error:
        raise RuleError(f"the pattern {pattern[:80]!r} is not valid: {error}") from None
    parts = re.split(rb"\\(.?)", to_bytes(rewrite), flags=re.DOTALL)
    if any(x != b"\\" and not (x.isdigit() and int(x) <= compiled.groups) for x in parts[1::2]):
        raise RuleError(f"the rewrite {rewrite[:80]!r} refers to a group that the pattern lacks")
    return compiled, parts


def _replace_in(data: bytes, compiled: Any, parts: Sequence[bytes], every: bool) -> bytes:
    pieces, position, last_end = [], 0, -1
    for match in itertools.islice(compiled.finditer(data), None if every else 1):
        start, end = match.span()
        # As in RE2, no empty match follows a match directly, or lies inside a character.
        if start == end and (end == last_end or b"\x80" <= data[end : end + 1] < b"\xc0"):
            continue
        pieces.append(data[position:start])
        for index, part in enumerate(parts):
            is_group = index % 2 and part.isdigit()
            pieces.append(match.group(int(part)) or b"" if is_group else part)
        position = last_end = end
    return b"".join([*pieces, data[position:]])


@functools.lru_cache(maxsize=256)
def _replacer(pattern: str, rewrite: str, every: bool) -> Callable[[bytes], bytes]:
    """The function that replaces the matches in one string.

    RE2's wrapper runs Python for each match. The usual pattern is a set of ASCII characters, such
    as punctuation, which `re` can replace without that. RE2 still decides what is in the set.
    """
    compiled, parts = _compile(pattern, rewrite)
    if len(parts) == 1 and pattern.isascii() and _CHARACTER_SET.fullmatch(pattern):
        members = bytes(code for code in range(128) if compiled.fullmatch(bytes([code])))
        simple = re.compile(b"[" + re.escape(members) + b"]" + b"+" * pattern.endswith("+"))
        return functools.partial(simple.sub, parts[0], count=0 if every else 1)
    return lambda data: _replace_in(data, compiled, parts, every)


def _replace(x: Array, pattern: str, rewrite: str, every: bool) -> Array:
    return _strings(map(_replacer(pattern, rewrite, every), _all_bytes(x))).reshape(x.shape)


def _replaced_dtype(x: DType, pattern: str, rewrite: str, every: bool) -> DType:
    _compile(pattern, rewrite)
    return string_dtype_rule(dtypes.STRING)(x)


define(
    "nn.regex_replace",  # In RE2's syntax, so `rewrite` names groups as \0 to \9.
    kind=KernelKind.ELEMENTWISE,
    run=_replace,
    type_rule=tensor_rule(type_rules.same_shape, _replaced_dtype),
    attributes={"pattern": STRING, "rewrite": STRING(""), "every": BOOL(True)},
    work=per_result(60000),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, pattern="([a-z]) +", rewrite=r"<\1>")],
)


def _hash_function(key: Sequence[int] | None) -> Callable[[bytes], int]:
    if key is None:
        return _import("farmhash", "cityhash").Fingerprint64  # type: ignore[no-any-return]
    if len(key) != 2:
        raise RuleError(f"a key is two integers, got {len(key)}")
    siphash, key_bytes = _import("siphash24", "siphash24").siphash24, np.array(key, "<i8").tobytes()
    return lambda data: int.from_bytes(siphash(data, key=key_bytes).digest(), "little")


def _hash(x: Array, key: Sequence[int] | None) -> Array:
    return np.fromiter(map(_hash_function(key), _all_bytes(x)), _U64, x.size).reshape(x.shape)


def _hash_dtype(x: DType, key: Sequence[int] | None) -> DType:
    _hash_function(key)
    return string_dtype_rule(_U64)(x)


define(
    "nn.string_fingerprint",  # FarmHash's Fingerprint64, or with a 128-bit `key`, SipHash-2-4.
    kind=KernelKind.ELEMENTWISE,
    run=_hash,
    type_rule=tensor_rule(type_rules.same_shape, _hash_dtype),
    attributes={"key": INTS(None)},
    work=per_result(2000),
    axis_map=axis_maps.elementwise,
    examples=[example(np.array(["Hello", "TensorFlow", "2.x"], object))],
)


def _formatted_dtype(x: DType, format: str) -> DType:
    if not _NUMBER_FORMAT.fullmatch(format):
        raise RuleError(f"{format[:80]!r} is not a format for one number, such as %d or %8.3f")
    if not (dtypes.is_integer(x) or (dtypes.is_float(x) and not format.endswith("d"))):
        raise RuleError(f"cannot write a number of type {x} as {format}")
    return dtypes.STRING


def _format(x: Array, format: str) -> Array:
    return np.array([format % number for number in x.ravel().tolist()], object).reshape(x.shape)


define(
    "nn.format_number",  # As C's printf does.
    kind=KernelKind.ELEMENTWISE,
    run=_format,
    type_rule=tensor_rule(type_rules.same_shape, _formatted_dtype),
    attributes={"format": STRING},
    work=per_result(2000),
    axis_map=axis_maps.elementwise,
    examples=[example((2, 3), format="%08.3f"), example(np.array([7, -12]), format="%d")],
)
