"""`mlrt.Replicas`, a group of copies of one computation. docs/replicas.md has the rules.

`Replicas.run` traces the user's function once for each replica, one after another. A collective is
recorded as a placeholder kernel (see `collectives`). Then `lowering` connects the replicas.
"""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.api.devices import Device, device_name
from mlrt.api.variables import Variable
from mlrt.errors import InputError
from mlrt.ir.graph import Value
from mlrt.option_checks import check_count
from mlrt.tracing.arguments import as_tensor, is_array
from mlrt.tracing.errors import usage_error
from mlrt.tracing.function import function
from mlrt.tracing.placement import placed_on
from mlrt.tracing.replicas import collectives, lowering
from mlrt.tracing.replicas.parallel_tensor import (
    ParallelTensor,
    has_parallel_tensor,
    map_leaves,
    merge_replicas,
    select_replica,
)
from mlrt.tracing.scope import ACTIVE, Trace, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray, emit
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt.values.pytrees import NUMBERS
from mlrt_ops.core import dtypes, types

MAX_REPLICAS = 256  # Each replica is traced and compiled, so a program grows with their number.
# Reductions that run as an all-gather, followed by this function in each replica.
_GATHERED_REDUCTIONS: dict[str, Any] = {"max": np.max, "min": np.min, "prod": np.prod}


@attrs.define
class _ReplicaContext:
    """The replica that is being traced."""

    group: Replicas
    trace: Trace
    index: int
    # Whether every replica must have traced the same shapes so far: all got arguments of the same
    # types, and this one has not asked for its index. An all-gather then has a static size.
    has_uniform_shapes: bool
    collective_numbers: Iterator[int] = attrs.Factory(itertools.count)


_CURRENT_REPLICA: contextvars.ContextVar[_ReplicaContext | None] = contextvars.ContextVar(
    "replica", default=None
)


@attrs.frozen
class _TracedReplica:
    """One replica's function, and the tree that it returned."""

    replica: lowering.Replica
    structure: pytrees.Structure
    leaves: Sequence[Any]

    def build_result(self, values: Sequence[Value]) -> Any:
        """The tree in the caller's scope, which has received `values` for its traced leaves."""
        leaves, remaining = list(self.leaves), iter(values)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer):
                value = current().refine_result_type(next(remaining), leaf.type)
                leaves[index] = make_tracer(value, weak=isinstance(leaf, WeakScalar))
        return pytrees.build(self.structure, iter(leaves))


