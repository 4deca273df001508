"""`warm_up` makes the plans of later calls, and does nothing else."""

import weakref

import numpy as np
import pytest

import mlrt
from mlrt.runtime import engine
from tests.helpers import I64, assert_same, floats

W = floats(96, 96, seed=1) / 10
ROWS = mlrt.TensorSpec(("rows", 96), "float32")


@pytest.fixture(autouse=True)
def no_other_runtimes(monkeypatch):
    """`warm_up` plans for every open runtime, so hide those that other tests have left."""
    monkeypatch.setattr(engine, "_engines", weakref.WeakSet())


def layers(x):
    for _ in range(12):
        x = np.tanh(x @ W) + x
    return x


def both_sides_of_a_kernel(x):
    return layers(mlrt.kernel("test.double", results=[ROWS])(lambda x: x * 2)(layers(x)))


def both_branches(x):
    return mlrt.cond(x[0, 0] > 0, lambda: layers(x), lambda: layers(x * 2) + 1)


def size_from_the_data(x):
    return layers(x[x[:, 0] > -9])


def recurrence(x):
    trip = lambda state: (state[0] + 1, layers(state[1] + x[state[0]]) / 999)  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] < x.shape[0], trip, (0, x[0]))[1]


def conditional_loop(x):
    return layers(mlrt.while_loop(lambda x: x.max() > 1, lambda x: np.abs(x @ W) / 9, x))


@pytest.mark.parametrize(
    "function",
    [
        layers,
        both_sides_of_a_kernel,
        both_branches,
        size_from_the_data,
        recurrence,
        conditional_loop,
    ],
)
def test_no_smaller_size_is_planned_afterwards(function, templates, region_runs):
    program = mlrt.trace(function, ROWS)
    program.warm_up(shapes=[{"rows": 200}])
    assert templates and not region_runs
    templates.clear()
    for seed, rows in enumerate([200, 129, 128, 40, 17, 16, 3, 2]):
        x = floats(rows, 96, seed=seed)
        assert_same(list(program(x).values()), [function(x)], 1e-2)
    assert len(region_runs) >= 8 and not templates


@pytest.mark.parametrize("shapes", [(), {"length": 40}])
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_query_of_a_few_tokens_is_not_planned_afterwards(has_tokenizer, shapes, templates):
    ids = mlrt.TensorSpec((1, "length"), "int64")
    tokenize = mlrt.kernel("test.tokenize", results=[ids])(lambda count: np.arange(count)[None])

    def embed(ids):
        return layers(mlrt.nn.embedding(ids, W))

    if has_tokenizer:
        program = mlrt.trace(lambda count: embed(tokenize(count)), I64)
    else:
        program = mlrt.trace(embed, ids)
    program.warm_up(shapes)
    templates.clear()
    for count in (1, 2, 3, 4, 40):
        outputs = program(count if has_tokenizer else tokenize(count))
        assert_same(list(outputs.values()), [embed(tokenize(count))], 1e-2)
    assert not templates


def test_short_ids_are_planned_with_their_mask_and_beside_an_id_for_each_row(templates):
    def embed(ids, mask, user):
        return layers(mlrt.nn.embedding(ids, W) * mask[..., None] + mlrt.nn.embedding(user, W))

    specs = [mlrt.TensorSpec(("batch", "length"), dtype) for dtype in ("int64", "float32")]
    program = mlrt.trace(embed, *specs, mlrt.TensorSpec(("users",), "int64"))
    program.warm_up()
    templates.clear()
    program([[1, 2, 3]], [[1, 1, 0]], [7])
    assert not templates


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_pixels_and_sound_are_not_taken_for_token_ids(dtype, templates):
    spec = mlrt.TensorSpec((1, "width"), dtype)
    mlrt.trace(lambda x: layers(x.astype(np.float32)[..., None] * W[0]), spec).warm_up()
    assert len(templates) == 2  # Up to 16, and up to 128.


