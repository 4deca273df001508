import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import trio
from pytest import approx

import mlrt
from mlrt import json_files
from mlrt.profiler import downsampling, json_summary, profiles, records
from mlrt.runtime import call_log
from mlrt_scheduler import trace
from tests.helpers import SQUARE, floats, forever, program
from tests.profiler.programs import FORK, PROMISES, profile_of, register

GOLDEN = {
    version: Path(__file__).with_name(f"golden_profile_v{version}.json") for version in (1, 2)
}


def test_the_critical_path_covers_the_wall_time():
    profile = profile_of(PROMISES)
    summary, subject = profile.to_dict(), profile._record.subjects[0]
    assert (summary["calls"], summary["failed"], summary["streams"]) == (3, 0, 3)
    assert sum(summary["split"].values()) == approx(profile.measured_s, abs=1e-9)
    for call in subject.timelines.values():
        edges = [edge for span in call.path for edge in (span.start, span.end)]
        assert (edges[0], edges[-1], edges[1:-1:2]) == (0, call.wall, edges[2::2])
        kernels = [
            (subject.label(span), span.state) for span in call.path if span.kernel is not None
        ]
        assert kernels == [("app.remote", "io"), ("app.quick", "compute")]
        assert len(call.handoffs) == 2


def test_kernels_have_locations_predictions_and_percentiles():
    summary = profile_of().to_dict()
    slow = next(k for k in summary["kernels"] if k["name"] == "app.slow")
    assert (slow["location"], slow["runs"]) == ("fork.py:3", 1)
    assert slow["predicted_s"] == approx(0.030, rel=0.01)
    assert 0 < slow["p50_s"] <= slow["p90_s"] <= slow["p99_s"] <= slow["max_s"]


def test_the_worst_misprediction_comes_first():
    register(quick=10**12)
    with mlrt.profile() as profile:
        program(FORK).run_sync(1)
    assert profile.to_dict()["mispredictions"][0]["name"] == "app.quick"


async def test_one_worker_makes_a_stream_wait_for_it():
    register()
    compiled = program(FORK.replace("app.remote", "np.negative"))
    with mlrt.profile() as profile:
        async with mlrt.open_runtime(workers=1) as runtime:
            await runtime.run(compiled, 1)
    subject = profile._record.subjects[0]
    first, second = (s for s in subject.typical.spans if subject.label(s).startswith("app."))
    assert first.end <= second.start or second.end <= first.start
    earlier = min(first, second, key=lambda span: span.start)
    assert profile.to_dict()["split"]["worker_s"] * 1e9 >= earlier.end - earlier.start


async def test_every_way_of_calling_is_seen_and_results_are_unchanged():
    square, x = mlrt.parse(SQUARE), floats(5)
    double = mlrt.function(lambda x: x * 2)
    with mlrt.profile() as profile:
        async with mlrt.open_runtime(workers=2) as runtime:
            results = [(await square.run(x))["y"], await runtime.start(square, x)["y"]]
            results.append((await trio.to_thread.run_sync(square.run_sync, x))["y"])
        np.testing.assert_array_equal(double(x), x * 2)
    square.run_sync(x)  # Too late.
    np.testing.assert_array_equal(results, [x * x + 1] * 3)
    summary = profile.to_dict()
    assert sorted(subject["calls"] for subject in (summary, *summary["others"])) == [1, 3]


async def test_a_call_on_futures_waits_for_them_and_has_no_prediction():
    promise, future = mlrt.promise()
    with mlrt.profile() as profile:
        async with mlrt.open_runtime() as runtime:
            outputs = runtime.start(mlrt.parse(SQUARE), future)
            await trio.testing.wait_all_tasks_blocked()
            promise.set(floats(2))
            await outputs["y"]
    assert profile.predicted_s is None
    assert profile.to_dict()["split"]["io_s"] > 0
    assert "its inputs were futures" in " ".join(str(profile).split())


def test_a_call_that_fails_is_profiled_as_far_as_it_got(monkeypatch):
    monkeypatch.setattr(trace, "MAX_EVENTS", 50)
    with mlrt.profile() as profile, pytest.raises(mlrt.DeadlineError):
        forever(1).with_options(timeout=0.3).run_sync(1)
    summary = profile.to_dict()
    assert summary["failed"] == 1
    assert summary["split"]["unrecorded_s"] > 0
    assert sum(summary["split"].values()) == approx(summary["measured_s"], abs=1e-9)


def test_memory_is_followed_and_no_tensor_is_kept():
    x = floats(200, 500)
    compiled = mlrt.trace(lambda x: np.sort(np.sort(np.sort(x, 0), 1), 0), x)
    with mlrt.profile() as profile:
        result = weakref.ref(compiled.run_sync(x)["output_0"])
    assert result() is None
    assert profile.to_dict()["peak_bytes"] == 2 * x.nbytes


