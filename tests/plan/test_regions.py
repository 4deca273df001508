"""How the planner cuts a function into regions, and what `explain` says of them."""

import json
import threading

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt.plan import thresholds
from mlrt_ops.cpu import assembler
from tests.faults import run_script
from tests.helpers import assert_same, floats

W = floats(96, 96, seed=1) / 10
X = floats(300, 96)
ROWS = mlrt.TensorSpec(("rows", 96), "float32")


def layers(x):
    """Three branches, each of which the compiler gives a stream."""
    q, k, v = (np.tanh(np.tanh(x @ (W * n)) @ W) for n in (1, 2, 3))
    return mlrt.nn.softmax(q * k) * v @ W


def user_kernel(name="test.double", cost=1000):
    return mlrt.kernel(name, results=[ROWS], cost=cost)(lambda x: x * 2)


def flip_if_negative(x):
    return mlrt.cond(x[0, 0] > 0, lambda: x, lambda: x[::-1])


# For each case: the step in the middle, its back end, and a part of the expected reason.
OBSTACLES = {
    "user kernel": (user_kernel, "user", "test.double is your own kernel"),
    "heavy kernel": (lambda: lambda x: np.sort(x, 0), "numpy", "np.sort has no native form"),
    "branch on data": (
        lambda: flip_if_negative,
        "control",
        "branch that it takes depends on the data",
    ),
    "loop with a branch": (
        lambda: lambda x: mlrt.while_loop(lambda x: x[0, 0] > 9, flip_if_negative, x),
        "control",
        "stops at mlrt.cond",
    ),
    "size from data": (
        lambda: lambda x: x + np.unique(x[0] > 0).size,
        "numpy",
        "shape of the result of np.unique",
    ),
}


@pytest.mark.parametrize("spec", [X, ROWS], ids=["static", "symbolic"])
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_an_op_with_no_native_form_ends_a_region_and_no_more(obstacle, spec, region_runs):
    make, backend, reason = OBSTACLES[obstacle]
    middle = make()

    def function(x):
        return layers(middle(layers(x)))

    program = mlrt.trace(function, spec)
    plan = program.explain(inputs={"x": X})
    large = [region for region in plan.regions if len(region.ops) >= 11]
    assert [region.backend for region in large] == ["native", "native"]
    assert any(r.backend == backend and reason in r.reason for r in plan.regions), plan
    assert all((r.reason is None) == (r.backend == "native") for r in plan.regions)
    assert all(r.location.startswith("test_regions.py:") for r in plan.regions)
    assert_same(list(program(X).values()), [function(X)], 1e-3)
    # One plan may span both sides, if it can call back to NumPy in the middle.
    assert len(region_runs) <= 3 and sum(region.op_count for region in region_runs) >= 22


def test_a_light_kernel_with_no_native_form_is_a_callback_between_two_regions():
    plan = mlrt.trace(lambda x: layers(layers(x) + np.cumsum(layers(x * 2)[0])), X).explain()
    assert [region.backend for region in plan.regions] == ["native", "numpy", "native"]
    assert plan.regions[1].ops == ("np.cumsum",) and 0.95 < plan.native_share < 1


def test_an_integer_index_from_the_data_decides_no_shape():
    index = mlrt.TensorSpec((), "int64")
    spec = mlrt.TensorSpec(("n", "rows", 96), "float32")
    program = mlrt.trace(lambda x, i: layers(x[i, 1:]), spec, index)
    (region,) = program.explain(shapes={"n": 3, "rows": 300}).regions
    assert region.backend == "native"


def test_both_sides_of_a_size_from_the_data_are_regions(region_runs):
    def function(x):
        hidden = layers(x)
        return layers(hidden[hidden[:, 0] > 0])

    program = mlrt.trace(function, X)
    assert_same(list(program(X).values()), [function(X)], 1e-3)
    assert [region.op_count >= 11 for region in region_runs].count(True) == 2
    assert [r.backend for r in program.explain().regions] == ["native", "numpy", "native"]


def test_a_region_does_not_hold_large_inputs_that_would_be_freed(monkeypatch, region_runs):
    double = user_kernel()
    monkeypatch.setattr(thresholds, "MAX_RETAINED_INPUT_BYTES", X.nbytes - 1)
    program = mlrt.trace(lambda x: layers(double(layers(x))), X)
    program(X)
    assert [region.op_count >= 11 for region in region_runs].count(True) == 1
    assert any("large inputs in memory" in (r.reason or "") for r in program.explain().regions)


