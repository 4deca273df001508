"""Ops run on only the rows that a result needs, with the same results and errors."""

import numpy as np
import pytest

import mlrt
from mlrt import nn
from mlrt.ir.interpreter import interpret
from mlrt.ir.verify import verify
from mlrt.passes.needed_rows import keep_needed_rows
from mlrt.passes.rejoin import unsplit
from mlrt.passes.simplify import simplify
from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.frontends.tflite import model_builder as tflite
from tests.helpers import assert_same, check, floats, function_of, program
from tests.passes.row_programs import RandomProgram

WIDTH = 32
ROWS = mlrt.TensorSpec(("batch", "seq", WIDTH), "float32")
Q, K, V, W = (floats(WIDTH, WIDTH, seed=seed) / 6 for seed in range(4))


def ops_named(compiled, name):
    functions = unsplit(compiled._module).functions.values()
    return [op for function in functions for op in function.ops if op.name == name]


def product_rows(compiled):
    """The rows of each matmul: a number, or None if the run decides."""
    sizes = [op.results[0].type.shape[-2] for op in ops_named(compiled, "np.matmul")]
    return [size if isinstance(size, int) else None for size in sizes]


def layer(x):
    def heads(y):
        return y.reshape(x.shape[0], x.shape[1], 4, -1).transpose(0, 2, 1, 3)

    mixed = nn.softmax(heads(x @ Q) @ heads(x @ K).swapaxes(2, 3)) @ heads(x @ V)
    x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape)
    return x + np.tanh((x - x.mean(-1, keepdims=True)) @ W)


ONE_ROW_OF_LAYER = [1, None, 1, None, 1, 1]  # Only the keys and the values have all rows.


def checked(function, *inputs, specs=(ROWS,)):
    compiled = mlrt.trace(function, *specs)
    for x in inputs or (floats(2, 9, WIDTH), floats(1, 40, WIDTH)):
        want = function(x)
        want = list(want) if isinstance(want, tuple) else [want]
        assert_same(list(compiled.run_sync(x).values()), want, 1e-4)
    return compiled


@pytest.mark.parametrize(
    "select",
    [
        lambda y: y[:, 0],
        lambda y: y[:, -1],
        lambda y: y[..., 3, :],
        lambda y: y[:, y.shape[1] - 1],
        lambda y: np.take(y, [-2], axis=1),
    ],
)
def test_the_last_layer_runs_on_one_row(select):
    compiled = checked(lambda x: select(layer(layer(x))))
    assert product_rows(compiled) == [None] * 6 + ONE_ROW_OF_LAYER


@pytest.mark.parametrize(
    ("select", "rows"),
    [
        (lambda y: y[:, -3:], 3),
        (lambda y: y[:, 4:12:2], 8),
        (lambda y: y[:, [3, 0]], 4),
        (lambda y: (y[:, 2], y[:, 5:7]), 5),
        (lambda y: (y[:, -1], y[:, 38]), 2),
        (lambda y: (y[:, 0], y[:, -1]), 40),
        (lambda y: (y[:, 0], y.sum(1)), 40),
        (lambda y: y[:, 1:], 40),
    ],
)
def test_several_users_share_one_product(select, rows):
    x = floats(3, 40, WIDTH)
    assert product_rows(checked(lambda x: select(np.tanh(x @ W)), x, specs=[x])) == [rows]


def test_a_slice_of_a_short_or_empty_axis_is_cut_short():
    inputs = [floats(2, length, WIDTH) for length in (0, 1, 2, 9)]
    for select in (lambda y: y[:, -3:], lambda y: y[:, 2:4]):
        compiled = checked(lambda x, select=select: select(np.tanh(x @ W)), *inputs)
        (product,) = ops_named(compiled, "np.matmul")
        assert product.operands[0].op.name == "np.getitem"


def test_rows_pass_through_an_axis_that_merges_them_with_the_batch():
    def function(x):
        flat = np.tanh(x.reshape(-1, WIDTH) @ W) @ Q
        return flat.reshape(x.shape)[:, -1]

    x = floats(3, 40, WIDTH)
    assert product_rows(checked(function, x, specs=[x])) == [3, 3]
    sizes = [op.results[0].type.shape[0] for op in ops_named(checked(function), "np.matmul")]
    assert list(map(str, sizes)) == ["batch", "batch"]


def test_columns_are_taken_from_the_weights():
    (product,) = ops_named(checked(lambda x: (x @ W)[0, -1, :4]), "np.matmul")
    assert product.results[0].type.shape == (1, 1, 4)
    assert_same([product.operands[1].constant], [W[:, :4]])


