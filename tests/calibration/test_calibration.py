import json
from pathlib import Path

import attrs
import pytest
from pytest import approx

import mlrt
from mlrt.calibration import measure, probes
from mlrt.costmodel import calibration_file
from mlrt.costmodel.calibration_file import Calibration, Sample
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.machine import Machine
from mlrt.profiler import text_reports
from mlrt_ops.kernels import KERNELS
from tests.helpers import SQUARE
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


def test_version_1_still_loads():
    loaded, saved = Calibration.load(GOLDEN), json.loads(GOLDEN.read_text())["record"]
    assert json.loads(json.dumps(attrs.asdict(loaded))) == saved
    sample = loaded.samples[0]
    price = Machine(loaded).price(sample.load)
    assert price.warm_ns + price.compute_ns == approx(sample.ns, rel=0.2)


def test_a_calibration_covers_every_sweep_and_survives_saving(cache):
    steps = []
    measured = measure.measure(lambda what, done: steps.append(what), budget_s=1e-3)
    measured.save(cache)
    assert Calibration.load(cache) == measured
    assert set(steps) >= {"dispatch", "hand-offs", *probes.sweeps()}
    assert set(measured.dispatch) >= set(KERNELS)
    sampled = {sample.load.kernel for sample in measured.samples}
    assert sampled >= {"np.matmul", "nn.conv", "native", "relayout", "np.take"}
    assert "memory bandwidth" in text_reports.format_calibration(measured.summary() | {"path": ""})


def test_the_built_in_costs_name_real_kernels():
    named = {sample.load.kernel for sample in Calibration.load(calibration_file.BUILT_IN).samples}
    assert named - set(KERNELS) == {"native", "relayout"}


def test_a_cache_that_cannot_be_written_is_reported_before_measuring(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(mlrt.InputError, match="set MLRT_CACHE_DIR"):
        calibration_file.prepare_calibration_path()
