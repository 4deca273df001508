"""`mlrt.ParallelTensor`, and the conversions between a tree of them and a tree for each replica."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from mlrt.tracing.arguments import is_array
from mlrt.tracing.errors import usage_error
from mlrt.tracing.tracer import Tracer, dim_of
from mlrt.values import pytrees
from mlrt.values.pytrees import NUMBERS


@dataclasses.dataclass(frozen=True, eq=False)
class ParallelTensor:
    """A tensor with one component for each replica. `Replicas` makes them, and computes on them.

    It has no arithmetic: pass it to `Replicas.run`, or take it apart with `Replicas.unpack`. It can
    be an argument or a result of a traced function, or part of the state of a loop.

    Attributes:
        components: The array or number of each replica, in order.

    Example:
        >>> parts = mlrt.Replicas(2).split(np.arange(4))
        >>> parts.components
        (array([0, 1]), array([2, 3]))
        >>> parts.shape
        (2,)
    """

    components: tuple[Any, ...]

    @property
    def dtype(self) -> Any:
        """The dtype of every component. It is an error to ask if they differ."""
        dtypes = [np.result_type(component) for component in self.components]
        _check_equal("dtype", dtypes)
        return dtypes[0]

    @property
    def shape(self) -> Any:
        """The shape of every component. It is an error to ask after an uneven split."""
        shapes = [np.shape(component) for component in self.components]
        _check_equal("shape", [tuple(map(dim_of, shape)) for shape in shapes])
        return shapes[0]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise usage_error(
            "a parallel tensor is not one array: unpack it, or use it in Replicas.run"
        )


def _check_equal(attribute: str, values: list[Any]) -> None:
    for index, value in enumerate(values):
        if value != values[0]:
            raise usage_error(
                f"replica 0 has {attribute} {values[0]}, but replica {index} has {value}"
            )


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """`tree` with `function` applied to each leaf. A parallel tensor counts as one leaf."""
    if isinstance(tree, ParallelTensor) or (parts := pytrees.parts(tree)) is None:
        return function(tree)
    pytrees.check_depth(depth)
    cls, keys, items = parts
    new_items = [map_leaves(function, item, depth + 1) for item in items]
    return pytrees.build((cls, keys, (None,) * len(keys)), iter(new_items))


def has_parallel_tensor(tree: Any) -> bool:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return any(isinstance(leaf, ParallelTensor) for leaf in leaves)


def select_replica(tree: Any, index: int, count: int) -> Any:
    """`tree` as replica `index` of `count` sees it, with its component of each parallel tensor."""

    def select(leaf: Any) -> Any:
        if not isinstance(leaf, ParallelTensor):
            return leaf
        if len(leaf.components) != count:
            raise usage_error(
                f"a parallel tensor has {len(leaf.components)} components, "
                f"but there are {count} replicas"
            )
        return leaf.components[index]

    return map_leaves(select, tree)


def merge_replicas(trees: Sequence[Any], error_verb: str) -> Any:
    """One tree of parallel tensors, from a tree for each replica.

    `error_verb`, such as "returns", says in errors how a replica came to have its tree.
    """
    structure, leaves_by_replica = pytrees.flatten(trees[0])[1], []
    for index, tree in enumerate(trees):
        try:
            leaves = pytrees.leaves_like(structure, tree)
            if any(map(pytrees.parts, leaves)):
                raise ValueError("expected one value, got several")
        except ValueError as error:
            raise usage_error(
                f"replica {index} {error_verb} other nesting than replica 0: {error}"
            ) from None
        leaves_by_replica.append(leaves)
    merged = (_merge_leaves(leaves, error_verb) for leaves in zip(*leaves_by_replica, strict=True))
    return pytrees.build(structure, merged)


def _merge_leaves(leaves: tuple[Any, ...], error_verb: str) -> Any:
    """A parallel tensor of these. A leaf that is no tensor, such as None, must be equal in all."""
    is_tensor = [isinstance(x, Tracer) or is_array(x) or type(x) in NUMBERS for x in leaves]
    for index, leaf in enumerate(leaves):
        if is_tensor[index] != is_tensor[0] or not (is_tensor[0] or leaf == leaves[0]):
            raise usage_error(
                f"replica 0 {error_verb} {leaves[0]!r} where replica {index} {error_verb} {leaf!r}"
            )
    return ParallelTensor(leaves) if is_tensor[0] else leaves[0]
