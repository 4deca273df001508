"""The collectives, as they are while a replica is traced.

They are kernels so that they can be differentiated like any other. `lowering` replaces them, so
they never run, and are never saved. Replicas' collectives are paired in order, and their tags must
agree. That of a gradient has a prime.
"""

from __future__ import annotations

from typing import Any, NoReturn

from mlrt.errors import TraceError
from mlrt_ops.core import types
from mlrt_ops.core.attributes import BOOL, INT, STRING
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.gradient_rule import LinearRule, Term, xp
from mlrt_ops.core.kernel import Effects, Kernel, tensor_rule


def _never(*_: object, **__: object) -> NoReturn:
    raise TraceError("a collective can run only in the Replicas.run that it was traced in")


def _gathered(x: Shape, axis: int, count: int, even: bool, **_: object) -> Shape:
    return (*x[:axis], x[axis] * count if even else UNKNOWN, *x[axis + 1 :])


def _emit(kernel: Kernel, x: Term, **given: Any) -> Term:
    emitter: Any = x.emitter  # Its `emit` knows only the kernels that have public names.
    made: Term = emitter.add(kernel, [x], given)[0]
    return made


def _sum_gradient(at: int, g: Term, y: Term, x: Term, tag: str) -> Term:
    """Every replica uses the whole, so a part's gradient is the sum of all of theirs."""
    return _emit(SUM, g, tag=f"{tag}'")


def _gather_gradient(
    at: int, g: Term, y: Term, x: Term, tag: str, axis: int, index: int, count: int, even: bool
) -> Term:
    start = x.length(axis) * index
    if not even:
        length = xp.shape(x)[axis : axis + 1]
        lengths = _emit(GATHER, length, tag=f"{tag}'", axis=0, index=index, count=count, even=True)
        start = xp.sum(lengths[:index])
    own = _sum_gradient(at, g, y, x, tag).part(axis, start, start + x.length(axis))
    return own.reshape(x.shape)


SUM = Kernel(
    name="mlrt.all_reduce",
    run=_never,
    type_rule=lambda operands, _: (types.map_dims(operands[0], lambda dim: dim),),
    attributes={"tag": STRING},
    effects=Effects(pure=False),
    gradient=LinearRule(_sum_gradient),
)
GATHER = Kernel(
    name="mlrt.all_gather",
    run=_never,
    type_rule=tensor_rule(_gathered),
    attributes={"tag": STRING, "axis": INT, "index": INT, "count": INT, "even": BOOL},
    effects=Effects(pure=False),
    gradient=LinearRule(_gather_gradient),
)
