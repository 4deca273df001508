"""Passes results and loop states, which are trees (see `pytrees`), through control ops.

Their traced leaves pass through the op. Any other leaf, such as None, must be equal on each path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.ir.graph import Value
from mlrt.tracing.control_flow.loop_types import LeafType, LeafTypes
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import (
    Tracer,
    WeakScalar,
    asarray,
    coerce,
    mark_possible_aliases,
    result_type,
)
from mlrt.tracing.user_functions import lift
from mlrt.values import pytrees
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import RuleError, TensorType, Type


def as_flag(condition: Any) -> Value:
    """The boolean operand for a condition."""
    flag = asarray(condition, dtypes.BOOL)
    if any(isinstance(size, int) and size != 1 for size in types.shape_of(flag.type)):
        raise trace_error(
            f"a condition must have one element, but this has shape {flag.shape}",
            "Reduce it with .any() or .all(); to choose element by element, use np.where.",
        )
    return flag.value


def lift_leaves(structure: pytrees.Structure, tree: Any, rule: str) -> list[Any]:
    """The leaves of `tree` as tracers. If it does not nest as `structure`, `rule` is broken."""
    try:
        leaves = pytrees.leaves_like(structure, tree)
    except ValueError as error:
        advice = "For a list whose length varies, use mlrt.TensorList."
        raise trace_error(f"{rule}: {error}", advice if "a list of" in str(error) else "") from None
    for leaf, place in zip(leaves, _places(structure), strict=True):
        if pytrees.parts(leaf):
            raise trace_error(f"{rule}: expected one value{place}, got a {type(leaf).__name__}")
    return [lift(leaf) for leaf in leaves]


def _places(structure: pytrees.Structure) -> list[str]:
    """For each leaf, the words that locate it in an error, such as " at 1.ids"."""
    return [f" at {pytrees.format_path(path)}" if path else "" for path in pytrees.paths(structure)]


def snapshot(leaf: Any) -> Any:
    """Return a tracer for the current contents of `leaf`, which later writes do not affect."""
    if not isinstance(leaf, Tracer):
        return leaf
    return make_tracer(leaf.value, weak=isinstance(leaf, WeakScalar))


def common_types(
    structure: pytrees.Structure, trees: Sequence[Sequence[Any]], rule: str
) -> list[LeafType | None]:
    """For each leaf of `structure`, the type that covers it in all `trees`, which are flattened.

    That is None for a leaf that is equal in all and not traced. An error quotes `rule`.
    """
    return [
        _common_type(leaves, rule, place)
        for place, *leaves in zip(_places(structure), *trees, strict=True)
    ]


def _common_type(leaves: Sequence[Any], rule: str, place: str) -> LeafType | None:
    if not all(isinstance(leaf, Tracer) for leaf in leaves):
        if any(isinstance(leaf, Tracer) or leaf != leaves[0] for leaf in leaves):
            raise trace_error(f"{rule}: got {' and '.join(map(repr, leaves))}{place}")
        return None
    first, *others = _promoted_types(leaves)
    common = first
    for other in others:
        try:
            common = types.join(common, other)
            if isinstance(other, TensorType) and not isinstance(common, TensorType):
                raise RuleError
        except RuleError:
            raise trace_error(
                f"{rule}: got {first} and {other}{place}",
                "Make their dtypes and numbers of dimensions agree: see astype and np.zeros_like.",
            ) from None
    return LeafType(common, weak=all(isinstance(leaf, WeakScalar) for leaf in leaves))


def _promoted_types(leaves: Sequence[Tracer]) -> list[Type]:
    """The leaves' types, without known values. A Python number takes the leaves' common dtype."""
    return [
        TensorType(result_type(*leaves), ())
        if isinstance(leaf, WeakScalar)
        else types.forget_values(leaf.type)
        for leaf in leaves
    ]


def traced_values(leaves: Sequence[Any], leaf_types: LeafTypes) -> list[Value]:
    """The values of the traced leaves, with Python numbers converted to their `leaf_types`."""
    pairs = zip(leaves, leaf_types, strict=True)
    return [coerce(leaf, leaf_type.type).value for leaf, leaf_type in pairs if leaf_type]


def build_tree(
    structure: pytrees.Structure,
    leaves: Sequence[Any],
    leaf_types: LeafTypes,
    values: Sequence[Value],
    owner: str = "",
) -> Any:
    """The tree of `leaves`, with tracers for `values` in place of its traced leaves.

    With an `owner`, its arrays are read-only (see `make_tracer`).
    """
    remaining = iter(values)

    def next_tracer(leaf_type: LeafType) -> Tracer:
        # A loop may append to its lists, and `+=` makes a new scalar, so neither is read-only.
        is_array = isinstance(leaf_type.type, TensorType) and leaf_type.type.rank > 0
        value = current().refine_result_type(next(remaining), leaf_type.type)
        return make_tracer(value, owner if is_array else "", leaf_type.weak)

    pairs = zip(leaves, leaf_types, strict=True)
    new_leaves = [next_tracer(leaf_type) if leaf_type else leaf for leaf, leaf_type in pairs]
    return pytrees.build(structure, iter(new_leaves))


def mark_aliases(tree: Any, candidates: Sequence[Sequence[Any]]) -> None:
    """Note that, untraced, the leaves of `tree` could be those of any list in `candidates`."""
    leaves = pytrees.flatten(tree)[0]
    for candidate_leaves in candidates:
        mark_possible_aliases(leaves, candidate_leaves)
