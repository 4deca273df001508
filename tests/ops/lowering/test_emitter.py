"""Lowering is independent of the back end that implements its `Emitter`."""

from pathlib import Path

from tests.faults import run_script


def test_kernels_lower_to_another_back_end_without_importing_the_cpu_one():
    run_script(Path(__file__).with_name("numpy_emitter.py").read_text())
