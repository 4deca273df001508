"""One step of a recurrent layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Protocol

import attrs
import numpy as np

from mlrt.frontends.tflite import gates, integers, weights
from mlrt.frontends.tflite.emitter import I32, rank, shape
from mlrt.frontends.tflite.integers import I8, I16
from mlrt.frontends.tflite.records import Scheme
from mlrt.frontends.tflite.registry import Node, Operand
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

_TANH = 4  # As a fused activation.
_GATE_BITS = 12  # In an integer LSTM, those after the point before an activation.
_GATE_STEP = 2.0**-_GATE_BITS
_UNIT = 1 << 15  # What stands for 1 after it.


class Cell(Protocol):
    @property
    def widths(self) -> Sequence[int]:
        """Those of its states, of which the first is also its output."""

    def drive(self, *inputs: Operand) -> Value:
        """The part of a step that needs no state. It takes any number of steps at once."""

    def step(self, drive: Value, states: Sequence[Value]) -> list[Value]: ...


def activation(node: Node, x: Value, code: int) -> Value:
    return node.emit("np.tanh", x) if code == _TANH else integers.activate(node, x, code)


def linear(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    return weights.sums(node, weights.dense(node), x, w, bias)


def _size(x: Operand, axis: int) -> int:
    if rank(x.value) != 2 or not isinstance(size := shape(x.value)[axis], int):
        raise RuleError(f"its weights must be matrices of fixed size, got {x.value.type}")
    return size


def _driven(
    node: Node, inputs: Sequence[Operand], each: Sequence[Operand], bias: Operand | None
) -> Value:
    parts = (
        linear(node, x, w, None if at else bias)
        for at, (x, w) in enumerate(zip(inputs, each, strict=True))
    )
    return functools.reduce(functools.partial(node.emit, "np.add"), parts)


@attrs.frozen
class Rnn:
    node: Node
    inputs: Sequence[Operand]
    recurrent: Operand
    bias: Operand

    @property
    def widths(self) -> Sequence[int]:
        return [_size(self.recurrent, 1)]

    def drive(self, *inputs: Operand) -> Value:
        return _driven(self.node, inputs, self.inputs, self.bias)

    def step(self, drive: Value, states: Sequence[Value]) -> list[Value]:
        node = self.node
        total = node.emit(
            "np.add", drive, linear(node, Operand(states[0], Scheme()), self.recurrent)
        )
        return [activation(node, total, node.operator.options.get("fused_activation_function", 0))]


def _joined(node: Node, parts: Sequence[Operand | None]) -> Operand:
    """The rows of all the gates together, each with its gate's scale."""
    if None in parts[1:]:
        raise RuleError("only the input gate's weights may be left out")
    present = [integers.signed_weights(node, gate) for gate in parts if gate]
    value = node.emit("np.concatenate", *(gate.value for gate in present))
    if not present[0].scheme or rank(value) == 1:
        return Operand(value, Scheme())
    scales = [np.broadcast_to(gate.scheme.scales, _size(gate, 0)) for gate in present]
    zero_points = np.concatenate([gate.scheme.zero_points for gate in present])
    return Operand(value, Scheme(np.concatenate(scales), zero_points))


class Lstm:
    """Gates are in the order input, forget, cell, output. With no input gate, it is 1 - forget."""

    def __init__(
        self,
        node: Node,
        given: Sequence[Operand | None],
        second: Sequence[Operand | None] = (),
        norms: Sequence[Operand | None] = (None,) * 4,
    ) -> None:
        self.node, self.norms, self.biases = node, norms, given[11:15]
        self.inputs = [_joined(node, parts) for parts in (given[:4], second) if any(parts)]
        self.recurrent = _joined(node, given[4:8])
        self.peepholes = [given[8], given[9], None, given[10]]
        self.projection, self.projection_bias = given[15:17]
        self.coupled = given[0] is None
        # With layer normalisation, the bias comes after that.
        self.bias = None if any(norms) else _joined(node, self.biases)
        self.cells = _size(self.recurrent, 0) // (4 - self.coupled)
        self.widths = [_size(self.recurrent, 1), self.cells]

    def option(self, name: str) -> float:
        return self.node.operator.options.get(name, 0)  # type: ignore[no-any-return]

    def gate(self, all_gates: Value, index: int) -> Value:
        start = (index - self.coupled) * self.cells
        return self.node.along(all_gates, -1, slice(start, start + self.cells))

    def drive(self, *inputs: Operand) -> Value:
        return _driven(self.node, inputs, self.inputs, self.bias)

    def step(self, drive: Value, states: Sequence[Value]) -> list[Value]:
        node, (output, cell) = self.node, states
        total = node.emit("np.add", drive, linear(node, Operand(output, Scheme()), self.recurrent))
        code = int(self.option("fused_activation_function"))

        def real(x: Operand) -> Value:
            return integers.real(node, integers.signed_weights(node, x))

        together = node.emit("nn.sigmoid", total)  # For a small layer, one call beats three.

        def opened(index: int) -> Value:
            if index != 2 and not (self.peepholes[index] or self.norms[index]):
                return self.gate(together, index)
            x = self.gate(total, index)
            if peephole := self.peepholes[index]:
                x = node.emit("np.add", x, node.emit("np.multiply", cell, real(peephole)))
            if (norm := self.norms[index]) and (bias := self.biases[index]):
                x = node.emit("nn.layer_norm", x, real(norm), bias.value, epsilon=1e-8)
            return activation(node, x, code) if index == 2 else node.emit("nn.sigmoid", x)

        forget = opened(1)
        admit = node.emit("np.subtract", 1, forget) if self.coupled else opened(0)
        parts = node.emit("np.multiply", forget, cell), node.emit("np.multiply", admit, opened(2))
        cell = self._clipped(node.emit("np.add", *parts), self.option("cell_clip"))
        output = node.emit("np.multiply", opened(3), activation(node, cell, code))
        if self.projection:
            output = linear(node, Operand(output, Scheme()), self.projection, self.projection_bias)
            output = self._clipped(output, self.option("proj_clip"))
        return [output, cell]

    def _clipped(self, x: Value, limit: float) -> Value:
        return self.node.emit("np.clip", x, -limit, limit) if limit > 0 else x


