"""Devices through the commands, the server and the docs, and JAX's arrays on the CPU path."""

import gc
import json
import sys

import jax
import numpy as np
import pytest

import mlrt
from mlrt.cli import main
from tests import test_docs
from tests.devices.common import DEVICE
from tests.devices.test_placement import ROWS, X, assert_close, layer
from tests.tracing.test_dlpack import SHARED, spy  # noqa: F401 - a fixture.


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    mlrt.trace(layer, ROWS).save("layer.mlrt")
    np.save("x.npy", X)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mlrt", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, "".join(capsys.readouterr())

    return run


def test_run_explain_and_profile(command, traffic):
    status, output = command(f"run layer.mlrt -i x=x.npy --json --device {DEVICE}")
    assert status == 0 and len(traffic.launches) == 1
    assert_close(np.float32(json.loads(output)["output_0"]), layer(X))
    explanation = json.loads(command(f"explain layer.mlrt --json --device {DEVICE}")[1])
    ways = [(region["backend"], region["device"]) for region in explanation["regions"]]
    assert ways == [("transfer", DEVICE), ("xla", DEVICE), ("transfer", "cpu")]
    assert explanation["native_share"] == 1
    assert command(f"profile layer.mlrt --runs 3 -o p.json --html p.html --device {DEVICE}")[0] == 0
    assert "xla.launch" in command("profile p.json")[1]
    status, output = command("run layer.mlrt -i x=x.npy --device tpu:99")
    assert status == 1 and f"{DEVICE}, " in output


def test_serve(command, traffic, monkeypatch):
    from mlrt.serving import server

    services = []
    monkeypatch.setattr(
        server, "serve_until_signalled", lambda service, *_: services.append(service)
    )
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    assert command(f"serve m=layer.mlrt --max-batch-size 2 --device {DEVICE}")[0] == 0
    assert traffic.compiled == [DEVICE] * 2
    assert_close(services[0].catalog.served["m"].program(X[:2])["output_0"], layer(X[:2]))
    assert len(traffic.launches) == 1 and len(traffic.compiled) == 2


def test_the_examples_of_the_docs(tmp_path, monkeypatch):
    test_docs.test_examples_run(test_docs.DEVICES_PAGE, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", [name.replace("int64", "int32") for name in SHARED])
def test_a_program_on_the_cpu_shares_arrays_with_jax(spy, name):  # noqa: F811
    with jax.transfer_guard("allow"):
        tensor = jax.device_put(np.arange(6).reshape(2, 3).astype(name))
        received, result = spy(tensor)
        assert received.ctypes.data == tensor.unsafe_buffer_pointer() and result.dtype.name == name
        assert jax.numpy.from_dlpack(mlrt.to_dlpack(result)).tolist() == tensor.tolist()
