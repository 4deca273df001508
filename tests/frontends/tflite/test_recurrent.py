"""Layers that keep their state in variable tensors."""

import numpy as np
import pytest

from tests.frontends.tflite.cases import quantize, quantize_weights, random_floats
from tests.frontends.tflite.model_builder import (
    Model,
    assert_close,
    compare,
    interpreter,
    invoke,
    load,
)

F32, I8, I16 = np.float32, np.int8, np.int16
BATCH, STEPS, WIDTH, CELLS = 2, 5, 6, 4
TANH = {"fused_activation_function": 4}
hybrid_or_not = pytest.mark.parametrize("hybrid", [False, True])


class Layer:
    def __init__(self, hybrid=False):
        self.graph, self.hybrid = Model().graph(), hybrid

    def weights(self, *shape):
        array = random_floats(*shape, spread=0.4)
        return self.graph.constant(*(quantize_weights(array, I8) if self.hybrid else [array]))

    def floats(self, size):
        return self.graph.constant(random_floats(size, spread=0.5))

    def state(self, size, dtype=F32, scheme=None):
        return self.graph.tensor(dtype, [BATCH, size], scheme, is_variable=True)

    def rnn(self):
        weights = self.weights(CELLS, WIDTH), self.weights(CELLS, CELLS)
        return [*weights, self.floats(CELLS), self.state(CELLS)]

    def gates(self, make, coupled=False):
        """One tensor from `make` for each gate. A coupled LSTM has none for its input gate."""
        return [-1 if coupled else make(), make(), make(), make()]

    def lstm(self, coupled=False, peepholes=False, projected=0):
        """The 17 weights and biases of an LSTM, in TFLite's order."""
        peephole_weights = (
            self.gates(lambda: self.weights(CELLS), coupled)[:3] if peepholes else [-1] * 3
        )
        return [
            *self.gates(lambda: self.weights(CELLS, WIDTH), coupled),
            *self.gates(lambda: self.weights(CELLS, projected or CELLS), coupled),
            *peephole_weights,
            *self.gates(lambda: self.floats(CELLS), coupled),
            *([self.weights(projected, CELLS), self.floats(projected)] if projected else [-1, -1]),
        ]

    def model(self, name, shape, operands, outputs=1, **options):
        results = [self.graph.tensor() for _ in range(outputs)]
        self.graph.add(name, [self.graph.input(F32, shape), *operands], results, **options)
        return self.graph.returns(*results)


def sequence(time_major):
    return random_floats(STEPS, BATCH, WIDTH) if time_major else random_floats(BATCH, STEPS, WIDTH)


@hybrid_or_not
@pytest.mark.parametrize("time_major", [False, True, None])
def test_rnn(hybrid, time_major, tmp_path):
    layer, single = Layer(hybrid), time_major is None
    name, x = (
        ("RNN", random_floats(BATCH, WIDTH))
        if single
        else ("UNIDIRECTIONAL_SEQUENCE_RNN", sequence(time_major))
    )
    options = {} if single else {"time_major": time_major}
    compare(layer.model(name, x.shape, layer.rnn(), **options, **TANH), tmp_path, x)


@pytest.mark.parametrize("merged", [False, True])
def test_bidirectional_rnn(merged, tmp_path):
    layer, x = Layer(), sequence(merged)  # LiteRT's hybrid kernel can crash.
    operands = [*layer.rnn(), *layer.rnn(), -1, -1, -1]
    options = {"time_major": merged, "merge_outputs": merged, "fused_activation_function": 1}
    model = layer.model("BIDIRECTIONAL_SEQUENCE_RNN", x.shape, operands, 2 - merged, **options)
    compare(model, tmp_path, x)


