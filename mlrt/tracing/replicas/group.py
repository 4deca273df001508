"""`mlrt.Replicas`. docs/replicas.md has the rules."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.api.variables import Variable
from mlrt.runtime.engine import check_count
from mlrt.tracing import record
from mlrt.tracing.function import function
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.replicas import collectives, lowering
from mlrt.tracing.replicas.parallel_tensor import ParallelTensor, mapped, mistake
from mlrt.tracing.scope import ACTIVE, Scope, Trace, current
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray, emit
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt.values.pytrees import NUMBERS
from mlrt_ops.core import dtypes, types

MAX_REPLICAS = 256
_REDUCTIONS: dict[str, Any] = {"max": np.max, "min": np.min, "prod": np.prod}


@attrs.define
class _Inside:
    """The replica that is being traced."""

    group: Replicas
    trace: Trace
    index: int
    alike: bool  # Nothing that it has seen so far can make its shapes differ from the others'.
    numbers: Iterator[int] = attrs.Factory(itertools.count)


_INSIDE: contextvars.ContextVar[_Inside | None] = contextvars.ContextVar("replica", default=None)


class Replicas:
    """So many copies of a computation, which run at once on the workers of one runtime.

    Its methods work in traced code and outside it. Wherever one takes a tensor, tensors may be
    nested in tuples, lists, dicts and dataclasses.
    """

    __slots__ = ("_count",)

    def __init__(self, count: int) -> None:
        self._count = check_count("the number of replicas", count, 1, MAX_REPLICAS)

    @property
    def count(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"mlrt.Replicas({self._count})"

    def pack(self, components: Sequence[Any], /) -> Any:
        """A parallel tensor of these, one for each replica. Their shapes may differ."""
        if not isinstance(components, list | tuple) or len(components) != self._count:
            got = (
                len(components)
                if isinstance(components, list | tuple)
                else type(components).__name__
            )
            raise mistake(f"pack takes a list of {self._count}, one for each replica, not {got}")
        return _zipped([mapped(_component, each) for each in components], "is given")

    def unpack(self, parallel: Any, /) -> list[Any]:
        """What each replica has, in order."""
        if not self._holds_parallel(parallel):
            raise mistake(f"unpack takes a parallel tensor, not a {type(parallel).__name__}")
        return [self._share(parallel, index) for index in range(self._count)]

    def broadcast(self, x: Any, /) -> Any:
        """A parallel tensor that has `x` for every component. Nothing is copied."""
        return self.pack([mapped(_component, x)] * self._count)

    def split(self, x: Any, /, axis: int = 0) -> Any:
        """A parallel tensor of consecutive parts of `x`, sized as by `np.array_split`."""

        def parts(leaf: Any) -> Any:
            if (array := _component(leaf)) is None:
                return None
            at = _axis(axis, np.ndim(array), "split")
            each, more = array.shape[at] // self._count, array.shape[at] % self._count
            least = min if isinstance(more, int) else np.minimum
            bounds = [0, *(n * each + least(n, more) for n in range(1, self._count)), None]
            keys = ((*[slice(None)] * at, slice(*pair)) for pair in itertools.pairwise(bounds))
            return ParallelTensor(tuple(array[key] for key in keys))

        return mapped(parts, x)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function` in every replica at once. Each tensor that it returns becomes a parallel one.

        A replica gets its component of each parallel tensor, and other arguments as they are.
        """
        if ACTIVE.get() is None:
            return _compiled_run(self, function, args, kwargs)
        outer = current()
        shares = [self._share((args, kwargs), index) for index in range(self._count)]
        kinds = [list(map(_kind, pytrees.flatten(share)[0])) for share in shares]
        alike = all(each == kinds[0] for each in kinds)
        replicas, returned = [], []
        for index, (own, named) in enumerate(shares):
            scope, token = outer.inner(), _INSIDE.set(_Inside(self, outer.trace, index, alike))
            try:
                with scope.recording():
                    leaves, structure = pytrees.flatten(invoke(function, *own, **named))
                    leaves = list(map(lift, leaves))
                    values = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
            except Exception as error:
                error.add_note(f"while tracing replica {index}")
                raise
            finally:
                _INSIDE.reset(token)
            callee = scope.finish(function, list(scope.captures.values()), values)
            replicas.append(lowering.Replica(callee, list(scope.captures)))
            returned.append((structure, leaves))
        results = lowering.launch(outer, replicas)
        return _zipped(
            [_received(outer, *a, b) for a, b in zip(returned, results, strict=True)], "returns"
        )

    def index(self) -> int:
        """Inside `run`: which replica this is, from 0."""
        if (inside := self._inside()) is None:
            raise mistake("index belongs in the function that the same Replicas runs")
        inside.alike = False
        return inside.index

    def all_reduce(self, x: Any, /, reduction: str = "sum") -> Any:
        """The "sum", "mean", "max", "min" or "prod" of every replica's `x`, for each of them.

        Outside `run`, it takes a parallel tensor and gives one.
        """
        if not isinstance(reduction, str) or reduction not in ("sum", "mean", *_REDUCTIONS):
            raise mistake(f"a reduction is sum, mean, max, min or prod, not {reduction!r}")
        if (inside := self._inside()) is None:
            return self._around(Replicas.all_reduce, x, reduction)

        def reduce(part: Tracer) -> Any:
            tag = f"all_reduce {reduction} {next(inside.numbers)}"
            if reduction in _REDUCTIONS:
                every = self._gather(inside, part[None], tag, 0, even=True)
                return _REDUCTIONS[reduction](every, axis=0).astype(part.dtype)
            if part.dtype.kind in "bO":
                raise mistake(f"all_reduce adds numbers, not {part.type}")
            if reduction == "sum":
                return emit(collectives.SUM, part, tag=tag)
            # As in np.mean, so that the sum does not overflow where the mean would not.
            dtype = dtypes.F64 if dtypes.is_integer(part.dtype) else part.dtype
            wide = part.astype(dtypes.F32 if dtype.itemsize < 4 else dtype)
            return (emit(collectives.SUM, wide, tag=tag) / self._count).astype(dtype)

        return _collective(reduce, x)

    def all_gather(self, x: Any, /, axis: int = 0) -> Any:
        """Every replica's `x`, concatenated in order, for each of them. It undoes `split`.

        Outside `run`, it takes a parallel tensor and gives one.
        """
        if (inside := self._inside()) is None:
            return self._around(Replicas.all_gather, x, axis)

        def gather(part: Tracer) -> Tracer:
            part = part if part.ndim else part[None]
            at = _axis(axis, part.ndim, "all_gather")
            even = inside.alike and isinstance(part.dims[at], int)
            return self._gather(inside, part, f"all_gather {next(inside.numbers)}", at, even)

        return _collective(gather, x)

    def _gather(self, inside: _Inside, part: Tracer, tag: str, axis: int, even: bool) -> Tracer:
        where = {"index": inside.index, "count": self._count}
        return emit(collectives.GATHER, part, tag=tag, axis=axis, even=even, **where)

    def _inside(self) -> _Inside | None:
        inside, scope = _INSIDE.get(), ACTIVE.get()
        ours = inside and scope and inside.group is self and inside.trace is scope.trace
        return inside if ours else None

    def _around(self, collective: Callable[..., Any], x: Any, setting: Any) -> Any:
        if not self._holds_parallel(x):
            raise mistake(
                f"{collective.__name__} takes a parallel tensor, "
                "except in the function that the same Replicas runs"
            )
        return self.run(collective, self, x, setting)

    @staticmethod
    def _holds_parallel(tree: Any) -> bool:
        found: list[bool] = []
        mapped(lambda leaf: found.append(isinstance(leaf, ParallelTensor)), tree)
        return any(found)

    def _share(self, tree: Any, index: int) -> Any:
        def own(leaf: Any) -> Any:
            if not isinstance(leaf, ParallelTensor):
                return leaf
            if len(leaf.components) != self._count:
                raise mistake(
                    f"a parallel tensor has {len(leaf.components)} components, "
                    f"but there are {self._count} replicas"
                )
            return leaf.components[index]

        return mapped(own, tree)


