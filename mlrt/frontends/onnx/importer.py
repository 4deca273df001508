"""Walks graphs and function bodies, and runs the translators over their nodes."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import attrs
import onnx
from onnx import defs

from mlrt.frontends.onnx import control_flow, definitions, tensors
from mlrt.frontends.onnx.definitions import MAX_NESTING, Library, Opsets
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt.frontends.onnx.registry import Node, Translator, Undecided
from mlrt.frontends.onnx.scope import Mismatch, Scope
from mlrt.frontends.onnx.tensors import text
from mlrt.frontends.onnx.topological_sort import in_order
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, Type, UnrankedType

_signature_of = functools.cache(inspect.signature)
# Standard bodies multiply nodes, and so do nested loops, whose bodies are built more than once.
_STEPS_PER_NODE, _SPARE_STEPS = 300, 20_000
# From this input on, an operator's floats are sizes, bounds or statistics, and not weights.
_FIRST_SETTING = {
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pow", "Pad", "OneHot", "Dropout"], 1),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "NonMaxSuppression"], 1),
    "BatchNormalization": 3,
}

Inputs = Sequence[Value | None]


@attrs.frozen
class Attribute:
    """An attribute as written, and where: a graph sees the names around it."""

    proto: onnx.AttributeProto
    frame: Frame


@attrs.frozen
class Frame:
    """What the nodes of one graph or function body can refer to."""

    importer: Importer
    opsets: Opsets
    values: ChainMap[str, Value | None] = attrs.Factory(ChainMap)
    attributes: dict[str, Attribute] = attrs.Factory(dict)  # Those of the enclosing function.
    prefix: str = ""  # The nodes that called it.
    standard: Location | None = None  # The one place that all of a standard body counts as.

    def place(self, node: onnx.NodeProto) -> Location:
        name = node.name or f"{text(node.op_type)} -> {text(next(iter(node.output), ''))}"
        return self.standard or self.importer.place(self.prefix + text(name))


@attrs.frozen
class Subgraph:
    """A graph attribute, as translators get it."""

    graph: onnx.GraphProto
    frame: Frame

    def __call__(self, node: Node, *arguments: Value) -> list[Value]:
        """Build it in the scope of `node`."""
        importer = self.frame.importer
        given: dict[str, Value | None] = {**importer.initializers(node.scope, self.graph)}
        names = [info.name for info in self.graph.input]
        if len(names) != len(arguments):
            names = [name for name in names if name not in given]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, but gets {len(arguments)}")
        given.update(zip(names, arguments, strict=True))
        frame = attrs.evolve(self.frame, values=self.frame.values.new_child(given))
        return importer.run(node, frame, self.graph.node, [info.name for info in self.graph.output])

    def declared(self, side: str, index: int) -> Type | None:
        """The stated type of an "input" or an "output". It may be missing, or stale."""
        try:
            return tensors.declared(getattr(self.graph, side)[index].type)
        except (RuleError, IndexError):
            return None


def _settings(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for n in nodes for name in n.input[_FIRST_SETTING.get(n.op_type, len(n.input)) :]}


class Importer:
    def __init__(
        self,
        model: onnx.ModelProto,
        name: str,
        external: ExternalData | None,
        weights: TrainableWeights,
    ) -> None:
        self._name, self._external, self._weights = name, external, weights
        # Some exporters keep the weights in Constant nodes.
        self._has_initializers = any(tensor.dims for tensor in model.graph.initializer)
        self._library = Library(model)
        self.frame = Frame(self, definitions.opsets_of(model.opset_import))
        size = self._library.survey(model.graph, self.frame.opsets)
        self._steps_left = size * _STEPS_PER_NODE + _SPARE_STEPS
        self._depth = 0
        self._arrays: dict[int, tuple[object, Array]] = {}

    def place(self, name: str) -> Location:
        return Location(self._name, node=text(name))

    def stored(self, graph: onnx.GraphProto) -> dict[str, Array]:
        protos: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        protos |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        return {name: self._array(proto, self.place(name)) for name, proto in protos.items()}

    def initializers(self, scope: Scope, graph: onnx.GraphProto) -> dict[str, Value]:
        settings = _settings(graph.node) if self._weights else ()
        return {
            name: self._variable(scope, id(array), name, array, name in settings)
            or scope.constant(array, self.place(name))
            for name, array in self.stored(graph).items()
        }

    def _variable(
        self, scope: Scope, key: Hashable, name: str, array: Array, is_setting: bool
    ) -> Value | None:
        if (cell := self._weights.cell_for(key, text(name), array, is_setting)) is None:
            return None
        return scope.emit("mlrt.read_variable", [], {"variable": cell}, self.place(name))[0]

    def _held(self, scope: Scope, name: str, value: Value, settings: Container[str]) -> Value:
        """The result of a Constant node, or else the variable that it starts."""
        if (array := value.constant) is None:
            return value
        is_setting = self._has_initializers or array.size == 1 or name in settings
        return self._variable(scope, (name, array.tobytes()), name, array, is_setting) or value

    def run(
        self, caller: Node, frame: Frame, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[Value]:
        """Build `nodes` in the caller's scope, and give the values of `outputs`."""
        scope, values = caller.scope, frame.values
        self._steps_left -= len(nodes)
        if self._steps_left < 0 or self._depth > MAX_NESTING + 8:
            raise caller.location.error("its loops and functions nest too deeply to import")
        self._depth += 1
        trains = bool(self._weights) and frame.standard is None
        settings = _settings(nodes) if trains else ()
        try:
            for proto in in_order(list(nodes), values.maps[0], values, frame.place):
                node = Node(scope, frame.place(proto), proto.output)
                inputs = [values[name] if name else None for name in proto.input]
                results = self._node(node, frame, proto, [x and scope.local(x) for x in inputs])
                if trains and proto.op_type == "Constant" and proto.output and results[0]:
                    results = [self._held(scope, proto.output[0], results[0], settings)]
                values.update(zip(proto.output, results, strict=False))
        finally:
            self._depth -= 1
        found = []
        for name in outputs:
            if (value := values.get(name) if name else None) is None:
                raise caller.location.error(f"nothing computes output {name!r}")
            found.append(scope.local(value))
        return found

    def _array(self, proto: Any, place: Location) -> Array:
        """Read once, however often its graph is built. Holding the proto keeps its id."""
        if id(proto) not in self._arrays:
            sparse = isinstance(proto, onnx.SparseTensorProto)
            read = tensors.read_sparse if sparse else tensors.read_tensor
            try:
                array = read(proto, self._external)
            except RuleError as error:
                raise place.error(str(error)) from None
            self._arrays[id(proto)] = proto, array
        return self._arrays[id(proto)][1]

    def _node(
        self, node: Node, frame: Frame, proto: onnx.NodeProto, inputs: Inputs
    ) -> Sequence[Value | None]:
        name = text(proto.op_type)
        try:
            try:
                results = self._defined(node, frame, proto, inputs)
            except Undecided as undecided:
                results = self._for_each_case(node, frame, proto, inputs, undecided)
            for result in filter(None, results):
                tensors.check_tensor_size(result.type)
        except RuleError as error:
            raise Mismatch(str(node.location.error(f"{name}: {error}"))) from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            # Attributes of the wrong kind show up as any of these.
            raise node.location.error(f"{name}: {error}") from error
        if any(proto.output[len(results) :]):
            raise node.location.error(
                f"{name} gives {len(results)} outputs, not {len(proto.output)}"
            )
        return results

    def _for_each_case(
        self, node: Node, frame: Frame, proto: onnx.NodeProto, inputs: Inputs, undecided: Undecided
    ) -> Sequence[Value | None]:
        x, cases = undecided.value, undecided.cases()
        if x not in inputs:
            raise RuleError(f"needs to know more of the shape of {x.type}")
        wanted = [index for index, name in enumerate(proto.output) if name]

        def case(type: Type, inner: Node) -> Sequence[Any]:
            exact = inner.checked(inner.scope.local(x), type)
            given = [exact if each is x else each and inner.scope.local(each) for each in inputs]
            results = self._node(inner, frame, proto, given)
            return [results[index] for index in wanted]

        axis = undecided.axis
        selector = node.size(node.sizes(x), 0) if axis is None else node.size(x, axis)
        node.require(
            node.emit("np.less", selector, len(cases)),
            f"{text(proto.op_type)} takes at most {len(cases) - 1} dimensions "
            "when the model does not fix how many",
        )
        results = iter(
            control_flow.choose(node, selector, [functools.partial(case, t) for t in cases])
        )
        return [next(results) if name else None for name in proto.output]

    def _defined(
        self, node: Node, frame: Frame, proto: onnx.NodeProto, inputs: Inputs
    ) -> Sequence[Value | None]:
        given = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = Attribute(attribute, frame)
            elif attribute.ref_attr_name in frame.attributes:
                given[attribute.name] = frame.attributes[attribute.ref_attr_name]
        definition = self._library.find(proto, frame.opsets)
        if definition is None:  # Only a standard body gets here: the survey saw the rest.
            raise ValueError("the operator is not supported")
        if isinstance(definition, onnx.FunctionProto):
            defaults = {a.name: Attribute(a, frame) for a in definition.attribute_proto}
            inner = Frame(self, frame.opsets, ChainMap(), defaults | given)
            prefix = f"{node.location.node}/"[-200:]
            return self._inline(node, attrs.evolve(inner, prefix=prefix), definition, inputs)
        if isinstance(definition, defs.OpSchema):
            return self._expand(node, frame, proto, definition, inputs, given)
        values = {name: self._value(each, node.location) for name, each in given.items()}
        return _translate(node, definition, list(inputs), values)

    def _expand(
        self,
        node: Node,
        frame: Frame,
        proto: onnx.NodeProto,
        schema: Any,
        inputs: Inputs,
        given: dict[str, Attribute],
    ) -> Sequence[Value | None]:
        whole = onnx.NodeProto(
            op_type=proto.op_type, domain=schema.domain, input=proto.input, output=proto.output
        )
        for name, attribute in given.items():
            whole.attribute.append(attribute.proto)
            whole.attribute[-1].name = name
        definitions.check_node(schema, whole)
        opset = frame.opsets[schema.domain]
        try:
            body = definitions.standard_body(
                schema, whole, opset, [getattr(x, "type", None) for x in inputs]
            )
        except RuleError:
            for x in inputs:
                if x is not None and isinstance(x.type, UnrankedType):
                    raise Undecided(x, None) from None
            raise
        defaults = {
            name: Attribute(attribute.default_value, frame)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        # The body may embed one of the node's graphs, which sees the names around the node.
        inner = Frame(self, frame.opsets, frame.values.new_child(), defaults | given)
        return self._inline(node, attrs.evolve(inner, standard=node.location), body, inputs)

    def _inline(
        self, node: Node, frame: Frame, body: onnx.FunctionProto, inputs: Inputs
    ) -> Sequence[Value | None]:
        if any(inputs[len(body.input) :]):
            raise ValueError(f"takes {len(body.input)} inputs, not {len(inputs)}")
        frame.values.update(zip(body.input, [*inputs, *[None] * len(body.input)], strict=False))
        frame = attrs.evolve(
            frame, opsets={**frame.opsets, **definitions.opsets_of(body.opset_import)}
        )
        wanted = [own if name else "" for own, name in zip(body.output, node.outputs, strict=False)]
        results = iter(self.run(node, frame, body.node, list(filter(None, wanted))))
        return [next(results) if name else None for name in wanted]

    def _value(self, attribute: Attribute, place: Location) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._array(value, place)
            if isinstance(value, onnx.GraphProto):
                return Subgraph(value, attribute.frame)
            return value.decode() if isinstance(value, bytes) else value

        return convert(onnx.helper.get_attribute_value(attribute.proto))


def _translate(
    node: Node, translator: Translator, inputs: list[Value | None], given: dict[str, Any]
) -> Sequence[Value]:
    while inputs and inputs[-1] is None:
        inputs.pop()
    signature = _signature_of(translator)
    for name, value in signature.bind(node, *inputs, **given).arguments.items():
        if signature.parameters[name].default is not None and (
            value is None or (isinstance(value, tuple) and None in value)
        ):
            raise ValueError(f"its input {name!r} is required")
    results = translator(node, *inputs, **given)
    return [results] if isinstance(results, Value) else results
