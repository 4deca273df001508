"""An inference's request and response, apart from how HTTP or gRPC carries them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from mlrt.errors import Error, InputError
from mlrt.serving import tensors
from mlrt.serving.errors import RequestError
from mlrt.serving.pacing import Steps
from mlrt.values import pytrees
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array

FINAL_PARAMETER = "triton_final_response"  # In a stream, whether a response is its request's last.
# Request parameters to refuse, since ignoring them would give answers that the client did not mean.
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region", "sequence_id")
# The protocol's level 1 is the most urgent. The default has levels both ahead of it and behind it.
_DEFAULT_LEVEL = 5
_LAST_LEVEL = 2**31
_TYPE_NAMES = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a count",
}


@attrs.define
class InferenceRequest:
    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # The outputs to return, and whether each is wanted in binary.
    timeout: float | None = None  # In seconds.
    priority: int = 0  # As for `with_options`: higher goes first.


@attrs.define
class InferenceResponse:
    model: str
    version: str
    id: str | None
    tensors: Mapping[str, Array]
    is_final: bool | None = None  # None outside a stream.


def field(message: Any, key: str, kind: type, where: str, default: Any = ...) -> Any:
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


def check_parameters(parameters: dict[str, Any], where: str) -> dict[str, Any]:
    for key in _UNSUPPORTED_PARAMETERS if parameters else ():
        if parameters.get(key):
            raise InputError(f"{where} has the parameter {key!r}, which this server lacks")
    return parameters


def schedule_of(parameters: dict[str, Any]) -> tuple[float | None, int]:
    """Return the timeout in seconds and mlrt's priority, from a request's parameters."""
    microseconds = field(parameters, "timeout", int, "the request", 0)
    level = field(parameters, "priority", int, "the request", 0) or _DEFAULT_LEVEL
    return microseconds / 1e6 or None, _DEFAULT_LEVEL - min(level, _LAST_LEVEL)


def label(kind: str, name: str) -> str:
    """Return how errors refer to the input or output `name`, which a client chose."""
    return f"{kind} {name[:100]!r}"


def check_new_input(name: str, inputs: Mapping[str, Array]) -> None:
    if name in inputs:
        raise InputError(f"{label('input', name)} is given twice")


def check_output(name: str, output_names: tuple[str, ...]) -> None:
    if name not in output_names:
        raise InputError(
            f"there is no {label('output', name)}: the model gives {list(output_names)}"
        )


def datatype_of(name: str, array: Array) -> str:
    if (datatype := tensors.DATATYPES.get(array.dtype)) is None:
        raise Error(f"the protocol has no type for output {name!r}, a {types.type_of(array)}")
    return datatype


def item_tensors(item: Any) -> dict[str, Array]:
    """Name the tensors of an emitted item by their paths, which begin with a key or with "item"."""
    leaves, structure = pytrees.flatten(item)
    named = {}
    for path, leaf in zip(pytrees.paths(structure), leaves, strict=True):
        if leaf is not None:
            name = pytrees.format_path(path if path and type(path[0]) is str else ("item", *path))
            if name in named:
                raise Error(f"an emitted item has two tensors whose path is {name!r}")
            named[name] = np.array(leaf, object) if isinstance(leaf, str) else leaf
    return named


def check_response_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(413, f"the response is over the limit of {limit} bytes")


class ResponseSize:
    """Counts a response's bytes as they are encoded, and refuses it once it is over `limit`.

    Attributes:
        is_small: Whether one step can encode it all. Strings may be of any length.
    """

    def __init__(self, response: InferenceResponse, limit: int) -> None:
        self.bytes, self._limit = 0, limit
        elements, tensor_bytes, has_strings = 0, 0, False
        for array in response.tensors.values():
            elements += array.size
            tensor_bytes += array.nbytes
            has_strings |= array.dtype.hasobject
        self.is_small = elements <= tensors.STEP_ELEMENTS and not has_strings
        self.check(tensor_bytes)

    def collect(self, pieces: Iterator[bytes]) -> Steps[list[bytes]]:
        collected = []
        for piece in pieces:
            collected.append(piece)
            self.bytes += len(piece)
            self.check(self.bytes)
            yield
        return collected

    def check(self, size: int) -> None:
        check_response_size(size, self._limit)
