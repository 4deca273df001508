"""Matrix multiplication and other linear algebra."""

from __future__ import annotations

from mlrt.frontends.onnx import qdq
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes


@operator("MatMul", float32=True)
def matmul(node: Node, a: Value, b: Value, /) -> Value:
    check_same_dtype(a, b)
    return qdq.matmul(node, a, b) or node.emit("np.matmul", a, b)


@operator("Gemm", float32=True)
def gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`alpha * a @ b + beta * c`. Integers are scaled in float64."""

    def scale(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        element = dtype(x) if dtypes.is_float(dtype(x)) else dtypes.F64
        return node.emit("np.multiply", node.cast(x, element), node.constant(factor, element))

    check_same_dtype(a, b, c or a)
    left, b = a, node.with_rank(b, 2)
    if transA and (ndim := len(require_shape(a))) > 1:
        left = node.emit("np.transpose", a, axes=[*range(ndim - 2), -1, -2])
    right = node.emit("np.transpose", b, axes=[1, 0]) if transB else b
    if alpha == beta == 1 and (result := qdq.matmul(node, left, right, c)) is not None:
        return result
    result = scale(matmul(node, left, right), alpha)
    if c is not None and beta != 0:
        result = node.emit("np.add", result, scale(c, beta))
    return node.cast(result, dtype(a))


@operator("Einsum", float32=True)
def einsum(node: Node, first: Value, *rest: Value, equation: str) -> Value:
    check_same_dtype(first, *rest)
    return node.emit("np.einsum", first, *rest, subscripts=equation.replace(" ", ""))


@operator("Det", float32=True)
def det(node: Node, x: Value) -> Value:
    return node.emit("np.linalg.det", x)
