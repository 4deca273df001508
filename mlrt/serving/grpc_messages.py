"""Inference messages over gRPC. The protobuf classes are those of NVIDIA's `tritonclient`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from mlrt.errors import InputError
from mlrt.serving import protocol, tensors
from mlrt.serving.models import Model
from mlrt.serving.pacing import Steps
from mlrt.serving.protocol import InferenceRequest, InferenceResponse
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

# The field of `InferTensorContents` for each datatype. FP16 and BF16 travel only as raw bytes.
_CONTENTS = {
    "BOOL": "bool_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def parse_message(data: bytes | None) -> Any:
    """Return the `ModelInferRequest` in `data`, or raise `InputError`."""
    if data is None:
        raise InputError("the call has no request")
    try:
        return service_pb2.ModelInferRequest.FromString(data)
    except DecodeError as error:
        raise InputError(f"the request is not a valid ModelInferRequest: {error}") from None


def parameters_of(message: Any, where: str) -> dict[str, Any]:
    parameters = {
        key: getattr(parameter, choice)
        for key, parameter in message.parameters.items()
        if (choice := parameter.WhichOneof("parameter_choice"))
    }
    return protocol.check_parameters(parameters, where)


def parse_request(message: Any, model: Model) -> Steps[InferenceRequest]:
    """Decode a `ModelInferRequest`, or raise `InputError`."""
    schedule = protocol.schedule_of(parameters_of(message, "the request"))
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise InputError(f"there are {len(message.inputs)} inputs, but {len(raw)} raw contents")
    inputs: dict[str, Array] = {}
    for index, tensor in enumerate(message.inputs):
        where = protocol.label("input", tensor.name)
        protocol.check_new_input(tensor.name, inputs)
        parameters_of(tensor, where)
        try:
            inputs[tensor.name] = yield from _parse_tensor(
                tensor, raw[index] if raw else None, model.takes_bytes
            )
        except RuleError as error:
            raise InputError(f"{where}: {error}") from None
    outputs = {}
    for output in message.outputs:
        protocol.check_output(output.name, model.output_names)
        parameters_of(output, protocol.label("output", output.name))
        outputs[output.name] = True
        yield
    outputs = outputs or dict.fromkeys(model.output_names, True)
    return InferenceRequest(message.id, inputs, outputs, *schedule)


def _parse_tensor(tensor: Any, raw: bytes | None, any_bytes: bool) -> Steps[Array]:
    dtype, shape = tensors.parse_type(tensor.datatype, tensor.shape[:])
    filled = [field.name for field, _ in tensor.contents.ListFields()]
    if raw is not None:
        if filled:
            raise RuleError("it has both contents and raw contents")
        return tensors.from_bytes(memoryview(raw), dtype, shape, any_bytes)
    field = _CONTENTS.get(tensor.datatype, "raw_input_contents")
    if wrong := [name for name in filled if name != field]:
        raise RuleError(f"{tensor.datatype} data belongs in {field}, not in {wrong[0]}")
    elements = getattr(tensor.contents, field, ())
    return tensors.from_elements(_pieces(elements, any_bytes), len(elements), dtype, shape)


def _pieces(elements: Sequence[Any], any_bytes: bool) -> Iterator[list[Any]]:
    for start in range(0, len(elements), tensors.STEP_ELEMENTS):
        items = list(elements[start : start + tensors.STEP_ELEMENTS])
        if isinstance(items[0], bytes):
            items = [
                tensors.decode_string(item, index, any_bytes)
                for index, item in enumerate(items, start)
            ]
        yield items


def encode_response(response: InferenceResponse, limit: int) -> Steps[bytes]:
    """Return a `ModelInferResponse`, or in a stream a `ModelStreamInferResponse`, serialised."""
    size, envelope = protocol.ResponseSize(response, limit), service_pb2.ModelStreamInferResponse()
    message = envelope.infer_response
    message.model_name, message.model_version = response.model, response.version
    message.id = response.id or ""
    for name, array in response.tensors.items():
        message.outputs.add(
            name=name, datatype=protocol.datatype_of(name, array), shape=array.shape
        )
        data = b"".join((yield from size.collect(tensors.to_bytes(array))))
        yield
        message.raw_output_contents.append(data)
        yield
    if response.is_final is not None:
        message.parameters[protocol.FINAL_PARAMETER].bool_param = response.is_final
    encoded: bytes = (message if response.is_final is None else envelope).SerializeToString()
    yield
    return encoded


def encode_stream_error(text: str, request_id: str) -> bytes:
    """Return the `ModelStreamInferResponse` that ends one request of a stream with an error."""
    envelope = service_pb2.ModelStreamInferResponse(error_message=text)
    envelope.infer_response.id = request_id
    envelope.infer_response.parameters[protocol.FINAL_PARAMETER].bool_param = True
    encoded: bytes = envelope.SerializeToString()
    return encoded
