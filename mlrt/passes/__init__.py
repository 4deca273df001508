"""The optimiser: simplification, needed rows, fusion, cost estimation and splitting into streams.

The glossary in docs/architecture.md defines the project's terms, such as *stream* and
*fusion group*.
"""

from __future__ import annotations

from mlrt.ir.graph import Module
from mlrt.passes.fuse import fuse
from mlrt.passes.needed_rows import keep_needed_rows
from mlrt.passes.nominal_costs import estimate_costs
from mlrt.passes.rejoin import copy_without_origins
from mlrt.passes.simplify import simplify
from mlrt.passes.streams import split_into_streams


def optimize(module: Module, fusion: bool = True) -> Module:
    """Run the whole pipeline of passes, and return a new module. `module` is not changed."""
    signatures = module.signatures
    scheduled = {
        name: function
        for name, function in module.functions.items()
        if function.signature.scheduled
    }
    module = simplify(module)
    keep_needed_rows(module)
    if fusion:
        fuse(module)
    # Restore the functions that were planned for a memory budget: merging their recomputed ops,
    # or fusing differently, would undo the plan.
    for name in scheduled.keys() & module.functions.keys():
        module.functions[name] = copy_without_origins(scheduled[name], signatures)
    estimate_costs(module)
    return split_into_streams(module)
