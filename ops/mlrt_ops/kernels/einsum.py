"""Einstein summation, with the subscripts of `np.einsum`."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.attributes import STRING, Attributes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Dim, Shape, ceil_div
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.threads import Threads, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import einsum as gradients
from mlrt_ops.host import blas
from mlrt_ops.kernels.matmul import shared_matmul
from mlrt_ops.lowering import einsum as lowering

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_MIN_PATH_MULTIPLICATIONS = 1 << 16  # With fewer, a plain loop beats finding a path.
_NOMINAL_SIZE = 64  # Assumed for a symbolic size when choosing a contraction order.
_TASK_MULTIPLICATIONS = 1 << 29  # The fewest multiplications in a task.
_TASK_ROWS = 256  # The fewest rows in a task.
_MIN_USES = 8  # A plain loop also wins if it uses each element of the largest operand fewer times.
# For the cost rule: the flops charged for each multiplication.
_FLOAT_MULTIPLICATION_FLOPS = 4  # Real and complex floats can use BLAS.
_INTEGER_MULTIPLICATION_FLOPS = 40  # Other dtypes always run NumPy's plain loop.

Label = str | int  # A letter, or an axis of the `...`, counted from its end.


def labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The label of each dimension of each operand, and of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, right])) or len(terms) != len(ranks):
        raise RuleError(f"{subscripts[:80]!r} are not subscripts for {len(ranks)} operands")

    def expand_term(term: str, count: int) -> list[Label]:
        before, dots, after = term.partition("...")
        if count < 0 or (count and not dots):
            raise RuleError(
                f"subscripts {term!r} do not fit {len(before + after) + count} dimensions"
            )
        return [*before, *range(-count, 0), *after]

    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = list(map(expand_term, terms, counts))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if any(c not in left or right.count(c) > 1 for c in right if c.isalpha()):
        raise RuleError(f"the result's subscripts {right!r} must each name one input subscript")
    return inputs, expand_term(right, max(counts))


def _label_sizes(shapes: Sequence[Shape], subscripts: str) -> tuple[dict[Label, Dim], list[Label]]:
    """The size of each label's axis, and the labels of the result."""
    inputs, output = labels(subscripts, list(map(len, shapes)))
    sizes: dict[Label, Dim] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if dims.differ(size, shape[term.index(label)]):
                raise RuleError(f"subscript {label!r} has two sizes in shape {list(shape)}")
            (sizes[label],) = type_rules.broadcast((sizes.get(label, 1),), (size,))
    return sizes, output


def _shape(*shapes: Shape, subscripts: str) -> Shape:
    sizes, output = _label_sizes(shapes, subscripts)
    return tuple(sizes[label] for label in output)


@functools.lru_cache(maxsize=1024)
def _contraction_path(subscripts: str, *shapes: Any) -> Any:
    """The order in which to contract pairs with BLAS, or False for one plain loop."""
    sizes: Any = _label_sizes(shapes, subscripts)[0].values()
    multiplications: Any = dims.product(sizes)
    largest = max(dims.static_size(shape) or 0 for shape in shapes)
    if len(shapes) == 1 or multiplications < max(_MIN_PATH_MULTIPLICATIONS, _MIN_USES * largest):
        return False
    return np.einsum_path(subscripts, *(np.broadcast_to(0.0, s) for s in shapes))[0]


def _einsum(*operands: Array, subscripts: str) -> Any:
    dtype = _dtype(*[x.dtype for x in operands])
    if dtypes.is_extension(dtype) or dtype == np.float16:
        wide = dtypes.F32 if dtypes.is_float(dtype) else dtypes.I64
        return _einsum(*[x.astype(wide) for x in operands], subscripts=subscripts).astype(dtype)
    path = dtype.kind in "fc" and _contraction_path(subscripts, *[x.shape for x in operands])
    if not path:
        return np.einsum(subscripts, *operands)
    with blas.one_thread:
        return np.einsum(
            subscripts, *[x.astype(dtype, copy=False) for x in operands], optimize=path
        )


def _gram(
    threads: Threads, x: Array, terms: Sequence[Sequence[Label]], output: Sequence[Label]
) -> Array | None:
    """Return `x` times its own transpose if that is what the terms compute, and else None.

    That product is symmetric, so `matmul` takes half as long as for two different matrices.
    """
    summed = [
        axis for axis, (a, b) in enumerate(zip(*terms, strict=True)) if a == b and a not in output
    ]
    if x.ndim != 2 or len(summed) != 1 or len(output) != 2 or len({*terms[0], *terms[1]}) != 3:
        return None
    rows = x if summed[0] else x.T
    product: Array | None = shared_matmul(threads, rows, rows.T)
    return product


