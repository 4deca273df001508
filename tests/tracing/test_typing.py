"""Type checkers, `inspect` and `help` see the signature of a decorated function."""

import inspect
import os
import pydoc
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import mlrt

ROOT = Path(__file__).parents[2]

# A line that ends in a comment must get a message with that text, and no other line may get any.
SCRIPT = """
import dataclasses
from typing import reveal_type

import mlrt

class Array: ...

@mlrt.function
def scale(x: Array, factor: float = 2.0) -> Array:
    return x

@mlrt.function(max_traces=4)
def count(x: Array, *, axis: int) -> tuple[Array, int]:
    return x, axis

@mlrt.function
async def fetch(x: Array) -> dict[str, Array]:
    return {"x": x}

class Layer:
    @mlrt.function
    def apply(self, x: Array) -> list[Array]:
        return [x]

    @mlrt.function(max_traces=4)
    async def later(self, x: Array) -> Array:
        return x

    @staticmethod
    @mlrt.function
    def static(x: Array) -> Array:
        return x

@dataclasses.dataclass
class Stage:
    typed: mlrt.Function[[Array], Array]
    bare: mlrt.Function

def call_any(function: mlrt.Function) -> None:
    reveal_type(function(1, name=2))  # is "Any"
    reveal_type(function.run_sync(1))  # is "Any"

async def main(x: Array) -> None:
    reveal_type(scale(x))  # is "Array"
    reveal_type(scale.run_sync(x, factor=3))  # is "Array"
    reveal_type(await scale.run(x))  # is "Array"
    reveal_type(scale.with_options(timeout=1)(x))  # is "Array"
    reveal_type(count(x, axis=0))  # is "tuple[Array, int]"
    reveal_type(await fetch(x))  # is "dict[str, Array]"
    reveal_type(await fetch.run(x))  # is "dict[str, Array]"
    reveal_type(fetch.run_sync(x))  # is "dict[str, Array]"
    reveal_type(Layer().apply(x))  # is "list[Array]"
    reveal_type(Layer.apply(Layer(), x))  # is "list[Array]"
    reveal_type(Layer().later.run_sync(x))  # is "Array"
    reveal_type(Layer().static(x))  # is "Array"
    reveal_type(Stage(scale, count).typed(x))  # is "Array"
    reveal_type(Stage(scale, count).bare(x, axis=0))  # is "Any"
    reveal_type(mlrt.promise())  # is "tuple[Promise, Future]"
    call_any(fetch)
    mlrt.export({"scale": scale, "count": count})

    scale(x, "twice")  # [arg-type]
    scale.run_sync("x")  # [arg-type]
    await fetch.run(1)  # [call-overload]
    count(x)  # [call-arg]
    Layer().apply(1)  # [arg-type]
    mlrt.promise()[1].set(1)  # [attr-defined]
"""


@pytest.mark.skipif(not find_spec("mypy"), reason="mypy is not installed; the lint extra has it")
def test_mypy_sees_signatures_and_promises(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    # From the root, mypy is strict, and shares the cache that `make lint` fills.
    finished = subprocess.run(
        [sys.executable, "-m", "mypy", script],
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": os.pathsep.join(["ops", "scheduler"])},
        capture_output=True,
        text=True,
    )
    messages = {}
    for line, message in re.findall(r"script\.py:(\d+): (.*)", finished.stdout):
        unqualified = re.sub(r"(\w+\.)+(?=\w)", "", message)
        messages[int(line)] = messages.get(int(line), "") + unqualified
    lines = enumerate(SCRIPT.splitlines(), 1)
    expected = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}
    output = finished.stdout + finished.stderr
    assert messages.keys() == expected.keys(), output
    for number, text in expected.items():
        assert text in messages[number], output


def scale(x: np.ndarray, factor: float = 2.0) -> np.ndarray:
    """Multiply by a factor."""
    return x * factor


class Layer:
    @mlrt.function
    def apply(self, x, *, shift=1):
        """Add a shift."""
        return x + shift


def help_text(function):
    return pydoc.render_doc(function, renderer=pydoc.plaintext)


@pytest.mark.parametrize("decorate", [mlrt.function, mlrt.function(max_traces=2)])
def test_inspect_and_help_show_the_python_function(decorate):
    for function in (decorate(scale), decorate(scale).with_options(timeout=1)):
        assert inspect.signature(function) == inspect.signature(scale)
        assert help_text(function).splitlines()[2:4] == help_text(scale).splitlines()[2:4]
        assert "Multiply by a factor." in help_text(function)


def test_inspect_and_help_show_a_method():
    assert str(inspect.signature(Layer.apply)) == "(self, x, *, shift=1)"
    assert str(inspect.signature(Layer().apply)) == "(x, *, shift=1)"
    assert "apply(x, *, shift=1)\n    Add a shift." in help_text(Layer().apply)
    assert "apply(self, x, *, shift=1)" in help_text(Layer)


def test_function_can_be_subscripted_at_run_time():
    assert mlrt.Function[[np.ndarray], float].__origin__ is mlrt.Function


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotations_may_use_names_that_only_a_type_checker_has():
    @mlrt.kernel("test.double", results=[mlrt.TensorSpec((), "float64")])
    def double(x: Absent) -> Absent:  # noqa: F821
        return x * 2

    def square(x: Absent) -> Absent:  # noqa: F821
        return x * x

    x = np.float64(3)
    assert mlrt.function(square)(x) == 9 and mlrt.grad(square)(x) == 6
    assert mlrt.function(lambda x: double(x=x))(x) == 6
