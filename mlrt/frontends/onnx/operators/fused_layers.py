"""onnxruntime's GELUs, and its convolutions and products with an activation or a transpose.

Each expands to the operators that it replaced, which the back end fuses by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators import activations
from mlrt.frontends.onnx.operators.conv import conv
from mlrt.frontends.onnx.operators.matmul import gemm, matmul
from mlrt.frontends.onnx.registry import contrib_operator
from mlrt.frontends.onnx.static_info import require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


@contrib_operator("Gelu", float32=True)
def gelu(node: Node, x: Value) -> Value:
    return activations.gelu(node, x)


@contrib_operator("BiasGelu", float32=True)
def bias_gelu(node: Node, x: Value, bias: Value) -> Value:
    return activations.gelu(node, node.add(x, bias))


@contrib_operator("FastGelu", float32=True)
def fast_gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(node, node.add(x, bias) if bias else x, approximate="tanh")


@contrib_operator("QuickGelu", float32=True)
def quick_gelu(node: Node, x: Value, *, alpha: float = 1.702) -> Value:
    """`x * sigmoid(alpha * x)`. With an `alpha` of 1, that is SiLU."""
    return node.multiply(x, node.emit("nn.sigmoid", x if alpha == 1 else node.multiply(x, alpha)))


def _activate(node: Node, x: Value, name: str, parameters: Sequence[float]) -> Value:
    """Apply the activation `name`, if there is one. It has defaults for its last parameters."""
    if not name:
        return x
    function, defaults = decode_enum("activation", name.lower(), activations.BY_NAME)
    if len(parameters) > len(defaults):
        raise ValueError(f"{name} takes {len(defaults)} parameters, got {len(parameters)}")
    return function(node, x, *parameters, *defaults[len(parameters) :])  # type: ignore[no-any-return]


@contrib_operator("FusedConv", float32=True)
def fused_conv(
    node: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = conv(node, x, w, b, **window)
    return _activate(node, node.add(y, residual) if residual else y, activation, activation_params)


@contrib_operator("FusedGemm", float32=True)
def fused_gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    """Gemm and an activation, whose second parameter is gamma for Selu, and otherwise beta."""
    y = gemm(node, a, b, c, **attributes)
    _, defaults = activations.BY_NAME.get(activation.lower(), (None, ()))
    written = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    pairs = zip(written, defaults, strict=False)
    return _activate(node, y, activation, [default if x is None else x for x, default in pairs])


def _transposed(node: Node, x: Value, swap: int, rotate: int) -> Value:
    """`rotate` moves the first axis behind the batch axes. Then `swap` transposes the matrices."""
    if not (swap or rotate):
        return x
    *outer, last = range(len(require_shape(x)))
    if rotate and len(outer) < 2:
        raise RuleError(f"transposing the batch axes needs a rank of at least 3, got {x.type}")
    if not outer:
        return x
    *batch, rows = [*outer[1:], 0] if rotate else outer
    return node.emit("np.transpose", x, axes=[*batch, last, rows] if swap else [*batch, rows, last])


@contrib_operator("TransposeMatMul", float32=True)
@contrib_operator("FusedMatMul", float32=True)
def fused_matmul(
    node: Node,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = _transposed(node, a, transA, transBatchA), _transposed(node, b, transB, transBatchB)
    y = matmul(node, a, b)
    return y if alpha == 1 else node.multiply(y, alpha)
