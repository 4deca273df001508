"""The table of operators in docs/tflite.md. Run this module to write it again."""

import re
from pathlib import Path

import pytest

from tests.frontends.tflite.test_operators import CASES

reader = pytest.importorskip("mlrt.frontends.tflite.reader")
registry = pytest.importorskip("mlrt.frontends.tflite.registry")

PAGE = Path(__file__).parents[3] / "docs" / "tflite.md"
HEADING = "## Operators\n"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
FAMILIES = {
    "products": "Products and convolutions",
    "windows": "Pooling and resizing",
    "activations": "Activations",
    "arithmetic": "Elementwise",
    "reduction": "Reductions",
    "layout": "Layout",
    "indexing": "Indexing",
    "recurrent": "Recurrent",
    "control": "Control and resources",
    "detection": "Detection",
    "chance": "Random",
    "stablehlo": "From StableHLO",
}


def listed(names):
    return ", ".join(sorted(names))


def section():
    rows = {title: [] for title in FAMILIES.values()}
    for name, (translator, _) in registry.OPERATORS.items():
        rows[FAMILIES[translator.__module__.rpartition(".")[2]]].append(name)
    known = set(reader.OPERATORS.values()) - NOT_OPERATORS
    rows["Not supported"] = known - registry.OPERATORS.keys()
    lines = [f"| {title} | {listed(names)} |" for title, names in rows.items()]
    count = (
        f"mlrt imports {len(registry.OPERATORS)} of the schema's {len(known)} builtin operators."
    )
    return "\n".join([HEADING, count, "", "| family | operators |", "|---|---|", *lines, ""])


def page():
    return PAGE.read_text("utf-8").partition(HEADING)[0] + section()


def test_the_table_is_current():
    if len(reader.OPERATORS) != 209:
        pytest.skip("the table is for the schema of tflite 2.18")
    assert PAGE.read_text("utf-8") == page(), (
        "run python -m tests.frontends.tflite.test_operator_table"
    )


def test_every_operator_has_a_test():
    others = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    tested = {each.name for each in CASES} | set(re.findall(r'"([A-Z_0-9]+)"', others))
    assert registry.OPERATORS.keys() <= tested


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
