"""RNN, LSTM and SVDF, which keep their state in variable tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.cells import Cell, IntegerLstm, Lstm, Rnn, activation, linear
from mlrt.frontends.tflite.emitter import I32, rank
from mlrt.frontends.tflite.registry import Node, Operand, operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.types import RuleError

Inputs: TypeAlias = Sequence[Operand | None]


def _required(inputs: Inputs, position: int) -> Operand:
    if position >= len(inputs) or (operand := inputs[position]) is None:
        raise RuleError(f"its input {position} is required")
    return operand


def _keep(node: Node, positions: Sequence[int], states: Sequence[Value]) -> None:
    for position, state in zip(positions, states, strict=True):
        node.frame.values[node.operator.inputs[position]] = state


def _run(
    node: Node,
    cell: Cell,
    inputs: Inputs,
    positions: Sequence[int],
    *sequences: Operand,
    backwards: bool = False,
) -> Value:
    """The cell's output at each step. `positions` are those of its states among the inputs."""
    x = sequences[0].value
    stepwise, order = (
        rank(x) == 3,
        [0, 1, 2] if node.operator.options.get("time_major", True) else [1, 0, 2],
    )
    batch = node.size(x, order[1] if stepwise else 0)
    states = [_required(inputs, position).value for position in positions]
    states = [_for_batch(node, *pair, batch) for pair in zip(states, cell.widths, strict=True)]
    if not stepwise:
        states = cell.step(cell.drive(*sequences), states)
        _keep(node, positions, states)
        return states[0]
    # What the inputs add to each step is one large product, ahead of the loop.
    drive = cell.drive(*(attrs.evolve(s, value=node.transpose(s.value, order)) for s in sequences))
    direction = slice(None, None, -1 if backwards else 1)
    drive, length = node.index(drive, [direction]), node.size(drive, 0)

    def step(carried: Sequence[Value]) -> list[Value]:
        time, outputs, *before = carried
        after = cell.step(node.index(drive, [time]), before)
        time = node.emit("np.add", time, 1)
        outputs = node.emit("mlrt.list_append", outputs, after[0])
        return [time, outputs, *after, node.emit("np.less", time, length)]

    # The list starts with the first state, so that it has a shape even after no steps.
    start = [node.constant(0, I64), node.emit("mlrt.list", states[0]), *states]
    any_steps = node.emit("np.less", 0, length)
    _, outputs, *states = node.frame.importer.functions.repeat(node, any_steps, start, step)
    _keep(node, positions, states)
    stacked = node.index(node.emit("mlrt.list_stack", outputs), [slice(1, None)])
    stacked = node.reshape(stacked, [length, batch, cell.widths[0]])
    return node.transpose(node.index(stacked, [direction]), order)


def _for_batch(node: Node, state: Value, width: int, batch: Value | int) -> Value:
    """A state is declared for one size of batch, even where the input's may vary."""
    return node.emit(
        "np.broadcast_to", node.reshape(state, [-1, width]), node.vector([batch, width])
    )


def _both_ways(
    node: Node, inputs: Inputs, cells: Sequence[Cell], positions: Sequence[Sequence[int]], at: int
) -> Sequence[Value]:
    """A second input, `at`, goes to both directions if they have weights for it, else backwards."""
    x, second = _required(inputs, 0), inputs[at]
    given = [[x], [second or x]] if not any(inputs[at + 1 :]) else [[x, _required(inputs, at)]] * 2
    outputs = [
        _run(node, cells[way], inputs, positions[way], *given[way], backwards=bool(way))
        for way in (0, 1)
    ]
    merged = node.operator.options.get("merge_outputs")
    return [node.emit("np.concatenate", *outputs, axis=-1)] if merged else outputs


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", takes="operands")
def rnn(node: Node, x: Operand, w: Operand, r: Operand, bias: Operand, state: Operand) -> Value:
    return _run(node, Rnn(node, [w], r, bias), [x, w, r, bias, state], [4], x)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", takes="operands")
def bidirectional_rnn(node: Node, *given: Operand | None) -> Sequence[Value]:
    inputs = [*given, *[None] * 12]
    cells = []
    for first, extra in ((1, inputs[10]), (5, inputs[11])):
        w, r, bias = (_required(inputs, first + offset) for offset in range(3))
        cells.append(Rnn(node, [w, extra] if extra else [w], r, bias))
    return _both_ways(node, inputs, cells, [[4], [8]], 9)


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def lstm(node: Node, *given: Operand | None, kernel_type: int = 0) -> Value:
    if kernel_type:
        raise RuleError("the basic kernel is not supported, only the full one")
    inputs, x = [*given, *[None] * 24], _required(given, 0)
    cell = Lstm(node, inputs[1:18], norms=inputs[20:24])
    if x.scheme:
        states = _required(inputs, 18).scheme, _required(inputs, 19).scheme
        return _run(node, IntegerLstm(cell, *states), inputs, [18, 19], x)
    return _run(node, cell, inputs, [18, 19], x)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", takes="operands")
def bidirectional_lstm(node: Node, *given: Operand | None) -> Sequence[Value]:
    inputs = [*given, *[None] * 48]
    cells = [Lstm(node, inputs[1:18], inputs[40:44]), Lstm(node, inputs[18:35], inputs[44:48])]
    return _both_ways(node, inputs, cells, [[35, 36], [37, 38]], 39)


@operator("SVDF", takes="operands")
def svdf(
    node: Node,
    x: Operand,
    features: Operand,
    times: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    rank: int,
    fused_activation_function: int = 0,
) -> Value:
    """Each filter remembers its latest responses, and weighs them by their age."""
    (filters, memory), batch = node.sizes(times.value), node.size(x.value, 0)
    if not isinstance(filters, int) or not isinstance(memory, int) or rank < 1 or filters % rank:
        raise RuleError(f"weights of {times.value.type} do not make units of rank {rank}")
    latest = linear(node, x, features)
    if x.scheme:
        ratio = x.scale * features.scale / state.scale
        latest = integers.saturated(node, integers.scaled(node, latest, ratio), state.dtype)
    past = node.reshape(
        _for_batch(node, state.value, filters * memory, batch), [batch, filters, memory]
    )
    parts = node.along(past, 2, slice(1, None)), node.emit("np.expand_dims", latest, axis=2)
    kept = node.emit("np.concatenate", *parts, axis=2)
    _keep(node, [4], [node.reshape(kept, [batch, filters * memory])])
    if x.scheme:
        kept, weights = node.cast(kept, I32), node.cast(times.value, I32)
    else:
        weights = integers.real(node, integers.signed_weights(node, times))
    terms = node.reshape(
        node.emit("np.multiply", kept, weights), [batch, filters // rank, rank * memory]
    )
    total = node.emit("np.sum", terms, axis=2)
    total = node.emit("np.add", total, bias.value) if bias else total
    if not x.scheme:
        return activation(node, total, fused_activation_function)
    # LiteRT's integer kernel applies no activation.
    ratio = state.scale * times.scale / node.scale
    return integers.stored(node, integers.scaled(node, node.cast(total, I32), ratio))