class Replicas:
    """Data parallelism: copies of one function that run at once, each on its part of the data.

    `split` divides the data, `run` runs the function, and `unpack` gives each replica's result.
    Inside the function, the replicas combine values with `all_reduce` and `all_gather`.

    The methods work in traced code and outside it. Wherever one takes a tensor, tensors may be
    nested in tuples, lists, dicts and dataclasses. In traced code they raise `TraceError` in place
    of `InputError`.

    Args:
        count: The number of replicas, from 1 to 256.
        devices: A device for each replica, as `with_options` takes. By default they all run
            wherever their program does.

    Raises:
        InputError: `count` is out of range, a device is unknown, or there is not one device for
            each replica.

    Example:
        >>> replicas = mlrt.Replicas(2)
        >>> parts = replicas.split(np.arange(5))
        >>> totals = replicas.run(lambda x: replicas.all_reduce(x.sum()), parts)
        >>> [int(total) for total in replicas.unpack(totals)]
        [10, 10]
    """

    __slots__ = ("_count", "_devices")

    def __init__(self, count: int, devices: Sequence[str | Device] | None = None) -> None:
        self._count = check_count("the number of replicas", count, 1, MAX_REPLICAS)
        if devices is not None and not (
            isinstance(devices, list | tuple) and len(devices) == count
        ):
            raise InputError(f"devices must be a list of {count}, one for each replica")
        self._devices = tuple(map(device_name, devices or ()))

    @property
    def devices(self) -> tuple[str, ...]:
        """The name of each replica's device. It is empty if the replicas are not placed."""
        return self._devices

    @property
    def count(self) -> int:
        """The number of replicas."""
        return self._count

    def __repr__(self) -> str:
        devices = f", devices={list(self._devices)}" if self._devices else ""
        return f"mlrt.Replicas({self._count}{devices})"

    def pack(self, components: Sequence[Any], /) -> Any:
        """Make a parallel tensor from its components.

        Args:
            components: A list or a tuple with a tensor for each replica. Their shapes may differ.

        Returns:
            A `ParallelTensor`, or a tree of them that nests as each component does.

        Raises:
            InputError: There is not one component for each replica, or they nest differently.
        """
        is_sequence = isinstance(components, list | tuple)
        if not is_sequence or len(components) != self._count:
            got = len(components) if is_sequence else type(components).__name__
            raise usage_error(
                f"pack takes a list of {self._count}, one for each replica, not {got}"
            )
        trees = [map_leaves(_as_component, tree) for tree in components]
        return merge_replicas(trees, error_verb="is given")

    def unpack(self, parallel: Any, /) -> list[Any]:
        """Take a parallel tensor apart.

        Args:
            parallel: A `ParallelTensor`, or a tree that has some.

        Returns:
            What each replica has, in order.

        Raises:
            InputError: There is no parallel tensor, or one is for another number of replicas.
        """
        if not has_parallel_tensor(parallel):
            raise usage_error(f"unpack takes a parallel tensor, not a {type(parallel).__name__}")
        return [select_replica(parallel, index, self._count) for index in range(self._count)]

    def broadcast(self, x: Any, /) -> Any:
        """Give every replica the same tensor. Nothing is copied.

        Args:
            x: The tensor.

        Returns:
            A parallel tensor that has `x` for every component.
        """
        return self.pack([map_leaves(_as_component, x)] * self._count)

    def split(self, x: Any, /, axis: int = 0) -> Any:
        """Give each replica a consecutive part of a tensor, sized as by `np.array_split`.

        Args:
            x: The tensor. Its length may be known only at run time.
            axis: The axis to split.

        Returns:
            A parallel tensor of the parts.

        Raises:
            InputError: `x` has no such axis.
        """

        def split_leaf(leaf: Any) -> Any:
            if (array := _as_component(leaf)) is None:
                return None
            if type(array) in NUMBERS:
                raise usage_error("split takes arrays, not numbers: pass np.asarray of a list")
            split_axis = _normalize_axis(axis, np.ndim(array), "split")
            part_size = array.shape[split_axis] // self._count
            remainder = array.shape[split_axis] % self._count  # This many parts are one longer.
            minimum = min if isinstance(remainder, int) else np.minimum
            starts = [n * part_size + minimum(n, remainder) for n in range(1, self._count)]
            leading = (slice(None),) * split_axis
            bounds = itertools.pairwise([0, *starts, None])
            return ParallelTensor(tuple(array[(*leading, slice(*pair))] for pair in bounds))

        return map_leaves(split_leaf, x)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function in every replica at once.

        Outside traced code, this compiles and caches as `@mlrt.function` does.

        Args:
            function: The function, which is traced once for each replica.
            *args: Its arguments. A replica gets its component of each parallel tensor, and any
                other argument as it is.
            **kwargs: The same, by name.

        Returns:
            The function's result, with a parallel tensor in place of each tensor.

        Raises:
            TraceError: The replicas do not take part in the same collectives in the same order, or
                their results nest differently.
        """
        if ACTIVE.get() is None:
            return _compiled_run(self, function, args, kwargs)
        outer = current()
        arguments = [select_replica((args, kwargs), i, self._count) for i in range(self._count)]
        keys = [list(map(_shape_key, pytrees.flatten(tree)[0])) for tree in arguments]
        is_uniform = all(key == keys[0] for key in keys)
        traced = [
            _trace_replica(_ReplicaContext(self, outer.trace, index, is_uniform), function, *tree)
            for index, tree in enumerate(arguments)
        ]
        results = lowering.launch(outer, [x.replica for x in traced])
        trees = [x.build_result(values) for x, values in zip(traced, results, strict=True)]
        return merge_replicas(trees, error_verb="returns")

    def index(self) -> int:
        """Return the number of the current replica, inside the function given to `run`.

        Returns:
            A Python integer, from 0.

        Raises:
            InputError: It is called outside this object's `run`.
        """
        if (replica := self._current_replica()) is None:
            raise usage_error("index belongs in the function that the same Replicas runs")
        replica.has_uniform_shapes = False  # Later shapes may depend on the index.
        return replica.index

    def all_reduce(self, x: Any, /, reduction: str = "sum") -> Any:
        """Combine every replica's tensor elementwise, and give the result to each of them.

        Args:
            x: Inside `run`, this replica's tensor; outside, a parallel tensor. All the replicas'
                must have one shape and dtype.
            reduction: "sum", "mean", "max", "min" or "prod".

        Returns:
            The combined tensor; outside `run`, a parallel tensor of it.

        Raises:
            InputError: The reduction is unknown, or outside `run` there is no parallel tensor.
        """
        reductions = ("sum", "mean", *_GATHERED_REDUCTIONS)
        if not isinstance(reduction, str) or reduction not in reductions:
            raise usage_error(f"a reduction is sum, mean, max, min or prod, not {reduction!r}")
        if (replica := self._current_replica()) is None:
            return self._run_collective(Replicas.all_reduce, x, reduction)

        def reduce(part: Tracer) -> Any:
            tag = f"all_reduce {reduction} {next(replica.collective_numbers)}"
            if reduction in _GATHERED_REDUCTIONS:
                stacked = _emit_gather(replica, part[None], tag, axis=0, even=True)
                return _GATHERED_REDUCTIONS[reduction](stacked, axis=0).astype(part.dtype)
            if part.dtype.kind in dtypes.BOOL_OR_STRING_KINDS:
                raise usage_error(f"all_reduce adds numbers, not {part.type}")
            if reduction == "sum":
                return emit(collectives.SUM, part, tag=tag)
            # As in np.mean, so that the sum does not overflow where the mean would not.
            dtype = dtypes.F64 if dtypes.is_integer(part.dtype) else part.dtype
            wide = part.astype(dtypes.F32 if dtype.itemsize < 4 else dtype)
            return (emit(collectives.SUM, wide, tag=tag) / self._count).astype(dtype)

        return _apply_collective(reduce, x)

    def all_gather(self, x: Any, /, axis: int = 0) -> Any:
        """Concatenate every replica's tensor in order, and give the result to each of them.

        This undoes `split`.

        Args:
            x: Inside `run`, this replica's tensor; outside, a parallel tensor. The lengths along
                `axis` may differ, and scalars make a vector.
            axis: The axis along which to concatenate.

        Returns:
            The whole tensor; outside `run`, a parallel tensor of it.

        Raises:
            InputError: `x` has no such axis, or outside `run` there is no parallel tensor.
        """
        if (replica := self._current_replica()) is None:
            return self._run_collective(Replicas.all_gather, x, axis)

        def gather(part: Tracer) -> Tracer:
            part = part if part.ndim else part[None]
            gather_axis = _normalize_axis(axis, part.ndim, "all_gather")
            even = replica.has_uniform_shapes and isinstance(part.dims[gather_axis], int)
            tag = f"all_gather {next(replica.collective_numbers)}"
            return _emit_gather(replica, part, tag, gather_axis, even)

        return _apply_collective(gather, x)

    def _current_replica(self) -> _ReplicaContext | None:
        """The replica that is being traced, if it is one of this group's, in the active trace."""
        replica, scope = _CURRENT_REPLICA.get(), ACTIVE.get()
        if replica and scope and replica.group is self and replica.trace is scope.trace:
            return replica
        return None

    def _run_collective(self, collective: Callable[..., Any], x: Any, option: Any) -> Any:
        """Serve a collective that is called outside `run`, by running it in every replica."""
        if not has_parallel_tensor(x):
            raise usage_error(
                f"{collective.__name__} takes a parallel tensor, "
                "except in the function that the same Replicas runs"
            )
        return self.run(collective, self, x, option)


