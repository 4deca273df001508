import socket
import sys

import numpy as np
import pytest
import trio

import mlrt
from mlrt.cli import main
from mlrt.extras import needs_extra
from mlrt.serving import server
from tests.serving import soak


def test_a_short_soak_that_sigterm_ends():
    with soak.running_server() as port:
        outcomes = trio.run(soak.soak, port, 400)[0]
    assert outcomes["good: 200"] > 100 and outcomes["left while waiting"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs `mlrt serve`, and returns its exit status and stderr."""
    monkeypatch.chdir(tmp_path)
    rows = mlrt.TensorSpec(("batch", "n"), "float32")
    mlrt.trace(lambda x: x + 1, rows).save("apart.mlrt")
    mlrt.trace(lambda x: np.cumsum(x, 0), rows).save("mixed.mlrt")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mlrt", "serve", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "batched"),
    [("", ["a"]), ("--assume-independent all", ["a", "b"]), ("--max-batch-size 1", [])],
)
def test_models_are_batched_where_that_is_safe(flags, batched, command, monkeypatch):
    calls = []
    monkeypatch.setattr(server, "serve_until_signalled", lambda *args: calls.append(args))
    status, printed = command(f"a=apart.mlrt b=mixed.mlrt {flags}")
    ((models, settings, _),) = calls
    assert (status, settings.host, settings.port) == (0, "127.0.0.1", 8000)
    assert [name for name in models if "batch_function" in models[name].text()] == batched
    assert ("b is served as it is" in printed) == (not flags)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("apart.mlrt", "expected NAME=FILE"),
        ("a/b=apart.mlrt", "a model's name"),
        ("a=apart.mlrt a=mixed.mlrt", "given twice"),
        ("a=absent.mlrt", "cannot read it"),
        ("a=apart.mlrt --function a=other", "no exported function"),
        ("a=apart.mlrt --pad length=0", "there are ['batch', 'n']"),
        ("a=apart.mlrt --pad n=zero", "not JSON"),
        ("a=mixed.mlrt --pad n=0", "Give --assume-independent all"),
        ("a=apart.mlrt --timeout inf", "a timeout must be"),
    ],
)
def test_mistakes(line, message, command):
    status, printed = command(f"{line} --port 0")
    assert status == 1 and message in printed


def test_a_port_that_is_taken(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, printed = command(f"a=apart.mlrt --port {taken.getsockname()[1]}")
    assert status == 1 and "already in use" in printed


def test_a_missing_extra_is_named(command, monkeypatch):
    for name in ("mlrt.serving.server", "mlrt.serving.connections"):
        monkeypatch.delattr(name)
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "hypercorn.config", None)
    assert command("a=apart.mlrt") == (
        1,
        f"error: serving {needs_extra('serve')}\n",
    )
