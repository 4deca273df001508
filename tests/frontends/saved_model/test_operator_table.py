"""The table of operators in docs/saved-model.md. Run this module to regenerate it."""

from pathlib import Path

from mlrt.frontends.saved_model import op_definitions, v1_control_flow
from mlrt.frontends.saved_model.registry import OPERATORS

PAGE = Path(__file__).parents[3] / "docs" / "saved-model.md"
HEADING = "## Operators\n"
# The title of each module in mlrt/frontends/saved_model/operators and mlrt/frontends/lowerings.
FAMILIES = {
    "conv": "Convolution, pooling and normalisation",
    **dict.fromkeys(("linalg", "einsum"), "Linear algebra"),
    **dict.fromkeys(("elementwise", "erfc", "activations"), "Elementwise"),
    "reduction": "Reductions",
    **dict.fromkeys(("layout", "space_to_depth"), "Shape and layout"),
    "indexing": "Indexing",
    **dict.fromkeys(("image", "resize", "colour", "detection"), "Images"),
    "signal": "Signals",
    "strings": "Strings",
    **dict.fromkeys(("parsing", "decoding"), "Parsing and decoding"),
    "sparse": "Sparse tensors",
    "ragged": "Ragged tensors",
    "control_flow": "Control flow",
    "tensor_lists": "Tensor lists",
    "variables": "Variables",
    "tables": "Hash tables",
    **dict.fromkeys(("random", "stateless_random"), "Random"),
    "basics": "Others",
}
SUPPORTED = {*OPERATORS, *v1_control_flow.OPERATORS}


def expected_page():
    rows = {title: [] for title in FAMILIES.values()}
    for name, operator in OPERATORS.items():
        rows[FAMILIES[operator.translate.__module__.rpartition(".")[2]]].append(name)
    rows["Control flow"] += v1_control_flow.OPERATORS
    lines = [f"| {title} | {', '.join(sorted(names))} |" for title, names in rows.items()]
    count = f"mlrt imports these {len(SUPPORTED)} operators."
    section = [HEADING, count, "", "| family | operators |", "|---|---|", *lines, ""]
    return PAGE.read_text("utf-8").partition(HEADING)[0] + "\n".join(section)


def test_the_table_is_current():
    advice = "run python -m tests.frontends.saved_model.test_operator_table"
    assert PAGE.read_text("utf-8") == expected_page(), advice


def test_every_operator_has_its_definition():
    undefined = {name for name in SUPPORTED if not op_definitions.is_defined(name)}
    assert not undefined, "run python -m tests.frontends.saved_model.oracle"


if __name__ == "__main__":
    PAGE.write_text(expected_page(), "utf-8")
