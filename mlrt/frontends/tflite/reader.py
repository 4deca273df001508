"""Decodes a TFLite flatbuffer into the records of `schema`, and checks every index in it.

The generated accessors of the `tflite` package trust the file. All reading is therefore done here,
eagerly, so that whatever they raise can be reported as a damaged file.
"""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import tflite
from flatbuffers import flexbuffers
from flatbuffers.number_types import Int32Flags, Uint32Flags

from mlrt.frontends.tflite.schema import (
    DETECTION_POSTPROCESS,
    Model,
    Operator,
    Quantization,
    SignatureDef,
    SparseLevel,
    Sparsity,
    Subgraph,
    Tensor,
)
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, I64, Array
from mlrt_ops.core.types import RuleError

_VERSION = 3
_BLOCKWISE = 2  # The code of BlockwiseQuantization in the QuantizationDetails union.
# Indexed by TensorType code. "-" is a resource or a variant. The last four types are newer than
# the `tflite` package.
_DTYPES = [
    dtypes.BY_NAME.get(name)
    for name in (
        *("f32", "f16", "i32", "ui8", "i64", "!mlrt.string", "i1", "i16", "complex<f32>", "i8"),
        *("f64", "complex<f64>", "ui64", "-", "-", "ui32", "ui16", "i4", "bf16"),
        *("i2", "ui4", "f8E4M3FN", "f8E5M2"),
    )
]
# Fields that the `tflite` package lacks but that change a table's meaning: (slot, problem).
_NEWER_FIELDS = {
    "Tensor": (10, "its data is in another file"),
    "FullyConnectedOptions": (5, "it has a quantization spec"),
}
# Tables may share their parts, so a small file could describe an endless model. The reader charges
# what it decodes against a budget that is proportional to the file's size.
_BUDGET_PER_BYTE = 4
_TABLE_COST = 32  # The charge for decoding one table. An element of a vector costs 1.
_MAX_CUSTOM_OPTIONS = 4096  # In bytes. Real ones take about 300.
_NO_BYTES = np.empty(0, np.uint8)
_UNQUANTIZED = Quantization()


def _enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


BUILTIN_OPERATORS = _enum_names(tflite.BuiltinOperator)
_OPTIONS, _OPTIONS_2 = _enum_names(tflite.BuiltinOptions), _enum_names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _enum_names(tflite.SparseIndexVector)


def read(data: memoryview) -> Model:
    """Decode a whole file. Raises RuleError if it is damaged, or is not a TFLite model."""
    if bytes(data[4:8]) != b"TFL3":
        is_zip = b"PK\3\4" in bytes(data[:8])
        reason = "it is a zip archive, which may hold one" if is_zip else "it has no TFL3 mark"
        raise RuleError(f"not a TFLite model, or a truncated one: {reason}")
    try:
        return _Reader(data).model()
    except RuleError:
        raise
    except (struct.error, ValueError, TypeError, LookupError, OverflowError, AssertionError):
        raise RuleError(
            "the file is truncated or damaged: it refers to data beyond its end"
        ) from None


def _vtable_offset(slot: int) -> int:
    """Where a flatbuffer table's vtable has the entry for field number `slot`."""
    return 4 + 2 * slot


def _uint32_field(table: Any, slot: int) -> int:
    """Read a field by its slot, for when the generated class has no usable accessor."""
    return int(table._tab.GetSlot(_vtable_offset(slot), 0, Uint32Flags))


@functools.cache
def _accessors(table: type) -> dict[str, str]:
    """Map each field of a generated table class, in snake case, to its accessor's name."""
    helpers = ("Length", "IsNone", "AsNumpy", "Identifier", "Init")
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name
        for name in vars(table)
        if not name.startswith(("_", "GetRootAs")) and not name.endswith(helpers)
    }


def _union_table(kinds: dict[int, str], kind: int, raw: Any) -> Any:
    """The table that a union field holds, or None if it is absent or of an unknown kind."""
    if raw is None or not kind or kind not in kinds:
        return None
    table = getattr(tflite, kinds[kind])()
    table.Init(raw.Bytes, raw.Pos)
    return table


def _reject_newer_fields(table: Any, what: str) -> None:
    """Raise if `table` sets a field in `_NEWER_FIELDS`. The error calls the table `what`."""
    slot, problem = _NEWER_FIELDS.get(type(table).__name__, (0, ""))
    if problem and _uint32_field(table, slot):
        raise RuleError(f"{what} is not supported: {problem}")


def _check_indices(indices: Sequence[int], count: int, what: str, lowest: int = 0) -> Sequence[int]:
    """Return `indices`, after checking that each is at least `lowest` and below `count`."""
    for index in indices:
        if not lowest <= index < count:
            raise RuleError(f"the file is damaged: it refers to {what} {index} of {count}")
    return indices


