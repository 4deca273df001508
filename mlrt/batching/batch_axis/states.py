"""The abstract states of batch-axis analysis: how a value depends on the rows of a batch."""

from __future__ import annotations

import enum
from typing import TypeAlias

import attrs

from mlrt.ir.graph import Op
from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym

BATCH_SIZE = dims.symbol("#rows")

# Reasons for `RowsMayMix` that several rules give.
ACROSS_ROWS = "works across the rows of a batch"
USES_BATCH_SIZE = "uses the number of rows in the batch"
USES_ROW_INDEX = "uses a row's place in the batch"
MOVES_BATCH_AXIS = "does not keep the rows in one place"
NO_RULE = "is not known to keep the rows of a batch apart"


class Unbatched(enum.Enum):
    """The state of a value that has no batch axis."""

    INVARIANT = enum.auto()  # The value is the same for every batch.
    SIZES = enum.auto()  # The value's type lists its elements, and some depend on the batch size.
    ALL_ROWS = enum.auto()  # A condition that holds for a batch only if it holds for each row.
    EMPTY_LIST = enum.auto()  # A list with no items yet, which can take any batch axis.


INVARIANT, SIZES, ALL_ROWS, EMPTY_LIST = Unbatched


@attrs.frozen
class Batched:
    """The state of a value, or of a list's items, with a separate part for each row along `axis`.

    A reshape may have merged other axes into that one. It is then read as (outer, rows, rest).
    """

    axis: int
    outer: Dim = 1


@attrs.frozen
class RowIndices:
    """The state of indices that are each `stride` times their row, plus less than `span`."""

    batched: Batched
    stride: Dim = 1
    span: Dim = 1


@attrs.frozen
class Mixed:
    """The state of a value in which a row may depend on other rows. `op` is the first to blame."""

    op: Op
    reason: str


State: TypeAlias = Unbatched | Batched | RowIndices | Mixed


class RowsMayMix(Exception):
    """Raised when an op cannot be proved to keep rows independent.

    The argument is a reason, worded to follow the op's name, or the `Mixed` state of an operand.
    """


def depends_on_batch_size(size: object) -> bool:
    return isinstance(size, Sym) and BATCH_SIZE.name in size.names


def size_per_row(size: Dim) -> Dim:
    """Return `size / BATCH_SIZE` if `size` is proportional to the batch size, else UNKNOWN."""
    quotient = dims.exact_quotient(size, BATCH_SIZE)
    return UNKNOWN if depends_on_batch_size(quotient) else quotient
