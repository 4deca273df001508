"""Finds the types of a loop's state, without taking exponential time over nested loops.

A body is traced again until it returns the types that it took, which is the fixed point: a Python
number may meet an array and take its dtype, or a size may change. Each of those rounds traces the
inner loops again too. So an inner loop first tries the fixed point that it reached in the previous
round of the loop around it, which one round can confirm.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

import numpy as np

from mlrt.ir.graph import Module
from mlrt.tracing.errors import user_location
from mlrt.tracing.scope import Scope
from mlrt_ops.core import types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import ListType, TensorType, Type


class LeafType(NamedTuple):
    """The type of a traced leaf of a loop's state, or of a branch's result."""

    type: Type
    weak: bool  # The leaf is a Python number.


# One entry for each leaf of a tree. A leaf that is not traced, such as a string, has None.
LeafTypes: TypeAlias = list[LeafType | None]

_PYTHON_DTYPES = tuple(map(np.dtype, (int, float, complex)))


class LoopTypes:
    """Finds the types of one loop's state, and remembers them across the outer loops' rounds."""

    def __init__(self, parent: LoopTypes | None) -> None:
        self._parent = parent
        self._fixed_point: LeafTypes | None = None
        # The body's `_operand_dtypes`, each time that `_fixed_point` was found without a guess.
        self._confirmed_dtypes: set[Hashable] = set()
        self._has_narrowed = False  # In this round a Python number has a dtype such as float32.
        self._inner_loops: dict[Hashable, LoopTypes] = {}
        # How often this round has reached an inner loop, by its line and its initial types.
        self._visits: collections.Counter[Hashable] = collections.Counter()

    @classmethod
    def for_current_loop(cls, outer: Scope, initial: LeafTypes) -> LoopTypes:
        """The object for the loop that the traced code has reached in the scope `outer`."""
        parent = outer.loop_types
        if not isinstance(parent, LoopTypes):
            return cls(parent=None)
        sizeless = (leaf and LeafType(_without_sizes(leaf.type), leaf.weak) for leaf in initial)
        key = (user_location(), *sizeless)
        parent._visits[key] += 1
        return parent._inner_loops.setdefault((key, parent._visits[key]), cls(parent))

    def find_fixed_point(
        self, outer: Scope, initial: LeafTypes, trace_body: Callable[[Scope, LeafTypes], LeafTypes]
    ) -> tuple[Scope, LeafTypes]:
        """Call `trace_body` in new scopes until it returns the types that it was given.

        Returns the scope of the last round, and those types.
        """

        def trace_round(state: LeafTypes) -> tuple[Scope, LeafTypes]:
            scope = outer.inner()
            scope.loop_types = self
            self._visits.clear()
            self._has_narrowed = not all(_promotions_are_wide(initial, state))
            return scope, trace_body(scope, state)

        previous, self._fixed_point = self._fixed_point, None
        guess = list(map(_guess_leaf_type, initial, previous)) if previous else initial
        if guess != initial:
            fatal_error = outer.trace.fatal_error
            try:
                scope, next_state = trace_round(guess)
            except Exception:  # If the guess is not to blame, the rounds below raise it again.
                outer.trace.fatal_error = fatal_error
            else:
                if next_state == guess and not self._may_be_too_wide(initial, guess, scope):
                    self._fixed_point = guess
                    return scope, guess
        state = initial
        while True:  # Each round can only loosen a size or widen a Python number, so this ends.
            scope, next_state = trace_round(state)
            if next_state == state:
                break
            state = next_state
        if state != guess:
            self._confirmed_dtypes.clear()
        if self._parent is not None and any(_promotions_are_wide(initial, state)):
            self._confirmed_dtypes.add(_operand_dtypes(scope))
        self._fixed_point = state
        return scope, state

    def _may_be_too_wide(self, initial: LeafTypes, guess: LeafTypes, scope: Scope) -> bool:
        """Whether `guess` may be a fixed point other than the one that `initial` leads to.

        A float64 state absorbs float32, so a guess of float64 always confirms itself. But it may
        have come from an outer loop's Python number, which has become a float32 since.
        """
        loop = self._parent
        while loop is not None and not loop._has_narrowed:
            loop = loop._parent
        is_suspect = loop is not None and any(_promotions_are_wide(initial, guess))
        return is_suspect and _operand_dtypes(scope) not in self._confirmed_dtypes


def _promotions_are_wide(initial: LeafTypes, state: LeafTypes) -> list[bool]:
    """Return a flag for each Python number in `initial` that became an array in `state`.

    The flag says whether the array has the 64-bit dtype of a Python number.
    """
    return [
        types.dtype_of(after.type) in _PYTHON_DTYPES
        for before, after in zip(initial, state, strict=True)
        if before and after and before.weak and not after.weak
    ]


def _operand_dtypes(scope: Scope) -> Hashable:
    """The dtype of every operand in `scope`, and in the functions that it calls."""
    ops = list(scope.builder.ops)
    if callees := [name for op in ops for name in op.callees()]:
        for function in Module(scope.trace.functions).bottom_up(callees):
            ops += function.ops
    return tuple(types.dtype_of(value.type) for op in ops for value in op.operands)


def _without_sizes(type: Type) -> Type:
    if isinstance(type, ListType):
        return ListType(_without_sizes(type.element))
    return TensorType(type.dtype, (UNKNOWN,) * type.rank) if isinstance(type, TensorType) else type


def _guess_leaf_type(initial: LeafType | None, previous: LeafType | None) -> LeafType | None:
    """The type that a leaf is likely to end with, given its type at the `previous` fixed point."""
    if initial is None or previous is None or initial.weak:
        return previous
    return LeafType(_loosen_sizes(initial.type, previous.type), weak=False)


def _loosen_sizes(initial: Type, previous: Type) -> Type:
    """`initial`, with UNKNOWN for each size that is unknown in `previous`."""
    if isinstance(initial, ListType) and isinstance(previous, ListType):
        return ListType(_loosen_sizes(initial.element, previous.element))
    if isinstance(initial, TensorType) and isinstance(previous, TensorType):
        pairs = zip(initial.shape, previous.shape, strict=True)
        shape = tuple(old if old is UNKNOWN else new for new, old in pairs)
        return TensorType(initial.dtype, shape)
    return types.erase_dim_names(previous)
