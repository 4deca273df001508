"""Matrix products and linear algebra."""

from __future__ import annotations

from mlrt.frontends.emitter import dtype, rank
from mlrt.frontends.lowerings import einsum
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import DType

operator("Einsum")(einsum.einsum)


def _transposed(node: Node, x: Value, conjugate: bool = True) -> Value:
    x = node.transpose(x, [*range(rank(x) - 2), -1, -2])
    return node.elementwise("np.conjugate", x) if conjugate and dtype(x).kind == "c" else x


@operator("MatMul")
def matmul(
    node: Node, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    a, b = node.with_rank(a, 2), node.with_rank(b, 2)
    a = _transposed(node, a, conjugate=False) if transpose_a else a
    return node.emit("np.matmul", a, _transposed(node, b, conjugate=False) if transpose_b else b)


@operator("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    node: Node,
    a: Value,
    b: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    Tout: DType | None = None,
) -> Value:
    if Tout is not None:
        a, b = node.cast(a, Tout), node.cast(b, Tout)
    return node.emit(
        "np.matmul", _transposed(node, a) if adj_x else a, _transposed(node, b) if adj_y else b
    )


@operator("Cross")
def cross(node: Node, a: Value, b: Value) -> Value:
    def term(first: list[int], second: list[int]) -> Value:
        factors = (
            node.emit("np.take", x, node.constant(order), axis=-1)
            for x, order in ((a, first), (b, second))
        )
        return node.emit("np.multiply", *factors)

    return node.emit("np.subtract", term([1, 2, 0], [2, 0, 1]), term([2, 0, 1], [1, 2, 0]))


@operator("Cholesky")
def cholesky(node: Node, x: Value) -> Value:
    return node.emit("np.linalg.cholesky", x)


@operator("MatrixDeterminant")
def determinant(node: Node, x: Value) -> Value:
    return node.emit("np.linalg.det", x)


@operator("MatrixInverse")
def inverse(node: Node, x: Value, *, adjoint: bool = False) -> Value:
    return node.emit("np.linalg.inv", _transposed(node, x) if adjoint else x)


@operator("MatrixSolve")
def solve(node: Node, a: Value, b: Value, *, adjoint: bool = False) -> Value:
    return node.emit("np.linalg.solve", _transposed(node, a) if adjoint else a, b)


@operator("MatrixTriangularSolve")
def triangular_solve(
    node: Node, a: Value, b: Value, *, lower: bool = True, adjoint: bool = False
) -> Value:
    return solve(node, node.emit("np.tril" if lower else "np.triu", a), b, adjoint=adjoint)
