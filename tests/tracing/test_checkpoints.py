import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlrt
from mlrt import Variable
from tests.tracing.common import X, assert_alike

GOLDEN = Path(__file__).with_name("golden.safetensors")
GOLDEN_VALUES = {
    "step": np.array(7),
    "layer.weights": X,
    "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    "nibbles": np.array([[-8, 7]], ml_dtypes.int4),
    "phase": np.array([1 + 2j]),
    "words": np.array(["grüß", ""], object),
}


def blank(values):
    return {
        name: Variable(np.full_like(x, "?" if x.dtype == object else 0))
        for name, x in values.items()
    }


def test_a_checkpoint_of_the_first_release_still_loads():
    mlrt.load_checkpoint(GOLDEN, state := blank(GOLDEN_VALUES))
    assert_alike({name: v.read() for name, v in state.items()}, GOLDEN_VALUES)


def test_other_tools_read_and_write_them(tmp_path):
    path, state = tmp_path / "state.safetensors", {"a": {"w": Variable(X.T)}, "n": Variable(1)}
    mlrt.save_checkpoint(path, state)
    assert_alike(dict(sorted(load_file(path).items())), {"a.w": X.T, "n": np.array(1)})
    save_file({"a.w": np.ones((3, 2), np.float32), "n": np.array(4)}, path, {"format": "np"})
    mlrt.load_checkpoint(path, state)
    assert state["n"] == 4 and (state["a"]["w"] == 1).all()


def test_a_programs_variables_resume_in_another_load(tmp_path):
    total = Variable(0.0, name="total")
    mlrt.trace(total.assign_add, 1.0).save(path := tmp_path / "sum.mlrt")
    first, second = mlrt.load(path), mlrt.load(path)
    first(2.5)
    mlrt.save_checkpoint(tmp_path / "state", first)
    mlrt.load_checkpoint(tmp_path / "state", second)
    assert second(1)["output_0"] == 3.5


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "lacks 'z'"),
        ({"z": X, "extra": X}, "no variable for its 'extra'"),
        ({"z": X[:1]}, "'z' does not fit.*2x3xf32.*1x3xf32"),
        ({"z": X.astype(float)}, "'z' does not fit.*f64"),
        ({"z": X, "fixed": np.array(2)}, "not mutable"),
    ],
)
def test_a_mismatch_changes_nothing(tmp_path, stored, message):
    state = {"a": Variable(0), "fixed": Variable(1, mutable=False), "z": Variable(X * 0)}
    save_file({"a": np.array(5), "fixed": np.array(1), **stored}, path := tmp_path / "state")
    with pytest.raises(mlrt.InputError, match=f"nothing was restored.*{message}"):
        mlrt.load_checkpoint(path, state)
    assert state["a"] == 0 and not state["z"].any()


def test_a_damaged_or_missing_file_changes_nothing(tmp_path):
    data, state, path = GOLDEN.read_bytes(), blank(GOLDEN_VALUES), tmp_path / "state"
    with pytest.raises(mlrt.InputError, match="cannot read"):
        mlrt.load_checkpoint(path, state)
    for damaged in [*(data[:n] for n in range(0, len(data), 13)), data.replace(b"i4", b"i9")]:
        path.write_bytes(damaged)
        with pytest.raises(mlrt.InputError, match="not a valid"):
            mlrt.load_checkpoint(path, state)
    assert state["step"] == 0
    with pytest.raises(mlrt.InputError, match="cannot write"):
        mlrt.save_checkpoint(tmp_path / "absent" / "state", state)


KILLED = """
import resource, signal, sys
import numpy as np, mlrt, safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
mlrt.save_checkpoint(sys.argv[1], {"v": mlrt.Variable(np.full(100_000, 2.0))})
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_a_process_killed_while_saving_leaves_the_previous_checkpoint(tmp_path):
    """The system kills it when it has written half of the file."""
    path, state = tmp_path / "state", {"v": Variable(np.ones(100_000))}
    mlrt.save_checkpoint(path, state)
    assert subprocess.run([sys.executable, "-B", "-c", KILLED, path]).returncode < 0
    assert [file.stat().st_size for file in tmp_path.iterdir() if file != path] == [400_000]
    state["v"] *= 0
    mlrt.load_checkpoint(path, state)
    assert (state["v"] == 1).all()
