import random

import numpy as np
import pytest
import trio

import mlrt
from mlrt.execution.context import FREE_THREADED
from mlrt.ir.op_ids import op_ids_of
from mlrt.remat import eviction
from mlrt.runtime.feedback import with_costs
from tests.heap import heap_use
from tests.helpers import assert_same, floats

ROWS, WIDTH = 2048, 16
ACTIVATION = ROWS * WIDTH * 4  # The bytes of one activation.
SLACK = 3 * ACTIVATION // 4  # For Python's objects, and the 32 kB buffers of NumPy's loops.
X = floats(ROWS, WIDTH)


def weights(count):
    return [floats(WIDTH, WIDTH, seed=n) / 4 for n in range(count)]


def backward(x, ws):
    hs = [x]
    for w in ws:
        hs.append(np.tanh(hs[-1] @ w))
    d, gradients = hs[-1], []
    for w, before, after in zip(ws[::-1], hs[-2::-1], hs[:0:-1], strict=True):
        d = d * (1 - after * after)
        gradients.append(before.T @ d)
        d = d @ w.T
    return gradients


def deep_gradient(layers=16, x=X):
    return mlrt.trace(lambda x: backward(x, weights(layers)), x)


def peak_of(call):
    return heap_use(call).peak


def check(program, budget, *inputs, **options):
    """Fit `program`, and check its reported peak, its measured peak and its exact results."""
    fitted, report = mlrt.fit_memory(program, budget, **options)
    assert_same(list(fitted(*inputs).values()), list(program(*inputs).values()))
    assert peak_of(lambda: fitted(*inputs)) - SLACK <= report.peak_after_bytes <= budget
    return fitted, report


def test_the_gradient_of_a_wide_convolution_stays_near_its_budget():
    convolve = mlrt.parse("""
    func.func @main(%x: tensor<1x8x8192xf64>, %w: tensor<1x8x129xf64>) -> tensor<1x1x8064xf64> {
      %y = nn.conv(%x, %w)
      return %y
    }""")
    x, w = floats(1, 8, 8192, dtype=np.float64), floats(1, 8, 129, dtype=np.float64)
    gradient = mlrt.grad(lambda x: convolve(x, w)["output_0"].sum()).program(x)
    fitted, _ = mlrt.fit_memory(gradient, 2 * x.nbytes)
    assert peak_of(lambda: fitted(x)) < 16 * x.nbytes  # Expanding the filter would take 129 times.
    want = np.array([np.convolve(np.ones(8064), taps) for taps in w[0]])
    np.testing.assert_allclose(fitted(x)["output_0"][0], want, atol=1e-9)


def test_room_is_used_even_if_every_policy_fails_with_it(monkeypatch):
    """The policies fail like this with hundreds of residual layers, which are too slow to test."""
    find_order = eviction.find_order

    def only_if_tight(steps, budget, policy):
        return find_order(steps, budget, policy) if budget < 10 * ACTIVATION else None

    monkeypatch.setattr(eviction, "find_order", only_if_tight)
    _, least = mlrt.fit_memory(deep_gradient(), lowest_peak(deep_gradient()))
    _, roomy = check(deep_gradient(), 12 * ACTIVATION, X)
    assert roomy.peak_after_bytes > 10 * ACTIVATION
    assert roomy.added_work_s < least.added_work_s / 2


def lowest_peak(program, **options):
    with pytest.raises(mlrt.MemoryBudgetError, match="the lowest peak") as caught:
        mlrt.fit_memory(program, 0, **options)
    return caught.value.lowest_peak_bytes


def test_a_chain_repeats_only_the_layers_that_it_has_no_room_for():
    program = deep_gradient()
    _, roomy = mlrt.fit_memory(program, "1GB")
    assert roomy.peak_after_bytes == roomy.peak_before_bytes and not roomy.added_work_s
    assert not roomy.overlap_limited
    assert 16 * ACTIVATION < roomy.serial_peak_before_bytes < 19 * ACTIVATION
    for dropped in (3, 9):
        _, report = check(program, roomy.serial_peak_before_bytes - dropped * ACTIVATION, X)
        assert 2 * (dropped - 1) <= report.recomputed_kernels <= 2 * (dropped + 1)
        assert 0 < report.added_work_s < 0.4 * report.work_s


def test_the_lowest_peak_can_be_asked_for():
    program = deep_gradient(12)
    assert lowest_peak(program) < 5 * ACTIVATION
    check(program, lowest_peak(program), X)


