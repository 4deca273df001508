"""Walks ONNX graphs and function bodies, and emits the IR for each node.

A node is handed to its translator, or replaced by a function body: one of the model's local
functions, or the standard's definition of the operator. Function bodies are always inlined.
"""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import onnx
from onnx import defs

from mlrt.frontends.limits import check_tensor_size
from mlrt.frontends.onnx import operator_resolution, tensor_protos, type_protos
from mlrt.frontends.onnx.branch_builder import emit_branches
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt.frontends.onnx.map_ports import ML_DOMAIN, find_maps
from mlrt.frontends.onnx.node import Node, Translator, as_sequence
from mlrt.frontends.onnx.operator_resolution import MAX_NESTING, OperatorResolver, Opsets
from mlrt.frontends.onnx.scope import OperandMismatch, Scope
from mlrt.frontends.onnx.static_info import NeedsStaticShape
from mlrt.frontends.onnx.topological_sort import sort_nodes
from mlrt.frontends.onnx.type_protos import decode_name
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dtypes import F32, I64, STRING, Array
from mlrt_ops.core.types import RuleError, Type, UnrankedType
from mlrt_ops.host import spill

_signature_of = functools.cache(inspect.signature)
# The budget of node visits, which bounds the time of an import. A node can cost many visits,
# because standard bodies expand it, and because the bodies of nested loops are built repeatedly.
_VISITS_PER_NODE = 300
_SPARE_VISITS = 20_000  # Added once, so that a small model has room too.
_MAX_DEPTH = MAX_NESTING + 8  # Standard bodies add levels to the model's own nesting.
_MAX_CALL_PATH = 200  # Characters of the path of function calls that a location keeps.
# From this input on, an operator's floats are sizes, bounds or statistics, and not weights.
_FIRST_HYPERPARAMETER = {
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pow", "Pad", "OneHot", "Dropout"], 1),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "NonMaxSuppression"], 1),
    "BatchNormalization": 3,
}

Values: TypeAlias = Sequence[Value | None]  # A node's inputs or outputs. An omitted one is None.


@attrs.frozen
class BoundAttribute:
    """An attribute, and the environment in which it was written, whose names a graph can use."""

    proto: onnx.AttributeProto
    env: Environment


@attrs.frozen
class Environment:
    """The values, attributes and opsets that the nodes of one graph or function can refer to."""

    importer: Importer
    opsets: Opsets
    # By name. The first map is this graph's, and the rest belong to the graphs around it.
    values: ChainMap[str, Value | None] = attrs.Factory(ChainMap)
    # The attributes of the enclosing function, which a node can refer to by `ref_attr_name`.
    attributes: dict[str, BoundAttribute] = attrs.Factory(dict)
    call_path: str = ""  # The names of the nodes that called this function, each followed by "/".
    # Inside a standard body: the location of the node that it replaces, which all its ops take.
    expansion_location: Location | None = None

    def nest(self, values: dict[str, Value | None]) -> Environment:
        """The environment of a graph inside this one, which starts with these values."""
        return attrs.evolve(self, values=self.values.new_child(values))

    def locate(self, node: onnx.NodeProto) -> Location:
        """The location of a node. One without a name is called "OpType -> first_output"."""
        first_output = next(iter(node.output), "")
        name = node.name or f"{decode_name(node.op_type)} -> {decode_name(first_output)}"
        return self.expansion_location or self.importer.locate(self.call_path + decode_name(name))


@attrs.frozen
class Subgraph:
    """A graph attribute as a translator receives it: calling it emits the graph's nodes."""

    graph: onnx.GraphProto
    env: Environment

    def __call__(self, node: Node, *arguments: Value) -> list[Value]:
        """Emit the graph on `arguments` into the scope of `node`, and return its outputs."""
        importer = self.env.importer
        values: dict[str, Value | None] = {**importer.emit_initializers(node.scope, self.graph)}
        names = [info.name for info in self.graph.input]
        if len(names) != len(arguments):  # Initializers may be listed among the inputs.
            names = [name for name in names if name not in values]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, but gets {len(arguments)}")
        values.update(zip(names, arguments, strict=True))
        outputs = [info.name for info in self.graph.output]
        return importer.emit_nodes(node, self.env.nest(values), self.graph.node, outputs)

    def declared_type(self, side: str, index: int) -> Type | None:
        """The type that the graph states for an "input" or an "output", if any. It may be stale."""
        try:
            return type_protos.from_proto(getattr(self.graph, side)[index].type)
        except (RuleError, IndexError):
            return None


