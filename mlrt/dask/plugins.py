"""The code that runs on the cluster: the plugins that hold programs, and the task of one call."""

from __future__ import annotations

import asyncio
import copy
import pickle
import weakref
from typing import Any

import cloudpickle
from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

from mlrt.api.program import Program
from mlrt.api.runtime import with_engine
from mlrt.dask import serialisation
from mlrt.errors import Error, ProgramError, escape_controls
from mlrt.runtime.engine import Engine

# A worker's programs share its threads' worth of compute, not every CPU of its machine.
_engines: weakref.WeakKeyDictionary[Worker, Engine] = weakref.WeakKeyDictionary()


class ProgramPlugin(WorkerPlugin):
    """Holds one linked program. Dask gives a copy to every worker, even one that joins later."""

    def __init__(self, serialised: serialisation.SerialisedProgram) -> None:
        self._serialised = serialised
        self.loaded: Program | Error = ProgramError("the program is not loaded yet")

    async def setup(self, worker: Worker) -> None:
        if worker not in _engines:
            _engines[worker] = Engine(worker.state.nthreads)
            weakref.finalize(worker, _engines[worker].pool.close).atexit = False
        try:
            # On a thread, because the worker's loop must go on sending heartbeats.
            program = await asyncio.to_thread(serialisation.deserialise, self._serialised)
        except Error as error:
            self.loaded = _make_picklable(error)  # Calls on a late worker raise this.
            raise
        finally:
            del self._serialised
        self.loaded = with_engine(program, _engines[worker])


class CleanupPlugin(SchedulerPlugin):
    """Frees a client's programs when it leaves, as Dask frees its futures."""

    name = "mlrt-leases"
    idempotent = True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for name in scheduler.worker_plugins:
            if name.startswith(plugin_prefix(client)):
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)


def plugin_prefix(client: str) -> str:
    """Return the prefix of the names of all the worker plugins of `client`."""
    return f"mlrt-{client}-"


def run_call(name: str, inputs: list[Any], named: dict[str, Any], note: str) -> dict[str, Any]:
    """Call the program of plugin `name`, as a Dask task on a worker. An error gets `note`."""
    plugin = get_worker().plugins.get(name)
    if not isinstance(plugin, ProgramPlugin):
        raise Error("the program has left the cluster: it was closed before this call could run")
    if isinstance(plugin.loaded, Error):
        raise copy.copy(plugin.loaded)
    try:
        return plugin.loaded.run_sync(*inputs, **named)
    except Error as error:
        if note:
            error.add_note(note)
        _make_picklable(error)
        raise


def _make_picklable(error: Error) -> Error:
    """Replace, in place, the first cause of `error` that cannot be pickled. Returns `error`.

    Otherwise Dask would turn the whole error into a bare `Exception`.
    """
    error.__context__ = None
    link: BaseException = error
    visited_ids = {id(error)}
    while (cause := link.__cause__) is not None:
        if id(cause) in visited_ids or not _survives_pickling(cause):
            link.__cause__ = RuntimeError(escape_controls(f"{type(cause).__name__}: {cause}"))
            break
        visited_ids.add(id(cause))
        cause.__context__, link = None, cause
    return error


def _survives_pickling(error: BaseException) -> bool:
    try:
        pickle.loads(cloudpickle.dumps((type(error), error.args, vars(error))))
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return False
    return True