def test_cheap_values_are_evicted_before_expensive_ones():
    def f(x):
        expensive, cheap = np.sort(x, 0), x[::-1] + 1
        first = np.cumsum(np.sum(expensive * cheap, 0))
        last = np.cumsum(np.cumsum(x * first, 0), 1).max()
        return np.sum(expensive * last + cheap, 0)

    text = check(mlrt.trace(f, X), 3.2 * ACTIVATION, X)[0].text()
    assert text.count("np.sort(") == 1
    assert text.count("np.add(") == 3  # The sum, and `cheap` twice.


def test_a_small_view_holds_all_that_it_is_a_view_of():
    def f(x):
        columns = [np.cumsum(x + n, 1)[:, n] for n in range(4)]  # Each needs a whole scan.
        return np.stack(columns)

    assert lowest_peak(mlrt.trace(f, X)) > 4 * ACTIVATION


def test_a_better_order_costs_nothing():
    def f(x):
        totals = [np.cumsum(x + n, 0) for n in range(8)]
        return [total.max(0) for total in totals]

    _, report = check(mlrt.trace(f, X), 3 * ACTIVATION, X)
    assert report.serial_peak_before_bytes > 8 * ACTIVATION and report.added_work_s == 0


def test_the_plan_survives_saving_and_every_later_pass(tmp_path):
    fitted, report = mlrt.fit_memory(deep_gradient(), 10 * ACTIVATION)
    fitted.save(tmp_path / "p.mlrt")
    module = fitted._module
    expensive = {op_id.key: 10**9 for op_id in op_ids_of(module, ["main"]).values()}
    forms = {
        "bytecode": mlrt.load(tmp_path / "p.mlrt"),
        "text": mlrt.parse(fitted.text()),
        "called": mlrt.trace(lambda x: fitted(x), X),
        "exported": mlrt.export({"main": fitted}),
        "partitioned again": mlrt.Program(with_costs(module, expensive)),
        "fitted again": mlrt.fit_memory(fitted, 10 * ACTIVATION)[0],
    }
    for name, form in forms.items():
        assert_same(list(form(X).values()), list(fitted(X).values()), 1e-4)
        assert peak_of(lambda: form(X)) - SLACK <= report.peak_after_bytes, name  # noqa: B023
        assert form.text().count("mlrt.fused") == fitted.text().count("mlrt.fused") > 0, name


@pytest.mark.skipif(
    FREE_THREADED, reason="an array is freed only when the thread that made it runs"
)
def test_a_started_call_keeps_to_the_plan():
    fitted, report = mlrt.fit_memory(deep_gradient(), 10 * ACTIVATION)

    async def started():
        async with mlrt.open_runtime(2) as runtime:
            for future in runtime.start(fitted, X).values():
                await future

    assert peak_of(lambda: trio.run(started)) - 2 * SLACK <= report.peak_after_bytes


@pytest.mark.parametrize(("room", "at_once"), [(100, 8), (9, 4), (2.5, 1)])
async def test_overlap_is_limited_only_as_far_as_is_needed(room, at_once, autojump_clock):
    running, most = set(), []

    @mlrt.kernel("test.fetch", results=[mlrt.TensorSpec((ROWS, WIDTH), "float32")])
    async def fetch(n):
        running.add(int(n))
        most.append(len(running))
        await trio.sleep(1)
        running.remove(int(n))
        return X

    def f():
        return [np.cumsum(fetch(np.int64(n)), 0).sum(0) for n in range(8)]

    fitted, report = mlrt.fit_memory(mlrt.trace(f), room * ACTIVATION)
    async with mlrt.open_runtime(2) as runtime:
        await runtime.run(fitted)
    assert (len(most), max(most), report.overlap_limited) == (8, at_once, at_once < 8)


def test_a_map_runs_fewer_rows_at_once():
    program = mlrt.trace(lambda x, ns: mlrt.map(lambda n: np.cumsum(x + n, 0).sum(0), ns), X, X[0])
    fitted, report = check(program, 9 * ACTIVATION, X, X[0])
    assert "limit = 4" in fitted.text() and report.overlap_limited and not report.added_work_s


def test_what_has_effects_is_never_repeated():
    calls = []

    @mlrt.kernel("test.noise", results=[mlrt.TensorSpec((ROWS, WIDTH), "float32")])
    def noise(x):
        calls.append(1)
        return x + 1

    program = mlrt.trace(lambda x: backward(noise(x), weights(8)), X)
    mlrt.fit_memory(program, lowest_peak(program))[0](X)
    assert calls == [1]


