"""`mlrt.cost(rate=...)`, mostly on an ideal machine, where queueing theory gives the answers."""

import functools
import json
import math

import attrs
import numpy as np
import pytest
from pytest import approx

import mlrt
from mlrt import TensorSpec
from mlrt.api.program import entries_of
from mlrt.batching import policy
from mlrt.costmodel import calibration_file, cost_query, load
from mlrt.costmodel.calibration_file import Calibration
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Predictor
from mlrt.costmodel.replay import Replay
from mlrt_scheduler import cpu_limits
from tests import random_programs
from tests.helpers import floats
from tests.helpers import program as parse
from tests.profiler.programs import FORK, MS, ideal_machine, register

ROWS = TensorSpec(("rows", 4), "float32")
ONE_ROW = {"shapes": {"rows": 1}}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(load, "_STEP_BUDGET", 6_000)


def slow(ms=10, name="app.slow", **options):
    return mlrt.kernel(name, results=[ROWS], cost=ms * MS, **options)(lambda x: x)


def remote(ms):
    async def fetch(x):
        return x

    return mlrt.kernel("app.fetch", results=[ROWS], cost=ms * MS)(fetch)


def under_load(function, rate, workers=1, **options):
    program = (
        function if isinstance(function, mlrt.Program) else mlrt.trace(lambda x: function(x), ROWS)
    )
    return mlrt.cost(program, rate=rate, workers=workers, **ONE_ROW | options)


def md1_quantile(load, share):
    """A quantile of the latency of the M/D/1 queue, in service times, by Erlang's formula."""

    def waits_at_most(t):
        terms = (
            (load * (k - t)) ** k / math.factorial(k) * math.exp(load * (t - k))
            for k in range(int(t) + 1)
        )
        return (1 - load) * sum(terms)

    return 1 + next(t for t in np.arange(0, 20, 0.01) if waits_at_most(t) >= share)


@pytest.mark.parametrize("share", [0.4, 0.75])
def test_one_worker_is_the_md1_queue(ideal, monkeypatch, share):
    monkeypatch.setattr(load, "_STEP_BUDGET", 150_000)
    estimate = under_load(slow(), rate=share * 100)
    assert (estimate.max_rate, estimate.utilisation) == approx((100, share), rel=0.01)
    assert estimate.p50_s == approx(0.01 * md1_quantile(share, 0.5), rel=0.05)
    assert estimate.p95_s == approx(0.01 * md1_quantile(share, 0.95), rel=0.08)


def test_the_same_question_gets_the_same_answer(ideal):
    assert under_load(slow(), 70).to_dict() == under_load(slow(), 70).to_dict()
    assert mlrt.cost(mlrt.trace(lambda x: -x, ROWS)).p50_s is None


@pytest.mark.parametrize(("rate", "needed"), [(10, 1), (74, 1), (76, 2), (500, 7), (3100, 42)])
def test_it_finds_the_fewest_workers_that_stay_under_three_quarters_load(ideal, rate, needed):
    estimate = under_load(slow(), rate, workers=2)
    assert (estimate.max_rate, estimate.workers_needed) == (approx(200), needed)
    assert 0.01 <= estimate.to_dict()["with_workers_needed"]["p95_s"] < 0.08


def test_a_rate_that_cannot_be_sustained_is_said_plainly(ideal):
    estimate = under_load(slow(), 150)
    assert (estimate.p50_s, estimate.p95_s, estimate.utilisation) == (None, None, approx(1.5))
    text = " ".join(str(estimate).split())
    assert "this rate cannot be sustained" in text and "It needs 2 cores" in text
    assert "It cannot be batched" in text and "app.slow" in estimate.to_dict()["batching_note"]
    assert max(map(len, str(estimate).splitlines())) <= 80
    json.dumps(estimate.to_dict(), allow_nan=False)


def test_no_number_of_workers_helps_a_resource(ideal):
    estimate = under_load(slow(resource="db"), 150, workers=4)
    summary = estimate.to_dict()
    assert (estimate.max_rate, summary["bottleneck"]) == (approx(100), "resource 'db'")
    assert estimate.workers_needed is None and "No number of workers" in " ".join(
        str(estimate).split()
    )


def test_waiting_takes_no_worker(ideal):
    compute, fetch = slow(1), remote(200)
    estimate = under_load(lambda x: compute(fetch(x)), 100)
    assert (estimate.max_rate, estimate.p50_s) == approx((1000, 0.201), rel=0.01)


def test_streams_overlap_while_workers_are_free(ideal):
    register()
    idle, busy = (mlrt.cost(parse(FORK), workers=2, rate=rate) for rate in (0.1, 45))
    assert (idle.p50_s, idle.max_rate) == approx((0.030, 50), rel=0.02)
    assert busy.p50_s > 0.045


