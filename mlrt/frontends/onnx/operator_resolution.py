"""Finds the definition of each node's operator.

In order of preference, that is a local function of the model, a registered translator, or the
operator's function body in the ONNX standard (its *standard body*).
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import defs

from mlrt.frontends.onnx import registry, type_protos
from mlrt.frontends.onnx.node import Translator
from mlrt.frontends.onnx.registry import CONTRIB_DOMAIN, NEWEST_OPSET, OLDEST_OPSET
from mlrt.frontends.onnx.topological_sort import subgraphs
from mlrt.frontends.onnx.type_protos import decode_name
from mlrt_ops.core.types import RuleError, Type

Opsets: TypeAlias = Mapping[str, int]  # The version of each domain. The standard domain is "".

# Functions that call functions can multiply a tiny file into any number of nodes.
MAX_NODES = 1_000_000
MAX_NESTING = 40  # The importer recurses, and must stay within Python's recursion limit.

# What to load instead of a model that has certain operators, by a pattern for their full names.
_ADVICE = {
    r"com\.microsoft\.(nchwc\.|Nhwc|QLinearConv$)|com\.ms\.internal\.": (
        "onnxruntime saved this model in a layout for one machine: load the original .onnx file, "
        "or one saved at the level ORT_ENABLE_EXTENDED"
    ),
    r"com\.microsoft\.(EPContext|Snpe)$": (
        "this model was compiled for one accelerator: load the .onnx file that it was made from"
    ),
    r"com\.microsoft\.(\w*BeamSearch|GreedySearch|Sampling)$": (
        "this model holds onnxruntime's generation loop: load the decoder that it was made from"
    ),
    r"com\.microsoft\.(QOrdered|Packed|Paged|Bias|(Skip)?GroupNorm|\w*Padding$|GemmFastGelu"
    r"|GatedRelativePositionBias)": (
        "this model was optimised for a GPU: load the original .onnx file, or its export for a CPU"
    ),
}


def _canonical_domain(name: str) -> str:
    return "" if name == "ai.onnx" else decode_name(name)


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each imported domain. If a domain is listed twice, the higher one counts."""
    ascending = sorted(entries, key=lambda entry: entry.version)
    return {_canonical_domain(entry.domain): entry.version for entry in ascending}


@functools.lru_cache(maxsize=1024)
def builtin_definition(name: str, domain: str, opset: int) -> Translator | defs.OpSchema | None:
    """An operator's translator; or else its schema, if that has a function body; or else None."""
    if not 0 < opset <= NEWEST_OPSET:
        return None
    if not domain and opset < OLDEST_OPSET and not _is_unchanged_since(name, opset):
        return None
    translator = registry.translator_for(f"{domain}.{name}" if domain else name, opset)
    # The schemas come last, because the first lookup loads all of them, which takes 8 MB.
    if translator is not None or not defs.has(name, opset, domain):
        return translator
    schema: Any = defs.get_schema(name, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _is_unchanged_since(name: str, opset: int) -> bool:
    """Whether a standard operator means the same at an old `opset` as at `OLDEST_OPSET`."""
    return defs.has(name, opset) and defs.get_schema(name, OLDEST_OPSET).since_version <= opset


def check_against_schema(schema: Any, node: onnx.NodeProto) -> None:
    """Refuse unknown or missing attributes and missing inputs, which a body would ignore."""
    attribute_names = {attribute.name for attribute in node.attribute}
    if unknown := attribute_names - schema.attributes.keys():
        raise ValueError(f"unknown attribute {min(unknown)!r}")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attribute_names:
            raise ValueError(f"attribute {name!r} is missing")
    for index, formal in enumerate(schema.inputs):
        if formal.option.name == "Single" and not any(node.input[index : index + 1]):
            raise ValueError(f"its input {formal.name!r} is required")


def standard_body(
    schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Type | None]
) -> onnx.FunctionProto:
    """The standard's function body for `node` at `opset`.

    Some bodies are generated from the node's attributes and its input types.
    """
    fixed_versions = schema.function_opset_versions
    versions = [*fixed_versions, *schema.context_dependent_function_opset_versions]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in fixed_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        type_data = [type_protos.to_proto(type).SerializeToString() for type in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), type_data
            )
        except Exception as error:  # ONNX's C++ raises several kinds.
            raise RuleError(str(error)) from None
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise RuleError("the standard does not define it for these attributes and inputs")
    return body