@pytest.mark.parametrize("place", ["branch", "loop", "replicas"])
def test_functions_that_are_called_share_the_budget(place):
    two = mlrt.Replicas(2)

    def f(x):
        def work(x=x):
            return sum(backward(x, weights(16)))

        if place == "branch":
            return mlrt.cond(x.max() > 0, work, lambda: x[:WIDTH])
        if place == "loop":
            trip = lambda state: (state[0] + 1, state[1] + work())  # noqa: E731
            return mlrt.while_loop(lambda state: state[0] < 2, trip, (0, x[:WIDTH]))[1]
        return two.unpack(two.run(lambda x: two.all_reduce(work(x)), two.split(x)))[0]

    _, report = check(mlrt.trace(f, X), 10 * ACTIVATION, X)
    assert report.serial_peak_before_bytes > 16 * ACTIVATION
    assert 0 < report.added_work_s < 0.6 * report.work_s
    assert len(report.assumptions) == (place == "branch")


def test_named_sizes_are_planned_for_their_largest_and_still_vary():
    program = deep_gradient(12, mlrt.TensorSpec(("rows", WIDTH), "float32"))
    with pytest.raises(mlrt.InputError, match="sizes that 'x' can vary in"):
        mlrt.fit_memory(program, "1MB")
    fitted, _ = check(program, 8 * ACTIVATION, X, shapes={"rows": ROWS})
    assert_same(list(fitted(X[:5]).values()), list(program(X[:5]).values()), 1e-5)


def test_an_imported_model(minilm):
    program, ids = mlrt.load(minilm), np.full((2, 128), 1000)
    shapes = {"input_ids": ids.shape}
    serial = mlrt.fit_memory(program, "1GB", shapes=shapes)[1].serial_peak_before_bytes
    fitted, report = mlrt.fit_memory(program, serial, shapes=shapes)
    assert report.overlap_limited and not report.assumptions
    for x in (ids, ids[:1, :7]):
        assert_same(
            list(fitted(x, x // x, x * 0).values()), list(program(x, x // x, x * 0).values())
        )


def random_function(seed):
    def f(x):
        rng, values = random.Random(seed), [x]
        for _ in range(24):
            a, b = rng.choice(values[-3:]), rng.choice(values)
            moves = [
                lambda a, b: np.tanh(a * b),
                lambda a, b: np.sin(a @ (b[:WIDTH] / 4)),
                lambda a, b: a[::-1],
                lambda a, b: a.T.reshape(ROWS, WIDTH),
                lambda a, b: np.cumsum(a, 1) - b.mean(0),
                lambda a, b: np.outer(a[:, 0], b[0]),
                lambda a, b: np.sort(np.concatenate([a, b], 1))[:, ::2],
                lambda a, b: mlrt.cond(a[0, 0] > 0, lambda: np.cos(b), lambda: np.sin(b)),
                lambda a, b: mlrt.spawn(np.cos, a).result(),
            ]
            values.append(rng.choices(moves, [4, 4, 2, 2, 3, 2, 2, 1, 1])[0](a, b))
        total = values[-1]
        for value in values[::-2]:
            total = np.tanh(total @ (value.T @ total / ROWS))
        return total, rng.choice(values).T

    return f


@pytest.mark.parametrize("seed", [3, 9])
def test_random_programs(seed):
    program = mlrt.trace(random_function(seed), X)
    low, high = lowest_peak(program), mlrt.fit_memory(program, "1GB")[1].peak_before_bytes
    for budget in (low, (3 * low + high) // 4):
        check(program, budget, X)


@pytest.mark.parametrize(
    ("budget", "size"), [("1.5 GiB", 3 << 29), ("20mb", 20 * 10**6), ("64K", 64_000), (4e4, 40_000)]
)
def test_sizes(budget, size):
    assert mlrt.fit_memory(mlrt.trace(np.sin, X[0]), budget)[1].budget_bytes == size


@pytest.mark.parametrize("budget", ["", "lots", "-1MB", "1 MBs", -1, float("nan"), None, True])
def test_other_budgets_are_refused(budget):
    with pytest.raises(mlrt.InputError, match="a size such as 500MB"):
        mlrt.fit_memory(mlrt.trace(np.sin, X[0]), budget)
