"""Pytrees: flattens nested tuples, lists, dicts and dataclasses into leaves, and rebuilds them."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.errors import InputError, escape_controls

MAX_DEPTH = 64  # So that a container that holds itself gets an error, not a stack overflow.
NUMBERS = (bool, int, float, complex)
# The types of leaves that are immutable, and cannot contain a traced value.
PLAIN = (type(None), *NUMBERS, str, bytes, range, frozenset, enum.Enum, np.dtype, type)
# None for a leaf; else the container's class, its keys, and its items' structures. It is hashable.
Structure: TypeAlias = "tuple[type, tuple[Any, ...], tuple[Structure, ...]] | None"
Path: TypeAlias = tuple[Any, ...]  # The keys that lead from the root to a leaf.


class AwaitableTuple(tuple[Any, ...]):
    """The results of a traced kernel, which `async def` code may await. Flattens as a tuple."""

    def __await__(self) -> Any:
        yield from ()
        return tuple(self) or None


def parts(tree: Any) -> tuple[type, tuple[Any, ...], Iterable[Any]] | None:
    """Return a container's class, keys and items, or None if `tree` is a leaf."""
    cls = tuple if type(tree) is AwaitableTuple else type(tree)
    if cls is tuple or cls is list:
        return cls, tuple(range(len(tree))), tree
    if cls is dict or cls is OrderedDict:
        return cls, tuple(tree), tree.values()
    if isinstance(tree, tuple) and hasattr(cls, "_fields"):
        return cls, cls._fields, tree  # A named tuple: `_fields` is public, despite its name.
    if hasattr(cls, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(tree))
        if getattr(tree, "__dict__", {}).keys() <= set(names):  # Else it cannot be rebuilt.
            return cls, names, [getattr(tree, name) for name in names]
    return None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` in order, and the structure from which `build` restores it."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"tuples, lists and dicts nest more than {MAX_DEPTH} deep")


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if (container := parts(tree)) is None:
        leaves.append(tree)
        return None
    check_depth(depth)
    cls, keys, items = container
    return cls, keys, tuple([_flatten(item, leaves, depth + 1) for item in items])


def build(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Return a tree of `structure`, taking as many leaves from `leaves` as it needs."""
    if structure is None:
        return next(leaves)
    cls, keys, children = structure
    items: Iterable[Any]
    if any(children):
        items = [build(child, leaves) for child in children]
    else:
        items = itertools.islice(leaves, len(children))
    if cls is tuple or cls is list:
        return cls(items)
    if cls is dict or cls is OrderedDict:
        return cls(zip(keys, items))  # noqa: B905 - strict is slow.
    if issubclass(cls, tuple):
        return tuple.__new__(cls, items)
    instance: Any = object.__new__(cls)  # A dataclass, whose __post_init__ has run once.
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def leaves_like(structure: Structure, tree: Any, path: Path = ()) -> list[Any]:
    """Return the subtrees of `tree` at the positions where `structure` has leaves.

    A list matches a tuple, and any mapping a dict, with its keys in any order. Raises
    ValueError if the two nest differently. `path` locates `tree` in that message.
    """
    if structure is None:
        return [tree]
    cls, keys, children = structure
    container = parts(dict(tree) if isinstance(tree, Mapping) else tree)
    items = dict(zip(container[1], container[2], strict=True)) if container else None
    if items is None or items.keys() != set(keys):
        expected = _describe_container(cls, keys)
        actual = _describe_container(*container[:2]) if container else "one value"
        where = f" at {format_path(path)}" if path else ""
        raise ValueError(escape_controls(f"expected {expected}{where}, got {actual}"))
    pairs = zip(keys, children, strict=True)
    return [leaf for key, child in pairs for leaf in leaves_like(child, items[key], (*path, key))]


def _describe_container(cls: type, keys: Sequence[Any]) -> str:
    contents = len(keys) if cls in (tuple, list) else ", ".join(map(repr, keys[:16])) or "nothing"
    return f"a {cls.__name__} of {contents}"


def paths(structure: Structure) -> list[Path]:
    """Return the path of each leaf, in the order of `flatten`."""
    if structure is None:
        return [()]
    pairs = zip(structure[1], structure[2], strict=True)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def format_path(path: Path) -> str:
    return ".".join(map(str, path))