@hybrid_or_not
@pytest.mark.parametrize("name", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
@pytest.mark.parametrize("feature", ["", "coupled", "peepholes", "projected", "normalized"])
def test_lstm(hybrid, name, feature, tmp_path):
    layer, x = Layer(hybrid), random_floats(BATCH, WIDTH) if name == "LSTM" else sequence(False)
    projected = 3 * (feature == "projected")
    operands = layer.lstm(feature == "coupled", feature == "peepholes", projected)
    operands += [layer.state(projected or CELLS), layer.state(CELLS)]
    operands += layer.gates(lambda: layer.floats(CELLS)) if feature == "normalized" else []
    model = layer.model(name, x.shape, operands, cell_clip=0.9, proj_clip=0.6, **TANH)
    compare(model, tmp_path, x)


@hybrid_or_not
@pytest.mark.parametrize("merged", [False, True])
def test_bidirectional_lstm(hybrid, merged, tmp_path):
    layer, x = Layer(hybrid), sequence(merged)
    operands = [*layer.lstm(), *layer.lstm(), *(layer.state(CELLS) for _ in range(4)), *[-1] * 9]
    options = {"time_major": merged, "merge_outputs": merged, **TANH}
    model = layer.model("BIDIRECTIONAL_SEQUENCE_LSTM", x.shape, operands, 2 - merged, **options)
    compare(model, tmp_path, x)


@pytest.mark.parametrize("cell_step", [2**-11, 2**-13])
def test_integer_lstm(cell_step, tmp_path):
    layer, source, hidden = Layer(hybrid=True), (0.05, 3), (0.007, -5)
    graph, x = layer.graph, quantize(random_floats(BATCH, 200, WIDTH), I8, *source)
    operands = [graph.input(I8, x.shape, source), *layer.lstm()]
    for gate in range(4):
        scale = source[0] * graph.table.tensors[operands[1 + gate]].quantization.scale[0]
        operands[12 + gate] = graph.constant(
            quantize(random_floats(CELLS), np.int32, scale), (scale, 0)
        )
    operands += [layer.state(CELLS, I8, hidden), layer.state(CELLS, I16, (cell_step, 0)), *[-1] * 4]
    intermediates = [*(graph.tensor(shape=[0]) for _ in range(4)), graph.tensor(I8, [0], hidden)]
    options = {"intermediates": intermediates, "cell_clip": 10, **TANH}
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, dtype=I8, scheme=hidden, **options)
    compare(graph.returns(y), tmp_path, x)


def svdf(hybrid=False):
    layer, filters, memory = Layer(hybrid), 2 * CELLS, 3
    weights = layer.weights(filters, WIDTH), layer.weights(filters, memory)
    operands = [*weights, layer.floats(CELLS), layer.state(filters * memory)]
    return layer.model("SVDF", (BATCH, WIDTH), operands, rank=2, fused_activation_function=1)


def lstm(shape=(BATCH, STEPS, WIDTH)):
    layer = Layer()
    operands = [*layer.lstm(), layer.state(CELLS), layer.state(CELLS)]
    return layer.model("UNIDIRECTIONAL_SEQUENCE_LSTM", shape, operands, **TANH)


@pytest.mark.parametrize(
    ("model", "shape"),
    [(svdf(), (BATCH, WIDTH)), (svdf(True), (BATCH, WIDTH)), (lstm(), (BATCH, STEPS, WIDTH))],
)
def test_state_is_carried_only_by_the_function_that_returns_it(model, shape, tmp_path):
    program, reference, state = load(model, tmp_path), interpreter(model.bytes()), {}
    for x in (random_floats(*shape) for _ in range(4)):
        y, *states = program["main_with_state"].run_sync(x, **state).items()
        state = dict(states)
        assert_close([y[1]], invoke(reference, [x]))
        assert_close(program.run_sync(x), invoke(interpreter(model.bytes()), [x]))


def test_any_batch_and_any_length(tmp_path):
    program, x = load(lstm((-1, -1, WIDTH)), tmp_path), random_floats(7, 9, WIDTH)
    (full_output,) = program.run_sync(x).values()
    for rows, steps in ((1, 9), (3, 2), (3, 0), (0, 2)):
        assert_close(program.run_sync(x[:rows, :steps]), [full_output[:rows, :steps]])
