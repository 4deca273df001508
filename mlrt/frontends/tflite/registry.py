"""The table of TFLite's operators, and what their translators work with.

A translator takes a `Node`, then the operator's inputs by position (None for an omitted one), then
by name whichever of its options it needs. An operator that has a quantized input goes first to its
`quantized` translator, if it has one, which takes `Operand`s and may decline by giving None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import attrs

from mlrt.frontends.tflite import emitter, tensors
from mlrt.frontends.tflite.emitter import Emitter
from mlrt.frontends.tflite.records import Operator, Scheme, Tensor
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import DType

if TYPE_CHECKING:
    from mlrt.frontends.tflite.subgraphs import Frame

Translator: TypeAlias = Callable[..., Any]
Given = TypeVar("Given", bound=Translator)

# What a translator's inputs are where the model's are quantized: dequantized "reals", the
# "integers" as they are, `Operand`s, or integers as they are and also `Resource`s.
Takes: TypeAlias = Literal["reals", "integers", "operands", "resources"]

OPERATORS: dict[str, tuple[Translator, Takes]] = {}
QUANTIZED: dict[str, Translator] = {}


def operator(*names: str, takes: Takes = "reals") -> Callable[[Given], Given]:
    def register(translator: Given) -> Given:
        OPERATORS.update(dict.fromkeys(names, (translator, takes)))
        return translator

    return register


def quantized(*names: str) -> Callable[[Given], Given]:
    def register(translator: Given) -> Given:
        QUANTIZED.update(dict.fromkeys(names, translator))
        return translator

    return register


@attrs.frozen
class Resource:
    """A variable or a table. Which one an operator uses is settled at import."""

    kind: str
    name: str


@attrs.frozen
class Operand:
    value: Value
    scheme: Scheme

    @property
    def dtype(self) -> DType:
        return emitter.dtype(self.value)

    @property
    def scale(self) -> float:
        return float(self.scheme.scale)


@attrs.frozen
class Node(Emitter):
    operator: Operator
    frame: Frame

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def outputs(self) -> Sequence[Tensor]:
        return [self.frame.subgraph.tensors[index] for index in self.operator.outputs]

    @property
    def dtype(self) -> DType:
        """That of the first output, as are `scheme` and `scale`."""
        return tensors.dtype_of(self.outputs[0])

    @property
    def scheme(self) -> Scheme:
        return self.outputs[0].scheme

    @property
    def scale(self) -> float:
        return float(self.scheme.scale)