@pytest.mark.parametrize("shape", [("height", "width", 3), (1, "height", "width", 3)])
def test_an_image_from_a_kernel_is_planned_for_all_of_its_sizes(shape, templates):
    image = floats(*shape[:-3], 40, 50, 3)
    decode = mlrt.kernel("test.decode", results=[mlrt.TensorSpec(shape, "float32")])(lambda: image)
    program = mlrt.trace(lambda: layers(decode() @ W[:3]))
    program.warm_up()
    templates.clear()
    program()
    assert not templates


def test_no_kernel_runs_and_no_variable_changes(templates):
    calls, total = [], mlrt.Variable(floats(96))
    log = mlrt.kernel("test.log", results=[ROWS])(lambda x: calls.append(x) or x)

    def step(x):
        total.assign(total + layers(log(x)).sum(0))
        return total.read()

    mlrt.trace(step, ROWS).warm_up({"rows": 50})
    assert templates and not calls and np.array_equal(total.read(), floats(96))


@pytest.mark.parametrize("shape", [(30, 96), (None, 96), (None, None, 96)])
def test_sizes_that_are_not_given_are_assumed(shape, templates):
    program = mlrt.trace(layers, mlrt.TensorSpec(shape, "float32"))
    program.warm_up()
    templates.clear()
    x = floats(*{(None, 96): (1, 96), (None, None, 96): (1, 77, 96)}.get(shape, shape))
    assert_same(list(program(x).values()), [layers(x)], 1e-3)
    assert not templates


def test_inputs_say_what_shapes_cannot(templates):
    program = mlrt.trace(lambda x, n: layers(np.tile(x, (n, 1))), floats(1, 96), I64)
    program.warm_up(inputs={"x": floats(1, 96), "n": 3000})
    templates.clear()
    assert program(floats(1, 96), 2500)["output_0"].shape == (2500, 96) and not templates


async def test_plans_are_made_for_the_runtimes_that_are_open(templates):
    program = mlrt.trace(layers, ROWS)
    async with mlrt.open_runtime(3) as runtime:
        program.warm_up({"x": (50, 96)})
        templates.clear()
        await runtime.run(program, floats(40, 96))
        await runtime.start(program, floats(30, 96))["output_0"]
    assert not templates


def test_a_function_is_traced_too(templates):
    function = mlrt.function(layers)
    function.warm_up(shapes=[{"x": (50, 96)}])
    count = len(templates)
    assert_same([function(floats(50, 96))], [layers(floats(50, 96))], 1e-3)
    assert count == len(templates) == 1


def test_a_function_with_a_signature_is_prepared_for_smaller_sizes(templates):
    function = mlrt.function(layers, signatures=[(ROWS,)])
    function.warm_up({"rows": 100})
    templates.clear()
    assert_same([function(floats(9, 96))], [layers(floats(9, 96))], 1e-3)
    assert not templates


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [{"columns": 3}]}, "columns"),
        ({"shapes": [{"x": (3, 95)}]}, "95"),
        ({"shapes": [{"rows": -1}]}, "rows"),
        ({"shapes": [{"rows": "many"}]}, "rows"),
        ({"shapes": [(3, 96)]}, "shapes must be a list with a dict for each call"),
        ({"shapes": 3}, "shapes must be"),
        ({"shapes": "rows"}, "shapes must be"),
        ({"inputs": floats(3, 96)}, "inputs must be"),
        ({"inputs": {"x": np.zeros((3, 96))}}, "float64"),
        ({"workers": 0}, "workers"),
        ({"workers": [1]}, "workers"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(mlrt.InputError, match=message):
        mlrt.trace(layers, ROWS).warm_up(**options)


def test_a_size_that_the_program_cannot_take_fails_only_if_it_was_given():
    program = mlrt.trace(lambda x: layers(x.reshape(50, -1, 96)), ROWS)
    program.warm_up({"rows": 200})
    with pytest.raises(mlrt.InputError, match="reshape"):
        program.warm_up({"rows": 201})
