"""Writes the importer's op_definitions.txt, for the operators that docs/saved-model.md lists."""

import re
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.framework import op_def_registry

ROOT = Path(__file__).parents[4]


def write():
    table = (ROOT / "docs/saved-model.md").read_text("utf-8").partition("## Operators")[2]
    names = re.findall(r"\w+", " ".join(row.split("|")[2] for row in table.split("|\n")[2:-1]))
    lines = [
        text_format.MessageToString(_essentials(op_def_registry.get(name)), as_one_line=True)
        for name in sorted(names)
    ]
    destination = ROOT / "mlrt/frontends/saved_model/op_definitions.txt"
    destination.write_text("\n".join([*lines, ""]), "utf-8")


def _essentials(op):
    short = op_def_pb2.OpDef(name=op.name)
    for x in op.output_arg if len(op.output_arg) > 1 else ():
        short.output_arg.add(
            name=x.name, number_attr=x.number_attr, type_list_attr=x.type_list_attr
        )
    for x in op.attr:
        if x.HasField("default_value"):
            short.attr.add(name=x.name, default_value=x.default_value)
    return short