@function
def _compiled_run(group: Replicas, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return group.run(body, *args, **kwargs)


def _component(leaf: Any) -> Any:
    if isinstance(leaf, Variable):
        return leaf.read()
    if leaf is None or isinstance(leaf, Tracer) or type(leaf) in NUMBERS:
        return leaf
    if not record.is_array(leaf):
        raise mistake(f"a component is an array or a number, not a {type(leaf).__name__}")
    return record.as_tensor(leaf) if ACTIVE.get() is None else lift(leaf)


def _axis(axis: Any, rank: int, who: str) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise mistake(f"{who} cannot use axis {axis!r} of a tensor with {rank} dimensions")
    return int(axis) % rank


def _kind(leaf: Any) -> object:
    """Equal for arguments that lead a trace the same way."""
    return leaf.type if isinstance(leaf, Tracer) else id(leaf)


def _collective(each: Callable[[Tracer], Any], tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        if leaf is None:
            return None
        part = asarray(leaf)
        if not types.is_tensor(part.type):
            raise mistake(f"a collective takes tensors, not a {part.type}")
        whole = each(part)
        is_number = type(leaf) in NUMBERS or isinstance(leaf, WeakScalar)
        return WeakScalar(whole.value) if is_number and not whole.ndim else whole

    return mapped(one, tree)


def _received(
    outer: Scope, structure: pytrees.Structure, leaves: Sequence[Any], values: Sequence[Any]
) -> Any:
    supply = iter(values)
    return pytrees.build(
        structure,
        (
            make_tracer(
                outer.refine_result_type(next(supply), leaf.type), weak=isinstance(leaf, WeakScalar)
            )
            if isinstance(leaf, Tracer)
            else leaf
            for leaf in leaves
        ),
    )


def _zipped(each: Sequence[Any], verb: str) -> Any:
    """One tree of parallel tensors from a tree for each replica."""
    structure, rows = pytrees.flatten(each[0])[1], []
    for index, tree in enumerate(each):
        try:
            rows.append(pytrees.leaves_like(structure, tree))
            if any(map(pytrees.parts, rows[-1])):
                raise ValueError("expected one value, got several")
        except ValueError as error:
            raise mistake(f"replica {index} {verb} other nesting than replica 0: {error}") from None
    return pytrees.build(structure, map(functools.partial(_joined, verb), zip(*rows, strict=True)))


def _joined(verb: str, column: tuple[Any, ...]) -> Any:
    """What is not a tensor, such as None, must be the same in all."""
    tensors = [isinstance(x, Tracer) or record.is_array(x) or type(x) in NUMBERS for x in column]
    for index, leaf in enumerate(column):
        if tensors[index] != tensors[0] or not (tensors[0] or leaf == column[0]):
            raise mistake(f"replica 0 {verb} {column[0]!r} where replica {index} {verb} {leaf!r}")
    return ParallelTensor(column) if tensors[0] else column[0]
