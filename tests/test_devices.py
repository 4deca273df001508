"""Runs `tests/devices` in a process of its own, and checks what holds without JAX."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlrt
from mlrt.api import devices
from mlrt.extras import needs_extra

FOLDER = Path(__file__).parent / "devices"
KERNELS = FOLDER / "test_kernels.py"


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX, from the xla extra")
@pytest.mark.parametrize(
    "part", [[KERNELS], [FOLDER, "--ignore", KERNELS]], ids=["kernels", "rest"]
)
def test_on_xla_cpu_devices(part):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *part], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_call_that_is_not_placed_never_imports_jax():
    script = """if True:
        import sys, mlrt, numpy as np
        program = mlrt.trace(lambda x: x @ x, np.eye(2)).with_options(device="cpu")
        program(np.eye(2)), program.explain(), program.warm_up(), mlrt.Replicas(2)
        assert not [name for name in sys.modules if name.startswith(("jax", "mlrt_ops.xla"))]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_the_extra_there_is_only_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_has_jax", lambda: False)
    assert list(map(str, mlrt.devices())) == ["cpu"]
    with pytest.raises(mlrt.InputError, match="no device 'cuda:0': the devices are cpu") as info:
        mlrt.function(np.negative).with_options(device="cuda:0")
    assert needs_extra("xla") in str(info.value)
