"""Row numbers, as in `x[arange(len(x)), column]`: exporters write attention masks with them.

They differ from batch to batch, but what they pick is the row's own.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt.batching.batch_axis.axes import Use, rule_of
from mlrt.batching.batch_axis.states import BATCH, PLACES, SAME, Mixes, Numbers, Rows, State
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.types import TensorType

_MOVES = (
    *("np.reshape", "np.expand_dims", "np.squeeze", "np.transpose"),
    *("np.broadcast_to", "nn.expand", "np.getitem"),
)
_FIRST_INDEX = {"np.take": 1, "np.getitem": 1}


def counted(op: Op) -> Dim:
    """`n`, if `op` is `arange(n)`."""
    bounds = [getattr(x, "values", None) for x in op.operand_types]
    if op.name == "np.arange" and bounds[::2] == [(0,), (1,)] and bounds[1]:
        stop: Dim = bounds[1][0]
        return stop if getattr(op.results[0].type, "dtype", None) == dtypes.I64 else UNKNOWN
    return UNKNOWN


def _limit(value: Value) -> Dim:
    """A number above every element, none of which is negative."""
    while value.op is not None and value.op.name in _MOVES:
        value = value.op.operands[0]
    return UNKNOWN if value.op is None else counted(value.op)


def derived(op: Op, states: Sequence[State]) -> Numbers | None:
    """What `op` makes of row numbers, but for their axis. None if it does not give such."""
    at, numbers = next((at, x) for at, x in enumerate(states) if isinstance(x, Numbers))
    if sum(state is not SAME for state in states) > 1:
        return None
    if op.name in _MOVES:
        return None if at else numbers
    if op.name not in ("np.multiply", "np.add") or numbers.span != 1:
        return None
    other, result = op.operands[1 - at], op.results[0].type
    if getattr(result, "dtype", None) != dtypes.I64:
        return None
    if op.name == "np.add":
        return attrs.evolve(numbers, span=_limit(other))
    factors: Sequence[Dim] = getattr(other.type, "values", None) or ()
    return attrs.evolve(numbers, stride=numbers.stride * factors[0]) if len(factors) == 1 else None


def picking(name: str, use: Use, states: Sequence[State]) -> Use:
    """`use` as if its first operand had one slice for each row, where numbers pick from those."""
    (at, numbers), *others = ((at, x) for at, x in enumerate(states) if isinstance(x, Numbers))
    x, source, rule = use.operands[0], states[0], rule_of(name)
    if (
        others
        or rule is None
        or at < _FIRST_INDEX.get(name, len(states))
        or not (isinstance(source, Rows) and source.outer == 1)
        or not dims.same(x.shape[source.axis], BATCH * numbers.stride)
        or not dims.nonnegative(numbers.stride - numbers.span)
        or rule(use)[0][source.axis] is not None  # They index some other axis.
    ):
        raise Mixes(PLACES)
    shape = list(x.shape)
    shape[source.axis] = use.operands[at].shape[numbers.rows.axis]
    operands = [TensorType(x.dtype, tuple(shape)), *use.operands[1:]]
    return attrs.evolve(use, operands=operands, numbered={at: numbers.rows.axis})