@function
def _compiled_run(group: Replicas, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return group.run(body, *args, **kwargs)


def _trace_replica(
    context: _ReplicaContext, body: Callable[..., Any], args: Any, kwargs: Any
) -> _TracedReplica:
    """Trace `body` for one replica, as a function of its own."""
    scope, token = current().inner(), _CURRENT_REPLICA.set(context)
    devices = context.group.devices
    try:
        with scope.recording(), placed_on(devices[context.index] if devices else None):
            leaves, structure = pytrees.flatten(invoke(body, *args, **kwargs))
            leaves = list(map(lift, leaves))
            returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    except Exception as error:
        error.add_note(f"while tracing replica {context.index}")
        raise
    finally:
        _CURRENT_REPLICA.reset(token)
    callee = scope.finish(body, list(scope.captures.values()), returns)
    return _TracedReplica(lowering.Replica(callee, list(scope.captures)), structure, leaves)


def _shape_key(leaf: Any) -> object:
    """Return a key for an argument. Replicas whose arguments' keys agree trace the same shapes."""
    return leaf.type if isinstance(leaf, Tracer) else id(leaf)


def _as_component(leaf: Any) -> Any:
    """`leaf` as a component of a parallel tensor: an array, a tracer or a number. None stays."""
    if isinstance(leaf, Variable):
        return leaf.read()
    if leaf is None or isinstance(leaf, Tracer) or type(leaf) in NUMBERS:
        return leaf
    if not is_array(leaf):
        raise usage_error(f"a component is an array or a number, not a {type(leaf).__name__}")
    return as_tensor(leaf) if ACTIVE.get() is None else lift(leaf)


def _normalize_axis(axis: Any, rank: int, method_name: str) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise usage_error(
            f"{method_name} cannot use axis {axis!r} of a tensor with {rank} dimensions"
        )
    return int(axis) % rank


def _emit_gather(replica: _ReplicaContext, part: Tracer, tag: str, axis: int, even: bool) -> Tracer:
    """Record an all-gather. `even` says that all the replicas' parts have one length."""
    index, count = replica.index, replica.group.count
    return emit(collectives.GATHER, part, tag=tag, axis=axis, even=even, index=index, count=count)


def _apply_collective(collective: Callable[[Tracer], Any], tree: Any) -> Any:
    """`tree` with `collective` applied to each tensor. A Python number stays one if it can."""

    def apply(leaf: Any) -> Any:
        if leaf is None:
            return None
        part = asarray(leaf)
        if not types.is_tensor(part.type):
            raise usage_error(f"a collective takes tensors, not a {part.type}")
        result = collective(part)
        is_number = type(leaf) in NUMBERS or isinstance(leaf, WeakScalar)
        return WeakScalar(result.value) if is_number and not result.ndim else result

    return map_leaves(apply, tree)
