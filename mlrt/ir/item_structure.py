"""The `structure` attribute of `mlrt.emit`, which says how the op's operands nest in an item.

It is written like a Python literal, with `_` for each operand in turn:

    {'token': _, 'best': (_, _), 'stage': 'draft', 'span': Span(start=_, stop=_)}

The text is parsed, and never evaluated. A call stands for a named tuple, since a saved program
cannot refer to a class.
"""

from __future__ import annotations

import ast
import collections
import functools
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from mlrt_ops.core.types import RuleError

OPERAND = "_"
ItemBuilder: TypeAlias = Callable[[Iterator[Any]], Any]  # Takes the operands, and returns the item.


@functools.lru_cache(maxsize=256)  # The op's type rule runs again in each pass.
def item_builder(structure: str | None, operand_count: int) -> ItemBuilder:
    """Return the function that makes an item. Raises RuleError if `structure` does not fit.

    With no structure, one operand is the item, and any other number of them make a tuple.
    """
    if structure is None:
        return next if operand_count == 1 else tuple
    try:
        tree = ast.parse(structure.strip(), mode="eval").body
        build = _builder_of(tree)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise RuleError(
            f"the structure {reprlib.repr(structure)} is not valid: write tuples, lists and dicts "
            f"as in Python, with {OPERAND} for each operand"
        ) from None
    if (places := _count_places(tree)) != operand_count:
        raise RuleError(f"the structure has places for {places} operands, not {operand_count}")
    return build


def _count_places(tree: ast.expr) -> int:
    class_names = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return sum(isinstance(node, ast.Name) and node not in class_names for node in ast.walk(tree))


def _builder_of(node: ast.expr) -> ItemBuilder:
    match node:
        case ast.Name(name) if name == OPERAND:
            return next
        case ast.Constant(None | str() as constant):
            return lambda operands: constant
        case ast.Tuple(children):
            return _container_builder(tuple, children)
        case ast.List(children):
            return _container_builder(list, children)
        case ast.Dict(key_nodes, children):
            keys = dict.fromkeys(ast.literal_eval(key) for key in key_nodes if key)
            if len(keys) == len(children):
                return _container_builder(lambda x: dict(zip(keys, x, strict=True)), children)
        case ast.Call(ast.Name(name), [], fields) if all(field.arg for field in fields):
            named_tuple = _named_tuple(name, tuple(str(field.arg) for field in fields))
            return _container_builder(named_tuple._make, [field.value for field in fields])
    raise ValueError(node)


def _container_builder(make: Callable[[list[Any]], Any], children: list[ast.expr]) -> ItemBuilder:
    builders = [_builder_of(child) for child in children]
    return lambda operands: make([build(operands) for build in builders])


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)
