"""Exports a function for each way that LiteRT can run a model.

The entry points are the first subgraph, as `main`, and each signature. If a subgraph has variable
tensors (the state of recurrent layers), each of its entry points also gets a `_with_state`
function, which takes the states as optional inputs and returns their next values.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import attrs

from mlrt.errors import ProgramError
from mlrt.frontends.tflite.context import ImportContext, Scope, ValueOrResource
from mlrt.frontends.tflite.input_types import unranked_inputs_are_scalars
from mlrt.frontends.tflite.schema import Model, SignatureDef, Subgraph
from mlrt.frontends.tflite.subgraph_translation import translate_subgraph
from mlrt.frontends.tflite.tensor_types import declared_type
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, Location, Port, Value
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type

WITH_STATE = "_with_state"
_INPUTS_PER_OPERATOR = 16  # In the import's budget, this many inputs count as one operator.


def list_entry_points(model: Model) -> Sequence[SignatureDef]:
    """The first subgraph as `main`, with its tensors' names, followed by the signatures."""
    key_counts = Counter(signature.key for signature in model.signatures)
    for key, count in key_counts.items():
        if count > 1:
            raise RuleError(f"it has {count} signatures named {key!r}")
    first = model.subgraphs[0]
    inputs = _named_ports(first, first.inputs, "input")
    outputs = _named_ports(first, first.outputs, "output")
    main = [] if ENTRY in key_counts else [SignatureDef(ENTRY, 0, inputs, outputs)]
    return [*main, *(signature for signature in model.signatures if signature.key)]


def export_subgraph(
    context: ImportContext,
    entries: Sequence[SignatureDef],
    candidates: Sequence[Mapping[int, Type]],
) -> None:
    """Export the entry points of one subgraph, with an overload for each candidate that fits."""

    def define(types: Mapping[int, Type], suffix: str = "") -> None:
        exporter = _Exporter(context, entries[0].subgraph, types, suffix)
        for entry in entries:
            exporter.export(entry)

    if len(candidates) == 1:
        return define(candidates[0])
    scalar_types, unranked_types = candidates
    try:
        define(scalar_types)
    except ProgramError:
        return define(unranked_types)
    subgraph = context.model.subgraphs[entries[0].subgraph]
    if not unranked_inputs_are_scalars(subgraph, unranked_types):
        with contextlib.suppress(ProgramError):  # Some operator accepts only a scalar.
            define(unranked_types, "#1")


def _named_ports(graph: Subgraph, indices: Sequence[int], default: str) -> list[tuple[str, int]]:
    """Pair each tensor index with a unique name. An unnamed tensor is named from `default`."""
    names = _unique_names((graph.tensors[index].name for index in indices), default)
    return list(zip(names, indices, strict=True))


def _unique_names(names: Iterable[str], default: str) -> list[str]:
    """Make names unique by appending their positions. An empty name starts as `default`."""
    unique: dict[str, None] = {}
    for index, name in enumerate(names):
        name = name or f"{default}_{index}"
        while name in unique:
            name += f"_{index}"
        unique[name] = None
    return list(unique)


