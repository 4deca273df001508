"""Placeholder kernels for the collectives, which are recorded while a replica is traced.

They are kernels so that they can be differentiated like any other. `lowering` replaces them, so
they never run, and are never saved. The replicas' collectives are paired in order, and their `tag`s
must agree. The gradient of a collective has the same tag with a prime (') added.

`GATHER` also has its replica's `index`, the `count` of replicas, and `even`, which says that all
their parts have one length.
"""

from __future__ import annotations

from typing import Any, NoReturn

from mlrt.errors import TraceError
from mlrt_ops.core import types
from mlrt_ops.core.attributes import BOOL, INT, STRING
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.gradient_rule import LinearRule, Term, xp
from mlrt_ops.core.kernel import Effects, Kernel, tensor_rule


def _refuse_to_run(*_: object, **__: object) -> NoReturn:
    raise TraceError("a collective can run only in the Replicas.run that it was traced in")


def _gathered_shape(x: Shape, axis: int, count: int, even: bool, **_: object) -> Shape:
    return (*x[:axis], x[axis] * count if even else UNKNOWN, *x[axis + 1 :])


def _emit(kernel: Kernel, x: Term, **attributes: Any) -> Term:
    """Add a collective to the gradient's program."""
    emitter: Any = x.emitter  # `emit` finds only registered kernels, so this uses `add`.
    result: Term = emitter.add(kernel, [x], attributes)[0]
    return result


def _sum_gradient(operand_index: int, cotangent: Term, y: Term, x: Term, tag: str) -> Term:
    """Return the sum of all the replicas' cotangents, since every replica uses the result."""
    return _emit(SUM, cotangent, tag=f"{tag}'")


def _gather_gradient(
    operand_index: int,
    cotangent: Term,
    y: Term,
    x: Term,
    tag: str,
    axis: int,
    index: int,
    count: int,
    even: bool,
) -> Term:
    """This replica's slice of the sum of all the replicas' cotangents."""
    start = x.length(axis) * index
    if not even:  # The slice starts where the earlier replicas' parts end.
        length = xp.shape(x)[axis : axis + 1]
        lengths = _emit(GATHER, length, tag=f"{tag}'", axis=0, index=index, count=count, even=True)
        start = xp.sum(lengths[:index])
    total = _sum_gradient(operand_index, cotangent, y, x, tag)
    return total.slice_axis(axis, start, start + x.length(axis)).reshape(x.shape)


SUM = Kernel(
    name="mlrt.all_reduce",
    run=_refuse_to_run,
    type_rule=lambda operands, _: (types.forget_values(operands[0]),),
    attributes={"tag": STRING},
    effects=Effects(pure=False),
    gradient=LinearRule(_sum_gradient),
)
GATHER = Kernel(
    name="mlrt.all_gather",
    run=_refuse_to_run,
    type_rule=tensor_rule(_gathered_shape),
    attributes={"tag": STRING, "axis": INT, "index": INT, "count": INT, "even": BOOL},
    effects=Effects(pure=False),
    gradient=LinearRule(_gather_gradient),
)
