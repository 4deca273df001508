"""The table in docs/onnx.md. `python -m tests.frontends.onnx.test_support_table` rewrites it."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from onnx import defs

from mlrt.frontends.onnx import registry
from mlrt.frontends.onnx.operator_resolution import builtin_definition
from mlrt.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET

PAGE = Path(__file__).parents[3] / "docs/onnx.md"
TABLE = re.compile(r"^\| domain \| family \| operators \|\n(\|.*\n)*", re.MULTILINE)
OPSETS = range(OLDEST_OPSET, NEWEST_OPSET + 1)


def family(definition):
    """The row of an operator in the table: the name of its translator's module."""
    if isinstance(definition, defs.OpSchema):
        return "expanded from the standard's function body"
    function = inspect.unwrap(definition)
    return getattr(function, "func", function).__module__.rpartition(".")[2]


def operators():
    """Each operator of the standard, with its definition at each opset that has it."""
    for name in sorted({entry.name for entry in defs.get_all_schemas() if not entry.domain}):
        if definitions := {
            opset: builtin_definition(name, "", opset) for opset in OPSETS if defs.has(name, opset)
        }:
            yield name, definitions


def table():
    rows = defaultdict(list)
    for name, definitions in operators():
        since = f" ({min(definitions)})" if min(definitions) > OLDEST_OPSET else ""
        rows["ai.onnx", family(definitions[NEWEST_OPSET])].append(name + since)
    for full_name in registry.operator_names():
        domain, _, name = full_name.rpartition(".")
        if domain or not defs.has(name):
            translator = registry.translator_for(full_name, NEWEST_OPSET)
            rows[domain or "ai.onnx, in onnxruntime", family(translator)].append(name)
    ordered = sorted(rows, key=lambda row: (" " in row[0], row[0], " " in row[1], row[1]))
    lines = [f"| {' | '.join(row)} | {', '.join(rows[row])} |\n" for row in ordered]
    return "".join(["| domain | family | operators |\n|---|---|---|\n", *lines])


def test_every_operator_is_supported_at_every_opset():
    assert [name for name, definitions in operators() if None in definitions.values()] == []


def test_the_table_is_current():
    command = "python -m tests.frontends.onnx.test_support_table"
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == table(), f"run `{command}`"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text("utf-8")), "utf-8")
