"""What the price of native code follows: masks, appends, the weights' width and their cache."""

import functools

import numpy as np
import pytest
from pytest import approx

import mlrt
from mlrt import TensorSpec
from mlrt.api.program import first_entry
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.step_features import PlanModel
from tests.helpers import floats
from tests.profiler.programs import with_times

pytestmark = pytest.mark.usefixtures("cache")
IDS = TensorSpec(("rows", "length"), "int64")
LENGTHS = np.array([64, 8, 12, 20, 9, 30, 16, 5])
MASK = (np.arange(64) < LENGTHS[:, None]).astype(np.int64)


def work(program, **options):
    return mlrt.cost(program, workers=1, **options).to_dict()


def product_flops(summary):
    return sum(kernel["flops"] for kernel in summary["kernels"] if kernel["name"] == "np.matmul")


@pytest.fixture(scope="module")
def pooled():
    table, weights = floats(50, 512), [floats(512, 512, seed=n) / 23 for n in range(3)]

    def embed(ids, mask):
        x = mlrt.nn.embedding(ids, table)
        for matrix in weights:
            x = np.tanh(x @ matrix)
        return (x * mask[:, :, None].astype(np.float32)).sum(1)

    return mlrt.trace(embed, IDS, IDS)


def test_the_positions_that_are_priced_are_those_that_run(pooled, monkeypatch):
    from mlrt.plan.masks.body import Slicing

    groups, scatter = [], Slicing.scatter
    monkeypatch.setattr(Slicing, "scatter", lambda *a: (groups.append(a[4].size), scatter(*a)))
    pooled(MASK * 7, MASK)
    padded = work(pooled, shapes={"ids": MASK.shape}, inputs={"mask": MASK})
    full = work(pooled, inputs={"ids": MASK, "mask": np.ones_like(MASK)})
    assert 0 < sum(groups) < MASK.size / 2
    assert product_flops(padded) / product_flops(full) == approx(sum(groups) / MASK.size)
    assert padded["predicted_s"] < 0.7 * full["predicted_s"]
    assert padded["assumptions"] == full["assumptions"] == []


def test_a_profile_of_masked_calls_gives_the_time_of_all_their_groups(pooled):
    pooled(MASK * 7, MASK)
    with mlrt.profile() as profile:
        pooled(MASK * 7, MASK)
    runs = sum(x["runs"] for x in profile.to_dict()["kernels"] if x["name"] == "np.matmul")
    assert runs > 3
    with_times(profile, {"np.matmul": 10})
    assert mlrt.cost(pooled, profile=profile).predicted_s == approx(runs * 0.01, rel=0.05)


def test_an_unknown_mask_is_reported(pooled):
    (assumption,) = work(pooled, shapes={"rows": 8, "length": 64})["assumptions"]
    assert "would skip those that mask masks" in assumption["what"]


def test_a_mask_is_followed_from_a_kernels_result(pooled):
    tokenize = mlrt.kernel("app.tokenize", results=[IDS])(lambda text: MASK * 7)
    batched = pooled.batched(max_batch_size=4)  # It stays a function, and only those skip.

    def pipeline(text):
        ids = tokenize(text)
        return batched(ids, (ids > 0).astype(np.int64))

    found = work(mlrt.trace(pipeline, ""), inputs={"app.tokenize": MASK * 7})
    assert product_flops(found) == product_flops(work(pooled, inputs={"ids": MASK, "mask": MASK}))


def test_an_append_in_place_costs_only_what_it_adds():
    def grow(cache, row):
        def step(state):
            return state[0] + 1, np.concatenate([state[1], row])

        return mlrt.while_loop(lambda state: state[0] < 10, step, (0, cache))[1].sum()

    program = mlrt.trace(grow, TensorSpec(("n", 256), "float32"), floats(1, 256))
    kernels = work(program, shapes={"n": 10_000})["kernels"]
    assert 0 < sum(k["bytes"] for k in kernels if k["name"] == "np.concatenate") < 100_000


def one_row_through(layers, dtype=np.float32):
    weights = [np.broadcast_to(np.ones((), dtype), (1024, 1024)).copy() for _ in range(layers)]

    def step(x):
        for matrix in weights:
            x = np.tanh(x @ np.asarray(matrix, like=x).astype(np.float32))
        return x

    return work(mlrt.trace(step, floats(1, 1024)))["work_s"] / layers


def test_a_step_is_bound_by_the_bytes_of_its_weights():
    assert one_row_through(16, np.float16) / one_row_through(8) == approx(0.5, abs=0.15)


def test_weights_that_stay_in_cache_are_cheaper():
    small = [floats(256, 256, seed=seed) for seed in range(64)]

    def chain(weights):
        def step(x):
            for matrix in weights:
                x = np.tanh(x @ matrix)
            return x

        return work(mlrt.trace(step, floats(1, 256)))["work_s"]

    assert chain(small[:1] * 64) < 0.6 * chain(small)


def test_threads_that_take_different_rows_each_read_the_weights():
    weights, x = floats(2048, 64), floats(96, 2048)
    entry = first_entry(mlrt.trace(lambda x: np.tanh(x @ weights), x))
    model, attempt = PlanModel(entry.plan, entry.name), entry.plan.functions[entry.name].whole
    plans = (model.model_region(attempt, [AbstractValue.of(x)], workers) for workers in (1, 2))
    assert [plan.features.phases[0][0].weight_readers for plan in plans] == [1, 2]


def test_a_profiles_prediction_counts_the_clock_that_times_each_command():
    weights = [floats(16, 16, seed=seed) for seed in range(40)]
    program = mlrt.trace(lambda x: functools.reduce(np.matmul, weights, x), floats(1, 16))
    program(floats(1, 16))
    with mlrt.profile() as profile:
        program(floats(1, 16))
    profiled_s = sum(kernel["predicted_s"] for kernel in profile.to_dict()["kernels"])
    clock_s = Machine.current().rates["profile.clock"] / 1e9
    assert profiled_s - work(program)["work_s"] == approx(40 * 3 * clock_s, rel=0.05)