def _custom_options(data: Array) -> dict[str, Any]:
    """The numbers in a custom operator's options, which are a FlexBuffers map."""
    if not 0 < data.size <= _MAX_CUSTOM_OPTIONS:
        raise RuleError(f"a custom operator has {data.size} bytes of options")
    table = flexbuffers.GetRoot(data.tobytes()).AsMap
    pairs = ((table.Keys[i].AsKey, table.Values[i]) for i in range(min(len(table), data.size)))
    return {key: item.Value for key, item in pairs if item.IsNumeric or item.IsBool}


class _Reader:
    """Decodes one file's tables into records, within a budget proportional to its size."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._budget = _BUDGET_PER_BYTE * len(data)

    def _charge(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise RuleError("the file is damaged: it describes more than it has room for")

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._charge(_TABLE_COST * count)
        return map(getattr(table, field), range(count))

    def _vector(self, table: Any, field: str) -> Array:
        vector = getattr(table, f"{field}AsNumpy")()
        if not isinstance(vector, np.ndarray):  # The accessor gives 0 for an absent vector.
            return _NO_BYTES
        self._charge(vector.size)
        return vector

    def _list(self, table: Any, field: str) -> list[int]:
        return list(self._vector(table, field).tolist())

    def _text(self, text: bytes | None) -> str:
        self._charge(len(text or b""))
        return (text or b"").decode(errors="replace")

    def model(self) -> Model:
        model = tflite.Model.GetRootAs(self._data)
        if model.Version() != _VERSION:
            raise RuleError(f"its schema version is {model.Version()}; mlrt reads {_VERSION}")
        self._buffers = list(map(self._buffer, self._tables(model, "Buffers"))) or [_NO_BYTES]
        self._operator_names = list(map(self._operator_name, self._tables(model, "OperatorCodes")))
        subgraphs = list(map(self._subgraph, self._tables(model, "Subgraphs")))
        if not subgraphs:
            raise RuleError("the model has no subgraph")
        signatures = [self._signature(s, subgraphs) for s in self._tables(model, "SignatureDefs")]
        return Model(subgraphs, signatures)

    def _buffer(self, buffer: Any) -> Array:
        if buffer.Offset() > 1:  # A large model keeps its weights after the flatbuffer.
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else _NO_BYTES

    def _operator_name(self, code: Any) -> str:
        # The `BuiltinCode` accessor hides its field whenever the code fits the deprecated one.
        number = max(code.DeprecatedBuiltinCode(), _uint32_field(code, slot=3))
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"custom {self._text(code.CustomCode())}"
        return BUILTIN_OPERATORS.get(number, f"builtin {number}")

    def _subgraph(self, graph: Any) -> Subgraph:
        self._graph = graph
        tensors = list(map(self._tensor, self._tables(graph, "Tensors")))
        inputs, outputs = (
            _check_indices(self._list(graph, field), len(tensors), "tensor")
            for field in ("Inputs", "Outputs")
        )
        operators = [self._operator(op, len(tensors)) for op in self._tables(graph, "Operators")]
        for op in operators:
            if op.name == DETECTION_POSTPROCESS:  # It gives floats, whatever a converter declared.
                for i in op.outputs:
                    tensors[i] = attrs.evolve(tensors[i], dtype=F32, quantization=_UNQUANTIZED)
        return Subgraph(self._text(graph.Name()), tensors, inputs, outputs, operators)

    def _operator(self, op: Any, tensor_count: int) -> Operator:
        (code,) = _check_indices([op.OpcodeIndex()], len(self._operator_names), "operator code")
        table = _union_table(
            _OPTIONS, op.BuiltinOptionsType(), op.BuiltinOptions()
        ) or _union_table(_OPTIONS_2, op.BuiltinOptions2Type(), op.BuiltinOptions2())
        name = self._operator_names[code]
        options = {} if table is None else self._options(table, name)
        return Operator(
            name,
            _check_indices(self._list(op, "Inputs"), tensor_count, "tensor", lowest=-1),
            _check_indices(self._list(op, "Outputs"), tensor_count, "tensor"),
            _check_indices(self._list(op, "Intermediates"), tensor_count, "tensor"),
            _custom_options(self._vector(op, "CustomOptions"))
            if name == DETECTION_POSTPROCESS
            else options,
        )

    def _options(self, table: Any, operator: str) -> dict[str, Any]:
        _reject_newer_fields(table, f"a {operator} operator")
        options = {}
        for name, field in _accessors(table.__class__).items():
            is_vector = hasattr(table, f"{field}AsNumpy")
            value = self._list(table, field) if is_vector else getattr(table, field)()
            options[name] = self._text(value) if isinstance(value, bytes | None) else value
        return options

    def _tensor(self, tensor: Any) -> Tensor:
        name, code = self._text(tensor.Name()), tensor.Type()
        what = f"tensor {name!r}"
        _reject_newer_fields(tensor, what)
        if not 0 <= code < len(_DTYPES):
            raise RuleError(f"{what} has element type {code}, which mlrt does not know")
        (buffer,) = _check_indices([tensor.Buffer()], len(self._buffers), "buffer")
        shape, dtype, sparsity = self._list(tensor, "Shape"), _DTYPES[code], tensor.Sparsity()
        quantization = tensor.Quantization()
        quantizable = quantization is not None and dtype is not None and dtypes.is_integer(dtype)
        return Tensor(
            name,
            dtype,
            tuple(shape),
            tuple(self._list(tensor, "ShapeSignature") or shape),
            self._buffers[buffer],
            self._quantization(quantization, what, dtype, shape) if quantizable else _UNQUANTIZED,
            None if sparsity is None else self._sparsity(sparsity),
            tensor.IsVariable(),
            tensor.HasRank(),
        )

    def _quantization(self, table: Any, what: str, dtype: Any, shape: list[int]) -> Quantization:
        """Decode and check a tensor's scales and zero points. Errors call the tensor `what`."""
        scales, zero_points = self._vector(table, "Scale"), self._vector(table, "ZeroPoint")
        block_size = 0
        if table.DetailsType():
            scales, zero_points, block_size = self._blockwise_parameters(table, what, shape)
        scales, zero_points = scales.astype(F32), zero_points.astype(I64)
        # A zero scale marks a tensor that is always zero. Old converters also put one on indices.
        if not scales.size or (dtype.itemsize > 2 and not scales.any()):
            return _UNQUANTIZED
        low, high = dtypes.limits(dtype)
        if zero_points.size not in (1, scales.size):
            raise RuleError(f"{what} has {scales.size} scales but {zero_points.size} zero points")
        if not np.isfinite(scales).all() or scales.min() < 0:
            raise RuleError(f"{what} has a scale that is negative or not finite")
        if zero_points.min() < low or zero_points.max() > high:
            raise RuleError(f"{what} has a zero point outside {low} to {high}")
        scales[scales == 0] = np.finfo(F32).tiny
        return Quantization(scales, zero_points, table.QuantizedDimension(), block_size)

    def _blockwise_parameters(
        self, table: Any, what: str, shape: list[int]
    ) -> tuple[Array, Array, int]:
        """The scales, zero points and block size of a blockwise-quantized tensor.

        The `tflite` package has no class for this table. Its first three slots hold the index of
        the tensor of scales, that of the zero points (negative if there are none) and the block
        size.
        """
        details = table.Details()
        is_blockwise = table.DetailsType() == _BLOCKWISE and details is not None
        # `Offset` is nonzero if a field is present. A fourth field would come from a newer schema,
        # and might change the meaning of the other three, so a table that has one is refused.
        if not is_blockwise or details.Offset(_vtable_offset(3)):
            raise RuleError(f"{what} has a kind of quantization that is not supported")
        scales, zero_points, block_size = (
            details.GetSlot(_vtable_offset(slot), 0, Int32Flags) for slot in range(3)
        )
        if block_size < 1 or not shape:
            raise RuleError(f"{what} has blocks of size {block_size}")
        grid = (*shape[:-1], ceil_div(shape[-1], block_size))

        def read_grid(index: int) -> Array:
            _check_indices([index], self._graph.TensorsLength(), "tensor")
            tensor = self._graph.Tensors(index)
            data, dtype = self._buffers[tensor.Buffer()], _DTYPES[tensor.Type()]
            if dtype is None or data.size != math.prod(grid) * dtype.itemsize:
                raise RuleError(f"{what} needs a scale and a zero point for each of {grid} blocks")
            self._charge(math.prod(grid))
            return np.frombuffer(data.tobytes(), dtype).reshape(grid)

        scale_grid = read_grid(scales)
        return scale_grid, np.zeros(1) if zero_points < 0 else read_grid(zero_points), block_size

    def _sparsity(self, table: Any) -> Sparsity:
        levels = []
        for level in self._tables(table, "DimMetadata"):
            vectors = []
            if level.Format() != tflite.DimensionType.DENSE:
                vectors = [
                    _union_table(_INDEX_VECTORS, level.ArraySegmentsType(), level.ArraySegments()),
                    _union_table(_INDEX_VECTORS, level.ArrayIndicesType(), level.ArrayIndices()),
                ]
            if None in vectors:
                raise RuleError("the file is damaged: a sparse tensor has no indices")
            arrays = (self._vector(vector, "Values").astype(I64) for vector in vectors)
            levels.append(SparseLevel(level.DenseSize(), *arrays))
        return Sparsity(self._list(table, "TraversalOrder"), self._list(table, "BlockMap"), levels)

    def _signature(self, table: Any, subgraphs: Sequence[Subgraph]) -> SignatureDef:
        (index,) = _check_indices([table.SubgraphIndex()], len(subgraphs), "subgraph")
        inputs, outputs = (
            [(self._text(port.Name()), port.TensorIndex()) for port in self._tables(table, field)]
            for field in ("Inputs", "Outputs")
        )
        return SignatureDef(self._text(table.SignatureKey()), index, inputs, outputs)
