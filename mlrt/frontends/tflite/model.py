"""Makes a module of a model: one exported function for each way that LiteRT can run it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs

from mlrt import files
from mlrt.errors import ProgramError
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.tflite import inputs, reader, registry, tensors
from mlrt.frontends.tflite.records import Model, SignatureDef
from mlrt.frontends.tflite.subgraphs import Frame, Held, Importer
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, Location, Module, Port, Value
from mlrt.ir.verify import verify
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import OptionalType, RuleError, TensorType, Type

WITH_STATE = "_with_state"
_HINTS = {
    "custom Flex": "Flex operators are TensorFlow's own: convert with TFLITE_BUILTINS alone",
    "custom edgetpu": "load the model from before it was compiled for the Edge TPU",
}


def load(
    path: Path,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
    mmap: bool = False,
) -> Module:
    place, data = Location(path.name), files.read_aligned(path, mmap)
    try:
        model = reader.read(data)
        _refuse_unsupported(model)
        importer = Importer(model, path.name, len(data), weights or TrainableWeights())
        entries, shapes = _entries(model), shapes or InputShapes()
        shapes.check_names(dict.fromkeys(name for entry in entries for name, _ in entry.inputs))
        for subgraph in dict.fromkeys(entry.subgraph for entry in entries):
            own = [entry for entry in entries if entry.subgraph == subgraph]
            _export(importer, own, inputs.input_types(model, own, shapes))
    except RuleError as error:
        raise place.error(str(error)) from None
    module = Module(importer.functions.built)
    verify(module)
    return module


def _export(
    importer: Importer, entries: Sequence[SignatureDef], readings: Sequence[Mapping[int, Type]]
) -> None:
    """Each reading of the inputs' types that the operators accept becomes a signature."""

    def define(types: Mapping[int, Type], suffix: str = "") -> None:
        body = _Body(importer, entries[0].subgraph, types, suffix)
        for entry in entries:
            body.export(entry)

    if len(readings) == 1:
        return define(readings[0])
    scalar, any_rank = readings
    try:
        define(scalar)
    except ProgramError:
        return define(any_rank)
    if not inputs.only_scalars_fit(importer.model.subgraphs[entries[0].subgraph], any_rank):
        with contextlib.suppress(ProgramError):  # An operator takes nothing but a scalar.
            define(any_rank, "#1")


def _refuse_unsupported(model: Model) -> None:
    used = Counter(op.name for subgraph in model.subgraphs for op in subgraph.operators)
    if missing := sorted(used.keys() - registry.OPERATORS.keys()):
        listed = (f"{name} ({used[name]} node{'s' * (used[name] > 1)})" for name in missing)
        hints = [
            hint for start, hint in _HINTS.items() if any(n.startswith(start) for n in missing)
        ]
        raise RuleError("; ".join([f"unsupported operators: {', '.join(listed)}", *hints]))


def _distinct(names: Iterable[str], unnamed: str) -> list[str]:
    result: dict[str, None] = {}
    for index, name in enumerate(names):
        name = name or f"{unnamed}_{index}"
        while name in result:
            name += f"_{index}"
        result[name] = None
    return list(result)


def _entries(model: Model) -> Sequence[SignatureDef]:
    """The first subgraph under its tensors' names, and then the signatures."""
    keys = Counter(signature.key for signature in model.signatures)
    for key, count in keys.items():
        if count > 1:
            raise RuleError(f"it has {count} signatures named {key!r}")
    first = model.subgraphs[0]
    inputs, outputs = (
        list(zip(_distinct((first.tensors[i].name for i in indices), role), indices, strict=True))
        for indices, role in ((first.inputs, "input"), (first.outputs, "output"))
    )
    main = [] if ENTRY in keys else [SignatureDef(ENTRY, 0, inputs, outputs)]
    return [*main, *(signature for signature in model.signatures if signature.key)]


