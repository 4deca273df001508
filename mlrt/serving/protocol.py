"""The messages of the Open Inference Protocol, and of its extension for binary tensors."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import attrs

from mlrt.api.program import Program
from mlrt.errors import Error, InputError, ProgramError, printable
from mlrt.ir.graph import Port
from mlrt.serving import tensors
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import OptionalType, RuleError

JSON_LENGTH = "inference-header-content-length"
VERSION = "1"  # Each model's only one.
# To ignore one of these would give another answer than the client means.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")
_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "a count"}


@attrs.frozen
class Inference:
    """A request."""

    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # Whether each is wanted in binary.
    timeout: float | None


def metadata(name: str, program: Program) -> dict[str, Any]:
    """Raises `ProgramError` for a program whose values the protocol cannot carry."""

    def tensor(port: Port, takes: bool) -> dict[str, Any]:
        type = port.type.element if takes and isinstance(port.type, OptionalType) else port.type
        dtype = types.dtype_of(type)
        if not types.is_tensor(type) or (dtype is not None and dtype not in tensors.DATATYPES):
            raise ProgramError(
                printable(f"{name}: the protocol has no type for {port.name!r}, a {port.type}")
            )
        return {
            "name": port.name,
            "datatype": "" if dtype is None else tensors.DATATYPES[dtype],
            "shape": [n if isinstance(n, int) else -1 for n in getattr(type, "shape", [-1])],
        }

    signature = program._entry.signature
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "mlrt",
        "inputs": [tensor(port, True) for port in signature.params],
        "outputs": [tensor(port, False) for port in signature.results],
    }


def _field(holder: Any, key: str, kind: type, where: str, default: Any = ...) -> Any:
    if not isinstance(holder, dict):
        raise InputError(f"{where} must be an object, not {reprlib.repr(holder)}")
    value = holder.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind or (kind is int and not 0 <= value < 2**64):  # type: ignore[operator]
        found = "it has none" if value is None else f"not {reprlib.repr(value)}"
        raise InputError(f"{where} needs {_KINDS[kind]} as its {key!r}, but {found}")
    return value


def _parameters(holder: Any, where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(holder, "parameters", dict, where, {})
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise InputError(f"{where} has the parameter {key!r}, which this server lacks")
    return parameters


def parse(body: bytes, json_length: str | None, output_names: tuple[str, ...]) -> Inference:
    """Raises `InputError`."""
    length = len(body)
    if json_length is not None:
        plain = json_length.isascii() and json_length.isdigit() and len(json_length) < 20
        if not plain or (length := int(json_length)) > len(body):
            raise InputError(
                f"Inference-Header-Content-Length is {reprlib.repr(json_length)}, "
                f"but the body has {len(body)} bytes"
            )
    try:
        request = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    where = "the request"
    parameters = _parameters(request, where)
    binary = _field(parameters, "binary_data_output", bool, where, False)
    microseconds = _field(parameters, "timeout", int, where, 0)
    return Inference(
        _field(request, "id", str, where, None),
        _inputs(_field(request, "inputs", list, where), memoryview(body)[length:]),
        _outputs(_field(request, "outputs", list, where, []), binary, output_names)
        or dict.fromkeys(output_names, binary),
        microseconds / 1e6 or None,
    )


def _inputs(given: list[Any], rest: memoryview) -> dict[str, Array]:
    inputs = {}
    for each in given:
        name = _field(each, "name", str, "an input")
        where = f"input {reprlib.repr(name)}"
        if name in inputs:
            raise InputError(f"{where} is given twice")
        size = _field(_parameters(each, where), "binary_data_size", int, where, None)
        try:
            dtype, shape = tensors.checked_type(each.get("datatype"), each.get("shape"))
            if size is None:
                inputs[name] = tensors.from_json(each.get("data"), dtype, shape)
            elif each.get("data"):
                raise RuleError("it has both data and a binary_data_size")
            elif size > len(rest):
                raise RuleError(f"its binary_data_size is {size}, but {len(rest)} bytes are left")
            else:
                inputs[name], rest = tensors.from_bytes(rest[:size], dtype, shape), rest[size:]
        except RuleError as error:
            raise InputError(f"{where}: {error}") from None
    if rest:
        raise InputError(f"the body ends with {len(rest)} bytes that belong to no input")
    return inputs


def _outputs(given: list[Any], binary: bool, known: tuple[str, ...]) -> dict[str, bool]:
    outputs = {}
    for each in given:
        name = _field(each, "name", str, "an output")
        where = f"output {reprlib.repr(name)}"
        if name not in known:
            raise InputError(f"there is no {where}: the model gives {list(known)}")
        outputs[name] = _field(_parameters(each, where), "binary_data", bool, where, binary)
    return outputs


def answer(model: str, asked: Inference, results: Mapping[str, Any]) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows that."""
    outputs, blocks = [], []
    for name, binary in asked.outputs.items():
        array = results[name]
        if (datatype := tensors.DATATYPES.get(array.dtype)) is None:
            raise Error(f"the protocol has no type for output {name!r}, a {types.type_of(array)}")
        outputs.append({"name": name, "datatype": datatype, "shape": array.shape})
        if binary:
            blocks.append(tensors.to_bytes(array))
            outputs[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            outputs[-1]["data"] = tensors.to_json(array)
    named = {} if asked.id is None else {"id": asked.id}
    response = {"model_name": model, "model_version": VERSION, **named, "outputs": outputs}
    text = json.dumps(response, separators=(",", ":")).encode()
    return b"".join([text, *blocks]), len(text) if blocks else None
