"""Builds TFLite models, and runs them in mlrt and on LiteRT's reference kernels."""

import re

import flatbuffers
import ml_dtypes
import numpy as np
import pytest

import mlrt

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

_OPTIONS = {name.lower(): name for name in dir(schema) if name.endswith("Options")}
# The options table of each operator whose table is not named after it.
_SHARED_OPTIONS = {
    ".*_POOL_2D": "Pool2D",
    "MEAN|SUM|REDUCE_.*": "Reducer",
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "RANDOM_.*|MULTINOMIAL": "Random",
}
RESOURCE = "resource"
OPTIMIZED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


def make_table(kind, **fields):
    """A flatbuffer table of the schema's type `kind`, with fields given in snake case."""
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        field = re.sub("_(.)", lambda match: match[1].upper(), name)
        assert hasattr(table, field), (kind, field)
        setattr(table, field, value)
    return table


def _type_code(dtype):
    name = "RESOURCE" if dtype is RESOURCE else np.dtype(dtype).name.upper()
    return getattr(schema.TensorType, {"OBJECT": "STRING"}.get(name, name))


def _encode_array(array):
    """An array's bytes as TFLite stores them."""
    if array.dtype == object:
        texts = [text.encode() for text in array.flat]
        ends = np.cumsum([4 * len(texts) + 8, *map(len, texts)])
        return np.array([len(texts), *ends], np.int32).tobytes() + b"".join(texts)
    if array.dtype == ml_dtypes.int4:
        nibbles = np.append(array.astype(np.int8), [0] * (array.size % 2)).astype(np.uint8) & 15
        return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    return array.tobytes()


class Model:
    def __init__(self):
        self.table = make_table(
            "Model",
            version=3,
            buffers=[schema.BufferT()],
            operator_codes=[],
            subgraphs=[],
            signature_defs=[],
        )

    def graph(self):
        return Graph(self)

    def add_signature(self, key, graph, inputs, outputs):
        ports = (
            [
                make_table("TensorMap", name=name, tensor_index=index)
                for name, index in tensors_by_name.items()
            ]
            for tensors_by_name in (inputs, outputs)
        )
        fields = dict(zip(("inputs", "outputs"), ports, strict=True))
        self.table.signatureDefs.append(
            make_table("SignatureDef", signature_key=key, subgraph_index=graph.index, **fields)
        )

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class Graph:
    """Builds a subgraph, whose tensors are indices. A `scheme` is (scale, zero point[, axis])."""

    def __init__(self, model):
        self.model, self.index = model, len(model.table.subgraphs)
        self.table = make_table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        model.table.subgraphs.append(self.table)

    def tensor(self, dtype=np.float32, shape=(), scheme=None, **fields):
        index = len(self.table.tensors)
        if scheme is not None:
            scales = np.ravel(scheme[0]).astype(np.float32)
            fields["quantization"] = make_table(
                "QuantizationParameters",
                scale=scales,
                zero_point=np.broadcast_to(scheme[1], scales.shape).astype(np.int64),
                quantized_dimension=scheme[2] if len(scheme) > 2 else 0,
            )
        fields = {"name": f"t{index}", "type": _type_code(dtype), "shape": list(shape), **fields}
        self.table.tensors.append(make_table("Tensor", **fields))
        return index

    def input(self, dtype=np.float32, shape=(), scheme=None, **fields):
        if -1 in shape:
            fields["shape_signature"], shape = list(shape), [abs(size) for size in shape]
        self.table.inputs.append(self.tensor(dtype, shape, scheme, **fields))
        return self.table.inputs[-1]

    def constant(self, value, scheme=None, **fields):
        """Add a constant tensor. Python ints and floats become int32 and float32."""
        array, buffers = np.asarray(value), self.model.table.buffers
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype({"i": np.int32, "f": np.float32, "U": object}[array.dtype.kind])
        buffers.append(make_table("Buffer", data=np.frombuffer(_encode_array(array), np.uint8)))
        fields = {"shape": array.shape, **fields}
        return self.tensor(array.dtype, scheme=scheme, buffer=len(buffers) - 1, **fields)

    def add(self, name, inputs, outputs, /, custom=None, intermediates=None, **options):
        """Add an operator with existing output tensors."""
        codes, code = self.model.table.operatorCodes, getattr(schema.BuiltinOperator, name)
        fields = {"builtin_code": code, "deprecated_builtin_code": min(code, 127)}
        fields["version"] = 2 if name == "BROADCAST_TO" else 1  # It has no first version.
        codes.append(make_table("OperatorCode", custom_code=custom, **fields))
        op = make_table("Operator", opcode_index=len(codes) - 1, inputs=inputs, outputs=outputs)
        op.intermediates = intermediates
        shared = (kind for pattern, kind in _SHARED_OPTIONS.items() if re.fullmatch(pattern, name))
        if kind := _OPTIONS.get(f"{next(shared, name)}options".replace("_", "").lower()):
            suffix = "2" if hasattr(schema.BuiltinOptions2, kind) else ""
            union = getattr(schema, f"BuiltinOptions{suffix}")
            setattr(op, f"builtinOptions{suffix}Type", getattr(union, kind))
            setattr(op, f"builtinOptions{suffix}", make_table(kind, **options))
        self.table.operators.append(op)
        return outputs

    def op(self, name, /, *inputs, dtype=np.float32, shape=(), scheme=None, **options):
        """Add an operator and its single output tensor, and return that tensor."""
        return self.add(name, list(inputs), [self.tensor(dtype, shape, scheme)], **options)[0]

    def returns(self, *tensors):
        self.table.outputs = list(tensors)
        return self.model


def interpreter(data, kernels="BUILTIN_REF"):
    kernels = getattr(litert.OpResolverType, kernels)
    return litert.Interpreter(model_content=data, experimental_op_resolver_type=kernels)


def invoke(reference, inputs):
    """Run a LiteRT interpreter, after resizing its inputs to fit."""
    details = reference.get_input_details()
    for detail, x in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != x.shape:
            reference.resize_tensor_input(detail["index"], x.shape)
    reference.allocate_tensors()
    for detail, x in zip(details, inputs, strict=True):
        reference.set_tensor(detail["index"], x)
    reference.invoke()
    return [
        reference.get_tensor(d["index"]) if d["shape"].all() else np.empty(d["shape"], d["dtype"])
        for d in reference.get_output_details()
    ]


def load(model, folder):
    path = folder / "model.tflite"
    path.write_bytes(model if isinstance(model, bytes) else model.bytes())
    return mlrt.load(path)


def assert_close(got, want, steps=0, tolerance=1e-5):
    """Integers may differ by `steps`, and floats by `tolerance` times the largest magnitude."""
    got = list(got.values() if isinstance(got, dict) else got)
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype.kind in "fc":
            finite = np.abs(theirs[np.isfinite(theirs)])
            np.testing.assert_allclose(ours, theirs, 0, tolerance * finite.max(initial=1e-3))
        else:
            np.testing.assert_allclose(ours.astype(np.int64), theirs.astype(np.int64), 0, steps)


def compare(model, folder, *inputs, kernels="BUILTIN_REF", **tolerances):
    """Check that mlrt and LiteRT agree on `inputs`, and return mlrt's outputs."""
    data = model.bytes()
    got = load(data, folder).run_sync(*inputs)
    assert_close(got, invoke(interpreter(data, kernels), inputs), **tolerances)
    return list(got.values())
