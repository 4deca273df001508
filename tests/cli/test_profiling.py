import json
from pathlib import Path

import pytest

from mlrt.calibration import measure
from tests.helpers import expand, function_of
from tests.profiler.programs import FORK, ideal_machine, register


def test_cost_takes_shapes_and_what_ifs(mlrt):
    def predicted(options):
        return json.loads(mlrt(f"cost square.mlir --json {options}"))["predicted_s"]

    assert predicted("--shape x=100000000") > 100 * predicted("--shape x=10")
    assert predicted("--shape x=10 --time np.add=2s") == pytest.approx(2, rel=0.01)
    printed = mlrt("cost square.mlir")
    assert "Costs are built-in ones" in printed
    assert "Unknown sizes of x are 1 (--shape)" in printed


def test_cost_simulates_a_rate(mlrt):
    options = "square.mlir --shape x=1 --time np.add=10ms --workers 2"
    summary = json.loads(mlrt(f"cost {options} --rate 1e4 --max-batch-size 4 --json"))
    assert (summary["rate"], summary["sustainable"], summary["p50_s"]) == (1e4, False, None)
    assert summary["batched"]["max_rate"] == pytest.approx(4 * summary["max_rate"], rel=0.1)
    assert "rate must be" in mlrt(f"cost {options} --rate 0", 1)
    assert "need --rate" in mlrt(f"cost {options} --max-delay 0", 1)


def test_cost_takes_a_profile(mlrt):
    mlrt("profile square.mlir --shape x=77 --runs 3 -o p.json")
    printed = " ".join(mlrt("cost square.mlir --profile p.json").split())
    assert "[77]" in printed and "from a profile of 3 calls" in printed
    assert "cannot read it" in mlrt("cost square.mlir --profile missing.json", 1)


def test_calibrate_stores_what_cost_then_uses(mlrt, monkeypatch, tmp_path):
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path / "new" / "cache"))
    monkeypatch.setattr(measure, "measure", lambda progress: ideal_machine())
    assert Path(json.loads(mlrt("calibrate --json"))["path"]).parent.name == "cache"
    assert "Costs are calibrated for this machine" in mlrt("cost square.mlir")


def test_profile_feeds_compile_and_compare(mlrt):
    register(slow=1, quick=1)
    Path("fork.mlir").write_text(expand(FORK))
    mlrt("profile fork.mlir --runs 3 -o before.json --trace t.json --html r.html")
    mlrt("compile fork.mlir --profile before.json -o tuned.mlrt")
    counts = [json.loads(mlrt(f"info {f} --json"))["streams"] for f in ("fork.mlir", "tuned.mlrt")]
    assert counts[0] < counts[1]
    # What --json prints is a saved profile too.
    Path("after.json").write_text(printed := mlrt("profile tuned.mlrt -i x=5 --runs 2 --json"))
    assert json.loads(printed).keys() >= {"measured_s", "predicted_s"}
    assert "app.slow" in mlrt("compare before.json after.json")
    assert "2 calls" in mlrt("profile after.json")
    assert Path("r.html").read_text().startswith("<!doctype html>")
    assert "another program" in mlrt("compile square.mlir --profile after.json -o x.mlrt", 1)
    assert "not a profile" in mlrt("compare t.json after.json", 1)
    assert not Path("x.mlrt").exists()


def test_generated_indices_are_valid(mlrt):
    types = ["tensor<?x4xf32>", "tensor<3xi64>"]
    Path("take.mlir").write_text(
        function_of("%r = np.take(%a, %b) {axis = 0} return %r", types=types)
    )
    assert "np.take" in mlrt("profile take.mlir --runs 1")  # Its one row has no index 1.
    assert "Inputs were generated" in mlrt("profile take.mlir --shape a=0x4", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cost square.mlir --shape x", "expected something like input_ids=1x128"),
        ("cost square.mlir --shape x=2xb", "expected something like"),
        ("cost square.mlir --shape x=2 --shape x=3", "given twice"),
        ("cost square.mlir --shape x=2x3", "the shape of input 'x'"),
        ("cost square.mlir --shape x=2 -i x=[1]", "both a value and a shape"),
        ("cost square.mlir --time np.add=-1x", "a duration such as 5ms"),
        ("cost square.mlir --trips 5", "there is no loop"),
        ("profile square.mlir --shape x=100000000000000", "does not fit in memory"),
        ("profile square.mlir --html square.mlir", "would be overwritten"),
        ("profile square.mlir --trace nowhere/t.json", "its folder does not exist"),
        ("profile missing.json", "cannot read it"),
    ],
)
def test_mistakes(mlrt, line, message):
    assert message in mlrt(line, 1)
