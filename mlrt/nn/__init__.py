"""Neural-network functions. Each takes traced values and plain arrays alike.

Images and signals are (batch, channel, spatial...), and weights are laid out as in PyTorch. The
first argument decides the result's dtype. Floats narrower than float32 are computed in float32 and
rounded once, and integers become float64 where a function needs floats. A wrong argument raises
`InputError`, or `TraceError` in traced code.
"""

from mlrt.nn.activations import (
    elu,
    erf,
    gelu,
    glu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
)
from mlrt.nn.layers import attention, embedding, linear, one_hot, top_k
from mlrt.nn.normalization import batch_norm, group_norm, layer_norm, normalize, rms_norm
from mlrt.nn.spatial import average_pool, conv, conv_transpose, max_pool, resize

__all__ = [
    "attention",
    "average_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "elu",
    "embedding",
    "erf",
    "gelu",
    "glu",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "mish",
    "normalize",
    "one_hot",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "top_k",
]
