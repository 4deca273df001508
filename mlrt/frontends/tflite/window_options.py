"""Reads the sliding-window options that convolutions and pooling share."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.tflite.context import Node
from mlrt_ops.core.types import RuleError

_SAME, _VALID = 0, 1  # The codes of the `padding` option.


def window_attributes(node: Node, spatial_rank: int) -> dict[str, Any]:
    """The kernel's strides, dilations and padding, from the operator's options."""
    options, axes = node.operator.options, "dhw"[-spatial_rank:]
    if options.get("padding") not in (_SAME, _VALID):
        raise RuleError("its padding must be SAME or VALID")
    return {
        "strides": [options.get(f"stride_{axis}", 0) for axis in axes],
        "dilations": [options.get(f"dilation_{axis}_factor", 1) for axis in axes],
        "padding": "same_upper" if options["padding"] == _SAME else None,
    }
