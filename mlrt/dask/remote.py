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

from mlrt.api.program import Program, as_program, first_entry, module_of
from mlrt.api.runtime import Runnable
from mlrt.dask import plugins, serialisation
from mlrt.errors import Error, InputError, escape_controls
from mlrt.option_checks import check_count
from mlrt.passes.tie_dims import labelled_signature
from mlrt.values import pytrees
from mlrt_ops.core import types

if TYPE_CHECKING:
    import dask.array as da

_CALLS_PER_THREAD = 4  # Enough to hide the round trips between client, scheduler and worker.
_RESIZE_INTERVAL = 64  # A map asks for the cluster's size once in this many items.


def ship(program: Runnable, client: Client | None = None, **options: Any) -> RemoteProgram:
    """Send `program` to every worker of a Dask cluster, and to each that joins later.

    Args:
        program: A program, or a decorated function. It may use no mutable variable and no queue.
        client: An open, synchronous client of the cluster. It defaults to Dask's current client.
        **options: Passed to `Client.submit` for every call: `retries`, `priority`, `resources`,
            `workers` and `allow_other_workers`.

    Returns:
        A handle through which to call the program, and to free it.

    Raises:
        InputError: An option is unknown, or there is no usable client.
        ProgramError: The program has mutable state, is over 4 GiB, or has a kernel that cannot be
            sent to the workers or loaded there.

    Example:
        >>> import mlrt.dask
        >>> from distributed import Client, LocalCluster
        >>> double = mlrt.trace(lambda x: {"y": x * 2}, mlrt.TensorSpec((None,), "int64"))
        >>> cluster = LocalCluster(
        ...     n_workers=1,
        ...     processes=False,
        ...     protocol="tcp",
        ...     host="127.0.0.1",
        ...     dashboard_address=None,
        ...     scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ... )
        >>> with cluster, Client(cluster) as client, mlrt.dask.ship(double, client) as remote:
        ...     print(remote.submit([1, 2]).result()["y"].tolist())
        ...     print([outputs["y"].tolist() for outputs in remote.map([[1], [2, 3]])])
        [2, 4]
        [[2], [4, 6]]
    """
    program = as_program(program)
    option_names = ("retries", "priority", "resources", "workers", "allow_other_workers")
    if unknown := options.keys() - option_names:
        raise InputError(f"unknown option {min(unknown)!r}: ship takes {', '.join(option_names)}")
    serialised = serialisation.serialise(program)
    if client is None:
        with contextlib.suppress(ValueError):
            client = Client.current()
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        raise InputError(f"ship needs an open, synchronous distributed.Client, not {client!r}")
    remote = RemoteProgram(program, client, options)
    try:
        client.register_plugin(plugins.CleanupPlugin())
        client.register_plugin(plugins.ProgramPlugin(serialised), name=remote._plugin_name)
    except BaseException:
        remote.close()
        raise
    return remote


