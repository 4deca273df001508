"""Moves kernels on strings together, so that they cut the arithmetic into fewer native regions.

Native code cannot hold strings, and no op crosses the end of a region. An exporter that encodes one
column after another would otherwise leave each column's arithmetic in a region of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Op
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels.creation import CONST


def group_string_kernels(ops: list[Op]) -> list[Op]:
    """Reorder each run of pure built-in kernels into phases: on strings, on numbers, and so on."""
    if not any(map(_has_strings, ops)):
        return ops
    runs = itertools.groupby(ops, _can_move)
    return [op for can_move, run in runs for op in (_in_phases(list(run)) if can_move else run)]


def _can_move(op: Op) -> bool:
    return isinstance(op.definition, Kernel) and op.definition.builtin and is_droppable(op)


def _has_strings(op: Op) -> bool:
    return any(types.dtype_of(x.type) == dtypes.STRING for x in (*op.operands, *op.results))


def _in_phases(ops: Sequence[Op]) -> list[Op]:
    """Put each op in its earliest phase. Even ones are for strings, and for constants."""
    phases: dict[Op | None, int] = {}
    for op in ops:
        earliest = max((phases.get(value.op, 0) for value in op.operands), default=0)
        is_odd = op.definition is not CONST and not _has_strings(op)
        phases[op] = earliest + (earliest + is_odd) % 2
    return sorted(ops, key=phases.__getitem__)
