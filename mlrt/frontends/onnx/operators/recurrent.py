"""RNN, GRU and LSTM, as a loop over time for each direction.

The input's contribution to every gate is one matmul before the loop, for all time steps at once.
Each operator supplies only its *cell*, which emits one time step.

The inputs have ONNX's names: `x` is the sequence, `w` the input weights, `r` the recurrent weights,
`b` both biases, and `h` and `c` the initial hidden and cell states.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.loop_builder import Iteration, emit_loop
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators import activations
from mlrt.frontends.onnx.operators.indexing import reverse_sequence
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import TensorType

Activation: TypeAlias = Callable[[Node, Value], Value]

# For each value of the `direction` attribute: whether each of its directions runs backwards.
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@attrs.frozen
class _Direction:
    """The weights and activations for one direction of a recurrent operator."""

    index: int  # Along the first axis of the operator's weights.
    is_reversed: bool
    input_weights: Value  # (input, gates * hidden)
    recurrent_weights: Value  # (hidden, gates * hidden)
    input_bias: Value
    recurrent_bias: Value
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, node: Node, number: int, x: Value) -> Value:
        """Clip `x` if the operator asks for that, and apply the activation with this number."""
        clipped = x if self.clip is None else node.emit("np.clip", x, -self.clip, self.clip)
        return self.activations[number](node, clipped)

    def gates(self, node: Node, x: Value, first: int, count: int = 1) -> Value:
        """Slice `count` gates, from number `first` on, out of the last axis of `x`."""
        hidden = node.dim(self.recurrent_weights, 0)
        edges = (node.multiply(hidden, gate) for gate in (first, first + count))
        return node.index(x, "?:?", *edges, axis=-1)


# Emits one time step. Takes that step's projected input and the states; returns the new states.
Step: TypeAlias = Callable[[Node, Value, Sequence[Value]], Sequence[Value]]
# Runs before the loop. Returns the bias to add to the projected input, and the step function.
Cell: TypeAlias = Callable[[Node, _Direction], tuple[Value, Step]]


def _bind_activations(
    names: list[str], alphas: list[float], betas: list[float]
) -> list[Activation]:
    """Look up activations by name. Each consumes the next alpha and beta only if it uses them."""
    iterators = iter(alphas), iter(betas)

    def bind(name: str) -> Activation:
        function, defaults = decode_enum("an activation", name.lower(), activations.BY_NAME)
        parameters = [
            next(values, default) for values, default in zip(iterators, defaults, strict=False)
        ]
        return lambda node, x: function(node, x, *parameters)

    return list(map(bind, names))


def _emit_recurrence(
    node: Node,
    cell: Cell,
    gate_count: int,
    default_activations: list[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial_states: Sequence[Value | None],
    /,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Sequence[Value]:
    """Emit a recurrent operator. Returns the output of every time step, and the final states.

    `inputs` is (x, w, r, b, lengths). The keywords are the attributes that all three operators
    have. A `layout` of 1 puts the batch axis first.
    """
    reversals = decode_enum("direction", direction, _IS_REVERSED)
    direction_count, per_direction = len(reversals), len(default_activations)
    names = activations or default_activations * direction_count
    if len(names) < (needed := per_direction * direction_count):
        raise ValueError(f"needs {needed} activations, got {len(names)}")
    functions = _bind_activations(names, activation_alpha or [], activation_beta or [])

    x, w, r, b, lengths = inputs
    x = _batch_second(node, x, layout)
    hidden: Any = hidden_size or UNKNOWN
    w = node.with_type(w, TensorType(dtype(x), (direction_count, gate_count * hidden, UNKNOWN)))
    r = node.with_type(r, TensorType(dtype(x), (direction_count, gate_count * hidden, hidden)))
    if b is None:
        zero = node.zero(dtype(x))
        bias_shape = node.int_vector(direction_count, node.multiply(node.dim(r, 1), 2))
        b = node.emit("np.full", zero, bias_shape)
    b = node.reshape(b, direction_count, 2, node.dim(r, 1))
    state_shape = node.int_vector(direction_count, node.dim(x, 1), node.dim(r, 2))
    states = [_initial_state(node, s, state_shape, dtype(x), layout) for s in initial_states]

    results = []
    for index, is_reversed in enumerate(reversals):
        parameters = _Direction(
            index,
            is_reversed,
            input_weights=node.emit("np.transpose", node.index(w, str(index))),
            recurrent_weights=node.emit("np.transpose", node.index(r, str(index))),
            input_bias=node.index(b, f"{index}, 0"),
            recurrent_bias=node.index(b, f"{index}, 1"),
            activations=functions[index * per_direction :],
            clip=clip,
        )
        direction_states = [node.index(state, str(index)) for state in states]
        results.append(_emit_direction(node, cell, parameters, x, direction_states, lengths))
    outputs, *finals = zip(*results, strict=True)
    y = node.emit("np.stack", *outputs, axis=1)
    y = node.emit("np.transpose", y, axes=[2, 0, 1, 3]) if layout else y
    return [y, *(node.emit("np.stack", *state, axis=1 if layout else 0) for state in finals)]


def _batch_second(node: Node, x: Value, layout: int) -> Value:
    """An input or a state of rank 3, with its batch as axis 1."""
    x = node.with_rank(x, 3)
    return node.emit("np.transpose", x, axes=[1, 0, 2]) if layout else x


def _initial_state(
    node: Node, state: Value | None, shape: Value, element: DType, layout: int
) -> Value:
    """An initial state, checked against `shape`: (directions, batch, hidden). Zeros if omitted."""
    if state is None:
        return node.emit("np.full", node.zero(element), shape)
    state = _batch_second(node, state, layout)
    node.require(node.equal(node.shape_of(state), shape), "an initial state has the wrong shape")
    return node.reshape(state, shape)


def _emit_direction(
    node: Node,
    cell: Cell,
    direction: _Direction,
    x: Value,
    states: Sequence[Value],
    lengths: Value | None,
) -> Sequence[Value]:
    """Loop over time in one direction. Returns every step's output, and the final states.

    Past the end of a sequence, its output is 0 and its states stop changing. A sequence of length 0
    has final states of 0.
    """

    def flip_if_reversed(v: Value) -> Value:
        if not direction.is_reversed:
            return v
        return node.index(v, "::-1") if lengths is None else reverse_sequence(node, v, lengths)

    steps = node.dim(x, 0)
    bias, step = cell(node, direction)
    projected_input = node.add(
        node.emit("np.matmul", flip_if_reversed(x), direction.input_weights), bias
    )
    ends = lengths and node.reshape(node.cast(lengths, dtypes.I64), node.dim(x, 1), 1)
    if ends is not None:
        in_range = node.emit("np.equal", ends, node.emit("np.clip", ends, 0, steps))
        node.require(in_range, "a sequence length is out of range")
        states = [node.emit("np.where", node.emit("np.greater", ends, 0), s, 0) for s in states]

    def build_body(inner: Node, index: Value, old_states: Sequence[Value]) -> Iteration:
        new_states = step(inner, inner.index(projected_input, "?", index), old_states)
        if ends is None:
            return Iteration(new_states, new_states[:1])
        is_active = inner.emit("np.less", index, ends)
        next_states = [
            inner.emit("np.where", is_active, *pair)
            for pair in zip(new_states, old_states, strict=True)
        ]
        return Iteration(next_states, [inner.emit("np.where", is_active, new_states[0], 0)])

    finals, (outputs,) = emit_loop(node, build_body, states, steps)
    state_shape = node.shape_of(states[0])
    empty = node.emit("np.full", node.zero(dtype(x)), node.int_vector(0, state_shape))
    y = node.reshape(node.emit("mlrt.list_stack", outputs.items, empty), steps, state_shape)
    return [flip_if_reversed(y), *(node.reshape(final, state_shape) for final in finals)]


@operator("RNN", float32=True)
def rnn(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attributes: Any,
) -> Sequence[Value]:
    def cell(node: Node, direction: _Direction) -> tuple[Value, Step]:
        def step(node: Node, projected: Value, states: Sequence[Value]) -> Sequence[Value]:
            preactivation = node.add(
                projected, node.emit("np.matmul", states[0], direction.recurrent_weights)
            )
            return [direction.activate(node, 0, preactivation)]

        return node.add(direction.input_bias, direction.recurrent_bias), step

    return _emit_recurrence(node, cell, 1, ["Tanh"], (x, w, r, b, lengths), [h], **attributes)


@operator("GRU", float32=True)
def gru(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Sequence[Value]:
    """Translate GRU. Its gates are in the order update, reset, candidate."""

    def cell(node: Node, direction: _Direction) -> tuple[Value, Step]:
        gates = direction.gates
        gate_weights = gates(node, direction.recurrent_weights, 0, 2)
        candidate_weights = gates(node, direction.recurrent_weights, 2)

        def step(node: Node, projected: Value, states: Sequence[Value]) -> Sequence[Value]:
            (state,) = states
            if linear_before_reset:
                linear = node.add(
                    node.emit("np.matmul", state, direction.recurrent_weights),
                    direction.recurrent_bias,
                )
                recurrent = gates(node, linear, 0, 2)
            else:
                recurrent = node.emit("np.matmul", state, gate_weights)
            update_and_reset = direction.activate(
                node, 0, node.add(gates(node, projected, 0, 2), recurrent)
            )
            update, reset = gates(node, update_and_reset, 0), gates(node, update_and_reset, 1)
            if linear_before_reset:
                recurrent = node.multiply(reset, gates(node, linear, 2))
            else:
                recurrent = node.emit("np.matmul", node.multiply(reset, state), candidate_weights)
            candidate = direction.activate(node, 1, node.add(gates(node, projected, 2), recurrent))
            return [node.add(candidate, node.multiply(update, node.subtract(state, candidate)))]

        if linear_before_reset:  # The reset gate scales the recurrent bias, so the step adds it.
            return direction.input_bias, step
        return node.add(direction.input_bias, direction.recurrent_bias), step

    return _emit_recurrence(
        node, cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **attributes
    )


@operator("LSTM", float32=True)
def lstm(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    transform_state: Activation = lambda node, hidden: hidden,
    **attributes: Any,
) -> Sequence[Value]:
    """Translate LSTM. Its gates are in the order input, output, forget, candidate.

    `transform_state` is not an ONNX attribute. The quantized LSTM uses it to round the hidden state
    before each step.
    """

    def cell(node: Node, direction: _Direction) -> tuple[Value, Step]:
        peephole_weights = []
        if peepholes is not None:
            row = node.index(peepholes, str(direction.index))
            peephole_weights = [direction.gates(node, row, number) for number in range(3)]

        def step(node: Node, projected: Value, states: Sequence[Value]) -> Sequence[Value]:
            hidden, cell_state = transform_state(node, states[0]), states[1]
            preactivations = node.add(
                projected, node.emit("np.matmul", hidden, direction.recurrent_weights)
            )
            plain_gates = direction.activate(node, 0, direction.gates(node, preactivations, 0, 3))

            def gate(number: int, observed_state: Value) -> Value:
                """The input (0), output (1) or forget (2) gate, with its peephole if any."""
                if not peephole_weights:
                    return direction.gates(node, plain_gates, number)
                peephole = node.multiply(peephole_weights[number], observed_state)
                return direction.activate(
                    node, 0, node.add(direction.gates(node, preactivations, number), peephole)
                )

            input_gate = gate(0, cell_state)
            forget_gate = node.subtract(1, input_gate) if input_forget else gate(2, cell_state)
            candidate = direction.activate(node, 1, direction.gates(node, preactivations, 3))
            cell_state = node.add(
                node.multiply(forget_gate, cell_state), node.multiply(input_gate, candidate)
            )
            output_gate = gate(1, cell_state)
            hidden = node.multiply(output_gate, direction.activations[2](node, cell_state))
            return [hidden, cell_state]

        return node.add(direction.input_bias, direction.recurrent_bias), step

    default_activations = ["Sigmoid", "Tanh", "Tanh"]
    return _emit_recurrence(
        node, cell, 4, default_activations, (x, w, r, b, lengths), [h, c], **attributes
    )
