"""The events with which a `Recording` tells how a call ran: planning, batches and fallbacks."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import attrs

from mlrt.ir.op_ids import OpId

FallbackKind: TypeAlias = Literal["try_call", "native", "batch"]


@attrs.frozen(eq=False)
class ResultsSeen:
    """The results of an op whose sizes only a run can tell. The detail is a list of their hints."""

    op_id: OpId


@attrs.frozen
class Worked:
    """The end of a stretch of the runtime's own work, which is no kernel's."""

    state: Literal["planning", "compute"]
    what: str


PLANNING = Worked("planning", "planning and compiling")
PATCHING = Worked("planning", "fitting a plan to a new shape")
MASKING = Worked("compute", "picking the positions that masks leave open")


@attrs.frozen
class RanNatively:
    """A single kernel runs as native code. The kernel's own event follows."""


@attrs.frozen
class MaskApplied:
    """A region has skipped masked positions."""

    computed: int  # Positions, over all rows.
    total: int


@attrs.frozen
class FellBack:
    """One way of running was given up for another. The event starts when the first one did."""

    kind: FallbackKind
    location: str
    cause: str


@attrs.define(eq=False)
class BatchWait:
    """A stream is about to queue for a batch. `recording.log_batch` fills in the rest."""

    location: str
    log: Any = None  # The batch's `Recording`. None if the stream ran alone, or left first.
    size: int = 1
