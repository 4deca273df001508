"""VJP rules of image resizing. `nn.rescale` and `nn.rescale_transpose` are each other's VJP."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import Term, VJPRule
from mlrt_ops.core.types import RuleError


def _rule_via(transpose_kernel: str) -> VJPRule:
    """The rule that resizes `g` back to the operand's size with the named kernel.

    The operands after `x`, if there are any, are the scales and the region.
    """

    def rule(position: int, g: Term, y: Term, x: Term, *scaling: Term, **attributes: Any) -> Term:
        if position != 0:
            raise RuleError(f"it has no gradient by its {'scales' if position == 1 else 'region'}")
        size = [x.shape[axis] for axis in attributes["axes"] or range(x.rank)]
        if not scaling:
            empty = g.coerce([], dtypes.F32)
            scaling = (empty, empty)
        settings = attributes | {"size": size, "fill": 0.0}
        return g.emitter.emit(transpose_kernel, [g, *scaling], settings)

    return rule


resize = _rule_via("nn.rescale_transpose")
resize_transpose = _rule_via("nn.rescale")
