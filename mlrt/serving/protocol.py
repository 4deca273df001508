"""The messages of the Open Inference Protocol, and of its extension for binary tensors."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import attrs

from mlrt.api.program import Program, first_entry
from mlrt.errors import Error, InputError, ProgramError, escape_controls
from mlrt.ir.graph import Port
from mlrt.serving import tensors
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import OptionalType, RuleError

JSON_LENGTH_HEADER = "inference-header-content-length"  # Binary data follows that many bytes.
VERSION = "1"  # Each model has only this version.
# Request parameters to refuse, since ignoring them would give answers that the client did not mean.
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region", "sequence_id")
_TYPE_NAMES = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a count",
}


@attrs.frozen
class InferenceRequest:
    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # The outputs to return, and whether each is wanted in binary.
    timeout: float | None  # In seconds.


def model_metadata(name: str, program: Program) -> dict[str, Any]:
    """Return a model's metadata. Raises `ProgramError` if the protocol cannot carry its values."""

    def tensor_metadata(port: Port, is_input: bool) -> dict[str, Any]:
        type = port.type.element if is_input and isinstance(port.type, OptionalType) else port.type
        dtype = types.dtype_of(type)
        if not types.is_tensor(type) or (dtype is not None and dtype not in tensors.DATATYPES):
            raise ProgramError(
                escape_controls(
                    f"{name}: the protocol has no type for {port.name!r}, a {port.type}"
                )
            )
        # The protocol writes -1 for a variable size, and has no way to say "any rank".
        shape = type.shape if isinstance(type, types.TensorType) else (-1,)
        return {
            "name": port.name,
            "datatype": "" if dtype is None else tensors.DATATYPES[dtype],
            "shape": [n if isinstance(n, int) else -1 for n in shape],
        }

    signature = first_entry(program).signature
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "mlrt",
        "inputs": [tensor_metadata(port, is_input=True) for port in signature.params],
        "outputs": [tensor_metadata(port, is_input=False) for port in signature.results],
    }


def _field(message: Any, key: str, kind: type, where: str, default: Any = ...) -> Any:
    """Return `message[key]`, checked to be a `kind`. It is required unless it has a `default`.

    `where` names the message in errors.
    """
    if not isinstance(message, dict):
        raise InputError(f"{where} must be an object, not {reprlib.repr(message)}")
    value = message.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind or (kind is int and not 0 <= value < 2**64):  # type: ignore[operator]
        problem = "it has none" if value is None else f"not {reprlib.repr(value)}"
        raise InputError(f"{where} needs {_TYPE_NAMES[kind]} as its {key!r}, but {problem}")
    return value


def _parameters(message: Any, where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(message, "parameters", dict, where, {})
    for key in _UNSUPPORTED_PARAMETERS:
        if parameters.get(key):
            raise InputError(f"{where} has the parameter {key!r}, which this server lacks")
    return parameters


def parse_request(
    body: bytes, json_length: str | None, output_names: tuple[str, ...]
) -> InferenceRequest:
    """Decode an inference request, or raise `InputError`.

    `json_length` is the value of `JSON_LENGTH_HEADER`, and `output_names` are the model's outputs.
    """
    length = len(body)
    if json_length is not None:
        is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 20
        if not is_number or (length := int(json_length)) > len(body):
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
    binary = _field(parameters, "binary_data_output", bool, where, default=False)
    microseconds = _field(parameters, "timeout", int, where, 0)
    return InferenceRequest(
        _field(request, "id", str, where, None),
        _parse_inputs(_field(request, "inputs", list, where), memoryview(body)[length:]),
        _parse_outputs(_field(request, "outputs", list, where, []), binary, output_names)
        or dict.fromkeys(output_names, binary),
        microseconds / 1e6 or None,
    )


def _parse_inputs(messages: list[Any], rest: memoryview) -> dict[str, Array]:
    """Decode the inputs. Binary ones take their data in order from `rest`, the body's tail."""
    inputs = {}
    for message in messages:
        name = _field(message, "name", str, "an input")
        where = f"input {reprlib.repr(name)}"
        if name in inputs:
            raise InputError(f"{where} is given twice")
        size = _field(_parameters(message, where), "binary_data_size", int, where, None)
        try:
            dtype, shape = tensors.parse_type(message.get("datatype"), message.get("shape"))
            if size is None:
                inputs[name] = tensors.from_json(message.get("data"), dtype, shape)
            elif message.get("data"):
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


def _parse_outputs(
    messages: list[Any], binary: bool, output_names: tuple[str, ...]
) -> dict[str, bool]:
    outputs = {}
    for message in messages:
        name = _field(message, "name", str, "an output")
        where = f"output {reprlib.repr(name)}"
        if name not in output_names:
            raise InputError(f"there is no {where}: the model gives {list(output_names)}")
        outputs[name] = _field(_parameters(message, where), "binary_data", bool, where, binary)
    return outputs


def encode_response(
    model: str, request: InferenceRequest, results: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """Return the response's body, and the length of its JSON part if binary data follows that."""
    outputs, blocks = [], []
    for name, binary in request.outputs.items():
        array = results[name]
        if (datatype := tensors.DATATYPES.get(array.dtype)) is None:
            raise Error(f"the protocol has no type for output {name!r}, a {types.type_of(array)}")
        outputs.append({"name": name, "datatype": datatype, "shape": array.shape})
        if binary:
            blocks.append(tensors.to_bytes(array))
            outputs[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            outputs[-1]["data"] = tensors.to_json(array)
    id_field = {} if request.id is None else {"id": request.id}
    response = {"model_name": model, "model_version": VERSION, **id_field, "outputs": outputs}
    text = json.dumps(response, separators=(",", ":")).encode()
    return b"".join([text, *blocks]), len(text) if blocks else None
