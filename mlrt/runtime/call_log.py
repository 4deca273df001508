"""The log of one call that a profile, or the runtime's feedback, is watching."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from mlrt.eventlog.host_monitor import HostMonitor
from mlrt.eventlog.recording import Recording
from mlrt.runtime.entry import Entry
from mlrt.runtime.host_futures import HostFuture
from mlrt_scheduler import forks

if TYPE_CHECKING:
    from mlrt.eventlog.history import History


class CallLog(Recording):
    """The events of one call of `entry`, with what the cost model needs to predict it again."""

    def __init__(self, entry: Entry, workers: int, watchers: Sequence[Watcher]) -> None:
        super().__init__(_host)
        self.entry, self.workers, self._watchers = entry, workers, watchers
        self.inputs: list[Any] = []  # See `hint_of`.
        self.timeout: float | None = None
        self.blocks = False  # Whether the call was made by `run_sync`.
        self.has_future_inputs = False

    @property
    def wall_ns(self) -> int:
        return self.ended - self.began

    def begin(self, arguments: Sequence[Any]) -> None:
        if not self.has_begun:
            self.inputs = self.keep_hints(arguments)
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
        self.sample()

    def history(self) -> History:
        from mlrt.eventlog.history import Replayer  # Only a profiled process needs it.

        return Replayer().history(self)


Watcher = Callable[[CallLog], object]  # Receives the log when the call has ended.

# The active profilers. Each is asked before every call, and returns a watcher to get its log.
profilers: list[Callable[[], Watcher | None]] = []
_host: HostMonitor | None = None  # There is one while there are profilers.
_lock = forks.new_lock()


@contextlib.contextmanager
def profiling(profiler: Callable[[], Watcher | None]) -> Iterator[None]:
    """Make `profiler` active inside the block."""
    global _host
    with _lock:
        _host = _host or HostMonitor()
        profilers.append(profiler)
    try:
        yield
    finally:
        with _lock:
            profilers.remove(profiler)
            if not profilers and _host is not None:
                _host.close()
                _host = None
