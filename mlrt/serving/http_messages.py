"""Inference messages over HTTP: JSON, and the extension that puts binary tensors after it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlrt.errors import InputError
from mlrt.serving import json_text, protocol, tensors
from mlrt.serving.models import Model
from mlrt.serving.pacing import Steps
from mlrt.serving.protocol import InferenceRequest, InferenceResponse, field
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

JSON_LENGTH_HEADER = b"inference-header-content-length"  # Binary data follows that many bytes.


def parse_request(
    body: json_text.Text, json_length: bytes | None, model: Model
) -> Steps[InferenceRequest]:
    """Decode a request, or raise `InputError`. `json_length` is that of `JSON_LENGTH_HEADER`."""
    length = len(body)
    if json_length is not None:
        is_number = json_length.isdigit() and len(json_length) < 20
        if not is_number or (length := int(json_length)) > len(body):
            raise InputError(
                f"Inference-Header-Content-Length is {reprlib.repr(json_length.decode('latin-1'))},"
                f" but the body has {len(body)} bytes"
            )
        if not length:
            return (yield from _parse_raw_request(memoryview(body), model))
    request = yield from json_text.load_request(body, length)
    where = "the request"
    parameters = _parameters(request, where)
    binary = field(parameters, "binary_data_output", bool, where, default=False)
    inputs = field(request, "inputs", list, where)
    return InferenceRequest(
        field(request, "id", str, where, None),
        (yield from _parse_inputs(inputs, memoryview(body)[length:], model)),
        _parse_outputs(field(request, "outputs", list, where, []), binary, model.output_names)
        or dict.fromkeys(model.output_names, binary),
        *protocol.schedule_of(parameters),
    )


def _parameters(message: Any, where: str) -> dict[str, Any]:
    return protocol.check_parameters(field(message, "parameters", dict, where, {}), where)


def _parse_inputs(messages: list[Any], rest: memoryview, model: Model) -> Steps[dict[str, Array]]:
    """Decode the inputs. Binary ones take their data in order from `rest`, the body's tail."""
    inputs: dict[str, Array] = {}
    for message in messages:
        name = field(message, "name", str, "an input")
        where = protocol.label("input", name)
        protocol.check_new_input(name, inputs)
        size = field(_parameters(message, where), "binary_data_size", int, where, None)
        try:
            dtype, shape = tensors.parse_type(message.get("datatype"), message.get("shape"))
            if size is None:
                inputs[name] = yield from tensors.from_json(message.get("data"), dtype, shape)
            elif message.get("data"):
                raise RuleError("it has both data and a binary_data_size")
            elif size > len(rest):
                raise RuleError(f"its binary_data_size is {size}, but {len(rest)} bytes are left")
            else:
                inputs[name] = yield from tensors.from_bytes(
                    rest[:size], dtype, shape, model.takes_bytes
                )
                rest = rest[size:]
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
        name = field(message, "name", str, "an output")
        where = protocol.label("output", name)
        protocol.check_output(name, output_names)
        outputs[name] = field(_parameters(message, where), "binary_data", bool, where, binary)
    return outputs


def _parse_raw_request(body: memoryview, model: Model) -> Steps[InferenceRequest]:
    """Decode a body that is only the bytes of the model's one input."""
    ports = [port for port in model.inputs if not port.get("optional")] or model.inputs
    if len(ports) != 1 or not ports[0]["datatype"]:
        raise InputError("a raw binary request needs a model with one input, of a known datatype")
    name, dtype, shape = ports[0]["name"], tensors.DTYPES[ports[0]["datatype"]], ports[0]["shape"]
    try:
        if dtype == dtypes.STRING:
            text = tensors.decode_string(body, 0, model.takes_bytes)
            array = np.array(text, object, ndmin=len(shape))
        else:
            sizes = _raw_shape(shape, len(body) // dtype.itemsize)
            array = yield from tensors.from_bytes(body, dtype, sizes, any_bytes=False)
    except RuleError as error:
        raise InputError(f"{protocol.label('input', name)}: {error}") from None
    return InferenceRequest(None, {name: array}, dict.fromkeys(model.output_names, True))


def _raw_shape(declared: list[int], count: int) -> tuple[int, ...]:
    """Fill in the free size from the `count` of elements. Of two free sizes, a batch's is 1."""
    shape = [1, *declared[1:]] if declared.count(-1) > 1 and declared[0] == -1 else declared
    if shape.count(-1) > 1:
        raise RuleError(f"the size of a raw binary request cannot tell its shape, {declared}")
    fixed = math.prod(size for size in shape if size > 0)
    return tuple(count // fixed if size == -1 else size for size in shape)


def encode_response(
    response: InferenceResponse, binary: Mapping[str, bool], limit: int
) -> Steps[tuple[list[bytes], int | None]]:
    """Return the body in pieces, and the length of its JSON part if binary data follows that.

    `binary` says by name whether a tensor is wanted in binary, and `limit` is in bytes.
    """
    size = protocol.ResponseSize(response, limit)
    head: dict[str, Any] = {"model_name": response.model, "model_version": response.version}
    if response.id is not None:
        head["id"] = response.id
    if response.is_final is not None:
        head["parameters"] = {protocol.FINAL_PARAMETER: response.is_final}
    if not any(binary.values()) and size.is_small:
        head["outputs"] = [
            {**_describe(name, array), "data": tensors.to_list(array)}
            for name, array in response.tensors.items()
        ]
        size.check(len(whole := json_text.dumps(head)))
        return [whole], None
    # Objects are written without their last brace, so that the pieces of their arrays can follow.
    text = [json_text.dumps(head)[:-1], b',"outputs":[']
    blocks: list[bytes] = []
    has_binary = False
    for index, (name, array) in enumerate(response.tensors.items()):
        text.append(b"," * bool(index) + json_text.dumps(_describe(name, array))[:-1])
        if binary.get(name):
            pieces = yield from size.collect(tensors.to_bytes(array))
            text.append(b',"parameters":{"binary_data_size":%d}}' % sum(map(len, pieces)))
            blocks += pieces
            has_binary = True
        else:
            text += [b',"data":[', *(yield from size.collect(tensors.to_json(array))), b"]}"]
    text.append(b"]}")
    return text + blocks, sum(map(len, text)) if has_binary else None


def _describe(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "datatype": protocol.datatype_of(name, array), "shape": array.shape}
