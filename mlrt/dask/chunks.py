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

from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import Signature
from mlrt_ops.core import types
from mlrt_ops.core.dims import UNKNOWN, Sym


def align_chunks(inputs: Mapping[str, Any]) -> dict[str, da.Array]:
    """Return the Dask arrays among `inputs`, chunked only by rows, and all like the first array."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, da.Array)}
    if not arrays:
        raise InputError("map_chunks needs a Dask array among its inputs")
    first_name, first = next(iter(arrays.items()))
    aligned = {}
    for name, array in arrays.items():
        if array.ndim == 0:
            raise InputError(escape_controls(f"input {name!r} has no rows: pass its .compute()"))
        # To `rechunk`, -1 means one chunk for the whole axis.
        new_chunks: dict[int, Any] = {
            axis: -1 for axis in range(1, array.ndim) if array.numblocks[axis] > 1
        }
        if len(arrays) > 1:
            new_chunks[0] = first.chunks[0]
        if any(math.isnan(array.shape[axis]) for axis in new_chunks):
            raise InputError(
                escape_controls(
                    f"input {name!r} has chunks of unknown size: call compute_chunk_sizes()"
                )
            )
        if 0 in new_chunks and len(array) != len(first):
            raise InputError(
                escape_controls(
                    f"input {name!r} has {len(array)} rows, but {first_name!r} has {len(first)}; "
                    "for every chunk to get all of an input, pass it as a NumPy array"
                )
            )
        aligned[name] = array.rechunk(new_chunks) if new_chunks else array
    return aligned


def chunk_futures(
    client: Client, arrays: Mapping[str, da.Array]
) -> Iterator[dict[str, Future[Any]]]:
    """Yield a future for each array's next chunk, which is computed only once it is asked for."""
    optimized = optimize(*arrays.values())
    # Optimizing drops the chunks that the cluster holds already.
    graph = {future.key: future for future in futures_of(list(arrays.values()))}
    for array in optimized:
        graph.update(array.__dask_graph__())
    for keys in zip(*(flatten(array.__dask_keys__()) for array in optimized), strict=True):
        futures = client.get(cull(graph, list(keys))[0], list(keys), sync=False)
        yield dict(zip(arrays, futures, strict=True))


def row_axes(signature: Signature, chunked: Collection[str]) -> dict[str, int]:
    """Return each output's row axis: the one named like a chunked input's first axis, or else 0."""
    ports = (port for port in signature.params if port.name in chunked)
    leading_sizes = (size for port in ports for size in types.shape_of(port.type)[:1])
    rows = {size for size in leading_sizes if isinstance(size, Sym)} - {UNKNOWN}
    shapes = {port.name: types.shape_of(port.type) for port in signature.results}
    return {
        name: next((axis for axis, size in enumerate(shape) if size in rows), 0)
        for name, shape in shapes.items()
    }


def join_outputs(
    client: Client, calls: Sequence[Future[Any]], axes: Mapping[str, int]
) -> dict[str, da.Array]:
    """Join each output of the finished `calls` into an array whose chunks stay on the cluster."""
    layouts = client.gather(client.map(_layout, calls))
    return {
        name: _join_output(name, axes[name], calls, [layout[name] for layout in layouts])
        for name in axes
    }


def _join_output(
    output: str, axis: int, calls: Sequence[Future[Any]], layouts: Sequence[Any]
) -> da.Array:
    """Join an output into a Dask array. `layouts` has its shape and dtype in each of `calls`."""
    shape, dtype = layouts[0]
    before, after = shape[:axis], shape[axis + 1 :]
    for index, (other_shape, other_dtype) in enumerate(layouts):
        if other_shape[:axis] + other_shape[axis + 1 :] != before + after or other_dtype != dtype:
            raise InputError(
                escape_controls(
                    f"output {output!r} cannot be joined along axis {axis}: it is {dtype} "
                    f"{list(shape)} for chunk 0, but {other_dtype} {list(other_shape)} "
                    f"for chunk {index}"
                )
            )
    name = f"mlrt-output-{uuid.uuid4().hex}"
    keys = [(name, *[0] * axis, index, *[0] * len(after)) for index in range(len(calls))]
    graph: dict[Any, Any] = {call.key: call for call in calls}
    for key, call in zip(keys, calls, strict=True):
        graph[key] = Task(key, _output_chunk, TaskRef(call.key), output)
    sizes: list[tuple[int, ...]] = [(size,) for size in shape]
    sizes[axis] = tuple(chunk_shape[axis] for chunk_shape, _ in layouts)
    return da.Array(graph, name, tuple(sizes), meta=np.empty((0,) * len(shape), dtype))


def _layout(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shape and dtype of each output. This runs as a task, so that no data moves."""
    rows = {name: _output_chunk(outputs, name) for name in outputs}
    return {name: (array.shape, array.dtype) for name, array in rows.items()}


def _output_chunk(outputs: Mapping[str, Any], name: str) -> Any:
    return np.atleast_1d(outputs[name])
