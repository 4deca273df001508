"""RNN, GRU and LSTM, as a loop over time for each direction.

The input's share of every gate is one product before the loop, for all steps at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.onnx import control_flow
from mlrt.frontends.onnx.operators import activations
from mlrt.frontends.onnx.operators.indexing import reverse_sequence
from mlrt.frontends.onnx.registry import Node, choice, dtype, operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import TensorType

Activation: TypeAlias = Callable[[Node, Value], Value]


def _affine(node: Node, x: Value, alpha: float, beta: float) -> Value:
    return node.add(node.multiply(x, alpha), beta)


def _above(node: Node, x: Value, limit: float, otherwise: Value | float) -> Value:
    return node.emit("np.where", node.emit("np.greater", x, limit), x, otherwise)


# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda node, x: node.emit("nn.relu", x), ()),
    "tanh": (lambda node, x: node.emit("np.tanh", x), ()),
    "sigmoid": (lambda node, x: node.emit("nn.sigmoid", x), ()),
    "softplus": (activations.softplus, ()),
    "softsign": (lambda node, x: node.divide(x, node.add(node.emit("np.abs", x), 1)), ()),
    "affine": (_affine, (1.0, 0.0)),
    "leakyrelu": (lambda node, x, a: activations.leaky_relu(node, x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda node, x, a: _above(node, x, a, 0), (1.0,)),
    "elu": (
        lambda node, x, a: _above(node, x, 0, node.multiply(node.emit("np.expm1", x), a)),
        (1.0,),
    ),
    "hardsigmoid": (
        lambda node, *given: node.emit("np.clip", _affine(node, *given), 0, 1),
        (0.2, 0.5),
    ),
    "scaledtanh": (
        lambda node, x, a, b: node.multiply(node.emit("np.tanh", node.multiply(x, b)), a),
        (1.0, 1.0),
    ),
}


@attrs.frozen
class _Layer:
    """One direction's weights and functions."""

    weights: Value  # (input, gates * hidden)
    recurrence: Value  # (hidden, gates * hidden)
    biases: tuple[Value, Value]  # The input's and the recurrence's.
    functions: Sequence[Activation]
    clip: float | None
    direction: int

    def apply(self, node: Node, which: int, x: Value) -> Value:
        bounded = x if self.clip is None else node.emit("np.clip", x, -self.clip, self.clip)
        return self.functions[which](node, bounded)

    def gates(self, node: Node, x: Value, first: int, count: int = 1) -> Value:
        hidden = node.size(self.recurrence, 0)
        edges = (node.multiply(hidden, at) for at in (first, first + count))
        return node.index(x, "?:?", *edges, axis=-1)


# Gives the bias to add before the loop, and the step from that sum and the states to new states.
Step: TypeAlias = Callable[[Node, Value, Sequence[Value]], Sequence[Value]]
Cell: TypeAlias = Callable[[Node, _Layer], tuple[Value, Step]]


def _functions(names: list[str], alphas: list[float], betas: list[float]) -> list[Activation]:
    """Each takes the next alpha and beta only if it uses them."""
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = choice("an activation", name.lower(), _ACTIVATIONS)
        given = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda node, x: function(node, x, *given)

    return list(map(bound, names))


