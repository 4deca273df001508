"""The ReLU variants that an operator's `fused_activation_function` option can name."""

from __future__ import annotations

import math

from mlrt.frontends.emitter import Emitter
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

# The range that each activation clips to, by its code: NONE, RELU, RELU_N1_TO_1 and RELU6.
_RANGES = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}


def activation_range(activation: int) -> tuple[float, float]:
    if activation not in _RANGES:
        raise RuleError(f"fused activation {activation} is not supported here: only ReLUs are")
    return _RANGES[activation]


def apply_activation(node: Emitter, x: Value, activation: int) -> Value:
    """Apply a fused activation to values that are not quantized."""
    return clip_to_range(node, x, *activation_range(activation)) if activation else x


def clip_to_range(node: Emitter, x: Value, low: float, high: float) -> Value:
    """Clip `x` to the range of a ReLU variant. An infinite `high` means the plain ReLU."""
    return (
        node.elementwise("np.clip", x, low, high)
        if math.isfinite(high)
        else node.elementwise("nn.relu", x)
    )
