"""The public API: `grad`, `vjp`, `jvp`, `stop_gradient`, `GradientTape` and custom gradients."""

import re

import numpy as np
import pytest

import mlrt
from tests.helpers import floats, op_names, program

X = np.array([1.0, 2.0, 3.0])
VECTOR = mlrt.TensorSpec((None,), "float64")
assert_allclose = np.testing.assert_allclose


def test_gradients_nest_like_their_arguments_and_keep_their_dtypes():
    def loss(params, x, scale):
        return np.sum(x @ params["w"] + params["b"][0]) * scale

    params = {"w": floats(3, 2), "b": [np.ones(2, np.float16), None], "unused": floats(4)}
    value, (by_params, by_scale) = mlrt.value_and_grad(loss, (0, "scale"))(params, X, scale=2.0)
    assert_allclose(value, loss(params, X, 2.0))
    assert_allclose(by_params["w"], np.float32(2 * np.outer(X, [1, 1])), strict=True)
    assert_allclose(by_params["b"][0], np.float16([2, 2]), strict=True)
    assert_allclose(by_params["unused"], np.zeros(4, np.float32), strict=True)
    assert by_params["b"][1] is None and by_scale == pytest.approx(value / 2)


def test_aux_and_higher_orders():
    gradient, aux = mlrt.grad(lambda x: (np.sum(x**2), {"top": x.argmax()}), has_aux=True)(X)
    assert (gradient.tolist(), aux) == ([2, 4, 6], {"top": 2})
    third = mlrt.grad(mlrt.grad(mlrt.grad(lambda x: np.sin(2 * x))))
    assert third(0.5) == pytest.approx(-8 * np.cos(1))
    assert_allclose(mlrt.jvp(mlrt.grad(lambda x: np.sum(x**3)), (X,), (np.ones(3),))[1], 6 * X)


def test_an_argument_is_told_from_the_same_array_in_a_closure():
    assert_allclose(mlrt.function(lambda x: mlrt.grad(lambda y: np.sum(x * y))(x))(X), X)
    # The inner derivative is 1, whatever x is.
    assert mlrt.grad(lambda x: x * mlrt.grad(lambda y: x + y)(1.0))(5.0) == 1


def test_a_gradient_fuses_and_keeps_its_functions_signatures():
    function = mlrt.function(lambda x: np.mean(np.tanh(x) ** 2), signatures=[(VECTOR,)])
    gradient = mlrt.grad(function)
    for size in (2, 5):
        x = np.tanh(argument := np.arange(size) / 3)
        assert_allclose(gradient(argument), 2 * x * (1 - x * x) / size)
    assert gradient.cached_traces == 1
    assert "np.broadcast_to" not in op_names(gradient.program())
    assert any(op.group for op in gradient.program()._module.functions["main"].ops)


def test_a_changed_closure_is_traced_again():
    scale = [2.0]
    gradient = mlrt.grad(lambda x: np.sum(x * scale[0]))
    assert_allclose(gradient(X), 2)
    scale[0] = 3.0
    assert_allclose(gradient(X), 3)


def test_stop_gradient_survives_compiling(tmp_path):
    mlrt.trace(lambda x: np.sum(x * mlrt.stop_gradient({"a": x})["a"]), X).save(tmp_path / "f.mlrt")
    assert_allclose(mlrt.grad(mlrt.load(tmp_path / "f.mlrt"), "x")(X), X)
    assert mlrt.stop_gradient(X) is X


def test_ties_are_shared():
    assert_allclose(mlrt.grad(lambda x: np.sum(np.maximum(x, 0) + np.minimum(x, 0)))(X - 2), 1)
    assert_allclose(mlrt.grad(np.max)(np.array([1.0, 3, 3])), [0, 0.5, 0.5])


def test_vjp_outside_a_trace_runs_its_function_once():
    calls = []

    @mlrt.kernel("test.count", results=[mlrt.TensorSpec((), "float64")])
    def count():
        calls.append(None)
        return 2.0

    def function(x, y):
        return {"z": mlrt.map(lambda r: r * r * count(), x) * y, "n": x.argmax()}, "aux"

    result, pullback, aux = mlrt.vjp(function, X, 3.0, has_aux=True)
    assert_allclose(result["z"], 6 * X * X)
    for weight in (1.0, 2.0):
        by_x, by_y = pullback({"z": np.full(3, weight), "n": None})
        assert_allclose(by_x, 12 * X * weight)
        assert_allclose(by_y, 28 * weight)
    assert (len(calls), aux) == (3, "aux")
    with pytest.raises(mlrt.InputError, match="gradient.z"):
        pullback({"z": np.ones(4), "n": None})