def test_an_attempt_that_times_out_does_so_under_load_too(ideal):
    fetch, fallback = remote(500), slow(1)
    estimate = under_load(lambda x: mlrt.try_call(fetch, fallback, x, timeout=0.05), 10)
    assert estimate.p50_s == approx(0.051, rel=0.01)


def test_an_attempt_that_times_out_frees_its_resource(ideal):
    async def query(x):
        return x

    far = mlrt.kernel("app.far", results=[ROWS], cost=500 * MS, resource="db")(query)
    near = slow(10, resource="db")
    estimate = under_load(lambda x: mlrt.try_call(far, near, x, timeout=0.04), 1)
    assert (estimate.p50_s, estimate.max_rate) == approx((0.05, 20), rel=0.02)


@pytest.mark.parametrize("seed", range(12))
def test_a_replayed_call_takes_as_long_as_a_simulated_one(ideal, seed):
    random_programs.register_kernels()
    compiled = mlrt.parse(random_programs.generate(seed))
    inputs = dict(zip(compiled.input_names, ([5, -7, 11], 0), strict=True))
    question = cost_query.Question({}, inputs, 3, {"*": "1ms"}, {}, None)
    subject, machine = cost_query.subject_of(entries_of(compiled), question), Machine.current()
    predictor = Predictor(subject.model, machine, subject.scenario, 3, Caller(blocks=False))
    replay, times = Replay(load.record(subject, machine, 3, None), 3, 4), []
    replay.call(times.append)
    replay.finish()
    assert times == [approx(predictor.predict(subject.inputs).ns, rel=0.15)]


def test_a_sampled_loop_counts_all_its_trips(ideal):
    step = slow(1)
    loop = lambda x: mlrt.while_loop(lambda s: s[0] < 500, lambda s: (s[0] + 1, step(s[1])), (0, x))  # noqa: E731
    assert under_load(loop, 0.1, workers=2).max_rate == approx(4, rel=0.03)


def joined(**options):
    compute = slow()
    return mlrt.trace(lambda x: compute(x), ROWS).batched(assume_independent=True, **options)


def test_joined_rows_share_a_kernels_time(ideal):
    summary = under_load(joined(max_batch_size=8), 400).to_dict()
    assert summary["batched"]["max_rate"] == summary["max_rate"] == approx(800, rel=0.01)
    assert (
        summary["unbatched"]["max_rate"] == approx(100) and not summary["unbatched"]["sustainable"]
    )
    # A batch starts as the one before ends, with what has arrived in those 10 ms.
    assert (summary["mean_batch"], summary["p50_s"]) == approx((4, 0.015), rel=0.1)
    assert under_load(joined(max_batch_size=8), 10, shapes={"rows": 4}).max_rate == approx(
        200, rel=0.01
    )


def test_a_second_batch_waits_for_its_delay(ideal):
    eager, patient = (under_load(joined(max_delay=delay), 200, workers=4) for delay in (0, 0.008))
    assert patient.to_dict()["mean_batch"] > 1.5 * eager.to_dict()["mean_batch"]
    assert patient.p50_s > eager.p50_s + 0.002


@pytest.fixture(scope="module")
def encoder():
    weights = [floats(1024, 1024, seed=seed) / 32 for seed in range(4)]

    def encode(x):
        for matrix in weights:
            x = np.tanh(x @ matrix)
        return x

    return mlrt.trace(encode, TensorSpec(("rows", "length", 1024), "float32"))


def test_shared_passes_read_the_weights_once(cache, encoder, monkeypatch):
    shapes = {"rows": 1, "length": 2}
    summary = under_load(encoder, 100, shapes=shapes).to_dict()
    assert summary["batched"]["max_rate"] > 2 * summary["unbatched"]["max_rate"]
    assert summary["max_rate"] == summary["unbatched"]["max_rate"]
    assert (
        under_load(encoder.batched(), 100, shapes=shapes).max_rate == summary["batched"]["max_rate"]
    )
    monkeypatch.setattr(policy, "_FULL_ROWS", 2)  # The simulation follows the real queues' policy.
    assert under_load(encoder.batched(), 100, shapes=shapes).max_rate <= summary["max_rate"]


def test_a_what_if_changes_shared_passes_too(cache, encoder):
    usual, slower = (
        under_load(encoder.batched(), 1e4, shapes={"rows": 1, "length": 16}, times={"*": factor})
        for factor in ("1x", "3x")
    )
    assert 2 < usual.max_rate / slower.max_rate < 3  # The scheduler's time does not change.


def test_calls_need_no_worker_to_join_a_shared_pass(cache, encoder):
    question = cost_query.Question({"rows": 1, "length": 2}, {}, 1, {}, {}, None)
    subject = cost_query.subject_of(entries_of(encoder.batched()), question)
    replay = Replay(load.record(subject, Machine.current(), 1, None), workers=1, cores=2)
    for _ in range(3):
        replay.call(lambda ns: None)
    replay.finish()
    assert [queue.sizes for queue in replay.queues.values()] == [[3]]


