"""The compiler: from a module as written to one that is folded, fused, costed and split."""

from __future__ import annotations

from mlrt.ir.graph import Module
from mlrt.passes.fuse import fuse
from mlrt.passes.nominal_costs import estimate_costs
from mlrt.passes.rejoin import copy_without_origins
from mlrt.passes.simplify import simplify
from mlrt.passes.streams import split_into_streams


def optimize(module: Module, fusion: bool = True) -> Module:
    """`module` itself is left as it was."""
    signatures = module.signatures
    scheduled = {n: f for n, f in module.functions.items() if f.signature.scheduled}
    module = simplify(module)
    if fusion:
        fuse(module)
    for name in scheduled.keys() & module.functions.keys():
        module.functions[name] = copy_without_origins(scheduled[name], signatures)
    estimate_costs(module)
    return split_into_streams(module)
