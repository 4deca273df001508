"""Dimension labels: names that several dimensions share without having to be equal.

Exporters give one name to sizes that differ, so an importer numbers each repeat of a name: "batch",
"batch#1", "batch#2". To the compiler these are unrelated symbols. To a user they all have the
*label* "batch". To *tie* dimensions is to require that those with one label are equal.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

import attrs

from mlrt.ir.graph import Signature
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.types import Type

_REPEAT_SUFFIX = re.compile(r"(?<=.)#[0-9]+\Z")


def label_of(dim: Dim) -> str | None:
    """Return the dimension's name without its repeat number, or None if it has no name."""
    name = dims.public_name(dim)
    return name and _REPEAT_SUFFIX.sub("", name)


def likely_size(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    """Return the size of `dim` in `sizes`, or else that of a dimension with the same label."""
    same_label = (
        size for name, size in sizes.items() if _REPEAT_SUFFIX.sub("", name) == label_of(dim)
    )
    return dims.substitute(dim, sizes, next(same_label, dims.UNKNOWN))


class Labeller:
    """Gives every dimension a unique name, by numbering the repeats of each label."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, itertools.count[int]] = {}

    def distinct(self, type: Type) -> Type:
        """Return `type` with each named dimension renamed to a name that is not yet taken."""
        return types.map_dims(type, self._distinct_dim)

    def _distinct_dim(self, dim: Sym) -> Dim:
        if (label := dims.public_name(dim)) is None:
            return dim
        name = label
        while name in self._taken:
            name = f"{label}#{next(self._numbers.setdefault(label, itertools.count(1)))}"
        self._taken.add(name)
        return dims.symbol(name)


def tied_type(type: Type) -> Type:
    """Return `type` with labels as its dimension names, so sizes with one label are equal."""
    return types.map_dims(
        type, lambda dim: dims.symbol(label) if (label := label_of(dim)) else dims.UNKNOWN
    )


def has_repeats(signature: Signature) -> bool:
    """Whether tying the dimensions would change the type of a parameter."""
    return any(tied_type(port.type) != port.type for port in signature.params)


def tied_signature(signature: Signature) -> Signature:
    """Return `signature` with the dimensions of every parameter and result tied."""
    params, results = (
        tuple(attrs.evolve(port, type=tied_type(port.type)) for port in ports)
        for ports in (signature.params, signature.results)
    )
    return attrs.evolve(signature, params=params, results=results)