class _Exporter:
    """Exports the entry points of one subgraph, for one choice of input types.

    The first function holds the subgraph's ops. Later ones call it, if it has all of their outputs.
    """

    def __init__(
        self, context: ImportContext, index: int, types: Mapping[int, Type], suffix: str
    ) -> None:
        """Prepare to export subgraph `index`, whose input `types` are by tensor index.

        `suffix` is added to the functions' names.
        """
        self._context, self._index, self._types, self._suffix = context, index, types, suffix
        self._subgraph = subgraph = context.model.subgraphs[index]
        # The indices of the variable tensors.
        self._states = [
            number
            for number, tensor in enumerate(subgraph.tensors)
            if tensor.is_variable and number not in subgraph.inputs
        ]
        # The functions that hold the ops, by their number of inputs, states included.
        self._implementations: dict[int, SignatureDef] = {}

    def export(self, entry: SignatureDef) -> None:
        """Check an entry point, and export it, with its `_with_state` variant if it has states."""
        input_indices = sorted(index for _, index in entry.inputs)
        if input_indices != sorted(self._subgraph.inputs):
            raise RuleError(f"signature {entry.key!r} does not list its subgraph's inputs")
        if not {index for _, index in entry.outputs} <= set(self._subgraph.outputs):
            raise RuleError(f"signature {entry.key!r} lists an output that its subgraph lacks")
        if self._states:
            self._define(self._with_state(entry))
        self._define(entry)

    def _with_state(self, entry: SignatureDef) -> SignatureDef:
        """`entry` with each variable tensor as a further input and output."""
        taken = list(dict.fromkeys(name for name, _ in (*entry.inputs, *entry.outputs)))
        names = _unique_names([*taken, *(f"state_{n}" for n in range(len(self._states)))], "")
        states = list(zip(names[len(taken) :], self._states, strict=True))
        inputs, outputs = [*entry.inputs, *states], [*entry.outputs, *states]
        return SignatureDef(entry.key + WITH_STATE, entry.subgraph, inputs, outputs)

    def _port(self, name: str, index: int) -> Port:
        """The parameter for tensor `index`, which is an input or else an optional state."""
        if index in self._types:
            return Port(name, self._types[index])
        try:
            type = declared_type(self._subgraph.tensors[index])
        except RuleError as error:
            raise RuleError(f"input {name!r}: {error}") from None
        # The file declares a state for one batch size, even if the input's batch size may vary.
        return Port(name, OptionalType(TensorType(type.dtype, (UNKNOWN, *type.shape[1:]))))

    def _define(self, entry: SignatureDef) -> None:
        """Add the exported function for `entry` to the module."""
        module, location = self._context.module, Location(self._context.file)
        entry = attrs.evolve(entry, key=entry.key + self._suffix)
        if entry.key in module.functions:
            raise RuleError(f"two of its functions would be named {entry.key!r}")
        self._context.charge(len(self._subgraph.inputs) // _INPUTS_PER_OPERATOR + len(self._states))
        builder = module.start(
            entry.key, [self._port(*x) for x in entry.inputs], location, exported=True
        )
        values: dict[int, ValueOrResource] = {
            index: value for (_, index), value in zip(entry.inputs, builder.params, strict=True)
        }
        callee = self._implementations.get(len(entry.inputs))
        if callee and {i for _, i in entry.outputs} <= {i for _, i in callee.outputs}:
            arguments = [_require_tensor(values[index]) for _, index in callee.inputs]
            results = builder.emit(
                control.CALL, arguments, {"callee": FunctionRef(callee.key)}, location
            )
            values = {index: x for (_, index), x in zip(callee.outputs, results, strict=True)}
        else:
            self._implementations[len(entry.inputs)] = entry
            self._translate(builder, values, location)
        module.finish(
            builder, [(name, _require_tensor(values[index])) for name, index in entry.outputs]
        )

    def _translate(
        self, builder: Builder, values: dict[int, ValueOrResource], location: Location
    ) -> None:
        """Give each state its starting value, and emit the subgraph's ops. Updates `values`."""
        declared = self._subgraph.tensors
        batch_may_differ = any(
            not isinstance(type, TensorType) or type.shape != declared[index].shape
            for index, type in self._types.items()
        )
        for index in self._states:
            initial = self._context.constants.get(declared[index])
            if initial.ndim == 2 and batch_may_differ:
                initial = initial[:1]  # One row broadcasts to any batch size.
            start = builder.constant(initial, location)
            if index in values:
                (start,) = builder.emit(
                    "mlrt.optional_get", [_require_tensor(values[index]), start], {}, location
                )
            values[index] = start
        translate_subgraph(Scope(self._context, builder, (self._index,), values))


def _require_tensor(value: ValueOrResource) -> Value:
    if not isinstance(value, Value):
        raise RuleError(f"an output is the {value.kind} {value.name!r}, not a tensor")
    return value