def test_ops_that_mix_rows_see_them_all():
    compiled = checked(lambda x: ((np.cumsum(x @ Q, 1) @ K) / np.abs(x @ V).max())[:, 3])
    assert product_rows(compiled) == [None, 1, None]


def test_light_ops_are_left_alone():
    compiled = mlrt.trace(lambda x: (x + x.T)[0], floats(4, 4))
    assert ops_named(compiled, "np.add")[0].results[0].type.shape == (4, 4)


@pytest.mark.parametrize(("index", "length"), [(0, 0), (-1, 0), (5, 5), (-6, 5)])
def test_an_index_out_of_range_names_its_own_line(index, length):
    def function(x):
        y = np.tanh(x @ W)
        return y[:, index]

    compiled = mlrt.trace(function, ROWS)
    assert product_rows(compiled) == [1]
    line = function.__code__.co_firstlineno + 2
    assert ops_named(compiled, "np.matmul")[0].location.line == line - 1
    with pytest.raises(mlrt.KernelError, match=f"rows.py:{line}.*index {index} is out of bounds"):
        compiled.run_sync(floats(2, length, WIDTH))


@pytest.mark.parametrize(
    ("op", "bad"), [("np.take(%a, %b)", 9), ("nn.divide(%a, %b)", 0), ("np.power(%a, %b)", -1)]
)
def test_a_bad_element_in_another_row_still_fails(op, bad):
    body = f'%y = {op}\n %r = np.getitem(%y) {{key = "0"}}\n return %r'
    compiled = program(function_of(body, types=["tensor<?xi64>"] * 2))
    with pytest.raises(mlrt.KernelError, match=":2:"):
        compiled.run_sync(np.array([1, 2]), np.array([1, bad]))


def test_sizes_that_may_broadcast_are_still_compared():
    body = '%y = np.add(%a, %b)\n %r = np.getitem(%y) {key = "-1"}\n return %r'
    compiled = program(function_of(body, types=["tensor<?x4xf32>"] * 2))
    assert ops_named(compiled, "np.add")[0].results[0].type.shape == (1, 4)
    for a, b in [(5, 5), (1, 5), (5, 1)]:
        x, y = floats(a, 4), floats(b, 4, seed=1)
        assert_same(list(compiled.run_sync(x, y).values()), [(x + y)[-1]])
    with pytest.raises(mlrt.KernelError, match=r":2:.*np\.add"):
        compiled.run_sync(floats(5, 4), floats(3, 4))


def test_dynamic_quantization_takes_its_range_from_all_rows():
    nodes = [
        node("MatMul", "x q", "h"),
        node("DynamicQuantizeLinear", "h", "codes scale zero"),
        node("MatMulInteger", "codes w zero", "sums"),
        node("Gather", "sums first", axis=1),
    ]
    x = np.rint(floats(2, 9, WIDTH) * np.arange(1, 10, dtype=np.float32)[:, None])
    weights = {"q": np.rint(Q * 20), "w": (W * 50).astype(np.int8), "first": np.int64(0)}
    model = model_of(nodes, {"x": x}, "y", weights, "dynamic")
    compiled = load(model)
    assert_same([compiled.run_sync(x)["y"]], onnxruntime_session(model).run(None, {"x": x}))
    assert product_rows(compiled) == [None]
    assert ops_named(compiled, "nn.matmul_integer")[0].results[0].type.shape[1] == 1


@pytest.mark.parametrize("form", ["float", "int8", "hybrid"])
def test_a_tflite_classifier_computes_one_row(form, tmp_path):
    graph, x = tflite.Model().graph(), floats(2, 64, WIDTH)
    fields, weights = {}, [W]
    if form != "float":
        weights = [(W * 100).astype(np.int8), (0.01, 0)]
    if form == "int8":
        fields, x = {"dtype": np.int8, "scheme": (0.05, 0)}, (x * 20).astype(np.int8)
    flat = graph.input(shape=x.shape, **fields)
    for _ in range(2):
        flat = graph.op("FULLY_CONNECTED", flat, graph.constant(*weights), -1, **fields)
    rows = graph.op("RESHAPE", flat, graph.constant(np.int32(x.shape)), **fields)
    bounds = [graph.constant(np.int32(bound)) for bound in ([0, 0, 0], [0, 1, 0], [1, 1, 1])]
    masks = {"begin_mask": 5, "end_mask": 5, "shrink_axis_mask": 2}
    model = graph.returns(graph.op("STRIDED_SLICE", rows, *bounds, **masks, **fields))
    tflite.compare(model, tmp_path, x, tolerance=1e-4)
    ops = unsplit(tflite.load(model, tmp_path)._module).functions["main"].ops
    assert [op.results[0].type.size for op in ops if "matmul" in op.name] == [2 * WIDTH] * 2