def test_when_off_no_call_is_logged_and_no_logging_code_exists():
    compiled = mlrt.parse(SQUARE)
    compiled.run_sync(floats(2))
    assert compiled._entry._logged is None
    assert "trace" not in compiled._entry.generator.__code__.co_names
    with mlrt.profile():
        compiled.run_sync(floats(2))
    assert "trace" in compiled._entry.with_logging().generator.__code__.co_names
    assert call_log.profilers == []


def test_a_full_profile_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr(profiles, "MAX_EVENTS", 1)
    assert "left out 2 calls" in str(profile_of(calls=3))


def test_an_empty_profile_says_so():
    with mlrt.profile() as profile:
        pass
    with pytest.raises(mlrt.InputError, match="no call both began and ended"):
        profile.to_dict()


def test_tables_fit_80_columns_and_hold_no_control_characters():
    name = "very/long/" * 30 + "\\1B[31m" + "\N{CJK UNIFIED IDEOGRAPH-4E2D}" * 50
    text = FORK.replace('"fork.py":3:0', f'"{name}"').replace("%x", "%" + "x" * 200)
    profile = profile_of(text)
    for shown in (str(profile), profile.compare(profile), str(mlrt.cost(program(text)))):
        assert "\x1b" not in shown
        assert max(len(line.encode("gbk")) for line in shown.splitlines()) <= 80


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_profile_loads_whole_however_an_editor_rewrote_it(tmp_path, encoding):
    profile, path = profile_of(), tmp_path / "p.json"
    profile.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert mlrt.Profile.load(path)._record == profile._record


@pytest.mark.parametrize("version", range(1, records.VERSION + 1))
def test_every_version_still_loads_whole(tmp_path, version):
    loaded, saved = mlrt.Profile.load(GOLDEN[version]), json.loads(GOLDEN[version].read_text())
    assert saved["version"] == version
    # The wording of findings is no part of the format.
    kept = saved.keys() - {"format", "version", "checksum", "record", "findings"}
    assert loaded.to_dict().items() >= {key: saved[key] for key in kept}.items()
    assert (loaded.measured_s, loaded.predicted_s) == (saved["measured_s"], saved["predicted_s"])
    assert "app.remote" in loaded.to_dict()["findings"][0]["text"] and "Findings" in str(loaded)
    loaded.save(tmp_path / "again.json")
    assert mlrt.Profile.load(tmp_path / "again.json").to_dict() == loaded.to_dict()
    loaded.save_html(tmp_path / "page.html")
    loaded.save_trace(tmp_path / "trace.json")
    assert "app.remote" in loaded.compare(profile_of(PROMISES))
    assert loaded.repartition(program(PROMISES)).run_sync(1)["output_0"] == 3


def forge(change):
    """Return a function that damages a profile's text, and makes its checksum match again."""

    def damage(text):
        content = json.loads(text)
        change(content["record"]["subjects"][0])
        rest = {k: v for k, v in content.items() if k not in ("format", "version", "checksum")}
        return json.dumps(content | {"checksum": json_files._checksum(rest)})

    return damage


@pytest.mark.parametrize("version", GOLDEN)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: '{"traceEvents": []}', "not a profile that mlrt saved"),
        (lambda text: text.replace('"calls":3', '"calls":4'), "checksum does not match"),
        (lambda text: text.replace('"version":', '"version":1'), "newer"),
        (forge(lambda subject: subject.update(calls=-1)), "expected int, got -1"),
        (forge(lambda subject: subject.pop("kernels")), "expected Subject"),
        (forge(lambda subject: subject["kernels"].clear()), "a kernel that it does not have"),
        (forge(lambda subject: subject["typical"]["streams"].pop()), "a stream that it does not"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, damage, message, version):
    path = tmp_path / "p.json"
    path.write_text(damage(GOLDEN[version].read_text()))
    with pytest.raises(mlrt.InputError, match=rf"p\.json: .*{message}"):
        mlrt.Profile.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda totals: totals["critical"].pop(),
        lambda totals: totals["regions"][0]["kernels"].append(99),
        lambda totals: totals["regions"][0]["kernels"].clear(),
        lambda totals: totals["parts"].pop("gc"),
    ],
)
def test_damaged_totals_are_refused(tmp_path, change):
    path = tmp_path / "p.json"
    path.write_text(forge(lambda subject: change(subject["totals"]))(GOLDEN[2].read_text()))
    with pytest.raises(mlrt.InputError, match="damaged: its totals"):
        mlrt.Profile.load(path)


