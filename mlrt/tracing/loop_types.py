"""Finds the types of a loop's state, without taking exponential time over nested loops.

A body is traced again until it returns the types that it took: a Python number may meet an array
and take its dtype, or a size may change. Each of those rounds traces the inner loops again too. So
an inner loop first tries the types that it settled on last time, which one round can confirm.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from mlrt.ir.graph import Module
from mlrt.tracing.errors import user_location
from mlrt.tracing.scope import Scope
from mlrt_ops.core import types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import ListType, TensorType, Type

# A traced leaf's type, and whether it is a Python number; None for any other leaf.
Kind: TypeAlias = "tuple[Type, bool] | None"
Kinds: TypeAlias = list[Kind]

_PYTHON_DTYPES = tuple(map(np.dtype, (int, float, complex)))


class LoopTypes:
    """What one loop has learned so far, over the rounds of the loops around it."""

    def __init__(self, parent: LoopTypes | None) -> None:
        self._parent = parent
        self._settled: Kinds | None = None
        # The dtypes in the body, for each set of them under which `_settled` was worked out.
        self._contexts: set[Hashable] = set()
        self._has_narrowed = False  # In this round a Python number has a dtype such as float32.
        self._inner: dict[Hashable, LoopTypes] = {}
        self._visits: collections.Counter[Hashable] = collections.Counter()

    @classmethod
    def of(cls, outer: Scope, start: Kinds) -> LoopTypes:
        """Those of the loop that the traced code has reached."""
        if (parent := outer.loop) is None:
            return cls(None)
        site = (user_location(), *(kind and (_sizeless(kind[0]), kind[1]) for kind in start))
        parent._visits[site] += 1
        return parent._inner.setdefault((site, parent._visits[site]), cls(parent))

    def settle(
        self, outer: Scope, start: Kinds, trace_body: Callable[[Scope, Kinds], Kinds]
    ) -> tuple[Scope, Kinds]:
        """The scope of the last round, and the kinds that `trace_body` took and gave back there."""

        def one_round(kinds: Kinds) -> tuple[Scope, Kinds]:
            scope = outer.inner()
            scope.loop = self
            self._visits.clear()
            self._has_narrowed = not all(_promotions_are_wide(start, kinds))
            return scope, trace_body(scope, kinds)

        previous, self._settled = self._settled, None
        guess = list(map(_widened, start, previous)) if previous else start
        if guess != start:
            refused = outer.trace.refused
            try:
                scope, found = one_round(guess)
            except Exception:  # If the guess is not to blame, the rounds below raise it again.
                outer.trace.refused = refused
            else:
                if found == guess and not self._may_be_too_wide(start, guess, scope):
                    self._settled = guess
                    return scope, guess
        kinds = start
        while True:  # Each round can only loosen a size or widen a Python number, so this ends.
            scope, found = one_round(kinds)
            if found == kinds:
                break
            kinds = found
        if kinds != guess:
            self._contexts.clear()
        if self._parent is not None and any(_promotions_are_wide(start, kinds)):
            self._contexts.add(_dtypes_in(scope))
        self._settled = kinds
        return scope, kinds

    def _may_be_too_wide(self, start: Kinds, guess: Kinds, scope: Scope) -> bool:
        """A float64 state absorbs float32, so it confirms itself. But it may have come from an
        outer loop's Python number, which has become a float32 since."""
        loop = self._parent
        while loop is not None and not loop._has_narrowed:
            loop = loop._parent
        suspect = loop is not None and any(_promotions_are_wide(start, guess))
        return suspect and _dtypes_in(scope) not in self._contexts


def _promotions_are_wide(start: Kinds, kinds: Kinds) -> list[bool]:
    """For each Python scalar in the loop state that became an array, whether it kept its width."""
    return [
        types.dtype_of(now[0]) in _PYTHON_DTYPES
        for first, now in zip(start, kinds, strict=True)
        if first and now and first[1] and not now[1]
    ]


def _dtypes_in(scope: Scope) -> Hashable:
    ops = scope.builder.ops
    callees = [name for op in ops for name in op.callees()]
    functions = Module(scope.trace.functions).bottom_up(callees) if callees else []
    every = (op for each in (ops, *(function.ops for function in functions)) for op in each)
    return tuple(types.dtype_of(value.type) for op in every for value in op.operands)


def _sizeless(type: Type) -> Type:
    if isinstance(type, ListType):
        return ListType(_sizeless(type.element))
    return TensorType(type.dtype, (UNKNOWN,) * type.rank) if isinstance(type, TensorType) else type


def _widened(start: Kind, settled: Kind) -> Kind:
    if start is None or settled is None or start[1]:
        return settled
    return _loosened(start[0], settled[0]), False


def _loosened(start: Type, settled: Type) -> Type:
    """Makes unknown each size of `start` that is unknown in `settled`, an earlier fixed point."""
    if isinstance(start, ListType) and isinstance(settled, ListType):
        return ListType(_loosened(start.element, settled.element))
    if isinstance(start, TensorType) and isinstance(settled, TensorType):
        pairs = zip(start.shape, settled.shape, strict=True)
        return TensorType(start.dtype, tuple(old if old is UNKNOWN else new for new, old in pairs))
    return types.anonymous(settled)
