import json
import typing
from importlib.util import find_spec
from pathlib import Path

import attrs
import numpy as np
import pytest
from pytest import approx

import mlrt
from mlrt import json_files, passes
from mlrt.api.program import Program, first_entry
from mlrt.calibration import fitting, measure, native_probes, native_times, probes
from mlrt.calibration.fitting import Timing
from mlrt.costmodel import calibration_file
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.calibration_file import Calibration, Sample, cpu_name
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.native_rates import NativeRates, usual_rate
from mlrt.costmodel.step_features import PlanModel, RegionModel
from mlrt.profiler import text_reports
from mlrt_ops.core import types
from mlrt_ops.cpu.microkernels import Microkernel, StageKernel
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.kernels import KERNELS
from tests.helpers import SQUARE, floats
from tests.profiler.programs import ideal_machine

GOLDEN = Path(__file__).with_name("golden_calibration_v1.json")


def calibration_note():
    estimate = mlrt.cost(mlrt.parse(SQUARE))
    return estimate.to_dict()["calibrated"], " ".join(str(estimate).split())


def test_the_output_says_which_costs_serve(cache):
    assert calibration_note()[0] is False
    assert (
        "built-in ones: this machine is not calibrated. Run `mlrt calibrate`"
        in calibration_note()[1]
    )
    ideal_machine().save(cache)
    assert calibration_note()[0] is True
    attrs.evolve(ideal_machine(), cpu="Z80").save(cache)
    assert "built-in ones: the calibration is of another CPU (Z80)" in calibration_note()[1]
    cache.write_text(cache.read_text()[:100])
    assert calibration_note()[0] is False
    assert "damaged" in calibration_note()[1]


def test_a_kernel_is_priced_like_the_samples_nearest_to_it():
    small, large = (CostFeatures("np.sort", "f32", 0, n, n / 10, 100, 100) for n in (10**4, 10**8))
    samples = [Sample(small, 2 * small.reference_ns, 1), Sample(large, 8 * large.reference_ns, 0)]
    model = Machine(attrs.evolve(ideal_machine(), samples=samples))
    assert model.price(small).compute_ns == approx(samples[0].ns, rel=0.01)
    larger = model.price(attrs.evolve(large, reference_ns=large.reference_ns * 2))
    assert (larger.compute_ns, larger.serial) == approx((2 * samples[1].ns, 0), rel=0.01, abs=0.01)


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_loads_whole(version):
    path = GOLDEN.with_name(f"golden_calibration_v{version}.json")
    loaded, saved = Calibration.load(path), json.loads(path.read_text())
    assert saved["version"] == version
    assert (
        json.loads(json.dumps(attrs.asdict(loaded)))
        == {"rates": {}, "spread": []} | saved["record"]
    )
    sample = loaded.samples[0]
    price = Machine(loaded).price(sample.load)
    assert price.warm_ns + price.compute_ns == approx(sample.ns, rel=0.2)


def test_a_calibration_of_version_1_scales_the_native_rates_to_its_machine(cache):
    weights = floats(256, 256)
    program = mlrt.trace(lambda x: np.tanh(x @ weights) @ weights, floats(400, 256))
    saved, times = json.loads(GOLDEN.read_text()), []
    for ns in (1e5, 3e5):
        load = CostFeatures("np.matmul", "matrix", 10**7, 10**5, 1e5, form="taped")
        old = attrs.evolve(Calibration.load(GOLDEN), cpu=cpu_name(), samples=[Sample(load, ns, 0)])
        fields = {name: getattr(old, name) for name in saved["record"]}
        record = attrs.make_class("Version1", list(fields))(**fields)
        cache.write_text(json_files.encode("calibration", 1, record))
        summary = mlrt.cost(program, workers=1).to_dict()
        assert summary["calibrated"] and "by an older mlrt" in summary["note"]
        times.append(summary["work_s"])
    assert times[1] / times[0] == approx(3, rel=0.1)


