"""Takes nested tuples, lists, dicts and dataclasses apart into leaves, and puts them together."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.errors import InputError, printable

MAX_DEPTH = 64
NUMBERS = (bool, int, float, complex)
# Leaves that cannot change, nor hide a traced value.
PLAIN = (type(None), *NUMBERS, str, bytes, range, frozenset, enum.Enum, np.dtype, type)
# None for a leaf; else the container's class, its keys, and its items' structures. It is hashable.
Structure: TypeAlias = "tuple[type, tuple[Any, ...], tuple[Structure, ...]] | None"
Path: TypeAlias = tuple[Any, ...]


class AwaitableTuple(tuple[Any, ...]):
    """The results of a traced kernel, which `async def` code awaits. It counts as a tuple."""

    def __await__(self) -> Any:
        yield from ()
        return tuple(self) or None


def parts(tree: Any) -> tuple[type, tuple[Any, ...], Iterable[Any]] | None:
    """A container's class, keys and items."""
    kind = tuple if type(tree) is AwaitableTuple else type(tree)
    if kind is tuple or kind is list:
        return kind, tuple(range(len(tree))), tree
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tree.values()
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        return kind, kind._fields, tree
    if hasattr(kind, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(tree))
        if getattr(tree, "__dict__", {}).keys() <= set(names):  # Else it cannot be rebuilt.
            return kind, names, [getattr(tree, name) for name in names]
    return None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"tuples, lists and dicts nest more than {MAX_DEPTH} deep")


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if (found := parts(tree)) is None:
        leaves.append(tree)
        return None
    check_depth(depth)
    kind, keys, items = found
    return kind, keys, tuple([_flatten(item, leaves, depth + 1) for item in items])


def build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items: Iterable[Any]
    if any(children):
        items = [build(child, leaves) for child in children]
    else:
        items = itertools.islice(leaves, len(children))
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, items))  # noqa: B905 - strict is slow.
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    made: Any = object.__new__(kind)  # Its __post_init__ has had its turn.
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(made, name, item)
    return made


def leaves_like(structure: Structure, tree: Any, path: Path = ()) -> list[Any]:
    """What `tree` has where `structure` has leaves. Raises ValueError if they nest differently.

    A list may stand for a tuple, and any mapping for a dict, with its keys in any order.
    """
    if structure is None:
        return [tree]
    (_, keys, children), found = structure, parts(dict(tree) if isinstance(tree, Mapping) else tree)
    items = dict(zip(found[1], found[2], strict=True)) if found else None
    if items is None or items.keys() != set(keys):
        got = _sketch(*found[:2]) if found else "one value"
        place = f" at {format_path(path)}" * bool(path)
        raise ValueError(printable(f"expected {_sketch(*structure[:2])}{place}, got {got}"))
    pairs = zip(keys, children, strict=True)
    return [leaf for key, child in pairs for leaf in leaves_like(child, items[key], (*path, key))]


def _sketch(kind: type, keys: Sequence[Any]) -> str:
    listed = len(keys) if kind in (tuple, list) else ", ".join(map(repr, keys[:16])) or "nothing"
    return f"a {kind.__name__} of {listed}"


def paths(structure: Structure) -> list[Path]:
    if structure is None:
        return [()]
    pairs = zip(structure[1], structure[2], strict=True)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def format_path(path: Path) -> str:
    return ".".join(map(str, path))