class OperatorResolver:
    """Resolves the operators of one model, which may define functions of its own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {
            (_canonical_domain(f.domain), f.name, f.overload): f for f in model.functions
        }
        self._function_sizes: dict[int, int | None] = {}  # By id. None while being counted.
        self._unsupported: Counter[str] = Counter()

    def resolve(
        self, node: onnx.NodeProto, opsets: Opsets
    ) -> onnx.FunctionProto | Translator | defs.OpSchema | None:
        """Return the node's local function, translator or schema, or None if it is unsupported."""
        domain = _canonical_domain(node.domain)
        local_function = self._functions.get((domain, node.op_type, node.overload))
        # onnxruntime needs no import of its own domain, so its tools do not always write one.
        opset = opsets.get(domain, int(domain == CONTRIB_DOMAIN))
        return local_function or builtin_definition(decode_name(node.op_type), domain, opset)

    def check_and_count(self, graph: onnx.GraphProto, opsets: Opsets) -> int:
        """Check that a graph can be imported, and count its nodes with local functions inlined.

        Raises `RuleError` for a graph that is too large, too deep or recursive, or that has
        unsupported operators. The message lists all of those at once.
        """
        count = self._count_nodes(graph.node, opsets, 0)
        if self._unsupported:
            raise RuleError(self._unsupported_message(opsets.get("", NEWEST_OPSET)))
        if count > MAX_NODES:
            raise RuleError(f"with its functions inlined it has over {MAX_NODES:,} nodes")
        return count

    def _unsupported_message(self, opset: int) -> str:
        entries = [
            f"{name} ({count} {'node' if count == 1 else 'nodes'})"
            for name, count in sorted(self._unsupported.items())
        ]
        message = f"unsupported operators at opset {opset}: {', '.join(entries)}"
        if opset < OLDEST_OPSET:
            message += f"; mlrt reads opsets {OLDEST_OPSET} to {NEWEST_OPSET}"
        for pattern, advice in _ADVICE.items():
            if any(re.match(pattern, name) for name in self._unsupported):
                return f"{message}; {advice}"
        return message

    def _count_nodes(self, nodes: Sequence[onnx.NodeProto], opsets: Opsets, depth: int) -> int:
        """Count nodes through functions and subgraphs, and record the unsupported operators."""
        if depth > MAX_NESTING:
            raise RuleError(f"its graphs and functions nest more than {MAX_NESTING} deep")
        count = len(nodes)
        for node in nodes:
            definition = self.resolve(node, opsets)
            if definition is None:
                name = f"{_canonical_domain(node.domain)}.{decode_name(node.op_type)}"
                self._unsupported[name.lstrip(".")] += 1
            elif isinstance(definition, onnx.FunctionProto):
                count += self._function_size(definition, opsets, depth + 1)
            count += sum(
                self._count_nodes(graph.node, opsets, depth + 1) for graph in subgraphs(node)
            )
        return count

    def _function_size(self, function: onnx.FunctionProto, opsets: Opsets, depth: int) -> int:
        """The number of nodes in a local function, counted only once. Refuses recursion."""
        key = id(function)
        if key not in self._function_sizes:
            self._function_sizes[key] = None
            body_opsets = {**opsets, **opsets_of(function.opset_import)}
            self._function_sizes[key] = self._count_nodes(function.node, body_opsets, depth)
        if (size := self._function_sizes[key]) is None:
            raise RuleError(
                f"function {decode_name(function.name)!r} calls itself, which is a cycle"
            )
        return size
