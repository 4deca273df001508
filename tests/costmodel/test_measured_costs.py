"""`mlrt.cost(profile=...)`. The profiles are of real calls, whose times the tests then replace."""

from pathlib import Path

import numpy as np
import pytest
import trio
from pytest import approx

import mlrt
from mlrt import TensorSpec
from mlrt.costmodel import load
from tests.helpers import floats
from tests.helpers import program as parse
from tests.profiler.programs import FORK, PROMISES, profile_of, register, with_times

pytestmark = pytest.mark.usefixtures("ideal")
ROWS = TensorSpec(("rows", 256), "float32")


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(load, "_STEP_BUDGET", 6_000)


def profiled(program, *inputs):
    program.run_sync(*inputs)
    with mlrt.profile() as profile:
        program.run_sync(*inputs)
    return profile


def test_measured_times_replace_stated_ones_and_what_ifs_apply_on_top():
    profile = with_times(profile_of(FORK), {"app.slow": 3, "app.quick": 4, "app.remote": 5})

    def predicted_ms(**options):
        return approx(
            mlrt.cost(parse(FORK), profile=profile, **options).predicted_s * 1e3, abs=0.01
        )

    assert [predicted_ms(workers=1), predicted_ms(workers=2)] == [7, 5]
    assert predicted_ms(workers=2, times={"app.slow": "3x"}) == 9
    summary = mlrt.cost(parse(FORK), profile=profile).to_dict()
    assert "from a profile of 3 calls" in summary["note"] and not summary["assumptions"]


def test_the_profiles_shapes_serve_unless_others_are_given():
    weights = floats(256, 256)
    program = mlrt.trace(lambda x: x @ weights, ROWS)
    profile = with_times(profiled(program, floats(600, 256)), {"np.matmul": 50})
    same, double = (
        mlrt.cost(program, profile=profile, shapes=shapes) for shapes in ({}, {"rows": 1200})
    )
    assert same.to_dict()["inputs"] == {"x": "float32[600, 256]"}
    assert (same.predicted_s, double.predicted_s) == approx((0.05, 0.1), rel=0.1)


@pytest.mark.parametrize("batches", [False, True])
def test_a_saved_profile_gives_open_sizes_and_trips(tmp_path, batches):
    weights, found = floats(256, 256), TensorSpec(("hits", 256), "float32")
    search = mlrt.kernel("app.search", results=[found])(lambda x: floats(300, 256))
    step = mlrt.kernel("app.step", results=[TensorSpec((), "int64")])(lambda n: n + 1)

    def answer(x):
        return search(x) @ weights, mlrt.while_loop(lambda n: n < 37, step, np.int64(0))

    program = mlrt.trace(answer, ROWS)
    program = program.batched() if batches else program
    profiled(program, floats(1, 256)).save(tmp_path / "p.json")

    def rows_and_trips(**options):
        profile = mlrt.Profile.load(tmp_path / "p.json")
        summary = mlrt.cost(program, profile=profile, **options).to_dict()
        kernels = {kernel["name"]: kernel for kernel in summary["kernels"]}
        assert not summary["assumed_shapes"]
        return kernels["np.matmul"]["flops"] / (2 * 256 * 256), kernels["app.step"]["runs"]

    assert rows_and_trips() == (300, 37)
    assert rows_and_trips(shapes={"hits": 20}, trips={"*": 5}) == (20, 5)


def test_the_comparison_with_batching_uses_the_measurements_too():
    weights = floats(256, 256)
    program = mlrt.trace(lambda x: x @ weights, ROWS)
    profile = with_times(profiled(program, floats(600, 256)), {"np.matmul": 50})
    summary = mlrt.cost(program, profile=profile, rate=0.1).to_dict()
    assert [summary[mode]["p50_s"] for mode in ("unbatched", "batched")] == approx(
        [0.05, 0.05], rel=0.05
    )


def test_calls_under_load_vary_as_the_profiled_ones_did():
    def under_load(**totals):
        profile = with_times(profile_of(PROMISES), {"app.quick": 10, "app.remote": 20}, **totals)
        return mlrt.cost(parse(PROMISES), profile=profile, workers=1, rate=0.01)

    steady = under_load(computing=[10], waiting=[20])
    assert (steady.p50_s, steady.p95_s, steady.max_rate) == approx((0.03, 0.03, 100), rel=0.01)
    slow_work = under_load(computing=[10] * 9 + [110])
    assert (slow_work.p50_s, slow_work.p95_s, slow_work.max_rate) == approx(
        (0.03, 0.13, 50), rel=0.02
    )
    slow_waits = under_load(waiting=[20] * 9 + [200])
    assert (slow_waits.p50_s, slow_waits.p95_s) == approx((0.03, 0.21), rel=0.01)


def test_a_profile_records_how_its_calls_vary():
    totals = profile_of(PROMISES, calls=4)._record.subjects[0].totals
    for quantiles in (totals.computing, totals.waiting):
        assert quantiles == sorted(quantiles) and 1 < len(set(quantiles)) <= 4


def test_a_profile_of_version_1_serves():
    profile = mlrt.Profile.load(Path(__file__).parents[1] / "profiler/golden_profile_v1.json")
    register()
    measured_s = sum(kernel["measured_s"] for kernel in profile.to_dict()["kernels"])
    assert mlrt.cost(parse(PROMISES), profile=profile, rate=0.01).p50_s == approx(
        measured_s, rel=0.01
    )


def test_profiles_that_cannot_serve_are_refused():
    other = profile_of(PROMISES)
    with pytest.raises(mlrt.InputError, match="of another program"):
        mlrt.cost(parse(FORK), profile=other)
    with pytest.raises(mlrt.InputError, match=r"profile must be an mlrt\.Profile.*not str"):
        mlrt.cost(parse(FORK), profile="p.json")
    with pytest.raises(mlrt.InputError, match=r"later must be an mlrt\.Profile"):
        other.compare("p.json")
    program = mlrt.trace(np.tanh, ROWS).batched()

    async def burst():
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(program.run, floats(1, 256))

    with mlrt.profile() as profile:
        trio.run(burst)
    with pytest.raises(mlrt.InputError, match="ran in batches"):
        mlrt.cost(program, profile=profile)
