"""`mlrt.cost`, on an ideal machine whose only costs are those of the kernels."""

import numpy as np
import pytest
from pytest import approx

import mlrt
from mlrt.costmodel import loop_sampling
from mlrt.costmodel.abstract_control import RULES
from mlrt.costmodel.step_features import PlanModel
from mlrt.ir import control
from tests import random_programs
from tests.helpers import floats, program
from tests.profiler.programs import FORK, MS, PROMISES, register

pytestmark = pytest.mark.usefixtures("ideal")
MATRIX = mlrt.TensorSpec(("rows", 256), "float32")


def cost_summary(compiled, **options):
    return mlrt.cost(compiled, **options).to_dict()


def predicted_ms(compiled, **options):
    return approx(mlrt.cost(compiled, **options).predicted_s * 1e3, rel=1e-3, abs=1e-2)


def assumptions(compiled, **options):
    return [assumption["what"] for assumption in cost_summary(compiled, **options)["assumptions"]]


def test_every_control_op_has_an_abstract_rule():
    assert set(control.CONTROLS.values()) == set(RULES)


def test_work_path_and_parallelism_and_nothing_runs():
    threads = register()
    summary = cost_summary(program(FORK), workers=2)
    assert threads == []
    figures = [summary[key] for key in ("work_s", "waiting_s", "critical_path_s", "parallelism")]
    assert figures == approx([0.040, 0.020, 0.030, 2], rel=1e-3)
    assert [(k["name"], k["location"]) for k in summary["kernels"][:3]] == [
        ("app.slow", "fork.py:3"),
        ("app.remote", "fork.py:5"),
        ("app.quick", "fork.py:4"),
    ]
    assert sorted(round(s["compute_s"] * 1e3) for s in summary["streams"]) == [0, 10, 30]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"workers": 1}, 40),  # Waiting needs no worker.
        ({"workers": 2}, 30),
        ({"workers": 64}, 30),
        ({"workers": 2, "times": {"app.slow": "0.5x"}}, 20),
        ({"workers": 2, "times": {"app.quick": "0.1x"}}, 30),  # It is not on the critical path.
        ({"workers": 2, "times": {"app.remote": "1.5s"}}, 1500),
        ({"workers": 2, "times": {"fork.py:5": 0.25}}, 250),
        ({"workers": 1, "times": {"app.*": "2x"}}, 80),
    ],
)
def test_what_if(options, expected):
    register()
    summary = cost_summary(program(FORK), **options)
    assert summary["predicted_s"] * 1e3 == approx(expected, rel=1e-3)
    assert sum(summary["split"].values()) == approx(summary["predicted_s"], rel=1e-6)


def test_promises_order_streams():
    register()
    summary = cost_summary(program(PROMISES))
    assert list(summary["split"].values()) == approx([0.010, 0.020, 0, 0], abs=1e-6)


def test_kernels_that_share_a_resource_take_turns():
    for resource, expected in ((None, 10), ("lock", 20)):
        spec = [mlrt.TensorSpec((), "int64")]
        one = mlrt.kernel("app.one", results=spec, cost=10 * MS, resource=resource)(lambda x: x)
        both = mlrt.trace(lambda x, one=one: (one(x), one(x + 1)), np.int64(0))
        assert predicted_ms(both, workers=2) == expected


