"""RNN, LSTM and SVDF, which keep their state in variable tensors.

A state is an input that the operator updates in place. The numbers in this file are positions in
the operators' lists of inputs, which TFLite fixes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from mlrt.frontends.emitter import I32, rank
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import (
    as_signed_weights,
    dequantize,
    rescale,
    saturate,
    saturate_to_output,
)
from mlrt.frontends.tflite.registry import operator
from mlrt.frontends.tflite.rnn_cells import (
    IntegerLstm,
    Lstm,
    RecurrentCell,
    Rnn,
    apply_cell_activation,
    dense,
)
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.types import RuleError

Inputs: TypeAlias = Sequence[Operand | None]


def _pad_inputs(operands: Inputs, count: int) -> Inputs:
    """Pad `operands` with None to `count` inputs, since a file may omit the trailing ones."""
    return [*operands, *[None] * (count - len(operands))]


def _required_input(inputs: Inputs, position: int) -> Operand:
    if position >= len(inputs) or (operand := inputs[position]) is None:
        raise RuleError(f"its input {position} is required")
    return operand


def _store_states(node: Node, positions: Sequence[int], states: Sequence[Value]) -> None:
    """Record `states` as the new values of the variable tensors at those input positions."""
    for position, state in zip(positions, states, strict=True):
        node.scope.values[node.operator.inputs[position]] = state


def _run_cell(
    node: Node,
    cell: RecurrentCell,
    inputs: Inputs,
    state_positions: Sequence[int],
    *sequences: Operand,
    backwards: bool = False,
) -> Value:
    """Run the cell over a sequence of rank 3, or for one step on an input of rank 2.

    Returns the output of every step, and stores the final states.
    """
    x = sequences[0].value
    is_sequence = rank(x) == 3
    # Transposes to time-major order, and back.
    order = [0, 1, 2] if node.operator.options.get("time_major", True) else [1, 0, 2]
    batch = node.size(x, order[1] if is_sequence else 0)
    states = [_required_input(inputs, position).value for position in state_positions]
    states = [
        _broadcast_state(node, *pair, batch) for pair in zip(states, cell.state_widths, strict=True)
    ]
    if not is_sequence:
        states = cell.step(cell.project_inputs(*sequences), states)
        _store_states(node, state_positions, states)
        return states[0]
    # The inputs of all the steps are projected by one large matmul, ahead of the loop.
    projected = cell.project_inputs(
        *(attrs.evolve(s, value=node.transpose(s.value, order)) for s in sequences)
    )
    direction = slice(None, None, -1 if backwards else 1)
    projected, length = node.getitem(projected, [direction]), node.size(projected, 0)

    def step(carried: Sequence[Value]) -> list[Value]:
        time, outputs, *old_states = carried
        new_states = cell.step(node.getitem(projected, [time]), old_states)
        time = node.emit("np.add", time, 1)
        outputs = node.emit("mlrt.list_append", outputs, new_states[0])
        return [time, outputs, *new_states, node.emit("np.less", time, length)]

    # The list starts with the first state, so that it has a shape even after no steps.
    initial = [node.constant(0, I64), node.emit("mlrt.list", states[0]), *states]
    any_steps = node.emit("np.less", 0, length)
    _, outputs, *states = node.scope.context.module.emit_while(node, any_steps, initial, step)
    _store_states(node, state_positions, states)
    stacked = node.getitem(node.emit("mlrt.list_stack", outputs), [slice(1, None)])
    stacked = node.reshape(stacked, [length, batch, cell.state_widths[0]])
    return node.transpose(node.getitem(stacked, [direction]), order)


def _broadcast_state(node: Node, state: Value, width: int, batch: Value | int) -> Value:
    """Broadcast a state to [batch, width]. The file declares it for a single batch size."""
    return node.emit(
        "np.broadcast_to", node.reshape(state, [-1, width]), node.size_vector([batch, width])
    )


def _run_bidirectional(
    node: Node,
    inputs: Inputs,
    cells: Sequence[RecurrentCell],
    state_positions: Sequence[Sequence[int]],
    aux_position: int,
) -> Sequence[Value]:
    """Run `cells[0]` forwards and `cells[1]` backwards.

    The auxiliary input goes to both directions if they have weights for it, which follow it among
    the inputs. Otherwise it replaces the main input in the backward direction.
    """
    x = _required_input(inputs, 0)
    if any(inputs[aux_position + 1 :]):
        forward_inputs = backward_inputs = [x, _required_input(inputs, aux_position)]
    else:
        forward_inputs, backward_inputs = [x], [inputs[aux_position] or x]
    outputs = [
        _run_cell(node, cells[0], inputs, state_positions[0], *forward_inputs),
        _run_cell(node, cells[1], inputs, state_positions[1], *backward_inputs, backwards=True),
    ]
    if node.operator.options.get("merge_outputs"):
        return [node.emit("np.concatenate", *outputs, axis=-1)]
    return outputs


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", takes="operands")
def rnn(
    node: Node, x: Operand, w: Operand, recurrent: Operand, bias: Operand, state: Operand
) -> Value:
    return _run_cell(node, Rnn(node, [w], recurrent, bias), [x, w, recurrent, bias, state], [4], x)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", takes="operands")
def bidirectional_rnn(node: Node, *operands: Operand | None) -> Sequence[Value]:
    inputs = _pad_inputs(operands, 12)
    cells = []
    # Each direction has input weights, recurrent weights, a bias and a state, in that order.
    for first, aux_weights in ((1, inputs[10]), (5, inputs[11])):
        w, recurrent, bias = (_required_input(inputs, first + offset) for offset in range(3))
        cells.append(Rnn(node, [w, aux_weights] if aux_weights else [w], recurrent, bias))
    return _run_bidirectional(node, inputs, cells, state_positions=[[4], [8]], aux_position=9)


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def lstm(node: Node, *operands: Operand | None, kernel_type: int = 0) -> Value:
    """Translate a one-directional LSTM.

    Its inputs are `x`, 17 weights and biases, the output and cell states, and 4 layer-norm weights.
    """
    if kernel_type:
        raise RuleError("the basic kernel is not supported, only the full one")
    inputs, x = _pad_inputs(operands, 24), _required_input(operands, 0)
    cell = Lstm(node, inputs[1:18], norm_weights=inputs[20:24])
    if x.quantization:
        state_quantizations = (
            _required_input(inputs, 18).quantization,
            _required_input(inputs, 19).quantization,
        )
        return _run_cell(node, IntegerLstm(cell, *state_quantizations), inputs, [18, 19], x)
    return _run_cell(node, cell, inputs, [18, 19], x)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def bidirectional_lstm(node: Node, *operands: Operand | None) -> Sequence[Value]:
    """Translate a bidirectional LSTM.

    Its inputs are `x`, 17 parameters per direction, 4 states, the auxiliary input and its 8
    weights.
    """
    inputs = _pad_inputs(operands, 48)
    cells = [Lstm(node, inputs[1:18], inputs[40:44]), Lstm(node, inputs[18:35], inputs[44:48])]
    return _run_bidirectional(
        node, inputs, cells, state_positions=[[35, 36], [37, 38]], aux_position=39
    )


@operator("SVDF", takes="operands")
def svdf(
    node: Node,
    x: Operand,
    feature_weights: Operand,
    time_weights: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    rank: int,
    fused_activation_function: int = 0,
) -> Value:
    """Translate SVDF, a layer whose output units are each the sum of `rank` filters.

    Each filter keeps its latest `memory` responses to the input, and weights them by age.
    """
    (filters, memory), batch = node.sizes(time_weights.value), node.size(x.value, 0)
    if not isinstance(filters, int) or not isinstance(memory, int) or rank < 1 or filters % rank:
        raise RuleError(f"weights of {time_weights.value.type} do not make units of rank {rank}")
    latest = dense(node, x, feature_weights)
    if x.quantization:
        ratio = x.scale * feature_weights.scale / state.scale
        latest = saturate(node, rescale(node, latest, ratio), state.dtype)
    past = node.reshape(
        _broadcast_state(node, state.value, filters * memory, batch), [batch, filters, memory]
    )
    parts = node.index_axis(past, 2, slice(1, None)), node.emit("np.expand_dims", latest, axis=2)
    history = node.emit("np.concatenate", *parts, axis=2)
    _store_states(node, [4], [node.reshape(history, [batch, filters * memory])])
    if x.quantization:
        history, weights = node.cast(history, I32), node.cast(time_weights.value, I32)
    else:
        weights = dequantize(node, as_signed_weights(node, time_weights))
    weighted = node.reshape(
        node.emit("np.multiply", history, weights), [batch, filters // rank, rank * memory]
    )
    total = node.emit("np.sum", weighted, axis=2)
    total = node.emit("np.add", total, bias.value) if bias else total
    if not x.quantization:
        return apply_cell_activation(node, total, fused_activation_function)
    # LiteRT's integer kernel applies no activation.
    ratio = state.scale * time_weights.scale / node.scale
    return saturate_to_output(node, rescale(node, node.cast(total, I32), ratio))
