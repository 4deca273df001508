"""Activity analysis: every way for a result to depend on a source is differentiated, or raises."""

import attrs
import numpy as np
import pytest

import mlrt
from mlrt.autodiff.activity import ActivityAnalysis, DependencyGraph
from mlrt.ir import control
from mlrt.tracing.scope import current
from tests.autodiff import finite_differences, test_control_flow
from tests.helpers import program

X = np.array([0.3, -0.7, 1.2])
VECTOR = mlrt.TensorSpec((3,), "float64")
V = "tensor<3xf64>"
assert_allclose = np.testing.assert_allclose

MODES = {
    "reverse": lambda f, x: np.sum(mlrt.grad(f)(x)),
    "forward": lambda f, x: mlrt.jvp(f, (x,), (np.ones(3),))[1],
}
both_modes = pytest.mark.parametrize("derivative_sum", MODES.values(), ids=list(MODES))

SIGNALS = program(f"""
func.func @signal(%p: P) {{
  mlrt.promise_control(%p)
  return
}}
func.func @main(%x: {V}) -> {V} {{
  %p, %q, %f, %g = mlrt.allocate_control_futures() {{num = 2}}
  %a = mlrt.async(%p) {{callee = @signal}}
  %b = mlrt.async(%q) {{callee = @signal}}
  mlrt.await_control(%f)
  mlrt.await_all_control(%g)
  mlrt.await_handle(%a)
  mlrt.await_all_handle(%b)
  mlrt.close_queue() {{queue = "unused"}}
  %y = np.sin(%x)
  return %y
}}""")
QUEUED = program(f"""
func.func @main(%x: {V}) -> ({V}, {V}) {{
  mlrt.enqueue(%x) {{queue = "q"}}
  mlrt.enqueue(%x) {{queue = "q"}}
  %first = mlrt.dequeue() {{queue = "q"}} : {V}
  %blank = np.floor(%x)
  %second, %empty = mlrt.dequeue_or(%blank) {{queue = "q"}}
  return %first, %second
}}""")
STATE, BITS = mlrt.Variable(np.zeros(3)), mlrt.Variable(np.zeros(3, np.int64))


def controls_in(function, *examples):
    module = mlrt.trace(function, *examples)._module
    return {op.definition for item in module.functions.values() for op in item.ops}


def test_every_control_op_is_differentiated_or_refused():
    differentiable = [
        lambda x: SIGNALS(x)["output_0"],
        lambda x: mlrt.batch_function(np.sin, x),
        lambda x: mlrt.emit(x) or np.sin(x),
        lambda x: mlrt.cond(x[0] > 0, np.sin, np.cos, x) * STATE,
    ]
    refused = [
        lambda x: QUEUED(x)["output_0"],
        lambda x: QUEUED(x)["output_1"],
        lambda x: (STATE.assign(x), STATE.read())[1],
        lambda x: STATE.assign_add(x),
    ]
    covered = {
        control.CAST,
        control.AWAIT_ALL,
    }  # Every source is cast, and lowered loops await all.
    for function in differentiable:
        finite_differences.check(lambda x, f=function: (f(x),), X)
    for function in refused:
        for derivative_sum in MODES.values():
            with pytest.raises(mlrt.TraceError, match="do not flow through state"):
                derivative_sum(lambda x, f=function: f(x).sum(), X)
    for function in [*differentiable, *refused]:
        covered |= controls_in(function, X)
    for function in test_control_flow.FUNCTIONS:  # That module checks their derivatives.
        covered |= controls_in(function, test_control_flow.X, test_control_flow.W)
    assert {name for name, item in control.CONTROLS.items() if item not in covered} == set()


@pytest.mark.parametrize("results", [0, 1])
def test_an_unknown_control_op_is_named(results):
    new = attrs.evolve(control.CAST, name="mlrt.new", rule=lambda types, *_: types[:results])

    def function(x):
        scope = current()
        scope.emit(new, [x.value], {})
        DependencyGraph(ActivityAnalysis(scope.trace), scope.builder.ops)

    with pytest.raises(mlrt.TraceError, match=r"test_activity.py:\d+: mlrt.new has no gradient"):
        mlrt.trace(function, X)


@mlrt.kernel("test.fixed_point", results=[mlrt.TensorSpec((3,), "int64")])
def fixed_point(x):
    return np.int64(x * 2**40)


@both_modes
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: fixed_point(x) / 2**40, "test.fixed_point"),
        (lambda x: x.astype(str).astype(float), "np.astype"),
        (lambda x: (BITS.assign(x.view(np.int64)), BITS.read().view(float))[1], "np.view"),
    ],
)
def test_encoded_floats_are_refused(derivative_sum, function, name):
    with pytest.raises(mlrt.TraceError, match=rf"test_activity.py:\d+: {name} has no gradient"):
        derivative_sum(lambda x: function(x).sum(), X)
    assert_allclose(derivative_sum(lambda x: np.sum(x + function(mlrt.stop_gradient(x))), X), 3)


@both_modes
@pytest.mark.parametrize("route", ["straight", "stopped", "detour"])
def test_a_promise_from_outside(derivative_sum, route):
    @mlrt.function
    def outer(x):
        promise, future = mlrt.promise(VECTOR)
        answer = future if route == "straight" else mlrt.spawn(lambda: np.sin(future.result()))

        def inner(x):
            promise.set(mlrt.stop_gradient(x) if route == "stopped" else x * x)
            return np.sum(x + answer.result())

        return derivative_sum(inner, x)

    if route == "detour":
        with pytest.raises(mlrt.TraceError, match="sends a value out of the differentiated code"):
            outer(X)
    else:
        assert_allclose(outer(X), 3 + 2 * X.sum() * (route == "straight"))


def overwritten(x):
    y = np.zeros_like(x)
    y[...] = x
    return y


@pytest.mark.parametrize(
    "make_copy",
    [np.copy, np.transpose, np.ravel, np.real, np.squeeze, lambda x: x.astype(float), overwritten],
)
def test_a_tape_tells_an_array_from_its_copy(make_copy):
    @mlrt.function
    def taped(x):
        with mlrt.GradientTape() as tape:
            tape.watch(x)
            y = make_copy(x + 0)
            z = make_copy(y).copy()
            total = np.sum(y * y * z)
        return tape.gradient(total, [x, z])

    assert_allclose(taped(X), [3 * X * X, X * X])


def test_a_product_with_a_zero_has_second_derivatives():
    gradient = mlrt.grad(lambda x: np.multiply.reduceat(x, [0, 3]).sum())
    finite_differences.check(
        lambda x: (gradient(x),), np.array([0.0, 2, 3, 0, 0, 5]), compiled=False
    )


def test_an_output_of_unknown_rank_can_be_reshaped_and_differentiated():
    model = program("""func.func @main(%x: tensor<*xf64>) -> tensor<*xf64> {
      %y = np.sin(%x)
      return %y
    }""")

    def loss(x):
        return model(x)["output_0"].reshape(-1, 1).sum()

    unranked = mlrt.TensorSpec(None, "float64")
    assert_allclose(mlrt.trace(mlrt.grad(loss), unranked)(X)["output_0"], np.cos(X))
