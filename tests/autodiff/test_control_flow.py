"""Both modes through functions, branches, loops, lists and streams."""

import numpy as np
import pytest

import mlrt
from mlrt.plan.buffer_reuse import owned_parameters
from tests.autodiff import finite_differences
from tests.helpers import floats, program

X, W = floats(3, 2, dtype=np.float64), floats(2, 2, seed=1, dtype=np.float64)
ROW = mlrt.TensorSpec((2,), "float64")
T = "tensor<?x2xf64>"


def branches(x, w):
    def taken(sign):
        return mlrt.cond(sign * x[0, 0] > 0, lambda a: np.sin(a @ w), lambda a: a * a, x)

    return taken(1) * taken(-1)


def cases(x, w):
    choices = [lambda: np.exp(x), lambda: x @ w * x, lambda: np.ones_like(x)]
    return sum(mlrt.case((x[0, 0] > 9) + index, choices) for index in range(3))


def recurrence(x, w):
    """The two states swap, so each becomes active and needed only after a trip."""

    def step(state):
        index, a, b = state
        return index + 1, b, np.tanh(a @ w + x[index])

    zero = np.zeros(2, like=x)
    return mlrt.while_loop(lambda state: state[0] < x.shape[0], step, (0, zero, zero))[1]


def no_trips(x, w):
    return mlrt.while_loop(lambda a: a.sum() > 99, lambda a: a @ w, x * x)


def growing(x, w):
    return mlrt.while_loop(lambda a: a.shape[0] < 7, lambda a: np.concatenate([a, a @ w]), x)


def writing(x, w):
    def step(state):
        index, rows = state
        rows = rows.copy()
        rows[index] = np.sin(rows[index - 1]) @ w
        return index + 1, rows

    return mlrt.while_loop(lambda state: state[0] < 3, step, (1, x))[1]


def collecting(x, w):
    def step(state):
        index, items = state
        items.append(np.cos(items[-1] @ w) * x[index])
        return index + 1, items

    start = mlrt.TensorList([x[0]])
    items = mlrt.while_loop(lambda state: state[0] < 3, step, (0, start))[1]
    items[1] = items[2] * w[0]
    return mlrt.map(lambda item: item * item, items)


def nested(x, w):
    def row(r):
        return mlrt.cond(r[0] > 0.2, lambda: recurrence(x * r, w), lambda: np.sin(r))

    return mlrt.map(row, x)


def falling_back(x, w):
    def attempt(row):
        return mlrt.try_call(lambda: np.sin(x[(x[0, 0] > 9) + row]), lambda: np.cos(x[0]) @ w)

    return attempt(1) * attempt(7)


def spawning(x, w):
    first = mlrt.spawn(lambda: np.sin(x @ w))
    second = mlrt.spawn(lambda: first.result() ** 2)
    return mlrt.map(lambda r: r * first.result()[0], second.result())


def awaited_early(x, w):
    promise, future = mlrt.promise(ROW)
    user = mlrt.spawn(lambda: np.sin(future.result() * x))
    mlrt.cond(x[0, 0] > 0, lambda: promise.set(w[0] * x[1]), lambda: promise.set(np.zeros(2)))
    return user.result() * mlrt.cond(x[0, 0] > 9, future.result, lambda: w[1])


def taking_turns(x, w):
    (ask, asked), (answer, answered), (thank, thanked) = (mlrt.promise(ROW) for _ in range(3))

    def other():
        answer.set(reply := np.sin(asked.result() @ w))
        return thanked.result() * reply

    last = mlrt.spawn(other)
    ask.set(x[0] * x[1])
    thank.set(np.exp(answered.result()) * x[2])
    return last.result()