def test_jvp_gives_none_for_integers_and_zeros_for_constants():
    _, tangents = mlrt.jvp(lambda x, y: (x * y, x.argmax(), np.floor(x)), (X, X), (X, None))
    assert (tangents[0].tolist(), tangents[1], tangents[2].tolist()) == ([1, 4, 9], None, [0] * 3)


def test_variables_are_followed_into_loops_and_branches():
    v = mlrt.Variable(2.0)

    def power(weights, x):
        def step(state):
            return state[0] + 1, mlrt.cond(state[0] != 1, lambda: state[1] * v, lambda: state[1])

        return mlrt.while_loop(lambda state: state[0] < 4, step, (0, x))[1].sum()

    assert_allclose(mlrt.grad(power)({"v": v}, X)["v"], 6 * 3 * 2**2)
    assert_allclose(mlrt.jvp(power, (v, X), (1.0, None))[1], 6 * 3 * 2**2)


def test_a_tape_trains_a_variable():
    v, frozen = mlrt.Variable(np.zeros(3), name="v"), mlrt.Variable(np.ones(3))

    @mlrt.function
    def step(x):
        with mlrt.GradientTape() as tape:
            loss = np.sum((v - x * mlrt.stop_gradient(frozen)) ** 2)
        assert [variable.name for variable in tape.watched_variables()] == ["v", ""]
        by_v, by_frozen, by_x = tape.gradient(loss, [v, frozen, x])
        assert by_frozen is None and by_x is None
        v.assign_sub(0.25 * by_v)

    step(X), step(X)
    assert_allclose(v.read(), 0.75 * X)


def test_persistent_tapes_output_gradients_and_unconnected_sources():
    v = mlrt.Variable(np.ones(3))

    @mlrt.function
    def gradients(x, other):
        alias = x.copy()
        with mlrt.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch({"x": x, "other": other})
            y = x * alias * v
            z = mlrt.map(np.square, y)
        late = z * x
        assert tape.gradient(late, x) is None and tape.gradient(z, [other, v]) == [None, None]
        return (
            tape.gradient(z, (x, y)),
            tape.gradient([y, z], x, output_gradients=[np.array([1, 0, 2]), None]),
            tape.gradient(z, [other, v], unconnected_gradients="zero"),
        )

    (by_x, by_y), weighed, zeros = gradients(X, floats(2))
    assert_allclose(by_x, 2 * X**3)
    assert_allclose(by_y, 2 * X**2)
    assert_allclose(weighed, X * [1, 0, 2] + 2 * X**3)
    assert [(z.shape, z.any()) for z in zeros] == [((2,), False), ((3,), False)]


def test_tapes_nest_and_watch_constants_inside_branches():
    @mlrt.function
    def derivatives(x):
        def inside():
            with mlrt.GradientTape() as outer:
                outer.watch(two)
                with mlrt.GradientTape() as inner:
                    inner.watch(two)
                    y = mlrt.cond(x > 0, lambda: two**3 * x, lambda: x)
                first = inner.gradient(y, two)
            return first, outer.gradient(first, two)

        two = np.asarray(2.0, like=x)
        return *mlrt.cond(x > 0, inside, lambda: (x, x)), two

    assert derivatives(np.float64(5)) == (60, 60, 2)


def test_custom_gradients_work_in_both_modes_and_twice():
    def gradient(g, results, x, scale):
        return (g[0] * results[1] - g[1] * results[0]) * scale, None

    @mlrt.kernel("test.turn", results=[VECTOR, VECTOR], gradient=gradient)
    def turn(x, scale):
        return np.sin(x * scale), np.cos(x * scale)

    first = mlrt.grad(lambda x: turn(x, 2)[0].sum())
    assert_allclose(first(X), 2 * np.cos(2 * X))
    assert_allclose(mlrt.grad(lambda x: first(x).sum())(X), -4 * np.sin(2 * X))
    assert_allclose(mlrt.jvp(lambda x: turn(x, 2)[1], (X,), (X,))[1], -2 * X * np.sin(2 * X))


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (None, r"test_api.py:\d+: test.opaque has no gradient: none is defined; give it one"),
        (lambda g, y, x: (g, g), "must give one for each of 1 operands, not 2"),
        (lambda g, y, x: g.sum(), "gives a tensor<f64> for operand 0"),
    ],
)
def test_a_kernel_without_a_fitting_gradient_is_named(gradient, message):
    opaque = mlrt.kernel("test.opaque", results=[VECTOR], gradient=gradient)(np.sin)
    with pytest.raises(mlrt.Error, match=message):
        mlrt.grad(lambda x: mlrt.cond(x[0] > 0, opaque, np.cos, x).sum())(X)
    with pytest.raises(mlrt.Error, match=message):
        mlrt.jvp(opaque, (X,), (X,))
    # The kernel needs no gradient where the target does not depend on a source through it.
    by_x, _ = mlrt.grad(lambda x, y: ((x * opaque(y)).sum(), opaque(x)), has_aux=True)(X, X)
    assert_allclose(by_x, np.sin(X))


