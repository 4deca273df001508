"""Input shapes: dimension names that are shared by unequal sizes, scalars, and `shapes=`."""

import numpy as np
import onnx.parser
import pytest
import trio

import mlrt
from tests.frontends.onnx.builders import assert_matches_onnxruntime, load, onnxruntime_session
from tests.helpers import assert_same, floats


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')


def save_model(model, folder):
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


# Shape arithmetic that would be folded away if dimensions with one name were taken to be equal.
ARITHMETIC = parse_model("""(float[n, n] a, float[n, 2] b) => (int64[] d, bool[] same, float[] y) {
    sa = Shape(a)
    sb = Shape(b)
    zero = Constant <value_ints = [0, 0]> ()
    rows = Gather(sb, zero)
    d = Sub(sa, rows)
    same = Equal(sa, rows)
    flat = Constant <value_ints = [-1]> ()
    fa = Reshape(a, flat)
    fb = Reshape(b, flat)
    y = Concat <axis = 0> (fa, fb)
}""")
# As in a diffusion model, where one timestep serves the whole batch.
DENOISER = parse_model("""(float[batch, seq, 2] x, float[batch] step) => (float[batch, seq, 2] y) {
    axes = Constant <value_ints = [1, 2]> ()
    s = Unsqueeze(step, axes)
    y = Mul(x, s)
}""")
TIME_MAJOR = parse_model("(float[t, n] a, float[t, n] b) => (float[] y) { y = Add(a, b) }")


def test_nothing_is_folded_on_a_shared_name(tmp_path):
    sizes = [(3, 3, 3), (3, 4, 5), (1, 4, 4), (4, 4, 0)]
    feeds = [{"a": floats(i, j), "b": floats(k, 2)} for i, j, k in sizes]
    assert_matches_onnxruntime(ARITHMETIC, *feeds)
    load(ARITHMETIC).save(tmp_path / "m.mlrt")
    program = mlrt.load(tmp_path / "m.mlrt")
    for other in (program, mlrt.parse(program.text()), mlrt.function(lambda a, b: program(a, b))):
        for feed in feeds:
            assert_same(
                list(other(**feed).values()), onnxruntime_session(ARITHMETIC).run(None, feed)
            )


def test_sizes_that_an_operator_cannot_combine_are_its_error():
    with pytest.raises(mlrt.KernelError, match="Mul -> y"):
        load(DENOISER).run_sync(floats(3, 5, 2), floats(2))


async def test_calls_whose_sizes_agree_are_batched_and_the_rest_run_alone(tmp_path):
    load(DENOISER).batched(pad={"seq": 0}).save(tmp_path / "m.mlrt")
    program = mlrt.load(tmp_path / "m.mlrt")

    async def call(rows, length, steps):
        x, step = floats(rows, length, 2), floats(steps)
        assert_same([(await program.run(x, step))["y"]], [x * step[:, None, None]])

    async with trio.open_nursery() as nursery:
        for sizes in [(2, 5, 2), (3, 4, 1), (1, 3, 1), (1, 4, 3), (4, 4, 4)]:
            nursery.start_soon(call, *sizes)
    assert program.batch_statistics().requests == 3


def test_gradients_where_sizes_agree_and_where_they_do_not():
    program = load(
        parse_model("""(float[n] a, float[n] b) => (float y) {
        p = Mul(a, b)
        y = ReduceSum <keepdims = 0> (p)
    }""")
    )
    gradient, a = mlrt.grad(program, 1), floats(3)
    assert_same([gradient(a, floats(3)), gradient(a, floats(1))], [a, a.sum(keepdims=True)])


@pytest.mark.parametrize("shapes", [{"a": (50, 7)}, {"t": 50, "n": 7}])
def test_a_cost_takes_the_missing_sizes_from_their_labels(shapes):
    whole = mlrt.cost(load(TIME_MAJOR), shapes={"a": (50, 7), "b": (50, 7)})
    assert mlrt.cost(load(TIME_MAJOR), shapes=shapes).to_dict() == whole.to_dict()


@pytest.mark.parametrize("default", ["", "= {5.0}"])
def test_a_scalar_may_have_shape_1(default):
    program = load(
        parse_model(f"(float[2] x, float k {default}) => (float[] y) {{ y = Mul(x, k) }}")
    )
    x, traced = floats(2), mlrt.function(lambda x, k: program(x, k))
    for run, k in [(program, [2]), *((run, np.float32([2])) for run in (program, program, traced))]:
        assert_same([run(x, k)["y"]], [2 * x])
    for k in (floats(2), floats(1, 1), np.ones(1, np.float64)):
        with pytest.raises(mlrt.InputError, match="input 'k'"):
            program(x, k)


FIXED = parse_model("(float[1, 3] a, float[n, 3] b) => (float[] y) { y = Add(a, b) }")


@pytest.mark.parametrize("shape", [(4, 1, 3), [None, 1, "n"], None])
def test_shapes_replace_the_declared_ones(tmp_path, shape):
    mlrt.load(save_model(FIXED, tmp_path), shapes={"a": shape}).save(tmp_path / "m.mlrt")
    a, b = floats(4, 1, 3), floats(2, 3)
    assert_same([mlrt.load(tmp_path / "m.mlrt")(a, b)["y"]], [a + b])


def test_names_that_a_user_gives_are_equal_sizes(tmp_path):
    program = mlrt.load(save_model(FIXED, tmp_path), shapes={"a": ("n", 3), "b": ("n", 3)})
    with pytest.raises(mlrt.InputError, match='named "n", which is 1 elsewhere'):
        program(floats(1, 3), floats(2, 3))


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(1, 3)], mlrt.InputError, "shapes maps the names of inputs"),
        ({"c": (1, 3)}, mlrt.InputError, "unknown input 'c': it takes 'a', 'b'"),
        ({"a": (-1, 3)}, mlrt.InputError, "input 'a': a shape is a tuple"),
        ({"a": 3}, mlrt.InputError, "input 'a': a shape is a tuple"),
        ({"a": (10**7, 10**7)}, mlrt.InputError, "input 'a': .* too large"),
        ({"a": (1,) * 40}, mlrt.InputError, "input 'a': .* 40 dimensions"),
        ({"a": (1, 4)}, mlrt.ProgramError, "Add -> y.*cannot broadcast"),
    ],
)
def test_shapes_that_are_refused(tmp_path, shapes, error, message):
    with pytest.raises(error, match=message):
        mlrt.load(save_model(FIXED, tmp_path), shapes=shapes)


@pytest.mark.parametrize("name", ["m.mlrt", "m.mlir"])
def test_a_compiled_program_keeps_its_shapes(tmp_path, name):
    load(FIXED).save(tmp_path / name)
    with pytest.raises(mlrt.ProgramError, match="load the original model with `shapes`"):
        mlrt.load(tmp_path / name, shapes={"a": (2, 3)})
