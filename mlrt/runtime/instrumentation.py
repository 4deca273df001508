"""Lets profiles and feedback watch calls, through a second link of a program that logs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from mlrt.api.futures import Future
from mlrt.codegen.linker import LinkedModule
from mlrt.eventlog.history import History
from mlrt.eventlog.recording import Recording
from mlrt.execution.context import QUIET
from mlrt.ir.graph import Module
from mlrt.passes.streaming_outputs import with_streaming_outputs
from mlrt.runtime.entry import Entry
from mlrt_ops.core import types
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler import forks
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.trace import Mark


class Relinked(Entry):
    """An entry that runs other code for the same function."""

    def __init__(self, entry: Entry, module: Module, traced: bool = False) -> None:
        vars(self).update(vars(entry))
        vars(self).pop("eager", None)
        linked = LinkedModule(module, [entry.name], traced)
        self.generator, self.direct = linked.generators[entry.name], linked.direct.get(entry.name)
        self._module, self._traced = module, traced

    @forks.cached_property
    def eager(self) -> Callable[..., Frame]:
        module, name = with_streaming_outputs(self._module, self.name)
        return LinkedModule(module, [name], self._traced).generators[name]


_traced: weakref.WeakKeyDictionary[Entry, Entry] = weakref.WeakKeyDictionary()


def traced(entry: Entry) -> Entry:
    if entry not in _traced:
        _traced[entry] = Relinked(entry, entry._module, traced=True)
    return _traced[entry]


class Observed(Recording):
    """One call. To a function's direct form, which has no scheduler, it stands in for the call."""

    def __init__(
        self, entry: Entry, threads: IntraOpPool, workers: int, watchers: Sequence[Watcher]
    ) -> None:
        super().__init__()
        self.entry, self.threads, self.workers, self._watchers = entry, threads, workers, watchers
        self.inputs: list[Any] = []  # The type of each, or its value if that may steer a loop.
        self.computes = False  # Whether the caller's own thread does heavy work.
        self.failed = True
        self.deferred = False  # Whether some input was a future.

    @property
    def trace(self) -> Observed:
        return self

    @property
    def wall(self) -> int:
        return self.ended - self.began

    def begin(self, arguments: Sequence[Any]) -> None:
        self.events.clear()
        self.borrow(arguments)
        self.inputs = [
            x.copy() if getattr(x, "size", 2) == 1 and x.dtype.kind in "iub" else types.type_of(x)
            for x in arguments
        ]
        self.deferred = any(isinstance(x, Future) for x in arguments)
        self.began = perf_counter_ns()

    def run_directly(self, direct: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self.begin(arguments)
        self.mark(Mark.RUNS, self.entry.name)
        try:
            results = QUIET.copy().run(direct, self, *arguments)
        except Exception:
            self.end(failed=True)
            raise
        if results is not None:
            self.computes = True
            self.end(failed=False)
        return results

    def end(self, failed: bool) -> None:
        self.ended, self.failed = perf_counter_ns(), failed
        self._buffers.clear()
        watchers, self._watchers = self._watchers, ()
        for watcher in watchers:
            watcher(self)

    def returning(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Outputs may have been copied since the end, and the caller waited for that too."""
        self.ended = perf_counter_ns()
        return outputs

    def history(self) -> History:
        return History(self.events.copy(), self.began, self.ended)


Watcher = Callable[[Observed], object]

# Each says of a call that is about to start whether it wants it, by giving a watcher.
profilers: list[Callable[[], Watcher | None]] = []