def _parallel_contraction(threads: Threads, *operands: Array, subscripts: str) -> Array | None:
    """Contract two large operands in tasks, split along the result's longest axis.

    Idle workers can take tasks, and a cancelled call stops between them. Returns None if the
    contraction is too small, or does not have two operands.
    """
    if len(operands) != 2 or operands[0].size * operands[1].size < 2 * _TASK_MULTIPLICATIONS:
        return None
    sizes: Any
    sizes, output = _label_sizes([x.shape for x in operands], subscripts)
    multiplications = math.prod(sizes.values())
    if not output or multiplications < 2 * _TASK_MULTIPLICATIONS:
        return None
    terms, _ = labels(subscripts, [x.ndim for x in operands])
    if (
        operands[0] is operands[1]
        and (gram := _gram(threads, operands[0], terms, output)) is not None
    ):
        return gram
    split_label = max(output, key=sizes.__getitem__)
    length = max(_TASK_ROWS, sizes[split_label] * _TASK_MULTIPLICATIONS // multiplications)
    result = np.empty([sizes[label] for label in output], _dtype(*[x.dtype for x in operands]))

    def task_slice(x: Array, term: Sequence[Label], index: int) -> Array:
        span = slice(index * length, (index + 1) * length)
        split_axes = [
            label == split_label and size > 1 for label, size in zip(term, x.shape, strict=True)
        ]
        return x[(..., *[span if is_split else slice(None) for is_split in split_axes])]

    def multiply(index: int) -> None:
        parts = [task_slice(x, term, index) for x, term in zip(operands, terms, strict=True)]
        task_slice(result, output, index)[...] = _einsum(*parts, subscripts=subscripts)

    threads.parallel_for(multiply, ceil_div(sizes[split_label], length))
    return result


def _parallel_einsum(threads: Threads, *operands: Array, subscripts: str) -> Array | None:
    """Contract pairs in the order that `_einsum` would, each in parallel if it is large.

    Returns None where `_einsum` should run instead.
    """
    if len(operands) < 3:
        return _parallel_contraction(threads, *operands, subscripts=subscripts)
    dtype = _dtype(*[x.dtype for x in operands])
    if dtype not in (dtypes.F32, dtypes.F64):
        return None
    if not (path := _contraction_path(subscripts, *[x.shape for x in operands])):
        return None
    terms, output = labels(subscripts, [x.ndim for x in operands])
    letters = dict(zip(dict.fromkeys(itertools.chain(*terms)), string.ascii_letters, strict=False))
    pending = [(term, x.astype(dtype, copy=False)) for term, x in zip(terms, operands, strict=True)]
    for positions in path[1:]:
        check_cancelled(threads.cancel_flag)
        step_terms, arrays = zip(
            *[pending.pop(position) for position in sorted(positions)[::-1]], strict=True
        )
        needed = {*output, *(label for term, _ in pending for label in term)}
        step_labels = dict.fromkeys(itertools.chain(*step_terms))
        step_output = [label for label in step_labels if label in needed] if pending else output
        *inputs, result = ("".join(letters[x] for x in term) for term in (*step_terms, step_output))
        step_subscripts = f"{','.join(inputs)}->{result}"
        product = _parallel_contraction(threads, *arrays, subscripts=step_subscripts)
        if product is None:
            product = _einsum(*arrays, subscripts=step_subscripts)
        pending.append((step_output, product))
    return np.asarray(pending[0][1])


def _prepare(*operands: TensorType, subscripts: str) -> Callable[..., Any] | None:
    """NumPy's plain loop, if the operands are floats of static shapes that need no path."""
    shapes = [x.shape for x in operands]
    are_floats = all(x.dtype in (dtypes.F32, dtypes.F64) for x in operands)
    are_static = all(dims.static_size(shape) is not None for shape in shapes)
    if are_floats and are_static and not _contraction_path(subscripts, *shapes):
        return functools.partial(np.einsum, subscripts)
    return None


def _dtype(*operands: DType, **attributes: Any) -> DType:
    return type_rules.promote(*type_rules.require_numeric(*operands))


def _count_multiplications(shapes: Sequence[Shape], subscripts: str) -> Dim:
    """The multiplications needed if the cheapest pair of operands is always contracted first."""
    sizes, output = _label_sizes(shapes, subscripts)
    terms = list(map(set, labels(subscripts, list(map(len, shapes)))[0]))

    def nominal_multiplications(pair: tuple[int, int]) -> int:
        joined = terms[pair[0]] | terms[pair[1]]
        return math.prod(dims.static_size((sizes[label],)) or _NOMINAL_SIZE for label in joined)

    contractions = []  # The labels that each pairwise contraction loops over.
    while len(terms) > 2:
        first, second = min(
            itertools.combinations(range(len(terms)), 2), key=nominal_multiplications
        )
        joined = terms.pop(second) | terms.pop(first)
        contractions.append(joined)
        terms.append(joined & set(output).union(*terms))
    contractions.append(set().union(*terms))
    return dims.total(
        dims.product(sizes[x] for x in sizes if x in joined) for joined in contractions
    )


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    multiplications = _count_multiplications([x.shape for x in operands], attributes["subscripts"])
    is_inexact = result.dtype.kind in "fc"
    flops = _FLOAT_MULTIPLICATION_FLOPS if is_inexact else _INTEGER_MULTIPLICATION_FLOPS
    return Work(multiplications * flops, 2 * traffic(*operands, result), "matrix")


def _axis_map(use: KernelUse) -> list[AxisMap]:
    """An axis maps to the result axis with the same label. A summed axis is unmapped."""
    terms, output = labels(use.attributes["subscripts"], [x.rank for x in use.operands])
    return [[output.index(label) if label in output else None for label in term] for term in terms]


EINSUM = define(
    "np.einsum",
    kind=KernelKind.CONTRACTION,
    run=_einsum,
    prepare=_prepare,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(1, 32),
    attributes={"subscripts": STRING},
    work=_work,
    tune=lambda constants, **attributes: functools.partial(_parallel_einsum, **attributes),
    aliases=True,
    axis_map=_axis_map,
    lowering=lowering.rule(labels),
    gradient=gradients.einsum(labels),
    examples=[
        example((2, 3, 4), (4, 5), subscripts="...j,jk"),
        example((3, 3), subscripts="ii->i"),
        example((2, 3), (1, 3), (3,), subscripts="ij, ij, j -> i"),
    ],
)
