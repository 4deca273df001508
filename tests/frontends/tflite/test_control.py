"""Subgraphs, signatures, resources and random numbers."""

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.cases import random_floats, random_ints
from tests.frontends.tflite.model_builder import (
    RESOURCE,
    Model,
    assert_close,
    compare,
    interpreter,
    invoke,
    load,
)

F32, I32, I64 = np.float32, np.int32, np.int64


@pytest.mark.parametrize("flag", [False, True])
def test_branches_may_give_different_shapes(flag, tmp_path):
    model = Model()
    main, yes, no = (model.graph() for _ in range(3))
    yes.returns(yes.op("NEG", yes.input(F32, [2, 3])))
    no.returns(no.op("TILE", no.input(F32, [2, 3]), no.constant([2, 1])))
    inputs = main.input(bool, [1]), main.input(F32, [2, 3])
    main.returns(main.op("IF", *inputs, then_subgraph_index=1, else_subgraph_index=2))
    compare(model, tmp_path, np.array([flag]), random_floats(2, 3))


def counting_loop(change):
    """Applies `change` to a matrix, as many times as the first input says."""
    model = Model()
    main, condition, body = graphs = [model.graph() for _ in range(3)]
    inputs = [[graph.input(I32), graph.input(F32, [-1, 3])] for graph in graphs]
    condition.returns(condition.op("GREATER", inputs[1][0], condition.constant(0), dtype=bool))
    left = body.op("SUB", inputs[2][0], body.constant(1), dtype=I32)
    body.returns(left, change(body, inputs[2][1]))
    outputs = [main.tensor(I32), main.tensor()]
    main.add("WHILE", inputs[0], outputs, cond_subgraph_index=1, body_subgraph_index=2)
    return main.returns(*outputs)


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_loop_whose_tensor_grows(trips, rows, tmp_path):
    row, x = random_floats(1, 3), random_floats(rows, 3)
    model = counting_loop(lambda body, x: body.op("CONCATENATION", x, body.constant(row)))
    want = [np.array(0, I32), np.concatenate([x, *[row] * trips])]
    assert_close(load(model, tmp_path).run_sync(I32(trips), x), want)


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_with_weights(trips, tmp_path):
    model = counting_loop(
        lambda g, x: g.op("FULLY_CONNECTED", x, g.constant(random_floats(3, 3)), -1)
    )
    compare(model, tmp_path, np.array(trips, I32), random_floats(2, 3))


def test_a_loop_runs_natively_for_any_count(tmp_path, native_plans):
    weights, x = np.roll(np.eye(3, dtype=F32), 1, 0), random_floats(2, 3)
    model = counting_loop(lambda g, x: g.op("FULLY_CONNECTED", x, g.constant(weights), -1))
    program = load(model, tmp_path)
    for trips in (100, 32, 1000, 128):
        native_plans.clear()
        assert_close(program.run_sync(I32(trips), x), [np.array(0, I32), np.roll(x, trips, 1)])
        assert 1 <= len(native_plans) <= 2


def test_a_loop_that_never_ends_meets_its_deadline(tmp_path):
    model = counting_loop(lambda body, x: x)
    model.table.subgraphs[2].outputs = model.table.subgraphs[2].inputs
    with pytest.raises(mlrt.DeadlineError):
        load(model, tmp_path).with_options(timeout=0.02).run_sync(I32(1), random_floats(1, 3))


def test_a_composite_runs_its_decomposition(tmp_path):
    model = Model()
    main, inner = model.graph(), model.graph()
    inner.returns(inner.op("SIN", inner.input(F32, [4]), shape=[4]))
    options = {"decomposition_subgraph_index": 1, "composite_attributes": [0]}
    y = main.op("STABLEHLO_COMPOSITE", main.input(F32, [4]), shape=[4], name="sine", **options)
    compare(main.returns(y), tmp_path, random_floats(4))


def with_body(name):
    model = Model()
    main, body = model.graph(), model.graph()
    a, b = body.input(), body.input()
    body.returns(body.op(name, a, b) if name else b)
    return main


@pytest.mark.parametrize("body", ["", "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM"])
def test_scatter(body, tmp_path):
    graph = with_body(body)
    inputs = random_floats(5, 4, 3), I32([[0, 2], [3, 0], [9, 1], [3, 1]]), random_floats(4, 2, 3)
    y = graph.op(
        "STABLEHLO_SCATTER",
        *(graph.input(x.dtype, x.shape) for x in inputs),
        update_window_dims=[1, 2],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0, 1],
        index_vector_dim=1,
        update_computation_subgraph_index=1,
    )
    compare(graph.returns(y), tmp_path, *inputs)


@pytest.mark.parametrize(("body", "start"), [("ADD", 0), ("MUL", 1), ("MAXIMUM", -np.inf)])
@pytest.mark.parametrize("spacing", [1, 2])
def test_reduce_window(body, start, spacing, tmp_path):
    graph, x = with_body(body), random_floats(2, 7, 6)
    y = graph.op(
        "STABLEHLO_REDUCE_WINDOW",
        graph.input(F32, x.shape),
        graph.constant(F32(start)),
        window_dimensions=[1, 3, 2],
        window_strides=[1, 2, 1],
        base_dilations=[1, spacing, 1],
        window_dilations=[1, 1, spacing],
        padding=[0, 0, 1, 2, -1, 1],
        body_subgraph_index=1,
    )
    compare(graph.returns(y), tmp_path, x)