def test_a_function_takes_one_row_of_a_saved_program(tmp_path):
    mlrt.trace(lambda x: {"all": layer(x), "other": layer(x).sum()}, ROWS).save(tmp_path / "m.mlrt")
    model = mlrt.load(tmp_path / "m.mlrt")
    assert product_rows(checked(lambda x: model(x)["all"][:, -1])) == ONE_ROW_OF_LAYER


def branching_model():
    """A program that is called, not inlined, and whose second result needs all rows."""

    def model(x):
        y = mlrt.cond(x.sum() > 0, layer, lambda x: np.tanh(x @ W), x)
        return {"all": y @ Q, "mean": y.mean(1)}

    return mlrt.trace(model, ROWS)


@pytest.mark.parametrize("sign", [1, -1])
def test_rows_pass_into_calls_and_branches(sign):
    model, x = branching_model(), floats(2, 9, WIDTH) + sign
    compiled = checked(lambda x: model(x)["all"][:, -1], x)
    assert sorted(product_rows(compiled), key=str) == [1] * 6 + [None] * 2
    with pytest.raises(mlrt.KernelError, match=r"rows\.py.*index -1 is out of bounds"):
        compiled.run_sync(x[:, :0])
    assert product_rows(model).count(None) == 8


def test_other_calls_of_a_function_keep_all_rows():
    model = branching_model()
    compiled = checked(lambda x: (model(x)["all"][:, 0], model(x + 1)["mean"], model(-x)["all"]))
    assert product_rows(compiled).count(1) == 6


def test_a_recursive_function_is_narrowed_once():
    text = """
    func.func @stop(%x: T, %n: I) -> T {
      return %x
    }
    func.func @again(%x: T, %n: I) -> T {
      %one = np.const() {value = dense<1> : I}
      %fewer = np.subtract(%n, %one)
      %more = np.greater(%n, %one)
      %y = mlrt.cond(%more, %x, %fewer) {then = @again, else = @stop}
      %z = np.tanh(%y)
      return %z
    }
    func.func @main(%x: T, %n: I) -> tensor<4xf32> {
      %y = mlrt.call(%x, %n) {callee = @again}
      %r = np.getitem(%y) {key = "-1"}
      return %r
    }""".replace(" T", " tensor<?x4xf32>")
    check(text, floats(5, 4), np.int64(3), tolerance=1e-6)
    shapes = [op.results[0].type.shape for op in ops_named(program(text), "np.tanh")]
    assert shapes.count((1, 4)) == 1


def test_a_loop_body_computes_one_row():
    def function(x):
        def step(state):
            i, y = state
            return i + 1, y + layer(y)[:, -1, None] / 9

        return mlrt.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    assert product_rows(checked(function)) == ONE_ROW_OF_LAYER


def test_a_narrowed_program_has_the_same_gradient():
    model = mlrt.trace(lambda x: layer(x)[:, 0], ROWS)
    x = floats(2, 9, WIDTH)
    got = mlrt.grad(lambda x: model(x)["output_0"].sum())(x)
    assert_same([got], [mlrt.grad(lambda x: layer(x)[:, 0].sum())(x)], 1e-4)


def outcome(module, inputs):
    try:
        return list(map(np.asarray, interpret(module, "main", inputs)))
    except mlrt.KernelError:
        return None


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_random_programs_keep_their_results_and_errors(first_seed):
    changed = 0
    for seed in range(first_seed, first_seed + 30):
        source = RandomProgram(seed)
        try:
            original, narrowed = simplify(source.module()), simplify(source.module())
        except mlrt.ProgramError:
            continue
        before = narrowed.functions["main"]
        keep_needed_rows(narrowed)
        verify(narrowed)
        changed += narrowed.functions["main"] is not before
        for inputs in [source.inputs() for _ in range(4)]:
            got, want = outcome(narrowed, inputs), outcome(original, inputs)
            if want is not None:
                assert_same(got, want, 1e-9)
            else:  # An error of a reshape may be lost where there is nothing to compute.
                assert got is None or not all(x.size for x in (*inputs, *got)), seed
    assert changed > 10
