"""Parses serialized `tf.train.Example` records, in two steps, since a kernel has one result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.attributes import STRING, STRINGS, one_of
from mlrt_ops.core.byte_strings import all_from_bytes, all_to_bytes, to_bytes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.gradient_rule import ZeroGradient
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.proto_schema import Field, message_classes
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand, per_result
from mlrt_ops.kernels.strings import string_dtype_rule

# Each kind of feature: its field's number, protobuf's type for its values, and their dtype.
KINDS = {
    "bytes": (1, "BYTES", dtypes.STRING),
    "float": (2, "FLOAT", dtypes.F32),
    "int64": (3, "INT64", dtypes.I64),
}
_FEATURE = "\x1a\x04\n\x02\x07\x09"  # The integers 7 and 9.


@functools.cache
def _messages() -> dict[str, Any]:
    # The map of features is read as the list of entries that it is on the wire.
    schema: dict[str, list[Field]] = {
        "Example": [("features", 1, "Features", False)],
        "Features": [("entries", 1, "Entry", True)],
        "Entry": [("key", 1, "BYTES", False), ("feature", 2, "BYTES", False)],
        "Feature": [(kind, number, kind.title(), False) for kind, (number, _, _) in KINDS.items()],
        **{kind.title(): [("values", 1, type, True)] for kind, (_, type, _) in KINDS.items()},
    }
    return message_classes("example", schema)


def _features(records: Array, keys: Sequence[str]) -> Array:
    from google.protobuf.message import DecodeError

    parse, wanted = _messages()["Example"].FromString, list(map(to_bytes, keys))
    found: list[bytes] = []
    for number, record in enumerate(all_to_bytes(records.ravel().tolist())):
        try:
            features = {x.key: x.feature for x in parse(record).features.entries}
        except (DecodeError, UnicodeDecodeError):
            raise RuleError(f"record {number} is not a serialized tf.train.Example") from None
        found += map(features.get, wanted, itertools.repeat(b""))
    return np.array(all_from_bytes(found), dtypes.STRING).reshape(*records.shape, len(keys))


define(
    "nn.example_features",  # Each record's serialized Feature for each key, or "" if it has none.
    kind=KernelKind.CODING,
    run=_features,
    type_rule=tensor_rule(lambda x, keys: (*x, len(keys)), string_dtype_rule(dtypes.STRING)),
    attributes={"keys": STRINGS},
    work=per_result(8000),
    examples=[
        example(np.array([f"\n\r\n\x0b\n\x01a\x12\x06{_FEATURE}", ""], object), keys=["a", "b"])
    ],
)


def _values(features: Array, key: str, kind: str, part: str) -> Array:
    from google.protobuf.message import DecodeError

    parse, texts = _messages()["Feature"].FromString, features.ravel().tolist()
    try:
        # Joined messages parse as one, whose lists are joined.
        merged = parse(to_bytes("".join(texts)))
        if others := {field.name for field, _ in merged.ListFields()} - {kind}:
            raise RuleError(f"the feature {key!r} has {min(others)} values, but must have {kind}")
        if part == "counts":
            counts = [len(getattr(parse(x), kind).values) if x else -1 for x in all_to_bytes(texts)]
            return np.array(counts, dtypes.I64).reshape(features.shape)
    except (DecodeError, UnicodeDecodeError):
        raise RuleError(f"the feature {key!r} is damaged") from None
    values = getattr(merged, kind).values[:]
    return np.array(all_from_bytes(values) if kind == "bytes" else values, KINDS[kind][2])


def _values_dtype(features: DType, key: str, kind: str, part: str) -> DType:
    return string_dtype_rule(dtypes.I64 if part == "counts" else KINDS[kind][2])(features)


define(
    # The values of serialized Features in one vector, or else how many each has, with -1 for "".
    "nn.feature_values",
    kind=KernelKind.CODING,
    run=_values,
    type_rule=tensor_rule(
        lambda x, part, **_: x if part == "counts" else (UNKNOWN,), _values_dtype
    ),
    # The key is only for messages.
    attributes={"key": STRING(""), "kind": one_of(*KINDS), "part": one_of("values", "counts")},
    work=per_operand(20000),
    shape_operands=slice(1),
    gradient=ZeroGradient("its operand is text"),
    examples=[
        example(np.array([_FEATURE, "", _FEATURE], object), kind="int64", part=part)
        for part in ("values", "counts")
    ],
)
