"""`MLRT_NATIVE`: native code turned off, or made to report every failure."""

import numpy as np
import pytest

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt_ops.cpu import assembler
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.thread_pool import IntraOpPool
from tests.faults import run_script
from tests.helpers import floats

W, X = floats(96, 96, seed=1) / 10, floats(300, 96)
FUNCTIONS = {
    "whole function": lambda x: np.tanh(x @ W) @ W,
    "single kernel": lambda x: x @ W,
    "inside try_call": lambda x: mlrt.try_call(lambda: x @ W, lambda: x @ W),
}


def break_compiling(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(assembler, "assemble", broken)
    return "failed to compile.*no such instruction"


def break_running(monkeypatch):
    monkeypatch.setattr(IntraOpPool, "launch", lambda *arguments: Status.INDEX_OUT_OF_RANGE)
    return "failed where NumPy did not: an index is out of range"


@pytest.mark.parametrize("fault", [break_compiling, break_running])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_strict_mode_raises_where_the_default_warns(function, fault, monkeypatch, caplog):
    problem = fault(monkeypatch)
    strict = mlrt.trace(function, X)
    for _ in range(2):
        with pytest.raises(mlrt.KernelError, match=f"test_native_mode.py.*{problem}.*strict"):
            strict(X)
    monkeypatch.delenv("MLRT_NATIVE")
    program = mlrt.trace(function, X)
    caplog.clear()
    (expected,) = interpret(program._module, "main", [X])
    for _ in range(3):
        np.testing.assert_allclose(program(X)["output_0"], expected, atol=1e-4)
    warnings = [record.getMessage() for record in caplog.records]
    assert warnings and len(warnings) == len(set(warnings))
    assert all("NumPy runs in its place" in warning for warning in warnings)


def test_bad_input_is_the_users_error_in_strict_mode_too(caplog):
    program = mlrt.trace(lambda x, i: np.tanh(np.take(x, i, 0) @ W), X, np.arange(300))
    with pytest.raises(mlrt.KernelError, match="np.take.*out of bounds"):
        program(X, np.arange(300) + 1)
    assert not caplog.records


def test_values_that_are_left_to_numpy_by_design_are_a_warning(caplog):
    filters, image = floats(64, 64, 3, 3), floats(1, 64, 32, 32)
    program = mlrt.trace(lambda x: np.abs(mlrt.nn.conv(x, filters)), image)
    image[0, 0, 9, 9] = np.inf
    assert np.isinf(program(image)["output_0"]).sum() == 64 * 9
    assert "not finite" in caplog.text


def test_turned_off_it_never_imports_llvm():
    script = """
    import sys
    import numpy as np, mlrt
    w, x = np.ones((256, 256), "f4") / 256, np.ones((256, 256), "f4")
    program = mlrt.trace(lambda x: np.tanh(x @ w) * x + 1, x)
    with mlrt.profile() as profile:
        assert np.allclose(program(x)["output_0"], np.tanh(1) + 1)
    str(profile), mlrt.cost(program), mlrt.fit_memory(program, "1GB")[0](x)
    plan = program.explain()
    print(plan.native_share, "llvmlite" in sys.modules, plan.regions[0].reason)
    """
    assert run_script(script, MLRT_NATIVE="0").stdout.split(maxsplit=2) == [
        "0.0",
        "False",
        "native code is turned off, by MLRT_NATIVE=0\n",
    ]
    assert run_script(script, MLRT_NATIVE="1").stdout.split() == ["1.0", "True", "None"]


async def test_a_program_keeps_the_mode_that_it_was_made_in(monkeypatch, launches):
    monkeypatch.setenv("MLRT_NATIVE", "0")
    program = mlrt.trace(lambda x: (x @ W, np.tanh(x @ W.T)), X)
    monkeypatch.setenv("MLRT_NATIVE", "strict")
    async with mlrt.open_runtime(2) as runtime:
        await runtime.start(program, X)["output_1"]
    assert not launches


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("MLRT_NATIVE", "off")
    with pytest.raises(mlrt.InputError, match="MLRT_NATIVE must be 0, 1 or strict, not 'off'"):
        mlrt.trace(np.negative, X)
