"""The compiler: from a module as written to one that is folded, fused, costed and split."""

from __future__ import annotations

from mlrt.ir.graph import Module
from mlrt.passes.costs import estimate_costs
from mlrt.passes.fuse import fuse
from mlrt.passes.simplify import simplify
from mlrt.passes.streams import split_into_streams


def optimize(module: Module, fusion: bool = True) -> Module:
    """`module` itself is left as it was."""
    module = simplify(module)
    if fusion:
        fuse(module)
    estimate_costs(module)
    return split_into_streams(module)