class RemoteProgram:
    """A program on a Dask cluster. Get one from `mlrt.dask.ship`.

    As a context manager, it waits for its calls when the block ends, or cancels them if the block
    raises, and then closes. Once it or its client is closed, starting a call raises `mlrt.Error`.
    See `ship` for an example.
    """

    def __init__(self, program: Program, client: Client, options: Mapping[str, Any]) -> None:
        self._entry = first_entry(program)
        self._labelled_signature = labelled_signature(module_of(program), self._entry.name)
        self._client, self._options = client, options
        self._plugin_name = plugins.plugin_prefix(client.id) + uuid.uuid4().hex
        self._key_prefix = "mlrt-" + re.sub(r"\W", "_", self._entry.name[:40], flags=re.ASCII)
        self._futures: weakref.WeakValueDictionary[Any, Future[Any]] = weakref.WeakValueDictionary()
        self._closed = False

    def submit(self, /, *inputs: Any, **named: Any) -> Future[dict[str, Any]]:
        """Start one call on the cluster.

        Args:
            *inputs: Inputs by position, as for `Program.run_sync`. Any input may be a Dask future,
                array or delayed value.
            **named: Inputs by name.

        Returns:
            A Dask future of the outputs by name. It holds the call's error, if there is one.
        """
        return self._submit(inputs, named, "")

    def start(self, /, *inputs: Any, **named: Any) -> dict[str, Future[Any]]:
        """Start one call, like `submit`, but get its outputs separately.

        Args:
            *inputs: Inputs by position, as for `submit`.
            **named: Inputs by name.

        Returns:
            A Dask future for each output, by name, to pass to other programs and tasks.
        """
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
        """Call the program on each item, reading the items only a little ahead of the results.

        Args:
            items: The calls' inputs, which may be endless. An item is a tuple of inputs, a mapping
                of them by name, or the only input.
            max_in_flight: The most items that are read ahead of the results. It defaults to four
                for each of the cluster's threads.
            progress: Whether to show a progress bar. By default, a terminal or a notebook gets one.

        Returns:
            An iterator over each item's outputs, in order. It raises the first call's error that it
            meets, which cancels the later calls.

        Raises:
            InputError: `items` is a mapping, a string, a Dask array or not iterable, or
                `max_in_flight` is not a positive integer.
        """
        return _fetch_results(self._map(items, None, max_in_flight, progress))

    def map_futures(
        self,
        items: Iterable[Any],
        /,
        *,
        max_in_flight: int | None = None,
        progress: bool | None = None,
    ) -> Iterator[Future[dict[str, Any]]]:
        """Call the program on each item, like `map`, but leave the results on the cluster.

        Args:
            items: As for `map`.
            max_in_flight: As for `map`.
            progress: As for `map`.

        Returns:
            An iterator over a finished Dask future for each item, in order. An error stays in its
            future, and does not stop the other calls.

        Raises:
            InputError: As for `map`.
        """
        return _wait_for_each(self._map(items, None, max_in_flight, progress))

    def map_chunks(
        self, inputs: Any, /, *, max_in_flight: int | None = None, progress: bool | None = None
    ) -> dict[str, da.Array]:
        """Call the program on each chunk of rows of Dask arrays, and wait for all the calls.

        Args:
            inputs: One item, as for `map`, with at least one Dask array. Inputs that are not Dask
                arrays go whole to every call.
            max_in_flight: As for `map`.
            progress: As for `map`.

        Returns:
            Each output, by name, joined into a Dask array whose chunks stay on the cluster.

        Raises:
            InputError: The Dask arrays cannot be cut into the same rows, an output is not a
                tensor, or the chunks of an output cannot be joined.
            Error: The first error of any call.
        """
        from mlrt.dask import chunks  # Every worker imports this module, and few need dask.array.

        self._check_open()
        in_order = self._entry.in_order(_item_arguments(inputs), {})
        named = dict(zip(self._entry.inputs, in_order, strict=True))
        for port in self._entry.signature.results:
            if not types.is_tensor(port.type):
                raise InputError(escape_controls(f"output {port.name!r} is a {port.type}: use map"))
        arrays = chunks.align_chunks(named)
        unchunked = {
            name: self._client.submit(_identity, self._prepare_input(value), pure=False)
            for name, value in named.items()
            if name not in arrays
        }
        items = (unchunked | chunk for chunk in chunks.chunk_futures(self._client, arrays))
        count = next(iter(arrays.values())).numblocks[0]
        calls = []
        with contextlib.closing(self._map(items, count, max_in_flight, progress)) as running:
            for call in _wait_for_each(running):
                if call.status == "error":
                    call.result()
                calls.append(call)
        return chunks.join_outputs(
            self._client, calls, chunks.row_axes(self._labelled_signature, arrays)
        )

    def close(self) -> None:
        """Free the program on every worker. Calls that have not started will fail."""
        closed, self._closed = self._closed, True
        if not closed and self._client.status == "running":
            # The plugin may never have been registered, and a worker may be dying.
            with contextlib.suppress(ValueError, OSError):
                self._client.unregister_worker_plugin(self._plugin_name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            pending = [future for future in self._futures.values() if not future.done()]
            if pending and self._client.status == "running":
                if kind is None:
                    for _future in distributed.as_completed(pending, loop=self._client.loop):
                        pass
                else:
                    self._client.cancel(pending)
        finally:
            self.close()

    def __repr__(self) -> str:
        state = " closed" if self._closed else ""
        return escape_controls(f"<mlrt.dask.RemoteProgram @{self._entry.name}{state}>")

    def _check_open(self) -> None:
        if self._closed or self._client.status != "running":
            raise Error("this remote program is closed, or its client is")

    def _submit(self, inputs: Sequence[Any], named: Mapping[str, Any], note: str) -> Future[Any]:
        self._check_open()
        arguments = self._prepare_input(list(inputs)), self._prepare_input(dict(named))
        key = f"{self._key_prefix}-{uuid.uuid4().hex}"
        return self._track(
            self._client.submit(
                plugins.run_call, self._plugin_name, *arguments, note, key=key, **self._options
            )
        )

    def _track(self, future: Future[Any]) -> Future[Any]:
        self._futures[future.key] = future
        return future

    def _prepare_input(self, value: Any, depth: int = 0) -> Any:
        """Return `value` with its arrays copied, and its Dask collections turned into futures.

        Dask sends a buffer later, by which time the caller may have reused it.
        """
        pytrees.check_depth(depth)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, Mapping):
            return {key: self._prepare_input(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._prepare_input(item, depth + 1) for item in value)
        if isinstance(value, pytrees.PLAIN) or not is_dask_collection(value):
            return value
        return self._client.compute(value)

    def _map(
        self, items: Iterable[Any], count: int | None, limit: int | None, progress: bool | None
    ) -> Generator[Future[Any]]:
        """Check the arguments at once, and return a generator of the calls' futures."""
        self._check_open()
        if is_dask_collection(items) and hasattr(items, "chunks"):
            raise InputError("for a Dask array, use map_chunks, or map over its .blocks.ravel()")
        if isinstance(items, Mapping | str) or not isinstance(items, Iterable):
            raise InputError(f"map takes an iterable of calls' inputs, not {type(items).__name__}")
        if limit is not None:
            limit = check_count("max_in_flight", limit, 1)
        count = operator.length_hint(items) if count is None else count
        return self._submit_in_window(items, limit, _progress_bar(count or None, progress))

    def _submit_in_window(
        self,
        items: Iterable[Any],
        limit: int | None,
        bar: contextlib.AbstractContextManager[Callable[[], None]],
    ) -> Generator[Future[Any]]:
        """Yield the calls' futures in order, keeping up to `limit` calls submitted.

        Closing the generator drops the remaining futures, and so Dask cancels their calls.
        """
        window: collections.deque[Future[Any]] = collections.deque()
        size = limit or 1
        with bar as advance, contextlib.ExitStack() as stack:
            stack.callback(window.clear)
            for index, item in enumerate(items):
                if limit is None and index % _RESIZE_INTERVAL == 0:  # The cluster may have grown.
                    size = _CALLS_PER_THREAD * max(1, sum(self._client.nthreads().values()))
                window.append(
                    self._submit(_item_arguments(item), {}, f"It was item {index} of a map.")
                )
                while len(window) >= size:
                    yield window.popleft()
                    advance()
            while window:
                yield window.popleft()
                advance()


def _item_arguments(item: Any) -> Sequence[Any]:
    return item if isinstance(item, tuple) else (item,)


def _identity(value: Any) -> Any:
    return value


def _fetch_results(calls: Generator[Future[Any]]) -> Iterator[dict[str, Any]]:
    with contextlib.closing(calls):
        for call in calls:
            yield call.result()


def _wait_for_each(calls: Generator[Future[Any]]) -> Iterator[Future[Any]]:
    with contextlib.closing(calls):
        for call in calls:
            call.exception()  # Waits, without fetching the result.
            yield call


@contextlib.contextmanager
def _progress_bar(total: int | None, shown: bool | None) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a progress bar by one, or does nothing if none is shown."""
    console = Console(stderr=True)
    if shown is None:
        shown = console.is_terminal or console.is_jupyter
    if not shown:
        yield lambda: None
        return
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
