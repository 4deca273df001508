"""The complementary error function, which no kernel computes."""

from __future__ import annotations

import functools
import math

import numpy as np

from mlrt.frontends.emitter import dtype
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.graph import Endpoint
from mlrt.frontends.saved_model.operators.elementwise import polynomial
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64, DType

_UNDERFLOW = 26.5  # Beyond this, erfc is not a normal float64.
_DEGREES = {F32: 9, F64: 22}  # More terms would be lost in rounding.


@operator("Erfc")
def erfc(node: Node, x: Value) -> Value:
    """`1 - erf(x)`, in a form that keeps its precision where `erf(x)` rounds to 1.

    A GELU needs no such precision, so it gets the plain form, which takes a third of the time.
    """
    emit = node.elementwise
    if _is_in_gelu(node):
        return emit("np.subtract", 1, emit("nn.erf", x))
    wide = node.cast(x, F64 if dtype(x) == F64 else F32)
    z = emit("np.abs", wide)
    t = emit("np.divide", 2, emit("np.add", z, 2))
    p = polynomial(node, emit("np.subtract", t, 0.5), *_coefficients(dtype(wide)))
    tail = emit("np.multiply", t, emit("np.exp", emit("np.subtract", p, emit("np.square", z))))
    result = emit("np.where", emit("np.less", wide, 0), emit("np.subtract", 2, tail), tail)
    return node.cast(result, dtype(x))


def _is_in_gelu(node: Node) -> bool:
    """Whether the node is used only as in `(a * x) * erfc(-x * b)`, which `tf.nn.gelu` writes."""
    nodes, own = node.graph.nodes, node.step.node

    def operands(op: str, tensors: list[Endpoint]) -> list[Endpoint]:
        producers = (nodes.get(tensor.node) for tensor in tensors)
        return [x for each in producers if each and each.op == op for x in each.inputs]

    negated = set(operands("Neg", operands("Mul", list(own.inputs))))
    users = [each for each in nodes.values() if Endpoint(own.name) in each.inputs]
    return Endpoint(own.name) not in node.graph.results and all(
        user.op == "Mul" and negated.intersection(operands("Mul", list(user.inputs)))
        for user in users
    )


@functools.cache
def _coefficients(element: DType) -> list[float]:
    """Those of a polynomial p in t - 1/2, such that erfc(z) = t exp(p - z²) for t = 2 / (z + 2)."""

    def exact(offset: float) -> float:
        z = 2 / (t := offset + 0.5) - 2
        return math.log(math.erfc(z) / t) + z * z

    domain = [2 / (_UNDERFLOW + 2) - 0.5, 0.5]
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), _DEGREES[element], domain)
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))