def test_a_custom_gradient_is_never_broadcast():
    short = mlrt.kernel("test.short", results=[VECTOR], gradient=lambda g, y, x: g[:1])(np.sin)
    with pytest.raises(mlrt.KernelError, match="one dtype, shape and length"):
        mlrt.grad(lambda x: (short(x) + x).sum())(X)


QUANTIZE = program("""func.func @main(%x: tensor<3xf32>) -> tensor<3xi8> {
  %scale = np.const() {value = dense<0.1> : tensor<f32>}
  %zero = np.const() {value = dense<0> : tensor<i8>}
  %q = nn.quantize(%x, %scale, %zero)
  return %q
}""")


def quantized(x):
    return QUANTIZE(x)["output_0"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: quantized(x).sum() * 0.1,
        lambda x: mlrt.cond(x[0] > 0, quantized, quantized, x).sum() * 0.1,
        lambda x: mlrt.map(lambda q: q * 0.1, quantized(x)).sum(),
        lambda x: mlrt.spawn(quantized, x).result().sum() * 0.1,
    ],
)
def test_quantizing_is_not_taken_for_a_constant(function):
    with pytest.raises(mlrt.TraceError, match="<text>:4.*nn.quantize has no gradient"):
        mlrt.grad(function)(floats(3))
    with pytest.raises(mlrt.TraceError, match="nn.quantize has no gradient"):
        mlrt.jvp(function, (floats(3),), (floats(3),))
    assert_allclose(mlrt.grad(lambda x: x.sum() + function(mlrt.stop_gradient(x)))(floats(3)), 1)


STATE = mlrt.Variable(np.zeros(3), name="state")


def through_state(x):
    def step(state):
        total = state[1] + STATE.sum()
        STATE.assign(x)
        return state[0] + 1, total

    return mlrt.while_loop(lambda state: state[0] < 2, step, (0, np.float64(0)))[1]


def uses_a_tape_twice(x):
    with mlrt.GradientTape() as tape:
        tape.watch(x)
    return tape.gradient(x, x), tape.gradient(x, x)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: mlrt.grad(np.sin)(X), "one real float, but the function returns a tensor<3xf64>"),
        (lambda: mlrt.grad(lambda x: (x[0], x))(X), "pass has_aux=True"),
        (lambda: mlrt.grad(np.sum, has_aux=True)(X), "must return a pair"),
        (lambda: mlrt.grad(lambda p: p["n"] * 1.0)({"n": 3}), "argument 0.n is a tensor<i64>"),
        (lambda: mlrt.grad(lambda x: x, 1)(1.0), "argnums has 1, but"),
        (lambda: mlrt.grad(np.sum, 1.5), "argnums is a position"),
        (lambda: mlrt.grad(3), "only a function"),
        (lambda: mlrt.jvp(np.sin, X, X), "takes a tuple"),
        (lambda: mlrt.jvp(np.sin, (X,), (X[:2],)), "must be like it"),
        (lambda: mlrt.grad(through_state)(X), 'variable "state" has been written to'),
        (lambda: mlrt.jvp(through_state, (X,), (X,)), 'variable "state" has been written to'),
        (lambda: mlrt.grad(lambda x: STATE.assign_add(x).sum())(X), "do not flow through state"),
        (lambda: mlrt.grad(lambda x: x.view("i8").view("f8").sum())(X), "np.view has no gradient"),
        (lambda: mlrt.function(uses_a_tape_twice)(X), "persistent=True"),
        (lambda: mlrt.function(lambda: mlrt.GradientTape().watch(X))(), "not a ndarray"),
        (mlrt.GradientTape, "belongs in traced code"),
    ],
)
def test_mistakes_are_explained(run, message):
    with pytest.raises(mlrt.Error, match=re.escape(message)):
        run()


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (mlrt.nn.elu, [1000, 0], [1, 1]),
        (mlrt.nn.softplus, [0, 1000, -1000], [0.5, 1, 0]),
        (mlrt.nn.sigmoid, [1000, -1000], [0, 0]),
        (mlrt.nn.logsumexp, [1000, 1000, -np.inf], [0.5, 0.5, 0]),
        (lambda x: mlrt.nn.normalize(x, epsilon=0.5), [0, 0], [2, 2]),
    ],
)
def test_activations_have_gradients_at_their_edges(function, x, want):
    assert_allclose(mlrt.grad(lambda x: np.sum(function(x)))(np.float32(x)), want)