def test_costs_and_memory_follow_symbolic_shapes():
    weights = floats(256, 512)
    compiled = mlrt.trace(lambda x: np.sort(x @ weights)[:, :1].copy(), MATRIX)
    for shapes in ({"x": (100, 256)}, {"rows": 100}):
        summary = cost_summary(compiled, shapes=shapes)
        (matmul,) = (k for k in summary["kernels"] if k["name"] == "np.matmul")
        assert matmul["flops"] == 2 * 100 * 256 * 512
        assert (
            summary["peak_bytes"] == 2 * 100 * 512 * 4
        )  # The matmul's result, and its sorted copy.
        assert summary["constant_bytes"] >= weights.nbytes
    huge = cost_summary(compiled, shapes={"rows": 10**9})  # Far more than would fit in memory.
    assert huge["peak_bytes"] == 2 * 10**9 * 512 * 4
    assert cost_summary(compiled)["assumed_inputs"] == ["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"y": (1,)}}, "unknown input 'y'.*takes 'x', with dimensions 'rows'"),
        ({"shapes": {"x": (3, 4)}}, "shape of input 'x': expected"),
        ({"shapes": {"x": (-1, 256)}}, "whole sizes"),
        ({"shapes": {"rows": (1, 2)}}, "takes one size"),
        ({"shapes": {"rows": 2, "x": (3, 256)}}, "is 2 elsewhere"),
        ({"times": {"np.tahn": "2x"}}, "did you mean 'np.tanh'"),
        ({"times": {"np.tanh": "fast"}}, "a duration such as 5ms"),
        ({"times": {"np.tanh": True}}, "a duration such as 5ms"),
        ({"shapes": {"x": floats(3, 256)}}, "is an array: give its `.shape`"),
        ({"trips": {"*": 3}}, "there is no loop"),
        ({"shapes": [(3, 256)]}, "shapes must be a dict"),
        ({"inputs": floats(3, 256)}, "inputs must be a dict"),
        ({"trips": 3}, "trips must be a dict"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(mlrt.InputError, match=message):
        mlrt.cost(mlrt.trace(lambda x: np.tanh(x), MATRIX), **options)


def test_a_timeout_that_would_be_overrun_is_pointed_out():
    compiled = mlrt.trace(lambda x: np.tanh(x), MATRIX).with_options(timeout=0.01)
    notes = [cost_summary(compiled, times={"*": time})["note"] for time in ("9e-3s", "11ms")]
    assert ["would overrun its timeout of 10.0 ms" in note for note in notes] == [False, True]


def test_shapes_that_a_kernel_would_refuse_are_refused():
    any_matrix = mlrt.TensorSpec((None, None), "float32")
    compiled = mlrt.trace(lambda a, b: a @ b, any_matrix, any_matrix)
    with pytest.raises(mlrt.InputError, match="left has 3 columns but the right has 4 rows"):
        mlrt.cost(compiled, shapes={"a": (2, 3), "b": (4, 5)})


def slow_kernel():
    """Register a kernel that adds 1, and is stated to take a millisecond."""
    spec = [mlrt.TensorSpec((), "int64")]
    return mlrt.kernel("app.step", results=spec, cost=MS)(lambda x: x + 1)


@pytest.mark.parametrize("trips", [0, 1, 7, 13, 1000, 50_000, 1_234_567_890])
def test_trips_are_counted_from_inputs(trips):
    slow = slow_kernel()

    def loop(n, x):
        return mlrt.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, slow(s[1])), (n * 0, x))

    compiled = mlrt.trace(loop, np.int64(0), np.int64(0))
    assert predicted_ms(compiled, inputs={"n": trips}) == trips
    assert f"makes {trips:,} trip" in " ".join(assumptions(compiled, inputs={"n": trips}))


def test_trips_that_depend_on_data_are_assumed_and_can_be_set():
    slow = slow_kernel()
    compiled = mlrt.trace(lambda x: mlrt.while_loop(lambda y: y < 5, slow, x), np.int64(0))
    assert "makes 10 trips, a guess: they depend on its data" in assumptions(compiled)
    assert [predicted_ms(compiled), predicted_ms(compiled, trips={"*": 10**9})] == [10, 10**9]


@pytest.mark.parametrize(("count", "workers"), [(0, 2), (6, 1), (6, 2), (5000, 4)])
def test_a_map_shares_the_workers_and_stacks_every_row(count, workers):
    row = [mlrt.TensorSpec((1000,), "float32")]
    slow = mlrt.kernel("app.row", results=row, cost=MS)(lambda x: x)
    rows = mlrt.TensorSpec(("count", 1000), "float32")
    compiled = mlrt.trace(lambda x: np.tanh(mlrt.map(slow, x)), rows)
    options = {"shapes": {"count": count}, "workers": workers, "times": {"[nm][pl]*": "0x"}}
    summary = cost_summary(compiled, **options)
    assert summary["predicted_s"] * 1e3 == approx(count / workers, rel=0.02, abs=0.01)
    (tanh,) = (k for k in summary["kernels"] if k["name"] == "np.tanh")
    assert tanh["bytes"] == 2 * count * 4000


def test_a_known_branch_is_followed_and_otherwise_the_costliest():
    slow = slow_kernel()
    compiled = mlrt.trace(lambda c, x: mlrt.cond(c, lambda: x, lambda: slow(x)), True, np.int64(0))
    assert [
        predicted_ms(compiled, inputs={"c": True}),
        predicted_ms(compiled, inputs={"c": False}),
    ] == [0, 1]
    assert predicted_ms(compiled) == 1
    assert any(what.startswith("takes @") for what in assumptions(compiled))