class Importer:
    """The state of one model's import. Creating it checks that all the operators are supported."""

    def __init__(
        self,
        model: onnx.ModelProto,
        file_name: str,
        external: ExternalData | None,
        trainable: TrainableWeights,
    ) -> None:
        self._file_name, self._external, self._trainable = file_name, external, trainable
        # Some exporters keep the weights in Constant nodes instead.
        self._weights_are_initializers = any(tensor.dims for tensor in model.graph.initializer)
        self._resolver = OperatorResolver(model)
        self.root_env = Environment(self, operator_resolution.opsets_of(model.opset_import))
        node_count = self._resolver.check_and_count(model.graph, self.root_env.opsets)
        self._visits_left = node_count * _VISITS_PER_NODE + _SPARE_VISITS
        self.maps = find_maps(model)
        self._depth = 0
        # By the proto's id. Each entry holds its proto, so that the id is not reused.
        self._arrays: dict[int, tuple[object, Array]] = {}

    def locate(self, name: str) -> Location:
        return Location(self._file_name, node=decode_name(name))

    def input_type(self, info: onnx.ValueInfoProto) -> Type:
        """The type of one of the model's inputs. That of a map is a matrix."""
        return self.maps.input_types.get(decode_name(info.name)) or type_protos.from_proto(
            info.type
        )

    def read_initializers(self, graph: onnx.GraphProto) -> dict[str, Array]:
        """Return the graph's dense and sparse initializers as arrays, by name."""
        protos: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        protos |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        return {name: self._read_array(proto, self.locate(name)) for name, proto in protos.items()}

    def emit_initializers(self, scope: Scope, graph: onnx.GraphProto) -> dict[str, Value]:
        """Emit each initializer as a constant, or if it is trainable, as a read of a variable."""
        hyperparameters = _hyperparameter_names(graph.node) if self._trainable else ()
        return {
            name: self._read_if_trainable(scope, id(array), name, array, name in hyperparameters)
            or scope.constant(array, self.locate(name))
            for name, array in self.read_initializers(graph).items()
        }

    def emit_nodes(
        self,
        caller: Node,
        env: Environment,
        nodes: Sequence[onnx.NodeProto],
        output_names: Sequence[str],
    ) -> list[Value]:
        """Emit a graph's nodes into the caller's scope, and return the values of its outputs."""
        self._visits_left -= len(nodes)
        if self._visits_left < 0 or self._depth > _MAX_DEPTH:
            raise caller.location.error("its loops and functions nest too deeply to import")
        self._depth += 1
        try:
            self._emit_in_order(caller.scope, env, nodes)
        finally:
            self._depth -= 1
        outputs = []
        for name in output_names:
            if (value := env.values.get(name) if name else None) is None:
                raise caller.location.error(f"nothing computes output {name!r}")
            outputs.append(caller.scope.capture(value))
        return outputs

    def _emit_in_order(
        self, scope: Scope, env: Environment, nodes: Sequence[onnx.NodeProto]
    ) -> None:
        """Emit the nodes in topological order, and add their outputs to `env.values`."""
        values = env.values
        may_train = bool(self._trainable) and env.expansion_location is None
        hyperparameters = _hyperparameter_names(nodes) if may_train else ()
        for proto in sort_nodes(list(nodes), values.maps[0], values, env.locate):
            node = Node(scope, env.locate(proto), proto.output)
            inputs = [values[name] if name else None for name in proto.input]
            results = self._emit_node(node, env, proto, [x and scope.capture(x) for x in inputs])
            if may_train and proto.op_type == "Constant" and proto.output and results[0]:
                name = proto.output[0]
                results = [self._constant_or_variable(scope, name, results[0], hyperparameters)]
            values.update(zip(proto.output, results, strict=False))

    def _read_if_trainable(
        self, scope: Scope, key: Hashable, name: str, array: Array, is_hyperparameter: bool
    ) -> Value | None:
        """Emit a read of the variable that replaces a constant. None if it is not trainable."""
        cell = self._trainable.cell_for(key, decode_name(name), array, is_hyperparameter)
        if cell is None:
            return None
        return scope.emit("mlrt.read_variable", [], {"variable": cell}, self.locate(name))[0]

    def _constant_or_variable(
        self, scope: Scope, name: str, value: Value, hyperparameters: Container[str]
    ) -> Value:
        """`value`, the result of a Constant node; or if it is trainable, a read of a variable."""
        if (array := value.constant) is None:
            return value
        is_hyperparameter = (
            self._weights_are_initializers or array.size == 1 or name in hyperparameters
        )
        key = name, array.tobytes()
        return self._read_if_trainable(scope, key, name, array, is_hyperparameter) or value

    def _read_array(self, proto: Any, location: Location) -> Array:
        """Read a dense or sparse tensor: only once, however often its graph is built."""
        if id(proto) not in self._arrays:
            is_sparse = isinstance(proto, onnx.SparseTensorProto)
            read = tensor_protos.read_sparse if is_sparse else tensor_protos.read_dense
            try:
                array = spill.array(read(proto, self._external))
            except RuleError as error:
                raise location.error(str(error)) from None
            self._arrays[id(proto)] = proto, array
        return self._arrays[id(proto)][1]

    def _emit_node(
        self, node: Node, env: Environment, proto: onnx.NodeProto, inputs: Values
    ) -> Values:
        """Emit one node, and turn any failure into a `ProgramError` at its location."""
        name = decode_name(proto.op_type)
        try:
            try:
                results = self._emit_definition(node, env, proto, inputs)
            except NeedsStaticShape as request:
                results = self._emit_specialisations(node, env, proto, inputs, request)
            for result in filter(None, results):
                check_tensor_size(result.type)
        except RuleError as error:
            raise OperandMismatch(str(node.location.error(f"{name}: {error}"))) from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            # Attributes of the wrong kind show up as any of these.
            raise node.location.error(f"{name}: {error}") from error
        if any(proto.output[len(results) :]):
            raise node.location.error(
                f"{name} gives {len(results)} outputs, not {len(proto.output)}"
            )
        return results

    def _emit_specialisations(
        self,
        node: Node,
        env: Environment,
        proto: onnx.NodeProto,
        inputs: Values,
        request: NeedsStaticShape,
    ) -> Values:
        """Emit the node once for each rank or size that an input may have, and a branch on it."""
        dynamic_input, candidates = request.value, request.candidate_types()
        if dynamic_input not in inputs:
            raise RuleError(f"needs to know more of the shape of {dynamic_input.type}")
        output_indices = [index for index, name in enumerate(proto.output) if name]

        def emit_case(type: Type, inner: Node) -> Sequence[Any]:
            capture = inner.scope.capture
            static_input = inner.with_type(capture(dynamic_input), type)
            case_inputs = [static_input if x is dynamic_input else x and capture(x) for x in inputs]
            results = self._emit_node(inner, env, proto, case_inputs)
            return [results[index] for index in output_indices]

        if request.axis is None:
            selector = node.rank_of(dynamic_input)
        else:
            selector = node.dim(dynamic_input, request.axis)
        node.require(
            node.emit("np.less", selector, len(candidates)),
            f"{decode_name(proto.op_type)} takes at most {len(candidates) - 1} dimensions "
            "when the model does not fix how many",
        )
        builders = [functools.partial(emit_case, type) for type in candidates]
        results = iter(emit_branches(node, selector, builders))
        return [next(results) if name else None for name in proto.output]

    def _emit_definition(
        self, node: Node, env: Environment, proto: onnx.NodeProto, inputs: Values
    ) -> Values:
        """Emit whatever defines the node: a local function, a standard body or a translator."""
        attributes = _bind_attributes(proto, env)
        definition = self._resolver.resolve(proto, env.opsets)
        if definition is None:  # Only in a standard body: the model's own nodes have been checked.
            raise ValueError("the operator is not supported")
        if isinstance(definition, onnx.FunctionProto):
            defaults = {a.name: BoundAttribute(a, env) for a in definition.attribute_proto}
            call_path = f"{node.location.node}/"[-_MAX_CALL_PATH:]
            body_env = Environment(self, env.opsets, ChainMap(), defaults | attributes, call_path)
            return self._inline(node, body_env, definition, inputs)
        if isinstance(definition, defs.OpSchema):
            return self._inline_standard_body(node, env, proto, definition, inputs, attributes)
        keywords = {
            name: self._attribute_value(attribute, node.location, proto.domain == ML_DOMAIN)
            for name, attribute in attributes.items()
        }
        return _call_translator(node, definition, list(inputs), keywords)

    def _inline_standard_body(
        self,
        node: Node,
        env: Environment,
        proto: onnx.NodeProto,
        schema: Any,
        inputs: Values,
        attributes: dict[str, BoundAttribute],
    ) -> Values:
        """Expand an operator that has no translator into the standard's function body."""
        # ONNX builds some bodies from the node, so it gets a copy without attribute references.
        resolved_node = onnx.NodeProto(
            op_type=proto.op_type, domain=schema.domain, input=proto.input, output=proto.output
        )
        for name, attribute in attributes.items():
            resolved_node.attribute.append(attribute.proto)
            resolved_node.attribute[-1].name = name
        operator_resolution.check_against_schema(schema, resolved_node)
        opset = env.opsets[schema.domain]
        input_types = [None if x is None else x.type for x in inputs]
        try:
            body = operator_resolution.standard_body(schema, resolved_node, opset, input_types)
        except RuleError:
            for x in inputs:  # The body may depend on a rank.
                if x is not None and isinstance(x.type, UnrankedType):
                    raise NeedsStaticShape(x, axis=None) from None
            raise
        defaults = {
            name: BoundAttribute(attribute.default_value, env)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        # The body may embed one of the node's graphs, which uses the names around the node.
        values = env.values.new_child()
        body_env = Environment(
            self, env.opsets, values, defaults | attributes, expansion_location=node.location
        )
        return self._inline(node, body_env, body, inputs)

    def _inline(
        self, node: Node, env: Environment, body: onnx.FunctionProto, inputs: Values
    ) -> Values:
        """Emit a function's body in place of `node`. `env` is a new environment for the body."""
        if any(inputs[len(body.input) :]):
            raise ValueError(f"takes {len(body.input)} inputs, not {len(inputs)}")
        omitted_inputs = [None] * len(body.input)
        env.values.update(zip(body.input, [*inputs, *omitted_inputs], strict=False))
        env = attrs.evolve(
            env, opsets={**env.opsets, **operator_resolution.opsets_of(body.opset_import)}
        )
        # The body's name for each of the node's outputs, or "" where the node omits the output.
        output_names = [
            formal if actual else ""
            for formal, actual in zip(body.output, node.outputs, strict=False)
        ]
        results = iter(self.emit_nodes(node, env, body.node, list(filter(None, output_names))))
        return [next(results) if name else None for name in output_names]

    def _attribute_value(
        self, attribute: BoundAttribute, location: Location, lists_as_arrays: bool
    ) -> Any:
        """Convert an attribute for a translator: protos become arrays, `Subgraph`s and `str`s.

        `lists_as_arrays` is for the operators whose lists hold a whole model's weights.
        """
        if (array := _list_as_array(attribute.proto)) is not None:
            return array if lists_as_arrays else array.tolist()

        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._read_array(value, location)
            if isinstance(value, onnx.GraphProto):
                return Subgraph(value, attribute.env)
            return value.decode() if isinstance(value, bytes) else value

        return convert(onnx.helper.get_attribute_value(attribute.proto))


def _list_as_array(proto: onnx.AttributeProto) -> Array | None:
    """The value of an attribute that lists numbers or strings. None for any other attribute."""
    match proto.type:
        case proto.INTS:
            return np.array(proto.ints, I64)
        case proto.FLOATS:
            return np.array(proto.floats, F32)
        case proto.STRINGS:
            return np.fromiter(map(bytes.decode, proto.strings[:]), STRING, len(proto.strings))
    return None


def _hyperparameter_names(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The values that these nodes use as sizes, bounds or statistics."""
    names: set[str] = set()
    for node in nodes:
        if node.op_type in _FIRST_HYPERPARAMETER:
            names.update(node.input[_FIRST_HYPERPARAMETER[node.op_type] :])
    return names


def _bind_attributes(proto: onnx.NodeProto, env: Environment) -> dict[str, BoundAttribute]:
    """A node's attributes. One that refers to an unset attribute of its function is left out."""
    attributes = {}
    for attribute in proto.attribute:
        if not attribute.ref_attr_name:
            attributes[attribute.name] = BoundAttribute(attribute, env)
        elif attribute.ref_attr_name in env.attributes:
            attributes[attribute.name] = env.attributes[attribute.ref_attr_name]
    return attributes


def _call_translator(
    node: Node, translator: Translator, inputs: list[Value | None], attributes: dict[str, Any]
) -> Sequence[Value]:
    """Call a translator, after checking the node against the translator's signature.

    An input may be omitted only if its parameter defaults to None.
    """
    while inputs and inputs[-1] is None:
        inputs.pop()
    signature = _signature_of(translator)
    for name, value in signature.bind(node, *inputs, **attributes).arguments.items():
        is_omitted = value is None or (isinstance(value, tuple) and None in value)
        if is_omitted and signature.parameters[name].default is not None:
            raise ValueError(f"its input {name!r} is required")
    return as_sequence(translator(node, *inputs, **attributes))
