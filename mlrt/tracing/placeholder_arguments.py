"""Builds placeholder arguments for a call that a user describes by `shapes` and `inputs`.

Functions such as `mlrt.cost` take that description. The placeholders have the cache key of the real
call, so a `Function` finds or compiles the same trace that the call would run.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.api.lists import TensorList
from mlrt.api.specs import spec_of_type
from mlrt.errors import InputError, escape_controls
from mlrt.tracing.arguments import Arguments, Input, positional_names
from mlrt.values import pytrees
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import ListType


def make_arguments(
    function: Callable[..., Any],
    latest: Arguments | None,
    shapes: Mapping[str, Sequence[int] | int],
    inputs: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """The `(args, kwargs)` of the described call.

    A name is that of a parameter, or the path of a leaf of `latest`, such as "batch.ids". `latest`
    has the arguments of a cached trace, and supplies whatever the description leaves out.
    """
    if both := [name for name in inputs if name in shapes]:
        raise InputError(escape_controls(f"input {both[0]!r} has both a value and a shape"))
    sizes = {name: _as_shape(name, shape) for name, shape in shapes.items()}
    described = {name: _blank_array(shape, dtypes.F32) for name, shape in sizes.items()}
    described.update(inputs)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    if latest is not None:
        leaves = []
        for name, leaf in zip(latest.names(function), latest.leaves, strict=True):
            if isinstance(leaf, Input) and name not in inputs:
                described.pop(name, None)
                leaves.append(_placeholder(leaf, sizes.get(name)))
            else:
                leaves.append(described.pop(name, leaf))
        positional, kwargs = pytrees.build(latest.structure, iter(leaves))
        args = list(positional)
    # The rest are whole parameters. Each goes by position if it can, as in most calls.
    for index, name in enumerate(positional_names(function, len(args) + len(described))):
        if name in described and name not in kwargs and index <= len(args):
            args[index : index + 1] = [described.pop(name)]
    return args, kwargs | described


def flatten_inputs(inputs: Mapping[str, Any], input_names: Collection[str]) -> dict[str, Any]:
    """`inputs` with each nested argument replaced by those of its leaves that are inputs."""
    flat = {}
    for name, value in inputs.items():
        container = pytrees.parts(value)
        if container is None or not any(x.startswith(f"{name}.") for x in input_names):
            flat[name] = value
            continue
        _, keys, items = container
        children = {f"{name}.{key}": item for key, item in zip(keys, items, strict=True)}
        leaves = flatten_inputs(children, input_names)
        flat.update({path: leaf for path, leaf in leaves.items() if path in input_names})
    return flat


def _as_shape(name: str, sizes: Any) -> tuple[int, ...]:
    shape = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise InputError(
            escape_controls(f"the shape for {name!r} must be whole sizes, not {sizes!r}")
        )
    return tuple(map(int, shape))


def _placeholder(leaf: Input, new_shape: tuple[int, ...] | None) -> Any:
    """An argument of the kind that `leaf` came from. `new_shape` replaces its shape."""
    spec = spec_of_type(leaf.type)
    shape: Any = spec.shape if new_shape is None else new_shape
    if isinstance(leaf.type, ListType):
        # A list's trace serves items of any shape that its spec allows.
        return TensorList([], spec)
    array = _blank_array(shape, spec.dtype)
    if leaf.mutable or shape:
        return array
    if leaf.weak:
        return array.item()
    return np.str_() if spec.dtype == dtypes.STRING else array[()]


def _blank_array(shape: tuple[int, ...], dtype: Any) -> Any:
    """An array that takes no memory, whatever its shape."""
    element = np.full((), "" if dtype == dtypes.STRING else 1, dtype)
    try:
        return np.broadcast_to(element, shape)
    except ValueError as error:
        raise InputError(f"no tensor can have shape {list(shape)}: {error}") from None
