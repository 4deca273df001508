"""The client's handle on a program that a cluster holds."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import distributed
import numpy as np
from dask.base import is_dask_collection
from distributed import Client, Future
from rich import progress as bars
from rich.console import Console

from mlrt.api.program import Program
from mlrt.api.runtime import checked_program
from mlrt.dask import parcels, plugins
from mlrt.errors import Error, InputError, printable
from mlrt.passes.tie_dims import labelled_signature
from mlrt.runtime.engine import check_count
from mlrt.values import pytrees
from mlrt_ops.core import types

if TYPE_CHECKING:
    import dask.array as da

_CALLS_PER_THREAD = 4  # Enough to hide the round trips between client, scheduler and worker.


def ship(program: Program, client: Client | None = None, **options: Any) -> RemoteProgram:
    """Send `program` to every worker of the client's cluster, and to each that joins later.

    `client` defaults to Dask's current one. `options` go to `Client.submit` for every call:
    `retries`, `priority`, `resources`, `workers` and `allow_other_workers`.
    """
    program = checked_program(program)
    known = ("retries", "priority", "resources", "workers", "allow_other_workers")
    if unknown := options.keys() - known:
        raise InputError(f"unknown option {min(unknown)!r}: ship takes {', '.join(known)}")
    parcel = parcels.pack(program)
    if client is None:
        with contextlib.suppress(ValueError):
            client = Client.current()
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        raise InputError(f"ship needs an open, synchronous distributed.Client, not {client!r}")
    remote = RemoteProgram(program, client, options)
    try:
        client.register_plugin(plugins.Lease())
        client.register_plugin(plugins.Resident(parcel), name=remote._name)
    except BaseException:
        remote.close()
        raise
    return remote


class RemoteProgram:
    """A program on a Dask cluster. Get one from `mlrt.dask.ship`.

    As a context manager it waits for its calls, or cancels them if the block raises, and closes.
    """

    def __init__(self, program: Program, client: Client, options: Mapping[str, Any]) -> None:
        self._entry = program._entry
        self._labelled = labelled_signature(program._module, self._entry.name)
        self._client, self._options = client, options
        self._name = plugins.prefix_of(client.id) + uuid.uuid4().hex
        self._label = "mlrt-" + re.sub(r"\W", "_", self._entry.name[:40], flags=re.ASCII)
        self._futures: weakref.WeakValueDictionary[Any, Future[Any]] = weakref.WeakValueDictionary()
        self._closed = False

    def submit(self, /, *inputs: Any, **named: Any) -> Future[dict[str, Any]]:
        """Start a call, and return a Dask future of its outputs. Any input may be a Dask future."""
        return self._submit(inputs, named, "")

    def start(self, /, *inputs: Any, **named: Any) -> dict[str, Future[Any]]:
        """As `submit`, but with a future for each output, to pass to other programs and tasks."""
        call = self.submit(*inputs, **named)
        return {
            name: self._track(self._client.submit(operator.getitem, call, name))
            for name in self._entry.outputs
        }

    def map(
        self,
        items: Iterable[Any],
        /,
        *,
        max_in_flight: int | None = None,
        progress: bool | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The outputs for each item, in order. The first error is raised, and cancels the rest.

        An item is a tuple of inputs, a mapping of them, or the only one. No more than
        `max_in_flight` are taken ahead of the results that have been read. `progress` shows a
        bar, by default on a terminal or in a notebook.
        """
        return _results(self._map(items, None, max_in_flight, progress))

    def map_futures(
        self,
        items: Iterable[Any],
        /,
        *,
        max_in_flight: int | None = None,
        progress: bool | None = None,
    ) -> Iterator[Future[dict[str, Any]]]:
        """As `map`, but yields finished futures: results stay on the cluster, errors in them."""
        return _finished(self._map(items, None, max_in_flight, progress))

    def map_chunks(
        self, inputs: Any, /, *, max_in_flight: int | None = None, progress: bool | None = None
    ) -> dict[str, da.Array]:
        """Call it on each chunk of rows of Dask arrays, and join each output into a Dask array.

        `inputs` is like an item of `map`. Those that are not Dask arrays go whole to every call.
        It returns when every chunk is done, with the results on the cluster.
        """
        from mlrt.dask import chunks  # Every worker imports this module, and few need dask.array.

        self._check_open()
        given = self._entry.in_order(_arguments(inputs), {})
        named = dict(zip(self._entry.inputs, given, strict=True))
        for port in self._entry.signature.results:
            if not types.is_tensor(port.type):
                raise InputError(printable(f"output {port.name!r} is a {port.type}: use map"))
        arrays = chunks.aligned(named)
        whole = {
            name: self._client.submit(_same, self._sendable(value), pure=False)
            for name, value in named.items()
            if name not in arrays
        }
        items = (whole | chunk for chunk in chunks.computed(self._client, arrays))
        count = next(iter(arrays.values())).numblocks[0]
        calls = []
        with contextlib.closing(self._map(items, count, max_in_flight, progress)) as running:
            for call in _finished(running):
                if call.status == "error":
                    call.result()
                calls.append(call)
        return chunks.joined(self._client, calls, chunks.row_axes(self._labelled, arrays))

    def close(self) -> None:
        """Free the program on every worker. Calls that have not started will fail."""
        closed, self._closed = self._closed, True
        if not closed and self._client.status == "running":
            # It may never have arrived, and a worker may be dying.
            with contextlib.suppress(ValueError, OSError):
                self._client.unregister_worker_plugin(self._name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            pending = [future for future in self._futures.values() if not future.done()]
            if pending and self._client.status == "running":
                if kind is None:
                    collections.deque(distributed.as_completed(pending, loop=self._client.loop), 0)
                else:
                    self._client.cancel(pending)
        finally:
            self.close()

    def __repr__(self) -> str:
        return printable(f"<mlrt.dask.RemoteProgram @{self._entry.name}{' closed' * self._closed}>")

    def _check_open(self) -> None:
        if self._closed or self._client.status != "running":
            raise Error("this remote program is closed, or its client is")

    def _submit(self, inputs: Sequence[Any], named: Mapping[str, Any], note: str) -> Future[Any]:
        self._check_open()
        arguments = self._sendable(list(inputs)), self._sendable(dict(named))
        key = f"{self._label}-{uuid.uuid4().hex}"
        return self._track(
            self._client.submit(
                plugins.call, self._name, *arguments, note, key=key, **self._options
            )
        )

    def _track(self, future: Future[Any]) -> Future[Any]:
        self._futures[future.key] = future
        return future

    def _sendable(self, value: Any, depth: int = 0) -> Any:
        """`value` as Dask may keep it: it sends buffers later, when they may have been reused."""
        pytrees.check_depth(depth)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, Mapping):
            return {key: self._sendable(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._sendable(item, depth + 1) for item in value)
        if isinstance(value, pytrees.PLAIN) or not is_dask_collection(value):
            return value
        return self._client.compute(value)

    def _map(
        self, items: Iterable[Any], count: int | None, limit: int | None, progress: bool | None
    ) -> Generator[Future[Any]]:
        self._check_open()
        if is_dask_collection(items) and hasattr(items, "chunks"):
            raise InputError("for a Dask array, use map_chunks, or map over its .blocks.ravel()")
        if isinstance(items, Mapping | str) or not isinstance(items, Iterable):
            raise InputError(f"map takes an iterable of calls' inputs, not {type(items).__name__}")
        if limit is not None:
            limit = check_count("max_in_flight", limit, 1)
        count = operator.length_hint(items) if count is None else count
        return self._window(items, limit, _bar(count or None, progress))

    def _window(
        self,
        items: Iterable[Any],
        limit: int | None,
        bar: contextlib.AbstractContextManager[Callable[[], None]],
    ) -> Generator[Future[Any]]:
        """Calls in order, while later ones run. Dask cancels those whose futures are dropped."""
        window: collections.deque[Future[Any]] = collections.deque()
        size = limit or 1
        with bar as advance, contextlib.ExitStack() as stack:
            stack.callback(window.clear)
            for index, item in enumerate(items):
                if limit is None and index % 64 == 0:  # The cluster may have grown.
                    size = _CALLS_PER_THREAD * max(1, sum(self._client.nthreads().values()))
                window.append(self._submit(_arguments(item), {}, f"It was item {index} of a map."))
                while len(window) >= size:
                    yield window.popleft()
                    advance()
            while window:
                yield window.popleft()
                advance()


def _arguments(item: Any) -> Sequence[Any]:
    return item if isinstance(item, tuple) else (item,)


def _same(value: Any) -> Any:
    return value


def _results(calls: Generator[Future[Any]]) -> Iterator[dict[str, Any]]:
    with contextlib.closing(calls):
        for call in calls:
            yield call.result()


def _finished(calls: Generator[Future[Any]]) -> Iterator[Future[Any]]:
    with contextlib.closing(calls):
        for call in calls:
            call.exception()  # Waits, without fetching the result.
            yield call


@contextlib.contextmanager
def _bar(total: int | None, shown: bool | None) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if shown is None else shown):
        yield lambda: None
        return
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(False, True)
    with bars.Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