@pytest.fixture
def calibrate(cache, monkeypatch):
    """Return a function that calibrates an ideal machine of so many cores, but for some rates."""

    def save(cores, rates):
        monkeypatch.setattr(cpu_limits, "usable_cpus", lambda: cores)
        built_in = Calibration.load(calibration_file.BUILT_IN).rates
        free = {name: 0 for name in built_in if name.startswith(("loop.", "python.", "idle."))}
        attrs.evolve(ideal_machine(), rates=built_in | free | rates).save(cache)

    return save


@pytest.mark.parametrize(("cores", "period_ms"), [(3, 5), (2, 6), (1, 6)])
def test_an_event_loop_without_a_core_takes_its_time_from_the_workers(calibrate, cores, period_ms):
    calibrate(cores, {"loop.scheduled": 2 * MS})
    summary = under_load(slow(), 130, workers=2).to_dict()
    assert summary["max_rate"] == approx(1000 / period_ms, rel=0.03)
    assert summary["cores"] == max(2, cores)
    assert summary["with_workers_needed"]["cores"] == summary["workers_needed"] == 3


@pytest.mark.parametrize(("cores", "period_ms"), [(3, 5), (2, 6)])
def test_an_event_loop_is_slower_on_a_workers_core(calibrate, cores, period_ms):
    calibrate(cores, {"loop.scheduled": 1, "loop.warm_crowded": 2 * MS})
    assert under_load(slow(), 10, workers=2).max_rate == approx(1000 / period_ms, rel=0.1)


def test_only_threads_that_have_slept_are_slow_to_wake(calibrate):
    calibrate(2, {"loop.warm_wake": MS, "loop.scheduled": 1})
    estimate = under_load(slow(), 0.01)  # The loop wakes twice, and the worker once.
    assert (estimate.p50_s, estimate.max_rate) == approx((0.013, 100), rel=0.01)


def test_a_workers_python_between_jobs_lowers_the_highest_rate(calibrate):
    calibrate(2, {"loop.scheduled": MS, "loop.warm_job": MS})
    estimate = under_load(slow(), 0.01)
    assert (estimate.p50_s, estimate.max_rate) == approx((0.012, 1000 / 11), rel=0.01)


def test_a_batch_costs_the_event_loop_time_in_which_a_lone_worker_is_idle(calibrate):
    calibrate(2, {"loop.warm_batch": 10 * MS})
    assert under_load(joined(max_batch_size=8), 100).max_rate == approx(400, rel=0.02)


def test_a_late_timer_lengthens_the_wait_for_a_batch(calibrate):
    p50_s = []
    for late_ms, delay_s in ((0, 0.005), (3, 0.002)):
        calibrate(8, {"loop.timer": late_ms * MS})
        p50_s.append(under_load(joined(max_delay=delay_s), 100, workers=4).p50_s)
    calibrate(8, {})
    assert p50_s[1] == approx(p50_s[0], rel=0.1)
    assert p50_s[1] > under_load(joined(max_delay=0.002), 100, workers=4).p50_s


def test_weights_leave_the_cache_in_a_pause(calibrate):
    weights = [floats(512, 512, seed=seed) for seed in range(3)]
    program = mlrt.trace(lambda x: functools.reduce(np.matmul, weights, x), floats(1, 512))
    estimates = []
    for bytes_per_ns in (0, 10):
        calibrate(2, {"idle.bytes": bytes_per_ns})
        estimates.append(mlrt.cost(program, workers=1, rate=1))
    private, shared = estimates
    assert private.p50_s == approx(private.predicted_s, rel=0.01)
    assert shared.p50_s > 1.5 * private.p50_s and shared.max_rate == approx(
        private.max_rate, rel=0.1
    )


def test_idle_workers_help_a_call(cache, encoder):
    one, two = (
        under_load(encoder, 1, workers, shapes={"rows": 1, "length": 200}) for workers in (1, 2)
    )
    assert one.p50_s == approx(one.predicted_s, rel=0.2)
    assert two.p50_s == approx(two.predicted_s, rel=0.2) and two.p50_s < 0.7 * one.p50_s


def test_inline_calls_are_limited_by_the_event_loop(cache):
    estimates = [under_load(lambda x: -x, 1e6, workers) for workers in (1, 8)]
    assert estimates[0].max_rate == approx(estimates[1].max_rate)
    assert (estimates[0].to_dict()["bottleneck"], estimates[0].workers_needed) == (
        "event loop",
        None,
    )


@pytest.mark.parametrize("rate", [0, -1, math.nan, math.inf, "fast", True])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(mlrt.InputError, match="rate must be"):
        under_load(lambda x: -x, rate)