def test_a_calibration_times_every_sweep_and_survives_saving(cache, monkeypatch):
    sweeps = {name: sweep[:1] for name, sweep in native_probes.sweeps().items()}
    monkeypatch.setattr(native_probes, "sweeps", lambda: sweeps)
    memory_probes = native_probes.memory_probes()[:1]
    monkeypatch.setattr(native_probes, "memory_probes", lambda: memory_probes)
    for name in ("pause_probes", "crowding_probes"):
        monkeypatch.setattr(native_probes, name, lambda: memory_probes * 2)
    monkeypatch.setattr(native_times, "BALLAST_BYTES", (0, 1 << 22))
    steps = []
    measured = measure.measure(lambda what, done: steps.append(what), budget_s=1e-3)
    measured.save(cache)
    assert Calibration.load(cache) == measured
    assert set(steps) >= {"dispatch", "hand-offs", "memory", *probes.sweeps(), *sweeps}
    needs_an_extra = set() if find_spec("re2") else {"nn.regex_replace", "nn.string_fingerprint"}
    assert set(measured.dispatch) >= set(KERNELS) - needs_an_extra
    assert {sample.load.kernel for sample in measured.samples} >= {"np.matmul", "relayout"}
    assert set(measured.rates) >= {"gemm.multiply_add", "read.22", "python.variable"}
    assert set(measured.rates) >= {"idle.bytes", "loop.cold_batch", "profile.clock", "gemm.best"}
    assert measured.spread == sorted(measured.spread) and measured.overheads.crowding >= 1
    assert "memory bandwidth" in text_reports.format_calibration(measured.summary() | {"path": ""})


def commands_of(probe):
    sketch = probes.Sketch()
    entry = first_entry(Program(passes.optimize(sketch.module(probe(sketch)))))
    inputs = [AbstractValue(types.type_of(x)) for x in sketch.inputs]
    attempt = entry.plan.functions[entry.name].whole
    model = attempt and PlanModel(entry.plan, entry.name).model_region(attempt, inputs, 1)
    return model if isinstance(model, RegionModel) else None


@pytest.fixture(scope="module")
def lowered_probes():
    all_probes = [probe for sweep in native_probes.sweeps().values() for probe in sweep]
    yield list(filter(None, map(commands_of, all_probes)))
    probes.forget_noise()


def test_the_probes_reach_every_microkernel(lowered_probes):
    nests = [
        x for model in lowered_probes for x in loop_nests(schedule(model.lowered.commands.steps, 1))
    ]
    kernels = {command.microkernel for nest in nests for command in nest.commands}
    # A stage only runs other plans' commands.
    assert {type(x) for x in kernels} >= set(typing.get_args(Microkernel)) - {StageKernel}
    assert {getattr(x, "mode", "") for x in kernels} >= {
        "gemv",
        "widening_gemm",
        "block_gemm",
        "max",
    }
    assert any(getattr(x, "has_epilogue", False) for x in kernels)
    assert any(nest.bands for nest in nests)


def test_the_fit_recovers_a_machine_from_noisy_times_and_predicts_other_commands(lowered_probes):
    commands = [x for model in lowered_probes for phase in model.features.phases for x in phase]
    rng = np.random.default_rng(0)
    truth = NativeRates(
        {
            name: usual_rate(name) * rng.uniform(0.4, 2.5)
            for name in Calibration.load(calibration_file.BUILT_IN).rates
        }
    )
    times = [truth.alone(command, 1 << 23).ns for command in commands]
    noise = rng.normal(1, 0.03, len(times)) * rng.choice([1, 3], len(times), p=[0.95, 0.05])
    timings = [
        Timing(ns, 1, [(x, 1)], 1 << 23, {}) for x, ns in zip(commands, times * noise, strict=True)
    ]
    fitted = NativeRates(fitting.fit(timings[::3]))
    errors = [
        abs(fitted.alone(x, 1 << 23).ns / ns - 1) for x, ns in zip(commands, times, strict=True)
    ]
    assert np.quantile(errors, 0.9) < 0.06


def test_the_built_in_costs_name_real_kernels():
    named = {sample.load.kernel for sample in Calibration.load(calibration_file.BUILT_IN).samples}
    assert named - set(KERNELS) == {"relayout"}


def test_a_cache_that_cannot_be_written_is_reported_before_measuring(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(mlrt.InputError, match="set MLRT_CACHE_DIR"):
        calibration_file.prepare_calibration_path()
