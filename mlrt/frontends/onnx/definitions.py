"""Finds what defines each node: a function of the model's, a translator, or a standard body."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import defs

from mlrt.frontends.onnx import registry, tensors
from mlrt.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, Translator
from mlrt.frontends.onnx.tensors import text
from mlrt.frontends.onnx.topological_sort import subgraphs
from mlrt_ops.core.types import RuleError, Type

Opsets: TypeAlias = Mapping[str, int]  # By domain. The standard one is "".

MAX_NODES = 1_000_000
MAX_NESTING = 40


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    ascending = sorted(entries, key=lambda entry: entry.version)
    return {_domain(entry.domain): entry.version for entry in ascending}


@functools.lru_cache(maxsize=1024)
def standard(name: str, domain: str, opset: int) -> Translator | defs.OpSchema | None:
    """An operator's translator, or else its schema if that has a function body."""
    if not 0 < opset <= NEWEST_OPSET:
        return None
    # An old opset is fine if the operator has not changed since.
    if (
        not domain
        and opset < OLDEST_OPSET
        and (not defs.has(name, opset) or defs.get_schema(name, OLDEST_OPSET).since_version > opset)
    ):
        return None
    translator = registry.translator_for(f"{domain}.{name}" if domain else name, opset)
    # The schemas come last, since the first look at them loads them all: 8 MB.
    if translator is not None or not defs.has(name, opset, domain):
        return translator
    schema: Any = defs.get_schema(name, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def check_node(schema: Any, node: onnx.NodeProto) -> None:
    """A body ignores what it does not know, so that is refused beforehand."""
    given = {attribute.name for attribute in node.attribute}
    if unknown := given - schema.attributes.keys():
        raise ValueError(f"unknown attribute {min(unknown)!r}")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in given:
            raise ValueError(f"attribute {name!r} is missing")
    for index, formal in enumerate(schema.inputs):
        if formal.option.name == "Single" and not any(node.input[index : index + 1]):
            raise ValueError(f"its input {formal.name!r} is required")


def standard_body(
    schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Type | None]
) -> onnx.FunctionProto:
    """The body that suits the opset. Some depend on the node's attributes and input types."""
    fixed = schema.function_opset_versions
    versions = [*fixed, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in fixed:
        data = schema.get_function_with_opset_version(version)
    else:
        described = [tensors.describe(type).SerializeToString() for type in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), described
            )
        except Exception as error:  # The C++ behind it raises several kinds.
            raise RuleError(str(error)) from None
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise RuleError("the standard does not define it for these attributes and inputs")
    return body


class Library:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[int, int | None] = {}  # None while a function is being counted.
        self._missing: Counter[str] = Counter()

    def find(
        self, node: onnx.NodeProto, opsets: Opsets
    ) -> onnx.FunctionProto | Translator | defs.OpSchema | None:
        domain = _domain(node.domain)
        own = self._functions.get((domain, node.op_type, node.overload))
        return own or standard(text(node.op_type), domain, opsets.get(domain, 0))

    def survey(self, graph: onnx.GraphProto, opsets: Opsets) -> int:
        """The number of nodes with functions inlined. Names every missing operator at once."""
        count = self._count(graph.node, opsets, 0)
        if self._missing:
            missing = sorted(self._missing.items())
            listed = ", ".join(f"{name} ({n} node{'s' * (n > 1)})" for name, n in missing)
            opset = opsets.get("", NEWEST_OPSET)
            old = f"; mlrt reads opsets {OLDEST_OPSET} to {NEWEST_OPSET}" * (opset < OLDEST_OPSET)
            raise RuleError(f"unsupported operators at opset {opset}: {listed}{old}")
        if count > MAX_NODES:
            raise RuleError(f"with its functions inlined it has over {MAX_NODES:,} nodes")
        return count

    def _count(self, nodes: Sequence[onnx.NodeProto], opsets: Opsets, depth: int) -> int:
        if depth > MAX_NESTING:
            raise RuleError(f"its graphs and functions nest more than {MAX_NESTING} deep")
        count = len(nodes)
        for node in nodes:
            found = self.find(node, opsets)
            if found is None:
                self._missing[f"{_domain(node.domain)}.{text(node.op_type)}".lstrip(".")] += 1
            elif isinstance(found, onnx.FunctionProto):
                count += self._function_size(found, opsets, depth + 1)
            count += sum(self._count(graph.node, opsets, depth + 1) for graph in subgraphs(node))
        return count

    def _function_size(self, function: onnx.FunctionProto, opsets: Opsets, depth: int) -> int:
        key = id(function)
        if key not in self._sizes:
            self._sizes[key] = None
            inner = {**opsets, **opsets_of(function.opset_import)}
            self._sizes[key] = self._count(function.node, inner, depth)
        if (size := self._sizes[key]) is None:
            raise RuleError(f"function {text(function.name)!r} calls itself, which is a cycle")
        return size
