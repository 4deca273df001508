"""Inputs for a program of which the user gave only shapes, or nothing."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.errors import Error, InputError, printable
from mlrt.ir import labels
from mlrt.ir.graph import Port
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorList, TensorType, Type

# By name: an input's shape, or the size of a named dimension.
Shapes: TypeAlias = Mapping[str, Sequence[int] | int]


def _content(type: Type) -> Type:
    return _content(type.element) if isinstance(type, ListType | OptionalType) else type


def _as_shape(name: str, given: Any) -> tuple[int, ...]:
    shape = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise InputError(f"the shape for {name!r} must be whole sizes, not {given!r}")
    return tuple(map(int, shape))


def _named_sizes(entry: Entry, inputs: Mapping[str, Any], shapes: Shapes) -> dict[str, int]:
    axes = (getattr(_content(port.type), "shape", ()) for port in entry.signature.params)
    named = dict.fromkeys(filter(None, (labels.label_of(dim) for each in axes for dim in each)))
    sizes = {}
    for name in (*inputs, *shapes):
        if name in inputs and name in shapes:
            raise InputError(f"input {name!r} has both a value and a shape")
        if name in entry.inputs:
            continue
        if name not in named or name in inputs:
            known = f"@{entry.name} takes {', '.join(map(repr, entry.inputs)) or 'no inputs'}"
            known += f", with dimensions {', '.join(map(repr, named))}" * bool(named)
            raise InputError(printable(f"unknown input {name!r}: {known}"))
        if len(shape := _as_shape(name, shapes[name])) != 1:
            raise InputError(f"{name!r} is a dimension, so it takes one size")
        sizes[name] = shape[0]
    return sizes


def fit(
    entries: Sequence[Entry], inputs: Mapping[str, Any], shapes: Shapes
) -> tuple[Entry, tuple[list[AbstractValue], list[str]]]:
    """The first of a function's signatures that fits, and its `_stand_ins`."""
    for entry in entries:
        with contextlib.suppress(InputError):
            return entry, _stand_ins(entry, inputs, shapes)
    return entries[0], _stand_ins(entries[0], inputs, shapes)


def with_hint(error: Error, assumed: Sequence[str]) -> Error:
    if assumed:
        names = ", ".join(map(repr, assumed))
        error.args = (f"{error} (sizes of 1 were assumed for {names}: give their shapes)",)
    return error


def _stand_ins(
    entry: Entry, inputs: Mapping[str, Any], shapes: Shapes
) -> tuple[list[AbstractValue], list[str]]:
    """A ghost for each input, and the inputs that have a size which had to be assumed."""
    sizes, ports = _named_sizes(entry, inputs, shapes), entry.signature.params
    found = {
        port.name: AbstractValue.of(entry.convert(index, inputs[port.name], sizes))
        for index, port in enumerate(ports)
        if port.name in inputs
    }
    assumed = []
    for port in sorted(ports, key=lambda port: port.name not in shapes):
        if port.name in shapes:
            found[port.name] = _shaped(port, _as_shape(port.name, shapes[port.name]), sizes)
        elif port.name not in found and isinstance(port.type, OptionalType):
            found[port.name] = AbstractValue.of(None)
        elif port.name not in found:
            declared = getattr(_content(port.type), "shape", [dims.UNKNOWN])
            shape = [labels.likely_size(dim, sizes) for dim in declared]
            assumed += [port.name] * (dims.static_size(tuple(shape)) is None)
            ones = tuple(dim if isinstance(dim, int) else 1 for dim in shape)
            found[port.name] = _shaped(port, ones, dict(sizes))
    return [found[port.name] for port in ports], assumed


def _shaped(port: Port, shape: tuple[int, ...], sizes: dict[str, int]) -> AbstractValue:
    content = _content(port.type)
    try:
        ghost = AbstractValue(TensorType(types.dtype_of(content) or dtypes.F32, shape))
        types.check(ghost.blank(), content, sizes)
    except RuleError as error:
        raise InputError(printable(f"the shape of input {port.name!r}: {error}")) from None
    outer = port.type.element if isinstance(port.type, OptionalType) else port.type
    return AbstractValue.of(TensorList([ghost.blank()])) if isinstance(outer, ListType) else ghost


def generate(ghost: AbstractValue, whole: int) -> Any:
    """A value that most programs accept: floats between 0 and 1, and every integer `whole`."""
    if isinstance(ghost.data, TensorList):
        return [generate(AbstractValue(types.type_of(item)), whole) for item in ghost.data.items()]
    if not isinstance(ghost.type, TensorType):
        return None
    dtype, shape = ghost.type.dtype, ghost.blank().shape
    try:
        if dtypes.is_float(dtype) or dtype.kind == "c":
            return np.asarray(np.random.default_rng(0).uniform(0.05, 1, shape), dtype)
        return np.full(shape, str(whole) if dtype == dtypes.STRING else whole, dtype)
    except MemoryError:
        raise InputError(f"an input of shape {list(shape)} does not fit in memory") from None


def describe(type: Type) -> str:
    if not isinstance(type, TensorType):
        return str(type)
    dtype = "string" if type.dtype == dtypes.STRING else type.dtype.name
    return f"{dtype}{list(type.shape)}"