class _Body:
    """A subgraph that callers enter. Its first export holds the ops, and the others call that."""

    def __init__(
        self, importer: Importer, index: int, types: Mapping[int, Type], suffix: str
    ) -> None:
        """`types` are those of its inputs, by tensor. `suffix` ends its functions' names."""
        self._importer, self._index, self._types, self._suffix = importer, index, types, suffix
        self._subgraph = subgraph = importer.model.subgraphs[index]
        self._states = [
            number
            for number, tensor in enumerate(subgraph.tensors)
            if tensor.is_variable and number not in subgraph.inputs
        ]
        self._first: dict[int, SignatureDef] = {}  # By its number of inputs, states included.

    def export(self, entry: SignatureDef) -> None:
        given = sorted(index for _, index in entry.inputs)
        if given != sorted(self._subgraph.inputs):
            raise RuleError(f"signature {entry.key!r} does not list its subgraph's inputs")
        if not {index for _, index in entry.outputs} <= set(self._subgraph.outputs):
            raise RuleError(f"signature {entry.key!r} lists an output that its subgraph lacks")
        if self._states:
            self._define(self._with_state(entry))
        self._define(entry)

    def _with_state(self, entry: SignatureDef) -> SignatureDef:
        taken = list(dict.fromkeys(name for name, _ in (*entry.inputs, *entry.outputs)))
        names = _distinct([*taken, *(f"state_{n}" for n in range(len(self._states)))], "")
        states = list(zip(names[len(taken) :], self._states, strict=True))
        inputs, outputs = [*entry.inputs, *states], [*entry.outputs, *states]
        return SignatureDef(entry.key + WITH_STATE, entry.subgraph, inputs, outputs)

    def _port(self, name: str, index: int) -> Port:
        if index in self._types:
            return Port(name, self._types[index])
        try:
            type = tensors.declared_type(self._subgraph.tensors[index])
        except RuleError as error:
            raise RuleError(f"input {name!r}: {error}") from None
        # A state is declared for one size of batch, even where the input's may vary.
        return Port(name, OptionalType(TensorType(type.dtype, (UNKNOWN, *type.shape[1:]))))

    def _define(self, entry: SignatureDef) -> None:
        functions, place = self._importer.functions, Location(self._importer.file)
        entry = attrs.evolve(entry, key=entry.key + self._suffix)
        if entry.key in functions.built:
            raise RuleError(f"two of its functions would be named {entry.key!r}")
        self._importer.spend(len(self._subgraph.inputs) // 16 + len(self._states))
        builder = functions.start(entry.key, [self._port(*x) for x in entry.inputs], place, True)
        values: dict[int, Held] = {
            index: value for (_, index), value in zip(entry.inputs, builder.params, strict=True)
        }
        first = self._first.get(len(entry.inputs))
        if first and {i for _, i in entry.outputs} <= {i for _, i in first.outputs}:
            arguments = [_data(values[index]) for _, index in first.inputs]
            results = builder.emit(
                control.CALL, arguments, {"callee": FunctionRef(first.key)}, place
            )
            values = {index: x for (_, index), x in zip(first.outputs, results, strict=True)}
        else:
            self._first[len(entry.inputs)] = entry
            self._translate(builder, values, place)
        functions.finish(builder, [(name, _data(values[index])) for name, index in entry.outputs])

    def _translate(self, builder: Builder, values: dict[int, Held], place: Location) -> None:
        declared = self._subgraph.tensors
        batch_may_differ = any(
            getattr(type, "shape", None) != declared[i].shape for i, type in self._types.items()
        )
        for index in self._states:
            initial = self._importer.constants.get(declared[index])
            if initial.ndim == 2 and batch_may_differ:
                initial = initial[:1]  # One row serves any size of batch.
            start = builder.constant(initial, place)
            if index in values:
                (start,) = builder.emit(
                    "mlrt.optional_get", [_data(values[index]), start], {}, place
                )
            values[index] = start
        Frame(self._importer, builder, (self._index,), values).run()


def _data(held: Held) -> Value:
    if not isinstance(held, Value):
        raise RuleError(f"an output is the {held.kind} {held.name!r}, not a tensor")
    return held
