"""What a function's inline form needs at run time.

The inline form is a plain function, `f(call, budget_ns, *arguments)`. It runs on the calling
thread, and returns the results or raises `NeedsScheduler`. It has no effects, so the function's
generator can then start from the beginning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

from mlrt.execution.context import CallContext
from mlrt.plan import thresholds

InlineForm: TypeAlias = Callable[..., list[Any]]
_SERIAL_REPORT_NS = 50_000  # Light work: the scheduler only checks whether the slice is over.


class NeedsScheduler(Exception):
    """Raised by an inline form that gives up, so that the function's generator runs instead.

    Attributes:
        needed_ns: Trying inline again is of no use unless the budget is larger than this.
        planning: If a region had no native plan yet, a frame that makes it.
        wasted: Whether some of the function's kernels may have run.
    """

    def __init__(
        self, needed_ns: float = math.inf, planning: Generator[int, None, Any] | None = None
    ) -> None:
        self.needed_ns, self.planning, self.wasted = needed_ns, planning, False


def run_serially(
    inline_form: InlineForm, call: CallContext, *arguments: Any
) -> Generator[int, None, list[Any] | None]:
    """Run a serial inline form under the scheduler. Returns None if it has too much work.

    If a region has no native plan yet, this makes the plan and starts the form again.
    """
    while True:
        try:
            results = inline_form(call, thresholds.MAX_SERIAL_NS, *arguments)
        except NeedsScheduler as gave_up:
            planning = gave_up.planning
        else:
            yield _SERIAL_REPORT_NS
            return results
        if planning is None:
            return None
        yield from planning