CARRIED = program(f"""
func.func @row(%before: F, %after: P, %i: I, %x: {T}) -> tensor<2xf64> {{
  %row = np.take(%x, %i) {{axis = 0}}
  %old = mlrt.await(%before) : tensor<2xf64>
  %mixed = np.multiply(%old, %row)
  %new = np.sin(%mixed)
  mlrt.promise(%after, %new)
  return %mixed
}}
func.func @main(%x: {T}, %start: tensor<2xf64>) -> (tensor<2xf64>, {T}) {{
  %n = mlrt.dims(%x) {{sizes = ["d0"], scalar = true}}
  %last, %rows = mlrt.map_fn(%n, %start, %x) {{body = @row, carried = 1}}
  %all = mlrt.list_stack(%rows)
  return %last, %all
}}""")
PIPELINED = program(f"""
func.func @step(%again: P, %count: F, %counted: P, %before: F, %after: P, %w: {T}) {{
  %i = mlrt.await(%count) : I
  %one = np.const() {{value = dense<1> : I}}
  %next = np.subtract(%i, %one)
  mlrt.promise(%counted, %next)
  %more = np.greater(%i, %one)
  mlrt.promise(%again, %more)
  %x = mlrt.await(%before) : {T}
  %y = np.matmul(%x, %w)
  %p, %f = mlrt.allocate_futures() {{num = 1}}
  mlrt.promise_future(%after, %f)
  mlrt.promise(%p, %y)
  return
}}
func.func @main(%x: {T}, %w: {T}) -> {T} {{
  %yes = np.const() {{value = dense<true> : tensor<i1>}}
  %three = np.const() {{value = dense<3> : I}}
  %count, %f = mlrt.async_while(%yes, %three, %x, %w) {{body = @step, invariants = 1}}
  %y = mlrt.await(%f) : {T}
  return %y
}}""")


def carried(x, w):
    last, rows = CARRIED(x, w[0]).values()
    return last * rows


def pipelined(x, w):
    return PIPELINED(x, w)["output_0"]


FUNCTIONS = [
    *(branches, cases, recurrence, no_trips, growing, writing, collecting, nested, falling_back),
    *(spawning, awaited_early, taking_turns, carried, pipelined),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_both_modes_match_finite_differences(function):
    specs = (mlrt.TensorSpec(("n", 2), "float64"), W)
    finite_differences.check(lambda x, w: (function(x, w),), X, W, specs=specs)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_second_derivatives(function):
    gradient = mlrt.grad(lambda x, w: np.sum(function(x, w) ** 2), (0, 1))
    finite_differences.check(gradient, X, W, compiled=False, tolerance=1e-4)


def test_a_gradient_of_a_tangent():
    def tangent(x, w):
        return (mlrt.jvp(nested, (x, w), (x, w))[1],)

    finite_differences.check(tangent, X, W, compiled=False, tolerance=1e-4)


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_a_gradient_is_an_ordinary_program(tmp_path, suffix):
    gradient = mlrt.grad(lambda x, w: nested(x, w).sum() + spawning(x, w).sum())
    gradient.program(X, W).save(path := tmp_path / f"gradient{suffix}")
    loaded = mlrt.load(path)
    with mlrt.profile() as profile:
        result = loaded(X, W)["output_0"]
    np.testing.assert_array_equal(result, gradient(X, W))
    assert "mlrt.list_get" in str(profile.to_dict())
    assert mlrt.cost(loaded, inputs={"x": X, "w": W}).predicted_s > 0


def test_effects_happen_once_and_their_results_become_residuals():
    draws = iter([2.0, 3.0, 5.0, 7.0])

    @mlrt.kernel("test.draw", results=[mlrt.TensorSpec((), "float64")], resource="draws")
    def draw():
        return next(draws)

    def product(x):
        def step(state):
            return state[0] + 1, mlrt.cond(state[0] >= 0, lambda: state[1] * draw(), lambda: x)

        return mlrt.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    assert mlrt.value_and_grad(product)(np.float64(1)) == (30, 30)
    assert list(draws) == [7.0]


def test_a_map_of_no_rows():
    spec = mlrt.TensorSpec(("n", 2), "float64")
    gradient = mlrt.grad(lambda x, w: mlrt.map(lambda r: r @ w, x).sum(), (0, 1)).program(spec, W)
    by_x, by_w = gradient(X[:0], W).values()
    assert by_x.shape == (0, 2)
    np.testing.assert_array_equal(by_w, np.zeros((2, 2)))


def test_a_loop_adds_to_the_gradient_of_its_rows_in_place():
    gradient = mlrt.grad(lambda x, w: recurrence(x, w).sum()).program(floats(5000, 2), floats(2, 2))
    functions = list(gradient._module.functions.values())
    owned = owned_parameters(functions, ["main"])
    shapes = [f.params[index].type.shape for f in functions for index in owned.get(f.name, ())]
    assert (5000, 2) in shapes


def test_recursion_is_refused():
    recursive = program("""
    func.func @same(%x: tensor<f64>) -> tensor<f64> { return %x }
    func.func @main(%x: tensor<f64>) -> tensor<f64> {
      %done = np.isnan(%x)
      %y = mlrt.cond(%done, %x) {then = @main, else = @same}
      return %y
    }""")
    with pytest.raises(mlrt.TraceError, match="calls itself"):
        mlrt.grad(recursive)(np.float64(1))
