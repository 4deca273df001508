"""Versioned JSON files, read into attrs classes whose annotations say what is valid."""

from __future__ import annotations

import functools
import json
import math
import types
import typing
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from mlrt import files
from mlrt.errors import InputError, printable

Record = TypeVar("Record")
_LARGEST = 2**63


def file_error(path: Path, message: str) -> InputError:
    return InputError(printable(f"{path}: {message}"))


def _checksum(content: object) -> int:
    """Of the values, not of the bytes, so that an editor may reformat the file."""
    # Some tools write 2.0 as 2.
    plain = json.loads(json.dumps(content), parse_int=float)
    return zlib.crc32(json.dumps(plain, sort_keys=True).encode())


def write_text(path: Path, text: str) -> None:
    try:
        with files.atomic_write(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise file_error(path, f"cannot write it: {error.strerror or error}") from error


def encode(kind: str, version: int, record: Any, findings: Mapping[str, Any] = {}) -> str:
    """`findings` are for other readers. They follow from `record`, and are never read back."""
    content = json.loads(json.dumps({**findings, "record": attrs.asdict(record)}))
    whole = {"format": f"mlrt {kind}", "version": version, "checksum": _checksum(content)}
    return json.dumps(whole | content, separators=(",", ":"))


def read(path: Path, kind: str, version: int, cls: type[Record]) -> Record:
    try:
        content = json.loads(files.decode_text(path.read_bytes()))
    except OSError as error:
        raise file_error(path, f"cannot read it: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise file_error(
            path, f"not a {kind}, or a damaged one: it is not JSON ({error})"
        ) from None
    if not isinstance(content, dict) or content.pop("format", None) != f"mlrt {kind}":
        raise file_error(path, f"not a {kind} that mlrt saved")
    found = content.pop("version", None)
    if type(found) is int and found > version:
        raise file_error(path, f"its format version is {found}, newer than this mlrt's {version}")
    try:
        if found != version or content.pop("checksum", None) != _checksum(content):
            raise ValueError("its checksum does not match")
        record: Record = _converter(typing.cast(Any, cls))(content.get("record"))
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"the {kind} is damaged: {error}") from None
    return record


@functools.cache
def _converter(hint: Any) -> Callable[[Any], Any]:
    """Checks a JSON value against `hint`. Every number in these files is finite, and 0 or more."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)

    def wrong(value: Any) -> ValueError:
        return ValueError(f"expected {getattr(hint, '__name__', hint)}, got {repr(value)[:40]}")

    def record(value: Any) -> Any:
        if not isinstance(value, dict) or value.keys() != fields.keys():
            raise wrong(value)
        return hint(**{name: convert(value[name]) for name, convert in fields.items()})

    def container(value: Any) -> Any:
        if origin is dict and isinstance(value, dict):
            return {key: inner[1](item) for key, item in value.items()}
        if origin is list and isinstance(value, list):
            return list(map(inner[0], value))
        if origin is tuple and isinstance(value, list) and len(value) == len(inner):
            return tuple(convert(item) for convert, item in zip(inner, value, strict=True))
        raise wrong(value)

    def scalar(value: Any) -> Any:
        if origin is typing.Literal:
            valid = isinstance(value, str) and value in parts
        elif hint in (int, float):
            valid = type(value) in (int, hint) and 0 <= value < _LARGEST and math.isfinite(value)
        else:
            valid = type(value) is hint
        if not valid:
            raise wrong(value)
        return value

    if attrs.has(hint):
        fields = {name: _converter(each) for name, each in typing.get_type_hints(hint).items()}
        return record
    if origin in (types.UnionType, typing.Union):
        present = _converter(parts[0])
        return lambda value: None if value is None else present(value)
    if origin in (dict, list, tuple):
        inner = list(map(_converter, parts))
        return container
    return scalar
