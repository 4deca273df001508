"""The built-in kernels, by family. Saved programs name them, so none may change its meaning."""

from mlrt_ops.kernel import KERNELS
from mlrt_ops.kernels import (
    activation,
    elementwise,
    layout,
    linalg,
    lists,
    reduction,
    shapes,
    window,
)

__all__ = [
    "KERNELS",
    "activation",
    "elementwise",
    "layout",
    "linalg",
    "lists",
    "reduction",
    "shapes",
    "window",
]
