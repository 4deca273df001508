"""A scheduler call, with what linked code needs from its runtime and its caller."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Protocol

import numpy as np

from mlrt.link.deadlock import diagnose
from mlrt_ops.team import Team
from mlrt_scheduler.call import Call
from mlrt_scheduler.pool import Pool
from mlrt_scheduler.queues import Queue

MAX_DEPTH = 250_000  # Of nested calls and streams.

# Kernels run in copies of this. Overflow gives infinity and 0/0 gives NaN, with no warning.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class Services(Protocol):
    pool: Pool
    team: Team
    choose: Callable[[int], int] | None

    def find_queue(self, name: str, capacity: int | None) -> Queue: ...


class Invocation(Call):
    __slots__ = ("services", "team", "caller", "children")

    def __init__(self, services: Services) -> None:
        super().__init__(services.pool, QUIET, diagnose)
        self.services = services
        self.team = services.team
        self.caller = QUIET  # The context that users' kernels see.
        self.children: set[Invocation] = set()  # The attempts of its `try_call`s.
        if services.choose is not None:
            self.explore(services.choose)