def test_a_timeout_cuts_an_attempt_short():
    register()
    compiled = program("""
        func.func @attempt(%x: I) -> I { %y = app.remote(%x) return %y }
        func.func @fallback(%x: I) -> I { %y = app.quick(%x) return %y }
        func.func @main(%x: I) -> I {
          %y = mlrt.try_call(%x) {callee = @attempt, fallback = @fallback, timeout = 0.05}
          return %y
        }""")
    assert [predicted_ms(compiled), predicted_ms(compiled, times={"app.remote": "9s"})] == [
        20,
        50 + 10,
    ]


RECURSIVE = """
func.func @stop(%n: I) -> I { return %n }
func.func @more(%n: I) -> I {
  %one = np.const() {value = dense<1> : tensor<i64>}
  %m = np.subtract(%n, %one) {cost = 1000000}
  %y = mlrt.call(%m) {callee = @main}
  return %y
}
func.func @main(%n: I) -> I {
  %zero = np.const() {value = dense<0> : tensor<i64>}
  %c = np.greater(%n, %zero)
  %y = mlrt.cond(%c, %n) {then = @more, else = @stop}
  return %y
}"""


def test_recursion_is_followed_where_known_and_ends_where_not():
    compiled = program(RECURSIVE)
    assert [predicted_ms(compiled, inputs={"n": 1500}), predicted_ms(compiled)] == [1500, 0]


def test_a_deadlock_is_predicted():
    compiled = program("""
        func.func @main(%x: I) -> I {
          %p, %f = mlrt.allocate_futures() {num = 1}
          %y = mlrt.await(%f)
          mlrt.promise(%p, %y)
          return %y
        }""")
    with pytest.raises(mlrt.DeadlockError, match="would deadlock"):
        mlrt.cost(compiled)


def test_every_sample_model_has_a_cost(models):
    paths = [path for path in models.iterdir() if path.suffix in (".onnx", ".tflite")]
    for path in paths:
        loaded = mlrt.load(path)
        options = {"inputs": {"sr": 16000}, "shapes": {"input": (1, 576)}}
        estimate = mlrt.cost(
            loaded[next(iter(loaded._entries))], **options if "vad" in path.name else {}
        )
        assert estimate.to_dict()["kernels"], path
        assert max(map(len, str(estimate).splitlines())) <= 80
    assert paths


@pytest.mark.parametrize("seed", [5, 10, 14, 17, 19, 20])  # No branch of these is a guess.
def test_abstract_interpretation_runs_the_kernels_that_a_real_call_does(seed):
    random_programs.register_kernels()
    compiled = mlrt.parse(random_programs.generate(seed))
    inputs = dict(zip(compiled.input_names, ([5, -7, 11], 0), strict=True))
    with mlrt.profile() as profile:
        compiled.run_sync(inputs)
    measured = profile.to_dict()
    assert sum(measured["split"].values()) == approx(measured["measured_s"], abs=1e-9)
    predicted = cost_summary(compiled, inputs=inputs)
    assert sum(predicted["split"].values()) == approx(predicted["predicted_s"], abs=1e-8)
    ran = [sorted((k["location"], k["runs"]) for k in f["kernels"]) for f in (measured, predicted)]
    assert ran[0] == ran[1]


def test_a_loop_that_writes_in_place_is_not_charged_for_copies():
    def fill(x):
        def write(state):
            row, table = state[0], state[1].copy()
            table[row] = 1
            return row + 1, table

        return mlrt.while_loop(lambda state: state[0] < 1000, write, (np.int64(0), x))[1]

    x = floats(1000, 1000)
    summary = cost_summary(mlrt.trace(fill, x))
    assert sum(k["bytes"] for k in summary["kernels"]) < 10 * x.nbytes


def test_an_attempt_that_times_out_gives_up_its_resource():
    options = {"results": [mlrt.TensorSpec((), "int64")], "resource": "db"}

    @mlrt.kernel("app.far", cost=500 * MS, **options)
    async def far(x):
        return x

    near = mlrt.kernel("app.near", cost=10 * MS, **options)(lambda x: x)
    summary = cost_summary(
        mlrt.trace(lambda x: mlrt.try_call(far, near, x, timeout=0.05), np.int64(0))
    )
    assert list(summary["split"].values()) == approx([0.010, 0.050, 0, 0], abs=1e-5)


