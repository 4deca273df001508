"""The table of operators in docs/tflite.md. Run this module to regenerate it."""

import re
from pathlib import Path

import pytest

from tests.frontends.tflite.test_operators import CASES

reader = pytest.importorskip("mlrt.frontends.tflite.reader")
registry = pytest.importorskip("mlrt.frontends.tflite.registry")

PAGE = Path(__file__).parents[3] / "docs" / "tflite.md"
HEADING = "## Operators\n"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
# The title of each module in mlrt/frontends/tflite/operators.
FAMILIES = {
    "conv": "Convolution",
    "matmul": "Matrix multiplication",
    "pool": "Pooling",
    "resize": "Resizing",
    "activations": "Activations",
    "normalization": "Normalisation",
    "elementwise": "Elementwise",
    "quantize": "Quantization",
    "reduction": "Reductions",
    "fft": "Fourier transform",
    "layout": "Shape and layout",
    "pad": "Padding",
    "space_to_depth": "Space to depth or batch",
    "indexing": "Indexing",
    "recurrent": "Recurrent",
    "control_flow": "Control flow",
    "resources": "Variables and hash tables",
    "detection": "Detection",
    "detection_postprocess": "Custom",
    "random": "Random",
    "stablehlo": "From StableHLO",
}


def comma_separated(names):
    return ", ".join(sorted(names))


def operators_section():
    rows = {title: [] for title in FAMILIES.values()}
    for name, (translator, _) in registry.OPERATORS.items():
        rows[FAMILIES[translator.__module__.rpartition(".")[2]]].append(
            name.removeprefix("custom ")
        )
    builtins = set(reader.BUILTIN_OPERATORS.values()) - NOT_OPERATORS
    rows["Not supported"] = builtins - registry.OPERATORS.keys()
    lines = [f"| {title} | {comma_separated(names)} |" for title, names in rows.items()]
    supported = builtins & registry.OPERATORS.keys()
    count = f"mlrt imports {len(supported)} of the schema's {len(builtins)} builtin operators."
    return "\n".join([HEADING, count, "", "| family | operators |", "|---|---|", *lines, ""])


def expected_page():
    return PAGE.read_text("utf-8").partition(HEADING)[0] + operators_section()


def test_the_table_is_current():
    if len(reader.BUILTIN_OPERATORS) != 209:
        pytest.skip("the table is for the schema of tflite 2.18")
    assert PAGE.read_text("utf-8") == expected_page(), (
        "run python -m tests.frontends.tflite.test_operator_table"
    )


def test_every_operator_has_a_test():
    test_sources = "".join(
        path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py")
    )
    tested = {case.name for case in CASES} | set(re.findall(r'"(\w+)"', test_sources))
    assert {name.removeprefix("custom ") for name in registry.OPERATORS} <= tested


if __name__ == "__main__":
    PAGE.write_text(expected_page(), "utf-8")
