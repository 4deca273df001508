"""What can be known of how a value depends on the batch."""

from __future__ import annotations

import enum
from typing import TypeAlias

import attrs

from mlrt.ir.graph import Op
from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym

BATCH = dims.symbol("#rows")
PLACES = "uses a row's place in the batch"


class Plain(enum.Enum):
    SAME = enum.auto()  # It is the same for any batch.
    SIZES = enum.auto()  # Its type has its elements, and some follow from the number of rows.
    EVERY = enum.auto()  # A condition that holds for a batch only if it holds for each row.
    EMPTY = enum.auto()  # A list that nothing is in yet.


SAME, SIZES, EVERY, EMPTY = Plain


@attrs.frozen
class Rows:
    """Read as (outer, rows, rest), one axis has each row's own part. For a list: in each item."""

    axis: int
    outer: Dim = 1


@attrs.frozen
class Numbers:
    """As `Rows`, but each element is `stride` times its row's place, plus less than `span`."""

    rows: Rows
    stride: Dim = 1
    span: Dim = 1


@attrs.frozen
class Mixed:
    """It may depend on other rows, from this op on."""

    op: Op
    reason: str


State: TypeAlias = Plain | Rows | Numbers | Mixed


class Mixes(Exception):
    """Raised by a rule. Its text follows the op's name."""


def counts_rows(size: object) -> bool:
    return isinstance(size, Sym) and BATCH.name in size.names


def per_row(size: Dim) -> Dim:
    """`size` over the number of rows, if it is a multiple of it."""
    quotient = dims.exact_quotient(size, BATCH)
    return UNKNOWN if counts_rows(quotient) else quotient
