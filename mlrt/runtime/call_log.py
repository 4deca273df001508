"""The log of one call that a profile, or the runtime's feedback, is watching."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from mlrt.eventlog.recording import Recording
from mlrt.runtime.entry import Entry
from mlrt.runtime.host_futures import HostFuture
from mlrt_ops.core import types

if TYPE_CHECKING:
    from mlrt.eventlog.history import History


class CallLog(Recording):
    """The events of one call of `entry`, with what the cost model needs to predict it again."""

    def __init__(self, entry: Entry, workers: int, watchers: Sequence[Watcher]) -> None:
        super().__init__()
        self.entry, self.workers, self._watchers = entry, workers, watchers
        self.inputs: list[
            Any
        ] = []  # Each input's type, or its value if it may decide control flow.
        self.timeout: float | None = None
        self.blocks = False  # Whether the call was made by `run_sync`.
        self.has_future_inputs = False

    @property
    def wall_ns(self) -> int:
        return self.ended - self.began

    def begin(self, arguments: Sequence[Any]) -> None:
        self.inputs = [
            x.copy() if getattr(x, "size", 2) == 1 and x.dtype.kind in "iub" else types.type_of(x)
            for x in arguments
        ]
        self.has_future_inputs = any(isinstance(x, HostFuture) for x in arguments)
        super().begin(arguments)

    def end(self, failed: bool) -> None:
        super().end(failed)
        watchers, self._watchers = self._watchers, ()
        for watcher in watchers:
            watcher(self)

    def outputs_ready(self) -> None:
        """Move the end time to now, to include the copying of the outputs for the caller."""
        self.ended = perf_counter_ns()

    def history(self) -> History:
        from mlrt.eventlog.history import History  # Only a profiled process needs it.

        return History(self.events.copy(), self.began, self.ended)


Watcher = Callable[[CallLog], object]  # Receives the log when the call has ended.

# The active profilers. Each is asked before every call, and returns a watcher to get its log.
profilers: list[Callable[[], Watcher | None]] = []
