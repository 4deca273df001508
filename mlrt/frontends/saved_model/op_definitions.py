"""The names of each supported operator's outputs, and the defaults of its attributes.

A function refers to an output by name, and a saved node omits attributes that have their default.
A model lists such definitions too, but not for operators that occur only in loops or branches.
The tests' oracle writes op_definitions.txt from TensorFlow's registry, one `OpDef` a line.
"""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from google.protobuf import text_format
from tensorboard.compat.proto import op_def_pb2


@functools.cache
def _lines() -> dict[str, str]:
    text = resources.files(__package__).joinpath("op_definitions.txt").read_text("utf-8")
    return {line.split('"')[1]: line for line in text.splitlines()}


def is_defined(op: str) -> bool:
    return op in _lines()


@functools.cache
def definition(op: str) -> Any:
    """The `OpDef` of an operator that `is_defined`."""
    return text_format.Parse(_lines()[op], op_def_pb2.OpDef())


@functools.cache
def defaults(op: str) -> dict[str, Any]:
    """The default `AttrValue` of each attribute that has one, for an operator that `is_defined`."""
    return {attribute.name: attribute.default_value for attribute in definition(op).attr}
