"""Union-find (disjoint sets), for analyses that merge objects into equivalence classes."""

from __future__ import annotations

from typing import Self

import attrs


@attrs.define(eq=False)
class UnionFindNode:
    """A member of a disjoint set. To merge two sets, set one root's `merged_into` to the other."""

    merged_into: Self | None = attrs.field(default=None, init=False)

    def root(self) -> Self:
        """Return the representative of this node's set, halving the path to it on the way."""
        node = self
        while node.merged_into is not None:
            node.merged_into = node.merged_into.merged_into or node.merged_into
            node = node.merged_into
        return node