def test_signatures_are_functions_with_their_own_names(tmp_path):
    model = Model()
    for key, name in (("first", "SUB"), ("serve/second one", "DIV")):
        graph = model.graph()
        a, b = graph.input(F32, [-1]), graph.input(F32, [-1])
        graph.returns(y := graph.op(name, a, b), z := graph.op("NEG", a))
        model.add_signature(key, graph, {"right": b, "left": a}, {"minus": z, "result": y})
    program, reference, feeds = (
        load(model, tmp_path),
        interpreter(model.bytes()),
        {"left": random_floats(3), "right": random_floats(3)},
    )
    program.save(tmp_path / "saved.mlir")
    for key in ("first", "serve/second one"):
        want = reference.get_signature_runner(key)(**feeds)
        for loaded in (program, mlrt.load(tmp_path / "saved.mlir")):
            got = loaded[key].run_sync(feeds)
            assert list(got) == ["minus", "result"]
            assert_close(got, [want[name] for name in got])
    assert list(program.run_sync(t0=feeds["left"], t1=feeds["right"])) == ["t2", "t3"]


def test_a_variable_outlives_the_call(tmp_path):
    model = Model()
    main, start = model.graph(), model.graph()
    handles = [g.op("VAR_HANDLE", dtype=RESOURCE, shared_name="total") for g in (main, start)]
    start.add("ASSIGN_VARIABLE", [handles[1], start.constant(random_floats(3))], [])
    main.add("CALL_ONCE", [], [], init_subgraph_index=1)
    before = main.op("READ_VARIABLE", handles[0], shape=[3])
    main.add(
        "ASSIGN_VARIABLE", [handles[0], main.op("ADD", before, main.input(F32, [3]), shape=[3])], []
    )
    main.returns(before, main.op("READ_VARIABLE", handles[0], shape=[3]))
    program, reference = load(model, tmp_path), interpreter(model.bytes())
    for x in random_floats(3, 3):
        assert_close(program.run_sync(x), invoke(reference, [x]))


def test_a_hash_table_with_string_keys(tmp_path):
    model = Model()
    main, start = model.graph(), model.graph()
    kinds = {"table_id": 7, "key_dtype": 5, "value_dtype": 4}
    tables = [g.op("HASHTABLE", dtype=RESOURCE, shape=[1], **kinds) for g in (main, start)]
    entries = start.constant(["tea", "café", "ale"]), start.constant(I64([5, 6, 7]))
    start.add("HASHTABLE_IMPORT", [tables[1], *entries], [])
    main.add("CALL_ONCE", [], [], init_subgraph_index=1)
    query = main.input(object, [4]), main.constant(I64([-1]))
    values = main.op("HASHTABLE_FIND", tables[0], *query, dtype=I64)
    main.returns(values, main.op("HASHTABLE_SIZE", tables[0], dtype=I64))
    words = np.array(["café", "zinc", "ale", ""], object)
    got = load(model, tmp_path).run_sync(words)
    assert_close(got, invoke(interpreter(model.bytes()), [np.char.encode(words.astype(str))]))


def test_random_numbers_have_their_distributions_and_change(tmp_path):
    graph = Model().graph()
    sizes, probabilities = graph.constant([100, 200]), F32([[0.2, 0.5, 0.3]])
    samples = [graph.op(name, sizes) for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")]
    logits = graph.constant(np.log(probabilities) + 3)
    samples.append(graph.op("MULTINOMIAL", logits, graph.constant(20_000), dtype=I64))
    model = graph.returns(*samples)
    program, theirs = load(model, tmp_path), invoke(interpreter(model.bytes()), [])
    first, second = (program.run_sync().values() for _ in range(2))
    for ours, again, want in zip(first, second, theirs, strict=True):
        assert (ours.shape, ours.dtype) == (want.shape, want.dtype)
        assert (ours != again).any()
        np.testing.assert_allclose([ours.mean(), ours.std()], [want.mean(), want.std()], atol=0.07)


def test_shape_arithmetic_folds_away(tmp_path):
    graph, x = Model().graph(), random_floats(5, 4, 6)
    x_tensor = graph.input(F32, [-1, -1, 6])
    bounds = (graph.constant(value) for value in ([0], [2], [1]))
    leading = graph.op(
        "STRIDED_SLICE", graph.op("SHAPE", x_tensor, dtype=I32, out_type=2), *bounds, dtype=I32
    )
    sizes = graph.op("CONCATENATION", leading, graph.constant([2, 3]), dtype=I32)
    model = graph.returns(graph.op("RESHAPE", x_tensor, sizes))
    compare(model, tmp_path, x)
    assert "np.getitem" not in load(model, tmp_path).text()


def test_a_rank_that_inference_loses_is_taken_from_the_file(tmp_path):
    graph = Model().graph()
    squeezed = graph.op("SQUEEZE", graph.input(F32, [-1, 1, 3]), shape=[1, 3])
    model = graph.returns(graph.op("TRANSPOSE", squeezed, graph.constant([1, 0])))
    compare(model, tmp_path, random_floats(4, 1, 3))
    with pytest.raises(mlrt.KernelError, match="SQUEEZE"):
        load(model, tmp_path).run_sync(random_floats(1, 1, 3))


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("GATHER", [I32([1, -1])]),
        ("GATHER", [I32([4])]),
        ("GATHER_ND", [I32([[0, -1]])]),
        ("SLICE", [I32([3, 0]), I32([2, 1])]),
        ("SLICE", [I32([-1, 0]), I32([1, 1])]),
        ("FLOOR_DIV", [I32([1, 0, 1])]),
    ],
)
def test_what_litert_refuses_at_run_time_is_an_error(name, operands, tmp_path):
    graph, inputs = Model().graph(), [random_ints(1, 9, 4, 3), *operands]
    y = graph.op(name, *(graph.input(I32, x.shape) for x in inputs), dtype=I32)
    with pytest.raises(mlrt.KernelError, match=name):
        load(graph.returns(y), tmp_path).run_sync(*inputs)
