"""Disjoint sets, for analyses that merge what they find to belong together."""

from __future__ import annotations

from typing import Self

import attrs


@attrs.define(eq=False)
class UnionFindNode:
    merged_into: Self | None = attrs.field(default=None, init=False)

    def root(self) -> Self:
        found = self
        while found.merged_into is not None:
            found.merged_into = found.merged_into.merged_into or found.merged_into
            found = found.merged_into
        return found
