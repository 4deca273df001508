"""Puts a program's function behind `mlrt.batch_function`, and checks the options of one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping

from mlrt.batching.batcher import Batcher, BatchStatistics, Tally, batcher_of
from mlrt.ir import control
from mlrt.ir.graph import Module


def module_statistics(module: Module, names: list[str]) -> BatchStatistics:
    batchers = _batchers(module, names)
    copies = [copy for batcher in batchers for copy in batcher.copies.copy().values()]
    return sum_statistics([*batchers, *copies])


def sum_statistics(parts: Iterable[Batcher | BatchStatistics]) -> BatchStatistics:
    each = [part.statistics() if isinstance(part, Batcher) else part for part in parts]
    return BatchStatistics(
        sum(x.requests for x in each),
        sum(x.batches for x in each),
        sum(x.failed_batches for x in each),
        any(x.padding_differs for x in each),
    )


def share_statistics(module: Module, originals: Mapping[str, Batcher], *tallies: Tally) -> None:
    """Count the requests of a traced module in `tallies`, and in the programs that it calls.

    `originals` has the batcher that each copied op came from, by the name of the op's callee.
    """
    for batcher, callee in _batchers(module, module.exports).items():
        if original := originals.get(callee):
            batcher.counted_in = [original.copies, *original.counted_in]
        key, counting = object(), [*batcher.counted_in, *tallies]
        for tally in counting:
            tally[key] = batcher
        if counting:
            weakref.finalize(module.functions[callee], _retire, batcher, key, counting)


def _retire(batcher: Batcher, key: object, tallies: Iterable[Tally]) -> None:
    last = batcher.statistics()
    for tally in tallies:
        tally[key] = last


def _batchers(module: Module, names: list[str]) -> dict[Batcher, str]:
    """Those that these functions reach, each with the name of its callee."""
    return {
        batcher_of(module, op): op.attributes["callee"].name
        for function in module.bottom_up(names)
        for op in function.ops
        if op.definition is control.BATCH
    }
