"""Emits one time step of an RNN or an LSTM. `operators/recurrent.py` has the loop over time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Protocol

import attrs
import numpy as np

from mlrt.frontends.emitter import I32, rank, shape
from mlrt.frontends.tflite import lstm_tables
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import apply_activation
from mlrt.frontends.tflite.linear import accumulate, dense_op
from mlrt.frontends.tflite.quantized_math import (
    I8,
    I16,
    as_signed_weights,
    dequantize,
    rescale,
    saturate,
)
from mlrt.frontends.tflite.schema import Quantization
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

_TANH = 4  # The code of tanh as a fused activation.
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)  # TFLite's order of the gates.
# In an integer LSTM, a gate is in Q3.12 before its activation, and in Q0.15 after it.
_GATE_BITS = 12
_GATE_SCALE = 2.0**-_GATE_BITS
_Q15_ONE = 1 << 15
_INTERMEDIATES = 5  # An integer LSTM declares the quantization of four gates and the hidden state.


class RecurrentCell(Protocol):
    """One time step of a recurrent layer."""

    @property
    def state_widths(self) -> Sequence[int]:
        """The width of each state. The first state is also the cell's output."""

    def project_inputs(self, *inputs: Operand) -> Value:
        """Apply the input weights. This needs no state, so it can take all time steps at once."""

    def step(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        """The next states, from one time step of `project_inputs` and the current states."""


def apply_cell_activation(node: Node, x: Value, code: int) -> Value:
    """Apply a fused activation, which in a recurrent layer may also be tanh."""
    return node.emit("np.tanh", x) if code == _TANH else apply_activation(node, x, code)


def dense(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    """`x @ w.T + bias`, before any requantization."""
    return accumulate(node, dense_op(node), x, w, bias)


def _weight_dim(w: Operand, axis: int) -> int:
    if rank(w.value) != 2 or not isinstance(size := shape(w.value)[axis], int):
        raise RuleError(f"its weights must be matrices of fixed size, got {w.value.type}")
    return size


def _project(
    node: Node, inputs: Sequence[Operand], weights: Sequence[Operand], bias: Operand | None
) -> Value:
    """The sum of each input times its weights, with the bias added once."""
    terms = (
        dense(node, x, w, bias if position == 0 else None)
        for position, (x, w) in enumerate(zip(inputs, weights, strict=True))
    )
    return functools.reduce(functools.partial(node.emit, "np.add"), terms)


@attrs.frozen
class Rnn:
    """A plain RNN cell: `activation(x @ w.T + state @ r.T + bias)`."""

    node: Node
    input_weights: Sequence[Operand]  # For the input, and for the auxiliary input if there is one.
    recurrent_weights: Operand
    bias: Operand

    @property
    def state_widths(self) -> Sequence[int]:
        return [_weight_dim(self.recurrent_weights, 1)]

    def project_inputs(self, *inputs: Operand) -> Value:
        return _project(self.node, inputs, self.input_weights, self.bias)

    def step(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        node = self.node
        total = node.emit(
            "np.add",
            projected,
            dense(node, Operand(states[0], Quantization()), self.recurrent_weights),
        )
        return [
            apply_cell_activation(
                node, total, node.operator.options.get("fused_activation_function", 0)
            )
        ]


def _concatenate_gates(node: Node, gates: Sequence[Operand | None]) -> Operand:
    """Concatenate the gates' weights or biases, so that one matmul serves all of the gates."""
    if None in gates[1:]:
        raise RuleError("only the input gate's weights may be left out")
    present = [as_signed_weights(node, gate) for gate in gates if gate]
    value = node.emit("np.concatenate", *(gate.value for gate in present))
    if not present[0].quantization or rank(value) == 1:
        return Operand(value, Quantization())
    scales = [np.broadcast_to(gate.quantization.scales, _weight_dim(gate, 0)) for gate in present]
    zero_points = np.concatenate([gate.quantization.zero_points for gate in present])
    return Operand(value, Quantization(np.concatenate(scales), zero_points))


class Lstm:
    """An LSTM cell that computes in floats. Its weights may be quantized.

    If the input gate's weights are left out, that gate is *coupled*: it is 1 - the forget gate.
    """

    def __init__(
        self,
        node: Node,
        parameters: Sequence[Operand | None],
        aux_weights: Sequence[Operand | None] = (),
        norm_weights: Sequence[Operand | None] = (None,) * 4,
    ) -> None:
        """Split up `parameters`, the operator's 17 weights and biases in TFLite's order.

        `aux_weights`, for an auxiliary input, and `norm_weights`, for layer normalisation, have an
        item for each gate.
        """
        self.node, self.norm_weights = node, norm_weights
        self.input_weights = [
            _concatenate_gates(node, gates) for gates in (parameters[:4], aux_weights) if any(gates)
        ]
        self.recurrent_weights = _concatenate_gates(node, parameters[4:8])
        self.peepholes = [parameters[8], parameters[9], None, parameters[10]]
        self.gate_biases = parameters[11:15]
        self.projection, self.projection_bias = parameters[15:17]
        self.coupled = parameters[_INPUT_GATE] is None
        # With layer normalisation, each gate's bias is added after the normalisation instead.
        self.bias = None if any(norm_weights) else _concatenate_gates(node, self.gate_biases)
        self.cell_count = _weight_dim(self.recurrent_weights, 0) // (3 if self.coupled else 4)
        self.state_widths = [_weight_dim(self.recurrent_weights, 1), self.cell_count]

    def option(self, name: str) -> float:
        return self.node.operator.options.get(name, 0)  # type: ignore[no-any-return]

    def slice_gate(self, all_gates: Value, gate: int) -> Value:
        """One gate's columns of a tensor that has those of all the gates."""
        start = (gate - 1 if self.coupled else gate) * self.cell_count
        return self.node.index_axis(all_gates, -1, slice(start, start + self.cell_count))

    def project_inputs(self, *inputs: Operand) -> Value:
        return _project(self.node, inputs, self.input_weights, self.bias)

    def step(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        node, (output, cell) = self.node, states
        recurrent = dense(node, Operand(output, Quantization()), self.recurrent_weights)
        total = node.emit("np.add", projected, recurrent)
        activation = int(self.option("fused_activation_function"))
        # For a small layer, one sigmoid over all the gates is faster than three separate ones.
        all_sigmoids = node.emit("nn.sigmoid", total)

        def gate_value(gate: int, cell: Value) -> Value:
            if gate != _CELL_GATE and not (self.peepholes[gate] or self.norm_weights[gate]):
                return self.slice_gate(all_sigmoids, gate)
            x = self._pre_activation(total, gate, cell)
            if gate == _CELL_GATE:
                return apply_cell_activation(node, x, activation)
            return node.emit("nn.sigmoid", x)

        forget_gate = gate_value(_FORGET_GATE, cell)
        if self.coupled:
            input_gate = node.emit("np.subtract", 1, forget_gate)
        else:
            input_gate = gate_value(_INPUT_GATE, cell)
        retained = node.emit("np.multiply", forget_gate, cell)
        added = node.emit("np.multiply", input_gate, gate_value(_CELL_GATE, cell))
        cell = self._clip(node.emit("np.add", retained, added), self.option("cell_clip"))
        output_gate = gate_value(_OUTPUT_GATE, cell)  # Its peephole sees the new cell state.
        output = node.emit(
            "np.multiply", output_gate, apply_cell_activation(node, cell, activation)
        )
        if self.projection:
            hidden = Operand(output, Quantization())
            output = dense(node, hidden, self.projection, self.projection_bias)
            output = self._clip(output, self.option("proj_clip"))
        return [output, cell]

    def _pre_activation(self, all_gates: Value, gate: int, cell: Value) -> Value:
        """One gate's input, after its peephole and its layer normalisation, if it has them."""
        node, x = self.node, self.slice_gate(all_gates, gate)
        if peephole := self.peepholes[gate]:
            x = node.emit("np.add", x, node.emit("np.multiply", cell, self._as_floats(peephole)))
        if (norm := self.norm_weights[gate]) and (bias := self.gate_biases[gate]):
            x = node.emit("nn.layer_norm", x, self._as_floats(norm), bias.value, epsilon=1e-8)
        return x

    def _as_floats(self, weights: Operand) -> Value:
        return dequantize(self.node, as_signed_weights(self.node, weights))

    def _clip(self, x: Value, limit: float) -> Value:
        return self.node.emit("np.clip", x, -limit, limit) if limit > 0 else x


class IntegerLstm:
    """An LSTM cell with int8 inputs, outputs and weights, and int16 gates and cell state.

    Unlike its other operators, LiteRT's LSTM computes the ratios of scales in float32.
    """

    def __init__(self, lstm: Lstm, output: Quantization, cell: Quantization) -> None:
        """Take the weights from `lstm`. `output` and `cell` are the two states' quantization."""
        self._lstm, self._node, self._output_quantization = lstm, lstm.node, output
        self.state_widths = lstm.state_widths
        tensors, intermediates = lstm.node.scope.subgraph.tensors, lstm.node.operator.intermediates
        if len(intermediates) != _INTERMEDIATES or any(lstm.norm_weights) or lstm.node.dtype != I8:
            raise RuleError("of integer LSTMs, only int8 with no layer normalisation is supported")
        self._hidden_quantization = tensors[intermediates[-1]].quantization
        self._cell_bits = -round(math.log2(cell.scale))
        if not 9 <= self._cell_bits <= 15:
            raise RuleError(f"its cell's scale must be from 2**-15 to 2**-9, got {cell.scale}")

    def _gate_inputs(self, x: Operand, w: Operand, bias: Operand | None) -> Value:
        """`x @ w.T + bias`, rescaled to Q3.12."""
        ratios = w.quantization.scales * x.quantization.scale / np.float32(_GATE_SCALE)
        return rescale(self._node, dense(self._node, x, w, bias), ratios)

    def _saturating_sum(self, *addends: Value) -> Value:
        """The sum of int32 values, clipped to the range of int16."""
        total = functools.reduce(functools.partial(self._node.emit, "np.add"), addends)
        return self._node.emit("np.clip", total, -_Q15_ONE, _Q15_ONE - 1)

    def _look_up(self, table: Array, x: Value) -> Value:
        """Map `x` through a table of all int16 values, which starts at the lowest."""
        return self._node.cast(self._node.emit("np.take", np.roll(table, _Q15_ONE), x), I32)

    def _multiply_and_rescale(self, a: Value, b: Value, ratio: float) -> Value:
        return rescale(self._node, self._node.emit("np.multiply", a, b), ratio)

    def _multiply_and_shift(self, a: Value, b: Value, bits: int) -> Value:
        """`a * b / 2**bits`. The multiplier is almost 1, so only the shift rounds."""
        product = self._node.emit("np.multiply", a, b)
        return self._node.emit("nn.multiply_fixed", product, 2**31 - 1, 31 + bits, rounding="twice")

    def project_inputs(self, *inputs: Operand) -> Value:
        return self._saturating_sum(
            self._gate_inputs(inputs[0], self._lstm.input_weights[0], self._lstm.bias)
        )

    def step(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        node, lstm, cell_scale = self._node, self._lstm, 2.0**-self._cell_bits
        cell = node.cast(states[1], I32)
        previous = Operand(states[0], self._output_quantization)
        recurrent = self._gate_inputs(previous, lstm.recurrent_weights, None)
        total = self._saturating_sum(projected, recurrent)

        def gate_value(gate: int) -> Value:
            x = lstm.slice_gate(total, gate)
            if peephole := lstm.peepholes[gate]:
                ratio = cell_scale * peephole.scale / _GATE_SCALE
                x = self._saturating_sum(
                    x, self._multiply_and_rescale(cell, node.cast(peephole.value, I32), ratio)
                )
            make_table = lstm_tables.tanh if gate == _CELL_GATE else lstm_tables.sigmoid
            return self._look_up(make_table(_GATE_BITS), x)

        forget_gate = gate_value(_FORGET_GATE)
        input_gate = (
            node.emit("np.subtract", _Q15_ONE - 1, forget_gate)
            if lstm.coupled
            else gate_value(_INPUT_GATE)
        )
        retained = self._multiply_and_shift(forget_gate, cell, 15)
        added = self._multiply_and_shift(input_gate, gate_value(_CELL_GATE), 30 - self._cell_bits)
        cell = self._saturating_sum(retained, added)
        cell = self._clip(cell, lstm.option("cell_clip") / cell_scale, _Q15_ONE - 1)
        cell_tanh = self._look_up(lstm_tables.tanh(self._cell_bits), cell)
        ratio = float(1 / self._hidden_quantization.scale) / _Q15_ONE**2
        steps = self._multiply_and_rescale(gate_value(_OUTPUT_GATE), cell_tanh, ratio)
        output = saturate(node, steps, I8, self._hidden_quantization.zero_point)
        if lstm.projection:
            output = self._project_output(output, lstm.projection)
        return [output, node.cast(cell, I16)]

    def _project_output(self, hidden: Value, weights: Operand) -> Value:
        """Apply the projection layer to the hidden state, and requantize to the output."""
        node, source, target = self._node, self._hidden_quantization, self._output_quantization
        total = dense(node, Operand(hidden, source), weights, self._lstm.projection_bias)
        ratio = weights.quantization.scale * source.scale / target.scale
        output = saturate(node, rescale(node, total, float(ratio)), I8, target.zero_point)
        limit = float(self._lstm.option("proj_clip") / node.quantization.scale)
        return self._clip(output, limit, 127)

    def _clip(self, x: Value, steps: float, max_steps: int) -> Value:
        """Clip `x` to plus or minus `min(steps, max_steps)`. A limit of 0 means no clipping."""
        limit = math.trunc(min(steps, max_steps)) if steps > 0 else 0
        return self._node.emit("np.clip", x, -limit, limit) if limit else x