def test_another_programs_profile_is_refused():
    fork, promises = profile_of(FORK), profile_of(PROMISES)
    with pytest.raises(mlrt.InputError, match="of another program"):
        fork.repartition(program(PROMISES))
    with pytest.raises(mlrt.InputError, match="of another program"):
        fork.compare(promises)
    changes = profiles.compare_profiles(fork, promises, by_name=True)["kernels"]
    assert next(k for k in changes if k["name"] == "app.slow")["after_s"] == 0


def test_small_inputs_skip_the_streams_that_large_ones_need():
    square = mlrt.TensorSpec(("n", "n"), "float32")
    compiled = mlrt.trace(lambda x: np.sort(x @ x) + np.sort(x.T @ x), square)
    keys_by_streams = {}
    for side in (2, 300):
        x = floats(side, side)
        with mlrt.profile() as profile:
            got = compiled.run_sync(x)["output_0"]
        np.testing.assert_allclose(got, np.sort(x @ x) + np.sort(x.T @ x), atol=1e-3)
        keys = {(k.function, k.index, k.name) for k in profile._record.subjects[0].kernels}
        keys_by_streams[profile.to_dict()["streams"]] = keys
    assert keys_by_streams.keys() == {1, 2}
    assert keys_by_streams[1] == keys_by_streams[2]


def path_of(profile):
    subject = profile._record.subjects[0]
    return [(subject.label(s), s.state) for s in subject.typical.path if s.kernel is not None]


def test_the_path_goes_through_an_attempt_that_timed_out_and_then_its_fallback():
    @mlrt.kernel("app.hangs", results=[mlrt.TensorSpec((), "int64")])
    async def hangs(x):
        await trio.sleep_forever()

    spare = mlrt.kernel("app.spare", results=[mlrt.TensorSpec((), "int64")])(lambda x: x + 1)
    compiled = mlrt.trace(lambda x: mlrt.try_call(hangs, spare, x, timeout=0.2), np.int64(0))
    with mlrt.profile() as profile:
        compiled.run_sync(1)
    assert path_of(profile) == [("app.hangs", "io"), ("app.spare", "compute")]
    summary = profile.to_dict()
    assert summary["kernels"][0]["name"] == "app.hangs"
    assert summary["kernels"][0]["total_s"] == approx(summary["split"]["io_s"])


def test_a_kernel_that_fails_or_meets_the_deadline_is_listed():
    @mlrt.kernel("app.hangs", results=[mlrt.TensorSpec((), "int64")])
    async def hangs(x):
        await trio.sleep_forever()

    fails = mlrt.kernel("app.fails", results=[mlrt.TensorSpec((), "int64")])(lambda x: 1 / 0)
    for kernel, expected in ((hangs, ("app.hangs", "io")), (fails, ("app.fails", "compute"))):
        with mlrt.profile() as profile, pytest.raises(mlrt.Error):
            mlrt.trace(kernel, np.int64(0)).with_options(timeout=0.2).run_sync(1)
        assert path_of(profile) == [expected]


def test_the_prediction_mixes_branches_as_they_were_measured(ideal):
    slow = mlrt.kernel("app.rare", results=[mlrt.TensorSpec((), "int64")], cost=10**9)(abs)
    x = np.arange(40)
    compiled = mlrt.trace(lambda x: mlrt.map(lambda i: mlrt.cond(i < 10, slow, abs, i), x), x)
    with mlrt.profile() as profile:
        compiled.run_sync(x)
    assert 10 / profile.to_dict()["workers"] <= profile.predicted_s <= 10.1


def test_high_percentiles_of_few_calls_are_their_slowest():
    summary = profile_of(calls=5).to_dict()
    assert summary["p90_s"] == summary["p99_s"] == summary["max_s"]


def test_a_long_call_is_thinned_with_its_totals_kept(monkeypatch):
    compiled = mlrt.trace(
        lambda x: mlrt.while_loop(lambda y: y[0] < 4000, lambda y: np.sort(y) + 1, x), np.zeros(200)
    )
    with mlrt.profile() as profile:
        compiled.run_sync(np.zeros(200))
        whole = profile._record.subjects[0]
        monkeypatch.setattr(downsampling, "MAX_POINTS", 100)
        monkeypatch.setattr(downsampling, "_BUCKETS", 20)
    thin = profile._record.subjects[0]
    assert len(thin.typical.path) < 500 < len(whole.typical.path)
    assert len(thin.typical.spans) < 500 and len(thin.typical.memory) < 100
    assert json_summary.summarise_subject(thin) == json_summary.summarise_subject(whole)