def test_the_cost_model_follows_small_values_through_a_region():
    double = user_kernel()

    def function(x, n, start):
        hidden, limit = layers(double(x)), n * 2
        step = lambda state: (state[0] + 1, double(state[1]))  # noqa: E731
        return mlrt.while_loop(lambda state: state[0] < limit, step, (0, hidden))[1][start:]

    program = mlrt.trace(function, ROWS, np.int64(0), np.int64(0))
    assumed = program.explain(inputs={"x": X, "n": 7}).to_dict()["assumptions"]
    assert "makes 14 trips, worked out from its inputs" in [each["what"] for each in assumed]


def test_shape_arithmetic_stays_known_across_a_boundary(region_runs):
    double = user_kernel()

    def function(x):
        half = (x.shape[0] + 1) // 3
        return layers(double(layers(x))[:half].reshape(half, 96))

    program = mlrt.trace(function, ROWS)
    for rows in (300, 301, 302, 300):
        region_runs.clear()
        assert_same(list(program(floats(rows, 96)).values()), [function(floats(rows, 96))], 1e-3)
        assert sum(region.op_count >= 11 for region in region_runs) == 2


def test_a_loop_stays_native_beside_a_users_kernel(region_runs):
    double = user_kernel()

    def function(x):
        step = lambda state: (state[0] + 1, np.tanh(state[1] @ W))  # noqa: E731
        return mlrt.while_loop(lambda state: state[0] < 40, step, (0, double(x)))[1]

    assert_same(list(mlrt.trace(function, X)(X).values()), [function(X)], 1e-3)
    assert len(region_runs) == 1


def test_what_a_region_only_views_is_never_overwritten():
    double = user_kernel()

    def function(x):
        same, flipped, hidden = x * 1, x[::-1], layers(x)
        after = double(hidden)
        same[0] = after[0]  # In place, since `same` looks like a new array.
        return same, double(flipped)

    x = X.copy()
    assert_same(list(mlrt.trace(function, X)(x).values()), list(function(X.copy())), 1e-3)
    assert np.array_equal(x, X)


@pytest.mark.parametrize("shrinks", [False, True])
async def test_a_trip_that_has_written_in_place_is_never_repeated(shrinks, monkeypatch):
    def function(counts, x):
        def trip(state):
            at, counts, x = state
            counts = counts.copy()
            counts[at] = np.sum(counts[:6]) + 1
            x = x[1:] if shrinks else x  # Then no trip finds a native plan.
            return at + 1, counts, np.tanh(x) * x + 1

        return mlrt.while_loop(
            lambda state: state[0] < state[2].max() * 0 + 5, trip, (0, counts, x)
        )

    counts, x = np.zeros(50_000), floats(9000)
    program = mlrt.trace(function, counts, x)
    assert any(function.owned_params for function in program._entry.plan.functions.values())
    threads, assemble = [], assembler.assemble
    spy = lambda *args: threads.append(threading.current_thread()) or assemble(*args)  # noqa: E731
    monkeypatch.setattr(assembler, "assemble", spy)
    assert (await program.run(counts, x))["output_1"][:6].tolist() == [1, 2, 4, 8, 16, 0]
    assert threads and (shrinks or threading.main_thread() not in threads)


def test_a_region_waits_for_no_kernel_that_only_some_of_its_ops_need(region_runs):
    @mlrt.kernel("test.lookup", results=[ROWS])
    async def lookup(x):
        await trio.testing.wait_all_tasks_blocked()
        seen.append(len(region_runs))
        return x

    seen = []
    program = mlrt.trace(lambda x: (lambda found: layers(layers(x) + found))(lookup(x)), X)
    mlrt.testing.replay(lambda runtime: runtime.run(program, X), seed=0)
    assert seen == [1] and len(region_runs) == 2


def test_measured_costs_change_no_region_and_no_bit():
    double = user_kernel(cost=10**9)
    program = mlrt.trace(lambda x: (layers(x) + np.sin(double(x)[:, :1]), layers(-x)), ROWS)
    with mlrt.profile() as profile:
        program(X[:2])
    tuned = profile.repartition(program)
    assert tuned.text() != program.text()
    assert_same(list(tuned(X).values()), list(program(X).values()))


