"""Holds the device of the ops that traced code is recording, which goes into their locations."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

UNPLACED = ""  # Such an op runs wherever its program is placed.
PLACEMENT = contextvars.ContextVar("mlrt.placement", default=UNPLACED)


@contextlib.contextmanager
def placed_on(device: str | None) -> Iterator[None]:
    """Place the ops that the block records on `device`. None keeps the enclosing placement."""
    token = PLACEMENT.set(PLACEMENT.get() if device is None else device)
    try:
        yield
    finally:
        PLACEMENT.reset(token)
