"""float16 and bfloat16 are not rounded between operators, and stored ones are not widened."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from mlrt.frontends.onnx.loader import convert
from mlrt.passes.simplify import simplify
from tests.frontends.onnx.builders import load

NARROW = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
X = 300 + 2 * np.random.default_rng(0).permutation(32).reshape(2, 4, 2, 2)  # Exact in both.
INTEGERS = {
    "zero": [0],
    "one": [1],
    "two": 2,
    "flat": [4, 8],
    "twice": [1, 2, 1, 1],
    "pads": [0, 1, 0, 0, 0, 0, 1, 0],
    "order": [1, 0],
    "rows": [[1], [0]],
    "indices": np.zeros((1, 4, 2, 2), np.int64),
    "lengths": [1, 2, 2, 1],
    "larger": [2, 2, 4, 2, 2],
    "sides": [2, 4, 4, 3],
    "kept": [True, False],
}
# Each snippet computes `u` from `s`, the squared input. `w` is a weight, and `c` is true.
BETWEEN = [
    "u = Reshape(s, flat)",
    "n = Shape(s) u = Reshape(s, n)",
    "u = Flatten(s)",
    "u = Transpose<perm=[3, 1, 0, 2]>(s)",
    "t = Unsqueeze(s, one) u = Squeeze(t, one)",
    "u = Expand(s, larger)",
    "u = Tile(s, twice)",
    "u = Concat<axis=1>(s, s)",
    "t = Concat<axis=1>(w, s, x) u = Transpose(t)",
    "u = Slice(s, zero, one)",
    "t, u = Split<num_outputs=2>(s)",
    "u = Pad(s, pads)",
    'u = Pad<mode="edge">(s, pads)',
    "u = Trilu(s)",
    "u = DepthToSpace<blocksize=2>(s)",
    "u = SpaceToDepth<blocksize=2>(s)",
    "u = CenterCropPad(s, sides)",
    "u = Gather(s, order)",
    "u = GatherElements(s, indices)",
    "u = GatherND(s, rows)",
    "u = ScatterND(w, rows, s)",
    "t = Slice(x, zero, one) u = ScatterElements(s, indices, t)",
    "u = TensorScatter(w, s)",
    "u = ReverseSequence(s, lengths)",
    "u = Compress<axis=0>(s, kept)",
    "u, i = TopK<axis=1>(s, one)",
    "i = ArgMax<axis=1>(s) u = GatherElements<axis=1>(s, i)",
    "h = Hardmax(s) u = Mul(h, s)",
    "t = ReduceMin<keepdims=0>(x) u = Clip(s, t)",
    "u = Where(c, s, w)",
    "u = Dropout(s)",
    "u = MaxPool<kernel_shape=[2, 1]>(s)",
    "t, i = MaxPool<kernel_shape=[2, 2]>(s) u = MaxUnpool<kernel_shape=[2, 2]>(t, i)",
    "u = GlobalMaxPool(s)",
    "u = Resize(s, , , sides)",
    "t = Cast<to=1>(s) r = Sqrt(t) b = CastLike(r, x) u = Mul(b, b)",
    "l = SplitToSequence(s) u = SequenceAt(l, zero)",
    "l = SequenceConstruct(s, w) m = SequenceInsert(l, s) u = ConcatFromSequence<axis=0>(m)",
    "o = Optional(s) u = OptionalGetElement(o)",
    """u = If(c) <then_branch = a () => (v) { v = Transpose(s) },
                  else_branch = b () => (v) { v = Identity(w) }>""",
    """u = Loop(two, c, s) <body = b (i, go, v) => (on, t) {
           on = Identity(go) t = Gather(v, order) }>""",
    """u = Loop(two, c, w) <body = b (i, go, v) => (on, t) { on = Identity(go) t = Max(v, s) }>""",
    """u = Loop(two, c) <body = b (i, go) => (on, t) { on = Identity(go) t = Gather(s, i) }>""",
    """u = Scan(s) <num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
                    body = b (v) => (t) { t = Identity(v) }>""",
]
AVERAGES = [
    "u = AveragePool<kernel_shape=[1, 1]>(s)",
    "t = Slice(s, zero, one) u = CumSum(t, zero)",
]


def parse_model(signature, body, **initializers):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 24]> g {signature} {{ {body} }}'
    )
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()
    )
    return proto


@pytest.mark.parametrize("shape", ["[2, 4, 2, 2]", "[]"], ids=["static", "unranked"])
@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("between", BETWEEN + AVERAGES)
def test_squares_pass_unrounded(between, name, shape):
    """The squares overflow float16, and bfloat16 has too few bits for them."""

    def run(name, dtype):
        body = f"s = Mul(x, x) {between} y = Cast<to=1>(u)"
        initializers = {"w": np.full(X.shape, 4, dtype), **INTEGERS}
        program = load(
            parse_model(f"({name}{shape} x, bool c) => (float[] y)", body, **initializers)
        )
        return program.run_sync(X.astype(dtype), True)["y"]

    want = run("float", np.float32)
    assert want.max() > 65504
    np.testing.assert_array_equal(run(name, NARROW[name]), want)


def test_outputs_casts_and_comparisons_see_the_rounded_value():
    body = """s = Add(x, small) t = Transpose(s) moved = Concat<axis=0>(t, x) same = Equal(t, x)
              wide = Cast<to=1>(t) narrow = Cast<to=10>(wide) cast = Cast<to=1>(narrow)"""
    signature = "(float16[1] x) => (float16[2] moved, bool[1] same, float[1] wide, float[1] cast)"
    got = load(parse_model(signature, body, small=np.float16(0.25))).run_sync(np.float16([2048]))
    assert got["moved"].dtype == np.float16
    assert [y.tolist() for y in got.values()] == [[2048, 2048], [True], [2048.25], [2048]]


def ops_of(proto):
    functions = simplify(convert(proto, "model")).functions.values()
    return [op for function in functions for op in function.ops]


def test_a_table_of_weights_stays_narrow():
    body = "t = Transpose(table) r = Gather(t, ids) y = Mul(r, r)"
    proto = parse_model(
        "(int64[n] ids) => (float16[] y)", body, table=np.ones((8, 500), np.float16)
    )
    constants = [op.results[0].constant for op in ops_of(proto) if op.name == "np.const"]
    assert [x.dtype for x in constants if x.size > 100] == [np.float16]


def test_a_cache_that_is_only_extended_stays_narrow():
    signature = "(float16[n, 8] past, float16[1, 8] x, bool c) => (float16[] present)"
    body = """present = If(c) <
        then_branch = a () => (v) { k = Mul(x, x) v = Concat<axis=0>(past, k) },
        else_branch = b () => (v) { v = Mul(x, x) }>"""
    joins = [op for op in ops_of(parse_model(signature, body)) if op.name == "np.concatenate"]
    assert [op.results[0].type.dtype for op in joins] == [np.float16]
