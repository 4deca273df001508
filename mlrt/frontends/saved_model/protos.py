"""TensorFlow's protobuf messages, and the conversion of their values to Python's.

TensorBoard ships the definitions of graphs and signatures. It lacks those of a SavedModel's outer
wrapper and of a variable bundle's index, so their few fields are described here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto import meta_graph_pb2, tensor_shape_pb2, types_pb2, versions_pb2

from mlrt_ops.core import byte_strings
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.proto_schema import message_classes
from mlrt_ops.core.types import RuleError, TensorType, UnrankedType
from mlrt_ops.kernels import tensor_proto

_REFERENCE_OFFSET = 100  # What TensorFlow 1 adds to a dtype's number, for a reference to it.

_MESSAGES = message_classes(
    "saved_model",
    {
        "SavedModel": [
            ("saved_model_schema_version", 1, "INT64", False),
            ("meta_graphs", 2, "MetaGraphDef", True),
        ],
        "BundleHeader": [
            ("num_shards", 1, "INT32", False),
            ("endianness", 2, "INT32", False),
            ("version", 3, "VersionDef", False),
        ],
        "BundleEntry": [
            ("dtype", 1, "INT32", False),
            ("shape", 2, "TensorShapeProto", False),
            ("shard_id", 3, "INT32", False),
            ("offset", 4, "INT64", False),
            ("size", 5, "INT64", False),
            ("crc32c", 6, "FIXED32", False),
            ("slices", 7, "TensorSlice", True),
        ],
        "TensorSlice": [("extent", 1, "Extent", True)],
        # `length` is optional: without it the extent is a whole axis. A list shows its absence.
        "Extent": [("start", 1, "INT64", False), ("length", 2, "INT64", True)],
    },
    [meta_graph_pb2.MetaGraphDef, tensor_shape_pb2.TensorShapeProto, versions_pb2.VersionDef],
)
SavedModel = _MESSAGES["SavedModel"]
BundleHeader = _MESSAGES["BundleHeader"]
BundleEntry = _MESSAGES["BundleEntry"]
AssetFile = meta_graph_pb2.AssetFileDef
RESOURCE = types_pb2.DT_RESOURCE


def decode_dtype(number: int) -> DType:
    """The dtype for a value of TensorFlow's `DataType`. Raises `RuleError` if mlrt has none."""
    if (dtype := tensor_proto.dtype_from_number(number % _REFERENCE_OFFSET)) is None:
        is_named = number in types_pb2.DataType.values()
        name = types_pb2.DataType.Name(number) if is_named else f"number {number}"
        raise RuleError(f"the dtype {name} is not supported")
    return dtype


def decode_tensor(proto: Any) -> Array:
    return tensor_proto.decode(proto.SerializeToString(), binary=True)


def decode_shape(proto: Any) -> Shape | None:
    """The sizes in a `TensorShapeProto`, or None if its rank is unknown."""
    if proto.unknown_rank:
        return None
    return tuple(UNKNOWN if dim.size < 0 else dim.size for dim in proto.dim)


def tensor_type(dtype: DType, shape: Shape | None) -> TensorType | UnrankedType:
    return UnrankedType(dtype) if shape is None else TensorType(dtype, shape)


def decode_attribute(proto: Any, find_function: Callable[[str], Any]) -> Any:
    """The value of an `AttrValue`. A tensor stays a `TensorProto`."""
    decoders: dict[str, Callable[[Any], Any]] = {
        "s": byte_strings.from_bytes,
        "i": int,
        "f": float,
        "b": bool,
        "type": decode_dtype,
        "shape": decode_shape,
        "tensor": lambda tensor: tensor,
        "func": lambda function: find_function(function.name),
    }
    kind = proto.WhichOneof("value")
    if kind in decoders:
        return decoders[kind](getattr(proto, kind))
    if kind == "placeholder":
        raise RuleError("functions with attribute parameters are not supported")
    return [decode(item) for name, decode in decoders.items() for item in getattr(proto.list, name)]
