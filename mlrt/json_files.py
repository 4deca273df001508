"""Versioned, checksummed JSON files, such as profiles and calibrations.

A file is read into attrs classes, whose annotations say which values are valid.
"""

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
from mlrt.errors import InputError, escape_controls

Record = TypeVar("Record")
_NUMBER_LIMIT = 2**63  # Larger numbers would overflow NumPy's integers.


def file_error(path: Path, message: str) -> InputError:
    return InputError(escape_controls(f"{path}: {message}"))


def _checksum(content: object) -> int:
    """Return a checksum of the values, not of the bytes, so that the file may be reformatted."""
    # Some tools write 2.0 as 2.
    normalized = json.loads(json.dumps(content), parse_int=float)
    return zlib.crc32(json.dumps(normalized, sort_keys=True).encode())


def write_text(path: Path, text: str) -> None:
    """Replace the file atomically. Raises InputError if it cannot be written."""
    try:
        with files.atomic_write(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise file_error(path, f"cannot write it: {error.strerror or error}") from error


def encode(kind: str, version: int, record: Any, findings: Mapping[str, Any] = {}) -> str:
    """Return the text of a file that holds `record`, an attrs instance.

    `findings` are added at the top level for other tools. They are derived from `record`, and
    `read` ignores them.
    """
    content = json.loads(json.dumps({**findings, "record": attrs.asdict(record)}))
    header = {"format": f"mlrt {kind}", "version": version, "checksum": _checksum(content)}
    return json.dumps(header | content, separators=(",", ":"))


def read(
    path: Path,
    kind: str,
    version: int,
    cls: type[Record],
    migrations: Mapping[int, Callable[[Any], Any]] = {},
) -> Record:
    """Read a file that `encode` wrote into a `cls`. Raises InputError if it is not valid.

    `migrations` has, for each older version, a function from its record's JSON to the next one's.
    """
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
    file_version = content.pop("version", None)
    if type(file_version) is int and file_version > version:
        raise file_error(
            path, f"its format version is {file_version}, newer than this mlrt's {version}"
        )
    try:
        is_known = type(file_version) in (int, float) and file_version in (version, *migrations)
        if not is_known or content.pop("checksum", None) != _checksum(content):
            raise ValueError("its checksum does not match")
        fields = content.get("record")
        for older in range(int(file_version), version):
            fields = migrations[older](fields)
        record: Record = _converter(typing.cast(Any, cls))(fields)
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"the {kind} is damaged: {error}") from None
    return record


@functools.cache
def _converter(hint: Any) -> Callable[[Any], Any]:
    """Return a function that converts a JSON value to the type `hint`, or raises ValueError."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if attrs.has(hint):
        return _record_converter(hint)
    if origin in (types.UnionType, typing.Union):  # The only unions are `T | None`.
        convert = _converter(arguments[0])
        return lambda value: None if value is None else convert(value)
    if origin in (dict, list, tuple):
        return _container_converter(hint)
    return _scalar_converter(hint)


def _mismatch(hint: Any, value: Any) -> ValueError:
    return ValueError(f"expected {getattr(hint, '__name__', hint)}, got {repr(value)[:40]}")


def _record_converter(cls: Any) -> Callable[[Any], Any]:
    fields = {name: _converter(hint) for name, hint in typing.get_type_hints(cls).items()}

    def convert_record(value: Any) -> Any:
        if not isinstance(value, dict) or value.keys() != fields.keys():
            raise _mismatch(cls, value)
        return cls(**{name: convert(value[name]) for name, convert in fields.items()})

    return convert_record


def _container_converter(hint: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(hint)
    converters = list(map(_converter, typing.get_args(hint)))

    def convert_container(value: Any) -> Any:
        if origin is dict and isinstance(value, dict):
            return {key: converters[1](item) for key, item in value.items()}
        if origin is list and isinstance(value, list):
            return list(map(converters[0], value))
        if origin is tuple and isinstance(value, list) and len(value) == len(converters):
            return tuple(convert(item) for convert, item in zip(converters, value, strict=True))
        raise _mismatch(hint, value)

    return convert_container


def _scalar_converter(hint: Any) -> Callable[[Any], Any]:
    """Return a function that checks a JSON scalar. A number must be finite and not negative."""
    origin, choices = typing.get_origin(hint), typing.get_args(hint)

    def check_scalar(value: Any) -> Any:
        if origin is typing.Literal:
            valid = isinstance(value, str) and value in choices
        elif hint in (int, float):
            valid = (
                type(value) in (int, hint) and 0 <= value < _NUMBER_LIMIT and math.isfinite(value)
            )
        else:
            valid = type(value) is hint
        if not valid:
            raise _mismatch(hint, value)
        return value

    return check_scalar
