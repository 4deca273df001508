import asyncio
import gc
import socket
import sys

import numpy as np
import pytest

import mlrt
from mlrt.cli import main
from mlrt.extras import needs_extra
from mlrt.serving import server
from tests.helpers import floats


def test_a_short_soak_that_sigterm_ends():
    soak = pytest.importorskip("tests.serving.soak")  # It needs gRPC.
    with soak.running_server() as running:
        outcomes = asyncio.run(soak.soak(running, 400, versions=2)).outcomes
    assert outcomes["HTTP good: 200"] > 50 and outcomes["gRPC good: 200"] > 50
    assert outcomes["HTTP left while waiting"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs `mlrt serve`, and returns its exit status and stderr."""
    monkeypatch.chdir(tmp_path)
    for function in ("collect", "freeze"):  # The command would freeze the whole of pytest.
        monkeypatch.setattr(gc, function, lambda *_: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    rows = mlrt.TensorSpec(("batch", "n"), "float32")
    mlrt.trace(lambda x: x + 1, rows).save("apart.mlrt")
    mlrt.trace(lambda x: np.cumsum(x, 0), rows).save("mixed.mlrt")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mlrt", "serve", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, capsys.readouterr().err

    return run


@pytest.fixture
def calls(monkeypatch):
    """The arguments with which the command would have started its server."""
    calls = []
    monkeypatch.setattr(server, "serve_until_signalled", lambda *args: calls.append(args))
    return calls


@pytest.mark.parametrize(
    ("flags", "batched", "is_warned"),
    [
        ("", ["c"], False),
        ("--max-batch-size 8", ["a", "c"], True),
        ("--assume-independent all", ["a", "b", "c"], False),
        ("--max-batch-size 1", [], False),
    ],
)
def test_models_are_batched_where_that_is_safe_and_pays(flags, batched, is_warned, command, calls):
    weights = np.ones((1024, 1024), np.float32)
    rows = mlrt.TensorSpec(("batch", 16, 1024), "float32")
    mlrt.trace(lambda x: x @ weights, rows).save("heavy.mlrt")
    status, printed = command(f"a=apart.mlrt b=mixed.mlrt c=heavy.mlrt {flags}")
    ((service, _, settings, _),) = calls
    assert (status, settings.host, settings.port, settings.grpc_port) == (
        0,
        "127.0.0.1",
        8000,
        None,
    )
    models = service.catalog.models()
    assert [model.name for model in models if "batch_function" in model.program.text()] == batched
    assert ("b is served as it is" in printed) == is_warned


def test_a_saved_batched_program_warns_only_of_options_that_it_ignores(command, calls):
    mlrt.load("apart.mlrt").batched().save("batched.mlrt")
    assert command("a=batched.mlrt") == (0, "")
    for flags, wanted in [("--max-delay 1", 0), ("--max-batch-size 1", 0), ("--pad n=0", 1)]:
        status, printed = command(f"a=batched.mlrt {flags}")
        assert status == wanted and "keeps the batching options" in printed


def test_warm_up_takes_the_sizes_that_a_kernel_names(command, calls, templates):
    table, spec = floats(96, 96), mlrt.TensorSpec(("candidates", "length"), "int64")
    tokenize = mlrt.kernel("test.pairs", results=[spec])(lambda n: np.zeros((n, 30), np.int64))

    def score(count):
        return np.tanh(mlrt.nn.embedding(tokenize(count), table) @ table)

    mlrt.trace(score, np.int64(0)).save("rank.mlrt")
    assert command("a=rank.mlrt b=apart.mlrt --warm-up candidates=8 --warm-up length=40")[0] == 0
    assert templates
    templates.clear()
    assert calls[0][0].catalog.served["a"].program(5)["output_0"].shape == (5, 30, 96)
    assert not templates


def test_the_log_level(command, calls):
    reason = "a is not batched, since"
    assert reason in command("a=apart.mlrt --log-level INFO")[1]
    assert command("b=mixed.mlrt --max-delay 1 --log-level error") == (0, "")


def test_an_empty_repository_waits_for_models(command, calls, tmp_path):
    (tmp_path / "models").mkdir()
    status, printed = command("--repository models --pad length=0")
    assert status == 0 and "--pad: no input has" in printed and calls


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
        ("a=apart.mlrt --keep-alive 1e9", "a timeout must be"),
        ("a=apart.mlrt --function b=main", "there is no model 'b'"),
        ("a=apart.mlrt --warm-up length=512", "named 'length'; there are ['batch', 'n', 'x']"),
        ("a=apart.mlrt --warm-up x=1x2x3", "'x'"),
        ("--repository absent", "cannot read the repository"),
        ("", "nothing to serve"),
    ],
)
def test_mistakes(line, message, command):
    status, printed = command(f"{line} --port 0")
    assert status == 1 and message in printed


@pytest.mark.parametrize("flags", ["--port", "--port 0 --grpc-port"])
def test_a_port_that_is_taken(flags, command):
    if "grpc" in flags:
        pytest.importorskip("grpc")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, printed = command(f"a=apart.mlrt {flags} {taken.getsockname()[1]}")
    assert status == 1 and "already in use" in printed


@pytest.mark.parametrize("package", ["uvicorn", "grpc", "msgspec"])
def test_a_missing_extra_is_named(package, command, monkeypatch):
    monkeypatch.delattr(mlrt, "serving")
    for name in [name for name in sys.modules if name.startswith("mlrt.serving")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    flags, message = "--port 0", f"serving {needs_extra('serve-http')}"
    if package == "grpc":
        flags, message = "--port 0 --grpc-port 0", f"serving over gRPC {needs_extra('serve')}"
    assert command(f"a=apart.mlrt {flags}") == (1, f"error: {message}\n")
