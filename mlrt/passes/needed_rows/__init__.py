"""Computes only the rows that a result needs, by moving selections up to where the rows are made.

A selection such as `x[:, 0]` needs one *window* of an axis of `x`. So does the op that makes `x`,
of each operand whose axis maps to that one, and so on upwards. An op that all its users need in
part is *narrowed*: it runs on those rows alone. Where a narrowed op reads a value that is computed
in full, it takes a view. No op is ever computed twice.

| module | job |
|---|---|
| `windows` | windows, their unions, and the windows that a selection reads |
| `sizes` | which sizes are equal, through broadcasts and reshapes whose sizes are symbols |
| `analysis` | which ops to narrow, and to which windows |
| `rewrite` | the narrowed function |
| `calls` | variants of called functions, which return only what their callers need |

A call fails if it did before. Ops that can reject an element, such as an index, see all rows, and
sizes that a window would hide are compared at run time.
"""

from __future__ import annotations

from mlrt.ir.graph import Module
from mlrt.passes.needed_rows.analysis import find_narrowed_ops
from mlrt.passes.needed_rows.calls import CalleeVariants
from mlrt.passes.needed_rows.rewrite import narrow_function
from mlrt.passes.needed_rows.sizes import Sizes


def keep_needed_rows(module: Module) -> None:
    """Narrow the ops throughout `module`, in place. Its functions must not be fused or split."""
    variants = CalleeVariants(module)
    for function in module.bottom_up():
        if function.signature.scheduled:
            continue
        sizes = Sizes(function)
        if narrowed := find_narrowed_ops(function, sizes, variants.narrow_call):
            new_function = narrow_function(function, narrowed, sizes, variants.signatures)
            module.functions[function.name] = new_function
    live = {function.name for function in module.bottom_up(module.exports)}
    module.functions = {name: kept for name, kept in module.functions.items() if name in live}