def test_an_error_inside_a_region_names_its_op():
    double = user_kernel()
    program = mlrt.trace(lambda x, i: layers(np.take(layers(double(x)), i, 0)), X, np.arange(300))
    with pytest.raises(mlrt.KernelError, match=r"test_regions.py.*np.take.*out of bounds"):
        program(X, np.arange(300) + 1)


@pytest.mark.parametrize(
    ("function", "examples", "reason"),
    [
        (lambda x: np.tanh(x) + 1, [X[0]], "too little work"),
        (lambda x: x @ x.T, [X.astype("f8")], "float64"),
        (lambda s: np.strings.add(s, s), [np.array(["a"], object)], "strings"),
    ],
)
def test_each_reason_says_what_is_in_the_way(function, examples, reason):
    plan = mlrt.trace(function, *examples).explain()
    assert plan.native_share == 0 and reason in plan.regions[-1].reason
    assert reason in " ".join(str(plan).split())


def set_first(x):
    x = x.copy()
    x[0] = 1
    return x


@pytest.mark.parametrize("spec", [None, mlrt.TensorSpec((None, 96), "float32")])
@pytest.mark.parametrize("after", [lambda x: x, np.unique, np.tanh])
@pytest.mark.parametrize(("rows", "reason"), [(2, "too little work"), (9000, "a large tensor")])
def test_only_a_large_update_is_said_to_be_large(rows, reason, after, spec):
    x = floats(rows, 96)
    plan = mlrt.trace(lambda x: after(set_first(x)), spec or x).explain(inputs={"x": x})
    assert [reason in r.reason for r in plan.regions if "np.setitem" in r.ops] == [True], plan


@pytest.mark.parametrize(("rows", "reason"), [(2, "too little work"), (9000, "no long region")])
def test_only_a_long_update_of_a_variable_is_said_to_be_long(rows, reason):
    total, double = mlrt.Variable(x := floats(rows, 96)), user_kernel()
    for function in (total.assign_add, lambda x: total.assign_add(double(x))):
        regions = mlrt.trace(lambda x, function=function: function(x), x).explain().regions
        assert [reason in r.reason for r in regions if "mlrt.update_variable" in r.ops] == [True]


def test_native_share_is_of_the_compute_and_leaves_out_waiting():
    async def slow(x):
        return x

    wait = mlrt.kernel("test.wait", results=[ROWS], cost=10**9)(slow)
    plan = mlrt.trace(lambda x: layers(wait(x)), X).explain()
    assert plan.native_share == 1 and plan.regions[0].cost_s == pytest.approx(1)
    busy = user_kernel(cost=10**9)
    program = mlrt.trace(lambda x: layers(busy(x)), X)
    assert program.explain().native_share < 0.01
    assert program.explain(times={"test.double": "1ns"}).native_share > 0.9


def test_the_command_prints_what_the_method_gives(tmp_path):
    program = mlrt.trace(lambda x: np.sort(layers(x), 0), ROWS)
    program.save(tmp_path / "p.mlrt")
    script = "import mlrt.cli; mlrt.cli.main()"
    arguments = ("explain", str(tmp_path / "p.mlrt"), "--shape", "x=300x96")
    printed = json.loads(run_script(script, *arguments, "--json").stdout)
    plan = program.explain(shapes={"x": (300, 96)})
    assert printed == plan.to_dict() and 0 < printed["native_share"] < 1
    assert [region["backend"] for region in printed["regions"]] == ["native", "numpy"]
    assert run_script(script, *arguments).stdout == f"{plan}\n"
    assert max(map(len, str(plan).splitlines())) <= 80


def test_a_tiny_model_is_native_and_a_tiny_formula_is_not():
    first, second, x = floats(4, 8), floats(8, 2), floats(1, 4)
    model = mlrt.trace(lambda x: np.tanh(x @ first) @ second, x)
    assert model.explain().native_share == 1
    np.testing.assert_allclose(model(x)["output_0"], np.tanh(x @ first) @ second, rtol=1e-5)
    assert mlrt.trace(lambda x: np.tanh(x @ first) + 1, x).explain().native_share == 0