class IntegerLstm:
    """Inputs, outputs and weights of 8 bits, with gates and a cell of 16.

    Unlike other operators, LiteRT's LSTM works out the ratios of its scales in float32.
    """

    def __init__(self, lstm: Lstm, output: Scheme, cell: Scheme) -> None:
        self._lstm, self._node, self._output = lstm, lstm.node, output
        self.widths = lstm.widths
        tensors, inner = lstm.node.frame.subgraph.tensors, lstm.node.operator.intermediates
        if len(inner) != 5 or any(lstm.norms) or lstm.node.dtype != I8:
            raise RuleError("of integer LSTMs, only int8 with no layer normalisation is supported")
        self._hidden = tensors[inner[4]].scheme
        self._cell_bits = -round(math.log2(cell.scale))
        if not 9 <= self._cell_bits <= 15:
            raise RuleError(f"its cell's scale must be from 2**-15 to 2**-9, got {cell.scale}")

    def _gates(self, x: Operand, w: Operand, bias: Operand | None) -> Value:
        ratios = w.scheme.scales * x.scheme.scale / np.float32(_GATE_STEP)
        return integers.scaled(self._node, linear(self._node, x, w, bias), ratios)

    def _short(self, *terms: Value) -> Value:
        total = functools.reduce(functools.partial(self._node.emit, "np.add"), terms)
        return self._node.emit("np.clip", total, -_UNIT, _UNIT - 1)

    def _squashed(self, table: Array, x: Value) -> Value:
        return self._node.cast(self._node.emit("np.take", np.roll(table, _UNIT), x), I32)

    def _product(self, a: Value, b: Value, ratio: float) -> Value:
        return integers.scaled(self._node, self._node.emit("np.multiply", a, b), ratio)

    def _shifted_product(self, a: Value, b: Value, bits: int) -> Value:
        """Rounded only once: a multiplier of almost 1 leaves the first rounding nothing to do."""
        product = self._node.emit("np.multiply", a, b)
        return self._node.emit("nn.multiply_fixed", product, 2**31 - 1, 31 + bits, rounding="twice")

    def drive(self, *inputs: Operand) -> Value:
        return self._short(self._gates(inputs[0], self._lstm.inputs[0], self._lstm.bias))

    def step(self, drive: Value, states: Sequence[Value]) -> list[Value]:
        node, lstm, step = self._node, self._lstm, 2.0**-self._cell_bits
        cell = node.cast(states[1], I32)
        total = self._short(
            drive, self._gates(Operand(states[0], self._output), lstm.recurrent, None)
        )

        def opened(index: int) -> Value:
            x = lstm.gate(total, index)
            if peephole := lstm.peepholes[index]:
                ratio = step * peephole.scale / _GATE_STEP
                x = self._short(x, self._product(cell, node.cast(peephole.value, I32), ratio))
            return self._squashed((gates.tanh if index == 2 else gates.sigmoid)(_GATE_BITS), x)

        forget = opened(1)
        admit = node.emit("np.subtract", _UNIT - 1, forget) if lstm.coupled else opened(0)
        kept = self._shifted_product(forget, cell, 15)
        cell = self._short(kept, self._shifted_product(admit, opened(2), 30 - self._cell_bits))
        cell = self._clipped(cell, lstm.option("cell_clip") / step, _UNIT - 1)
        squashed = self._squashed(gates.tanh(self._cell_bits), cell)
        steps = self._product(opened(3), squashed, float(1 / self._hidden.scale) / _UNIT**2)
        output = integers.saturated(node, steps, I8, self._hidden.zero_point)
        if lstm.projection:
            total = linear(
                node, Operand(output, self._hidden), lstm.projection, lstm.projection_bias
            )
            ratio = lstm.projection.scheme.scale * self._hidden.scale / self._output.scale
            steps = integers.scaled(node, total, float(ratio))
            output = integers.saturated(node, steps, I8, self._output.zero_point)
            output = self._clipped(output, float(lstm.option("proj_clip") / node.scheme.scale), 127)
        return [output, node.cast(cell, I16)]

    def _clipped(self, x: Value, steps: float, most: int) -> Value:
        limit = math.trunc(min(steps, most)) if steps > 0 else 0
        return self._node.emit("np.clip", x, -limit, limit) if limit else x