def _recur(
    node: Node,
    cell: Cell,
    gate_count: int,
    usual: list[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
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
    def time_major(x: Value) -> Value:
        return node.emit("np.transpose", x, axes=[1, 0, 2]) if layout else x

    def shaped(x: Value, *sizes: Any) -> Value:
        return node.checked(x, TensorType(dtype(inputs[0]), sizes))

    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards = choice("direction", direction, ways)
    count, each = len(backwards), len(usual)
    names = activations or usual * count
    if len(names) < each * count:
        raise ValueError(f"needs {each * count} activations, got {len(names)}")
    functions = _functions(names, activation_alpha or [], activation_beta or [])
    x, w, r, b, lengths = inputs
    hidden = hidden_size or UNKNOWN
    x = time_major(node.with_rank(x, 3))
    w, r = (shaped(v, count, gate_count * hidden, n) for v, n in ((w, UNKNOWN), (r, hidden)))
    b = b or node.emit(
        "np.full", node.zero(dtype(x)), node.vector(count, node.multiply(node.size(r, 1), 2))
    )
    b = node.reshape(b, count, 2, node.size(r, 1))
    blank = node.vector(count, node.size(x, 1), node.size(r, 2))
    starts = []
    for state in initial:
        if state is None:
            starts.append(node.emit("np.full", node.zero(dtype(x)), blank))
            continue
        state = time_major(node.with_rank(state, 3))
        node.require(node.equal(node.sizes(state), blank), "an initial state has the wrong shape")
        starts.append(node.reshape(state, blank))
    passes = []
    for at, back in enumerate(backwards):
        weights, recurrence = (node.emit("np.transpose", node.index(v, str(at))) for v in (w, r))
        biases = node.index(b, f"{at}, 0"), node.index(b, f"{at}, 1")
        layer = _Layer(weights, recurrence, biases, functions[at * each :], clip, at)
        states = [node.index(state, str(at)) for state in starts]
        passes.append(_pass(node, cell, layer, x, states, lengths, back))
    outputs, *finals = zip(*passes, strict=True)
    y = node.emit("np.stack", *outputs, axis=1)
    y = node.emit("np.transpose", y, axes=[2, 0, 1, 3]) if layout else y
    return [y, *(node.emit("np.stack", *state, axis=int(bool(layout))) for state in finals)]


def _pass(
    node: Node,
    cell: Cell,
    layer: _Layer,
    x: Value,
    states: Sequence[Value],
    lengths: Value | None,
    backwards: bool,
) -> Sequence[Value]:
    """Every step's output, and the last states. Past a sequence's length, its output is 0."""

    def directed(v: Value) -> Value:
        if not backwards:
            return v
        return node.index(v, "::-1") if lengths is None else reverse_sequence(node, v, lengths)

    steps = node.size(x, 0)
    bias, step = cell(node, layer)
    projected = node.add(node.emit("np.matmul", directed(x), layer.weights), bias)
    ends = lengths and node.reshape(node.cast(lengths, dtypes.I64), node.size(x, 1), 1)
    if ends is not None:
        within = node.emit("np.equal", ends, node.emit("np.clip", ends, 0, steps))
        node.require(within, "a sequence length is out of range")
        states = [node.emit("np.where", node.emit("np.greater", ends, 0), s, 0) for s in states]

    def trip(inner: Node, index: Value, before: Sequence[Value]) -> control_flow.Trip:
        after = step(inner, inner.index(projected, "?", index), before)
        if ends is None:
            return control_flow.Trip(after, after[:1])
        live = inner.emit("np.less", index, ends)
        kept = [inner.emit("np.where", live, *pair) for pair in zip(after, before, strict=True)]
        return control_flow.Trip(kept, [inner.emit("np.where", live, after[0], 0)])

    finals, (rows,) = control_flow.repeat(node, trip, states, steps)
    sizes = node.sizes(states[0])
    empty = node.emit("np.full", node.zero(dtype(x)), node.vector(0, sizes))
    y = node.reshape(node.emit("mlrt.list_stack", rows.items, empty), steps, sizes)
    return [directed(y), *(node.reshape(final, sizes) for final in finals)]


@operator("RNN", wide=True)
def rnn(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **common: Any,
) -> Sequence[Value]:
    def cell(node: Node, layer: _Layer) -> tuple[Value, Step]:
        def step(node: Node, given: Value, states: Sequence[Value]) -> Sequence[Value]:
            total = node.add(given, node.emit("np.matmul", states[0], layer.recurrence))
            return [layer.apply(node, 0, total)]

        return node.add(*layer.biases), step

    return _recur(node, cell, 1, ["Tanh"], (x, w, r, b, lengths), [h], **common)


@operator("GRU", wide=True)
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
    **common: Any,
) -> Sequence[Value]:
    def cell(node: Node, layer: _Layer) -> tuple[Value, Step]:
        gates = layer.gates
        for_gates, for_new = gates(node, layer.recurrence, 0, 2), gates(node, layer.recurrence, 2)
        early, late = layer.biases

        def step(node: Node, given: Value, states: Sequence[Value]) -> Sequence[Value]:
            (state,) = states
            if linear_before_reset:
                product = node.add(node.emit("np.matmul", state, layer.recurrence), late)
                recurrent = gates(node, product, 0, 2)
            else:
                recurrent = node.emit("np.matmul", state, for_gates)
            both = layer.apply(node, 0, node.add(gates(node, given, 0, 2), recurrent))
            update, reset = gates(node, both, 0), gates(node, both, 1)
            if linear_before_reset:
                recurrent = node.multiply(reset, gates(node, product, 2))
            else:
                recurrent = node.emit("np.matmul", node.multiply(reset, state), for_new)
            new = layer.apply(node, 1, node.add(gates(node, given, 2), recurrent))
            return [node.add(new, node.multiply(update, node.subtract(state, new)))]

        return early if linear_before_reset else node.add(early, late), step

    return _recur(node, cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **common)


@operator("LSTM", wide=True)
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
    recalled: Activation = lambda node, state: state,  # No attribute: it is for quantized LSTMs.
    **common: Any,
) -> Sequence[Value]:
    def cell(node: Node, layer: _Layer) -> tuple[Value, Step]:
        own = peepholes and node.index(peepholes, str(layer.direction))
        peeks = own and [layer.gates(node, own, at) for at in range(3)]

        def step(node: Node, given: Value, states: Sequence[Value]) -> Sequence[Value]:
            state, memory = recalled(node, states[0]), states[1]
            total = node.add(given, node.emit("np.matmul", state, layer.recurrence))
            together = layer.apply(node, 0, layer.gates(node, total, 0, 3))

            def gate(at: int, seen: Value) -> Value:
                """The input, output and forget gates are 0, 1 and 2."""
                if not peeks:
                    return layer.gates(node, together, at)
                peek = node.multiply(peeks[at], seen)
                return layer.apply(node, 0, node.add(layer.gates(node, total, at), peek))

            admit = gate(0, memory)
            keep = node.subtract(1, admit) if input_forget else gate(2, memory)
            new = layer.apply(node, 1, layer.gates(node, total, 3))
            memory = node.add(node.multiply(keep, memory), node.multiply(admit, new))
            return [node.multiply(gate(1, memory), layer.functions[2](node, memory)), memory]

        return node.add(*layer.biases), step

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recur(node, cell, 4, usual, (x, w, r, b, lengths), [h, c], **common)
