"""Gates, which tell from a prelude's values which positions each row needs."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from mlrt.ir.graph import Op, Value
from mlrt.plan.masks.flat_code import concrete, kernel_of, type_of
from mlrt.plan.masks.prelude import Values
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind

UNDERFLOW = 800  # exp(-x) is 0 from 104 on in float32, and from 746 on in float64.
_MAX_ROUNDS = 8  # Of following what the needed positions need. A sliding window may take more.


class Role(enum.IntEnum):
    """What a factor of an axis stands for. The first three are the axes of a gate's result."""

    ROW = 0
    QUERY = 1  # A position that needs others.
    KEY = 2  # A position that may be needed.
    OTHER = 3


Roles: TypeAlias = tuple[tuple[tuple[Role, Dim], ...], ...]  # Each axis's factors, with sizes.


def _by_role(flags: Array, roles: Roles, sizes: Mapping[str, int]) -> Array:
    """Return `flags` as (rows, queries, keys), true where any is. An axis may have size 1."""
    factors: list[tuple[Role, Dim]] = [(role, 1) for role in Role]
    shape = (1,) * (len(roles) - flags.ndim) + flags.shape
    factors += [x for axis, size in zip(roles, shape, strict=True) if size != 1 for x in axis]
    flags = flags.reshape(concrete([size for _, size in factors], sizes))
    last = {role: axis for axis, (role, _) in enumerate(factors)}
    kept = [last[Role.ROW], last[Role.QUERY], last[Role.KEY]]
    others = [axis for axis in range(flags.ndim) if axis not in kept]
    flags = flags.transpose(*kept, *others)
    flags = flags.reshape(*flags.shape[:3], -1)
    return flags[..., 0] if flags.shape[-1] == 1 else np.asarray(flags.any(-1))


@attrs.frozen
class Needs:
    """What a gate says. Each array is (rows, queries, keys), or broadcasts to that."""

    keys: Array  # The keys that may have a weight.
    # The keys whose scores may not be finite. A query that has no others may give NaN.
    closed: Array | None = None


@attrs.frozen
class ZeroGate:
    """Terms are zero where a prelude's value is zero, or with `is_inverted`, where it is not."""

    value: Value
    roles: Roles
    is_inverted: bool = False

    @property
    def sources(self) -> list[Value]:
        return [self.value]

    def needs(self, values: Values, sizes: Mapping[str, int], magnitude: float) -> Needs:
        x = values[self.value]
        x = x[tuple(slice(None if stride else 1) for stride in x.strides)]
        return Needs(_by_role(x == 0 if self.is_inverted else x != 0, self.roles, sizes))


@attrs.frozen
class Masking:
    """An op that applies a mask to scores. It is monotonic in each, or selects some of them.

    An operand is a prelude's value, another `Masking`, or None for any of the body's values. So the
    layers of a model, which differ only in their scores, have equal maskings.
    """

    op: Op = attrs.field(eq=lambda op: (op.definition, *op.attributes.items()))
    operands: tuple[Value | Masking | None, ...]
    dtypes: tuple[np.dtype[np.generic], ...]

    def sources(self) -> Iterator[Value]:
        for x in self.operands:
            if isinstance(x, Masking):
                yield from x.sources()
            elif x is not None:
                yield x

    def extremes(self, values: Values, sizes: Mapping[str, int], magnitude: float) -> list[Array]:
        """Return the least and greatest results, for scores of up to this magnitude.

        Rounding is monotonic too, so the kernel itself gives exact limits.
        """
        choices = []
        for x, dtype in zip(self.operands, self.dtypes, strict=True):
            if isinstance(x, Masking):
                choices.append(x.extremes(values, sizes, magnitude))
            else:
                scores = (np.array(end).astype(dtype) for end in (-magnitude, magnitude))
                choices.append(list(scores) if x is None else [values[x]])
        if kernel_of(self.op).kind is not KernelKind.ELEMENTWISE:
            shape = concrete(type_of(self.op.operands[0]).shape, sizes)
            choices[0] = [np.broadcast_to(x, shape) for x in choices[0]]
        run = kernel_of(self.op).bind(self.op.operand_types, self.op.attributes)
        corners = [np.asarray(run(*operands)) for operands in itertools.product(*choices)]
        return [functools.reduce(pick, corners) for pick in (np.minimum, np.maximum)]


@attrs.frozen
class ScoreGate:
    """Terms are zero where a masked score is so far below the largest that `exp` underflows."""

    masking: Masking
    roles: Roles
    key_axis: int  # Counted from the end.
    is_guarded: bool  # Whether any NaN among the weights is replaced.

    @property
    def sources(self) -> list[Value]:
        return list(self.masking.sources())

    def needs(self, values: Values, sizes: Mapping[str, int], magnitude: float) -> Needs:
        low, high = self.masking.extremes(values, sizes, magnitude)
        low, high = (x.reshape((1,) * (len(self.roles) - x.ndim) + x.shape) for x in (low, high))
        if low.itemsize < 4:
            low, high = low.astype(np.float32), high.astype(np.float32)
        is_zero = high - low.max(self.key_axis, keepdims=True) < -UNDERFLOW
        keys = _by_role(~is_zero, self.roles, sizes)
        if self.is_guarded:
            return Needs(keys)
        closed = ~((high < np.inf).all(self.key_axis, keepdims=True) & (low > -np.inf))
        return Needs(keys, _by_role(closed, self.roles, sizes) if closed.any() else None)


Gate: TypeAlias = ZeroGate | ScoreGate


def needed_positions(all_needs: Sequence[Needs], read: Array) -> Array:
    """Return, as (rows, positions), those in `read` and all that they need in turn.

    Any other position can be added to a row without changing its results, and stays finite.
    """
    needed = read.copy()
    for needs in all_needs:
        if needs.keys.shape[1] == 1:
            needed |= needs.keys[:, 0]
    by_query = [needs.keys for needs in all_needs if needs.keys.shape[1] > 1]
    is_whole = np.zeros(len(needed), bool)
    for _ in range(_MAX_ROUNDS if by_query else 0):
        before = needed.copy()
        for keys in by_query:
            needed |= (keys & needed[:, :, None]).any(1)
        if not (is_whole := np.any(needed != before, 1)).any():
            break
    for closed in (needs.closed for needs in all_needs if needs.closed is not None):
        has_key = (~closed & needed[:, None, :]).any(2)
        if closed.shape[1] == closed.shape[2]:
            has_key = has_key | ~closed.diagonal(axis1=1, axis2=2)
        is_whole |= ~np.all(has_key, 1)
    needed[is_whole] = True
    return needed
