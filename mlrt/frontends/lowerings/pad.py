"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import (
    Emitter,
    Size,
    pending_permutation,
    rank,
)
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


def pad_axes(
    node: Emitter, x: Value, fill: Value, widths: Sequence[Size], mode: str = "constant"
) -> Value:
    """Pad `x`, keeping its transpose pending. `widths` is (before, after) for each axis, flat."""
    if len(widths) != 2 * rank(x):
        raise RuleError(f"needs two widths for each of {rank(x)} axes, got {len(widths)}")
    order = pending_permutation(x) or range(rank(x))
    inverse_order = np.argsort(order).tolist()
    sides = (
        node.size_vector([widths[2 * axis + side] for axis in inverse_order]) for side in (0, 1)
    )
    return node.transpose(
        node.emit("np.pad", node.untranspose(x, order), fill, *sides, mode=mode), order
    )
