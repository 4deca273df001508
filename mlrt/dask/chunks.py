"""Cuts Dask arrays into chunks of whole rows, and joins the calls' outputs into arrays again."""

from __future__ import annotations

import math
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import optimize
from dask.core import flatten
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, futures_of

from mlrt.errors import InputError, printable
from mlrt.ir.graph import Signature
from mlrt_ops.core.dims import UNKNOWN, Sym


def aligned(inputs: Mapping[str, Any]) -> dict[str, da.Array]:
    """The Dask arrays, cut only along the first axis, and there as the first of them is."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, da.Array)}
    if not arrays:
        raise InputError("map_chunks needs a Dask array among its inputs")
    first, leader = next(iter(arrays.items()))
    cut = {}
    for name, array in arrays.items():
        if array.ndim == 0:
            raise InputError(printable(f"input {name!r} has no rows: pass its .compute()"))
        wanted: dict[int, Any] = {a: -1 for a in range(1, array.ndim) if array.numblocks[a] > 1}
        if len(arrays) > 1:
            wanted[0] = leader.chunks[0]
        if any(math.isnan(array.shape[axis]) for axis in wanted):
            raise InputError(
                printable(f"input {name!r} has chunks of unknown size: call compute_chunk_sizes()")
            )
        if 0 in wanted and len(array) != len(leader):
            raise InputError(
                printable(
                    f"input {name!r} has {len(array)} rows, but {first!r} has {len(leader)}; "
                    "for every chunk to get all of an input, pass it as a NumPy array"
                )
            )
        cut[name] = array.rechunk(wanted) if wanted else array
    return cut


def computed(client: Client, arrays: Mapping[str, da.Array]) -> Iterator[dict[str, Future[Any]]]:
    """Futures of the arrays' next chunks, which nothing computes until they are asked for."""
    optimized = optimize(*arrays.values())
    # Optimizing drops the chunks that the cluster holds already.
    graph = {future.key: future for future in futures_of(list(arrays.values()))}
    for array in optimized:
        graph.update(array.__dask_graph__())
    for keys in zip(*(flatten(array.__dask_keys__()) for array in optimized), strict=True):
        futures = client.get(cull(graph, list(keys))[0], list(keys), sync=False)
        yield dict(zip(arrays, futures, strict=True))


def row_axes(signature: Signature, chunked: Collection[str]) -> dict[str, int]:
    """For each output, the axis that is named as the chunks' first is, or else its own first."""
    ports = (port for port in signature.params if port.name in chunked)
    firsts = (size for port in ports for size in getattr(port.type, "shape", ())[:1])
    rows = {size for size in firsts if isinstance(size, Sym)} - {UNKNOWN}
    shapes = {port.name: getattr(port.type, "shape", ()) for port in signature.results}
    return {
        name: next((axis for axis, size in enumerate(shape) if size in rows), 0)
        for name, shape in shapes.items()
    }


def joined(
    client: Client, calls: Sequence[Future[Any]], axes: Mapping[str, int]
) -> dict[str, da.Array]:
    """Each output of the finished `calls` as one array, whose chunks stay on the cluster."""
    layouts = client.gather(client.map(_layout, calls))
    return {name: _array(name, axes[name], calls, [x[name] for x in layouts]) for name in axes}


def _array(
    output: str, axis: int, calls: Sequence[Future[Any]], layouts: Sequence[Any]
) -> da.Array:
    shape, dtype = layouts[0]
    before, after = shape[:axis], shape[axis + 1 :]
    for index, (other, other_dtype) in enumerate(layouts):
        if other[:axis] + other[axis + 1 :] != before + after or other_dtype != dtype:
            raise InputError(
                printable(
                    f"output {output!r} cannot be joined along axis {axis}: it is {dtype} "
                    f"{list(shape)} for chunk 0, but {other_dtype} {list(other)} for chunk {index}"
                )
            )
    name = f"mlrt-output-{uuid.uuid4().hex}"
    keys = [(name, *[0] * axis, index, *[0] * len(after)) for index in range(len(calls))]
    graph: dict[Any, Any] = {call.key: call for call in calls}
    for key, call in zip(keys, calls, strict=True):
        graph[key] = Task(key, _rows, TaskRef(call.key), output)
    sizes: list[tuple[int, ...]] = [(size,) for size in shape]
    sizes[axis] = tuple(each[axis] for each, _ in layouts)
    return da.Array(graph, name, tuple(sizes), meta=np.empty((0,) * len(shape), dtype))


def _layout(outputs: Mapping[str, Any]) -> dict[str, Any]:
    rows = {name: _rows(outputs, name) for name in outputs}
    return {name: (array.shape, array.dtype) for name, array in rows.items()}


def _rows(outputs: Mapping[str, Any], name: str) -> Any:
    return np.atleast_1d(outputs[name])
