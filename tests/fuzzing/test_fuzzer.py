"""A short run of the fuzzer, and regression tests for the faults that it has found."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import mlrt
from tests.fuzzing import large_programs


@pytest.mark.skipif(sys.platform != "linux", reason="its caps need Linux")
def test_only_mlrt_errors_come_out():
    pytest.importorskip("tensorboard", reason="the fuzzer needs the saved-model extra")
    command = [sys.executable, "-m", "tests.fuzzing", "300", str(len(large_programs.TEXTS))]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    outcomes = json.loads(process.stdout.splitlines()[-1])
    for kind in ("text", "bytecode", "metadata"):
        assert outcomes[f"{kind} refused by the rules"] and outcomes[f"{kind} ran"]
    for kind in ("bundle", "graph"):
        assert outcomes[f"{kind} refused by the rules"]


@pytest.mark.parametrize(
    "text", [large_programs.millions_of_futures, large_programs.many_results_of_many_calls]
)
def test_a_short_text_cannot_define_unlimited_values(text):
    with pytest.raises(mlrt.ProgramError, match="too many values: the limit"):
        mlrt.parse(text(250))


def test_folding_has_one_budget_for_all_functions():
    tracemalloc.start()
    try:
        mlrt.parse(large_programs.folds_in_many_functions(50))
        assert tracemalloc.get_traced_memory()[1] < 100e6  # Each of the ten could take 32 MB.
    finally:
        tracemalloc.stop()


def test_calls_that_double_do_not_hang_batch_axis_analysis():
    with pytest.raises(mlrt.ProgramError, match="nested too deeply"):
        mlrt.parse(large_programs.batched_doubling_calls(50))


def test_a_very_long_name_is_abridged():
    with pytest.raises(mlrt.ProgramError, match=r"x\.\.\.x+ is not defined") as raised:
        mlrt.parse(large_programs.long_name(1000))
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize("function", [np.linalg.svd, lambda a: np.linalg.lstsq(a, a[:, :1])[0]])
def test_an_infinity_does_not_hang_lapack(function):
    matrix = np.random.default_rng(0).random((5, 5))
    program = mlrt.trace(lambda a: function(a), matrix)
    matrix[0, 0] = np.inf
    with pytest.raises(mlrt.KernelError, match="infinity"):
        program.run_sync(matrix)