def test_a_call_outlasts_the_plain_kernel_that_it_abandons():
    slow = mlrt.kernel("app.long", results=[mlrt.TensorSpec((), "int64")], cost=200 * MS)(abs)
    compiled = mlrt.trace(lambda x: mlrt.try_call(slow, lambda y: y, x, timeout=0.05), np.int64(0))
    assert predicted_ms(compiled) == 200


@pytest.mark.parametrize(
    ("is_slow", "share"),
    [(lambda i: i % 10 == 0, 0.1), (lambda i: i >= 15_000, 0.25), (lambda i: i % 2 == 1, 0.5)],
)
def test_a_sampled_loop_follows_its_counter(is_slow, share):
    slow = slow_kernel()

    def body(state):
        return state[0] + 1, mlrt.cond(is_slow(state[0]), slow, lambda y: y, state[1])

    compiled = mlrt.trace(
        lambda x: mlrt.while_loop(lambda s: s[0] < 20_000, body, (np.int64(0), x)), np.int64(0)
    )
    assert mlrt.cost(compiled, workers=1).predicted_s == approx(20 * share, rel=0.25)
    assert any("sampled" in what for what in assumptions(compiled))


def growing_loop(keep=slice(None)):
    """A loop that multiplies all its rows by weights, and then appends one, as a decoder does."""
    weights = floats(256, 256)

    def step(state):
        row = np.tanh(state[1] @ weights).mean(0, keepdims=True)
        return state[0] + 1, np.concatenate([state[1], row])[keep]

    def generate(x, n):
        return np.sort(mlrt.while_loop(lambda state: state[0] < n, step, (n * 0, x))[1])

    return mlrt.trace(generate, MATRIX, np.int64(0))


def flops_and_sorted_bytes(compiled, trips):
    summary = cost_summary(compiled, shapes={"rows": 5}, inputs={"n": trips})
    kernels = {kernel["name"]: kernel for kernel in summary["kernels"]}
    assert summary["peak_bytes"] >= kernels["np.sort"]["bytes"]  # Its operand and its result.
    return kernels["np.matmul"]["flops"], kernels["np.sort"]["bytes"]


@pytest.mark.parametrize("trips", [3, 40, 5000])
def test_a_growing_cache_is_extrapolated_from_a_few_trips(monkeypatch, trips):
    monkeypatch.setattr(loop_sampling, "_GROWING_STEPS", 20)
    lower, shapes = PlanModel.lower, set()

    def note_shapes(model, region, layouts, *others):
        shapes.update(shape for _, shape, _ in layouts if len(shape) == 2)
        return lower(model, region, layouts, *others)

    monkeypatch.setattr(PlanModel, "lower", note_shapes)
    flops, sorted_bytes = flops_and_sorted_bytes(growing_loop(), trips)
    assert flops == approx(2 * 256 * 256 * sum(range(5, 5 + trips)), rel=0.03)
    assert sorted_bytes == 2 * (5 + trips) * 256 * 4
    assert 0 < len(shapes) < 15


def test_a_sliding_window_is_not_extrapolated_once_it_is_seen_to_fill(monkeypatch):
    monkeypatch.setattr(loop_sampling, "_GROWING_STEPS", 300)
    flops, sorted_bytes = flops_and_sorted_bytes(growing_loop(slice(-200, None)), 2000)
    assert flops == approx(2 * 256 * 256 * sum(min(200, n) for n in range(5, 2005)), rel=0.05)
    assert sorted_bytes == 2 * 200 * 256 * 4


def test_a_gather_is_not_taken_for_a_view():
    compiled = mlrt.trace(lambda x, i: x[i].sum(), floats(5000), np.arange(5000))
    assert cost_summary(compiled)["peak_bytes"] >= 5000 * 4


def test_an_einsum_of_three_operands_costs_its_pairwise_matmuls():
    x = floats(300, 300)
    flops = [
        cost_summary(mlrt.trace(fn, x))["kernels"][0]["flops"]
        for fn in (lambda x: np.einsum("ij,jk,kl", x, x, x), lambda x: np.einsum("ij,jk", x, x))
    ]
    assert 300**3 * 4 <= flops[0] <= flops[1] * 4


def test_returning_an_input_costs_a_copy():
    assert mlrt.cost(mlrt.trace(lambda x: x, MATRIX), shapes={"rows": 10**6}).predicted_s > 0.01
