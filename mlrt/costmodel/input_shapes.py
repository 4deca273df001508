"""Completes a program's inputs, when the user gave only their shapes or nothing at all.

`match_signature` gives an abstract value for every input, which is enough to predict a call.
`generate_input` turns one into a real value, for a command that has to run the program.
"""

from __future__ import annotations

import contextlib
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.errors import Error, InputError, escape_controls
from mlrt.ir import dim_labels
from mlrt.ir.graph import Port
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorList, TensorType, Type

# By name: an input's shape, or the size of a named dimension.
Shapes: TypeAlias = Mapping[str, Sequence[int] | int]


class SignatureMatch(NamedTuple):
    """The signature that the user's inputs and shapes fit, with a value for every input."""

    entry: Entry
    inputs: list[AbstractValue]  # One for each of the entry's inputs, in order.
    assumed: list[str]  # The names of the inputs for which some size was assumed to be 1.


def match_signature(
    entries: Sequence[Entry], inputs: Mapping[str, Any], shapes: Shapes
) -> SignatureMatch:
    """Complete the inputs of the first of a function's signatures that `inputs` and `shapes` fit.

    If none fits, raises the InputError of the first.
    """
    for entry in entries:
        with contextlib.suppress(InputError):
            return _complete_inputs(entry, inputs, shapes)
    return _complete_inputs(entries[0], inputs, shapes)


def with_hint(error: Error, assumed: Sequence[str]) -> Error:
    """Add to the error's message that the sizes of the inputs `assumed` were made up."""
    if assumed:
        names = ", ".join(map(repr, assumed))
        error.args = (f"{error} (sizes of 1 were assumed for {names}: give their shapes)",)
    return error


def generate_input(value: AbstractValue, integer_fill: int) -> Any:
    """Return a real input of the type of `value`, which most programs accept.

    Floats are random, between 0 and 1. Elements of any other dtype are all `integer_fill`.
    """
    if isinstance(value.data, TensorList):
        items = (AbstractValue(types.type_of(item)) for item in value.data.items())
        return [generate_input(item, integer_fill) for item in items]
    if not isinstance(value.type, TensorType):
        return None
    dtype, shape = value.type.dtype, value.data_or_placeholder().shape
    try:
        if dtypes.is_float(dtype) or dtype.kind == "c":
            return np.asarray(np.random.default_rng(0).uniform(0.05, 1, shape), dtype)
        return np.full(shape, str(integer_fill) if dtype == dtypes.STRING else integer_fill, dtype)
    except MemoryError:
        raise InputError(f"an input of shape {list(shape)} does not fit in memory") from None


def describe(type: Type) -> str:
    """Return an input's type as reports show it, such as "float32[2, 3]"."""
    if not isinstance(type, TensorType):
        return str(type)
    dtype = "string" if type.dtype == dtypes.STRING else type.dtype.name
    return f"{dtype}{list(type.shape)}"


def _complete_inputs(entry: Entry, inputs: Mapping[str, Any], shapes: Shapes) -> SignatureMatch:
    """Return an abstract value for each input of `entry`.

    The user's values, and then the user's shapes, fix the named dimensions of the other inputs.
    """
    sizes, ports = _dimension_sizes(entry, inputs, shapes), entry.signature.params
    values = {
        port.name: AbstractValue.of(entry.convert(index, inputs[port.name], sizes))
        for index, port in enumerate(ports)
        if port.name in inputs
    }
    for port in ports:
        if port.name in shapes:
            values[port.name] = _with_shape(port, as_shape(port.name, shapes[port.name]), sizes)
    assumed = []
    for port in ports:
        if port.name in values:
            continue
        if isinstance(port.type, OptionalType):
            values[port.name] = AbstractValue.of(None)
            continue
        tensor = types.innermost_type(port.type)  # With no declared rank, it becomes a vector.
        declared = tensor.shape if isinstance(tensor, TensorType) else (dims.UNKNOWN,)
        likely = tuple(dim_labels.likely_size(dim, sizes) for dim in declared)
        if dims.static_size(likely) is None:
            assumed.append(port.name)
        shape = tuple(dim if isinstance(dim, int) else 1 for dim in likely)
        # With a copy of `sizes`, so that an assumed size is not mistaken for the user's.
        values[port.name] = _with_shape(port, shape, dict(sizes))
    return SignatureMatch(entry, [values[port.name] for port in ports], assumed)


def _dimension_sizes(entry: Entry, inputs: Mapping[str, Any], shapes: Shapes) -> dict[str, int]:
    """Check the keys of `inputs` and `shapes`, and return the sizes given for named dimensions."""
    dimensions = dimension_names(entry)
    sizes = {}
    for name in (*inputs, *shapes):
        if name in inputs and name in shapes:
            raise InputError(f"input {name!r} has both a value and a shape")
        if name in entry.inputs:
            continue
        if name not in dimensions or name in inputs:
            raise unknown_input(entry, name)
        if len(shape := as_shape(name, shapes[name])) != 1:
            raise InputError(f"{name!r} is a dimension, so it takes one size")
        sizes[name] = shape[0]
    return sizes


def unknown_input(entry: Entry, name: str, others: Sequence[str] = ()) -> InputError:
    """Return the error for a key that names nothing. `others` are the keys of open results."""
    expected = f"@{entry.name} takes {', '.join(map(repr, entry.inputs)) or 'no inputs'}"
    if dimensions := dimension_names(entry):
        expected += f", with dimensions {', '.join(map(repr, dimensions))}"
    if others:
        expected += f"; its kernels decide the sizes of {', '.join(map(repr, others))}"
    return InputError(escape_controls(f"unknown input {name!r}: {expected}"))


def dimension_names(entry: Entry) -> list[str]:
    """Return the names of the inputs' dimensions, each once, in order of appearance."""
    names = (
        dim_labels.label_of(dim)
        for port in entry.signature.params
        for dim in types.shape_of(types.innermost_type(port.type))
    )
    return list(dict.fromkeys(filter(None, names)))


def as_shape(name: str, sizes: Any) -> tuple[int, ...]:
    """Return the user's shape or size for `name` as a tuple, or raise InputError."""
    is_array = isinstance(sizes, np.ndarray)
    if is_array and (sizes.ndim > 1 or sizes.dtype.kind not in "iu"):
        raise InputError(f"the shape for {name!r} is an array: give its `.shape`, or use `inputs`")
    sizes = sizes.tolist() if is_array else sizes
    shape = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise InputError(f"the shape for {name!r} must be whole sizes, not {reprlib.repr(sizes)}")
    return tuple(map(int, shape))


def _with_shape(port: Port, shape: tuple[int, ...], sizes: dict[str, int]) -> AbstractValue:
    """Return a tensor of `shape` for `port`, or a list of one such tensor if it takes a list.

    The shape is checked against the port's type and `sizes`, and adds to `sizes`.
    """
    declared = types.innermost_type(port.type)
    try:
        tensor = AbstractValue(TensorType(types.dtype_of(declared) or dtypes.F32, shape))
        types.check(tensor.data_or_placeholder(), declared, sizes)
    except RuleError as error:
        raise InputError(escape_controls(f"the shape of input {port.name!r}: {error}")) from None
    required = port.type.element if isinstance(port.type, OptionalType) else port.type
    if isinstance(required, ListType):
        return AbstractValue.of(TensorList([tensor.data_or_placeholder()]))
    return tensor
