"""Dimensions that share a label, but need not be equal.

Exporters give one name to sizes that differ, so an importer numbers each repeat of a name:
"batch", "batch#1", "batch#2". To the compiler these are unrelated. To a user they are all "batch".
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

_NUMBER = re.compile(r"(?<=.)#[0-9]+\Z")


def label_of(dim: Dim) -> str | None:
    name = dims.public_name(dim)
    return name and _NUMBER.sub("", name)


def likely_size(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    """Its own size if that is known, or else that of a dimension with its label."""
    alike = (size for name, size in sizes.items() if _NUMBER.sub("", name) == label_of(dim))
    return dims.substitute(dim, sizes, next(alike, dims.UNKNOWN))


class Labeller:
    """Gives every dimension a name of its own."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, itertools.count[int]] = {}

    def distinct(self, type: Type) -> Type:
        return types.map_dims(type, self._distinct)

    def _distinct(self, dim: Sym) -> Dim:
        if (label := dims.public_name(dim)) is None:
            return dim
        name = label
        while name in self._taken:
            name = f"{label}#{next(self._numbers.setdefault(label, itertools.count(1)))}"
        self._taken.add(name)
        return dims.symbol(name)


def tied(type: Type) -> Type:
    """`type` with its labels as dimension names, so that sizes with one label must be equal."""
    return types.map_dims(
        type, lambda dim: dims.symbol(label) if (label := label_of(dim)) else dims.UNKNOWN
    )


def has_repeats(signature: Signature) -> bool:
    return any(tied(port.type) != port.type for port in signature.params)


def tied_signature(signature: Signature) -> Signature:
    params, results = (
        tuple(attrs.evolve(port, type=tied(port.type)) for port in ports)
        for ports in (signature.params, signature.results)
    )
    return attrs.evolve(signature, params=params, results=results)
