"""What runs on the cluster. Dask gives a plugin to every worker, also one that joins later."""

from __future__ import annotations

import asyncio
import copy
import pickle
import weakref
from typing import Any

import cloudpickle
from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker

from mlrt.api.program import Program
from mlrt.dask import parcels
from mlrt.errors import Error, ProgramError, printable
from mlrt.runtime.engine import Engine

# A worker's programs share its threads' worth of compute, not every CPU of its machine.
_engines: weakref.WeakKeyDictionary[Worker, Engine] = weakref.WeakKeyDictionary()


class Resident(WorkerPlugin):
    """One program, linked on one worker."""

    def __init__(self, parcel: parcels.Parcel) -> None:
        self._parcel = parcel
        self.loaded: Program | Error = ProgramError("the program is not loaded yet")

    async def setup(self, worker: Worker) -> None:
        if worker not in _engines:
            _engines[worker] = Engine(worker.state.nthreads)
            weakref.finalize(worker, _engines[worker].pool.close).atexit = False
        try:
            # Off the loop, which must go on sending heartbeats.
            program = await asyncio.to_thread(parcels.unpack, self._parcel)
        except Error as error:
            self.loaded = _portable(error)  # For the calls on a worker that joined later.
            raise
        finally:
            del self._parcel
        program._engine = _engines[worker]
        self.loaded = program


class Lease(SchedulerPlugin):
    """Frees a client's programs when it leaves, as Dask frees its futures."""

    name = "mlrt-leases"
    idempotent = True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for name in scheduler.worker_plugins:
            if name.startswith(prefix_of(client)):
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)


def prefix_of(client: str) -> str:
    return f"mlrt-{client}-"


def call(name: str, inputs: list[Any], named: dict[str, Any], note: str) -> dict[str, Any]:
    """The task of one call."""
    resident = get_worker().plugins.get(name)
    if not isinstance(resident, Resident):
        raise Error("the program has left the cluster: it was closed before this call could run")
    if isinstance(resident.loaded, Error):
        raise copy.copy(resident.loaded)
    try:
        return resident.loaded.run_sync(*inputs, **named)
    except Error as error:
        if note:
            error.add_note(note)
        _portable(error)
        raise


def _portable(error: Error) -> Error:
    """Dask makes a bare Exception of an error whose cause cannot be pickled, so replace that."""
    error.__context__ = None
    link: BaseException = error
    seen = {id(error)}
    while (cause := link.__cause__) is not None:
        if id(cause) in seen or not _survives(cause):
            link.__cause__ = RuntimeError(printable(f"{type(cause).__name__}: {cause}"))
            break
        seen.add(id(cause))
        cause.__context__, link = None, cause
    return error


def _survives(error: BaseException) -> bool:
    try:
        pickle.loads(cloudpickle.dumps((type(error), error.args, vars(error))))
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return False
    return True
