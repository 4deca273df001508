"""Adds up batching statistics over a program's batchers, and over their copies in traced code.

Tracing a call of a batched program copies its ops, and each copy gets a batcher of its own. The
requests of a copy also count as requests of the original, even after the trace has been freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping

from mlrt.batching.batcher import Batcher, BatchStatistics, Tally, batcher_of
from mlrt.ir import control
from mlrt.ir.graph import Module


def module_statistics(module: Module, names: list[str]) -> BatchStatistics:
    """Return the totals of every batcher that the functions `names` reach, and of its copies."""
    batchers = _reachable_batchers(module, names)
    copies = [copy for batcher in batchers for copy in batcher.copies.copy().values()]
    return sum_statistics([*batchers, *copies])


def sum_statistics(sources: Iterable[Batcher | BatchStatistics]) -> BatchStatistics:
    parts = [source.statistics() if isinstance(source, Batcher) else source for source in sources]
    return BatchStatistics(
        sum(part.requests for part in parts),
        sum(part.batches for part in parts),
        sum(part.failed_batches for part in parts),
        any(part.padding_differs for part in parts),
    )


def share_statistics(module: Module, originals: Mapping[str, Batcher], *tallies: Tally) -> None:
    """Count the requests of a traced module in `tallies`, and in the programs that it calls.

    `originals` has the batcher that each copied op came from, by the name of the op's callee.
    """
    for batcher, callee in _reachable_batchers(module, module.exports).items():
        if original := originals.get(callee):
            batcher.counted_in = [original.copies, *original.counted_in]
        key, all_tallies = object(), [*batcher.counted_in, *tallies]
        for tally in all_tallies:
            tally[key] = batcher
        if all_tallies:
            weakref.finalize(module.functions[callee], _freeze_totals, batcher, key, all_tallies)


def _freeze_totals(batcher: Batcher, key: object, tallies: Iterable[Tally]) -> None:
    """Replace a batcher whose function was freed with its final statistics, to free it too."""
    final = batcher.statistics()
    for tally in tallies:
        tally[key] = final


def _reachable_batchers(module: Module, names: list[str]) -> dict[Batcher, str]:
    """Return the batchers that the functions `names` reach, each with the name of its callee."""
    return {
        batcher_of(module, op): op.attributes["callee"].name
        for function in module.bottom_up(names)
        for op in function.ops
        if op.definition is control.BATCH
    }
