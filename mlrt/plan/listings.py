"""A function as a tape reads it: in one stream, with its fused groups as single entries."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import attrs

from mlrt.ir.graph import Module, Op, Value
from mlrt.passes.rejoin import original_order
from mlrt.plan import fusion_groups
from mlrt_ops.kernels.shapes import CONST
from mlrt_ops.lowering.groups import Group, group_of
from mlrt_ops.lowering.views import View


@attrs.frozen(eq=False)
class Line:
    op: Op  # The first, if there are several.
    operands: Sequence[Value]
    results: Sequence[Value]
    group: Group | None  # None for control.


@attrs.frozen(eq=False)
class Listing:
    params: Sequence[Value]
    constants: dict[Value, View]
    lines: Sequence[Line]
    returns: Sequence[Value]


def listing(module: Module, name: str) -> Listing:
    function = module.functions[name]
    ordered, source = original_order(module, function)
    constants = {
        op.results[0]: View.of(op.attributes["value"]) for op in ordered if op.definition is CONST
    }
    originals = {
        attrs.evolve(op, operands=tuple(map(source, op.operands))): op
        for op in ordered
        if op.definition is not CONST
    }
    returns = list(map(source, function.returns))
    uses = Counter(itertools.chain(returns, *(op.operands for op in originals)))
    lines = []
    for _, marked in itertools.groupby(originals, lambda op: op.group or op):
        ops = list(marked)
        for part in (
            [ops] if len(ops) == 1 or fusion_groups.is_closed(ops, uses) else [[op] for op in ops]
        ):
            if fusion_groups.builtin(part[0]) is None:
                lines.append(Line(originals[part[0]], part[0].operands, part[0].results, None))
            else:
                inputs, members = fusion_groups.wired(part)
                lines.append(Line(originals[part[0]], inputs, part[-1].results, group_of(members)))
    return Listing(function.params, constants, lines, returns)
