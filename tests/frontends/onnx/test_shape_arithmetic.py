"""Random graphs of the shape arithmetic that exporters write, which is folded at compile time.

`python -m tests.frontends.onnx.test_shape_arithmetic 5000` is the long form.
"""

import random
import sys

import numpy as np
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.helpers import assert_same

SIZES = [(1, 1), (3, 1), (1, 4), (2, 2), (5, 7), (0, 3), (2, 0)]


class RandomGraph:
    """A graph in which each new matrix or one-element vector is computed from earlier ones."""

    def __init__(self, seed):
        self.random, self.nodes, self.initializers = random.Random(seed), [], {}
        self.matrices, self.numbers = ["x"], []
        self.numbers += [self.size("x", axis) for axis in (0, 1)]
        for _ in range(10):
            self.numbers.append(self.random.choice(self.number_makers())())
            self.matrices.append(self.random.choice(self.matrix_makers())())

    def op(self, name, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(name, " ".join(names), f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.initializers[name := f"c{len(self.initializers)}"] = value
        return name

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def number(self):
        pick = self.random.choice
        return pick(self.numbers) if self.random.random() < 0.7 else [pick([-2, -1, 0, 1, 2, 3])]

    def number_makers(self):
        op, pick, x = self.op, self.random.choice, self.random.choice(self.matrices)
        a, b, c = self.number(), self.number(), self.number()
        return [
            lambda: self.size(x, pick([0, -1])),
            lambda: op(pick(["Add", "Sub", "Mul", "Min", "Max"]), a, b),
            lambda: op(pick(["Div", "Mod"]), op("Mul", a, pick([b, [2]])), [pick([2, -2, 3])]),
            lambda: op("Where", op(pick(["Equal", "Less"]), a, b), c, a),
            lambda: op(pick(["Neg", "Abs"]), a),
            lambda: op("Cast", op("Cast", a, to=pick([1, 2, 6, 9])), to=7),
            lambda: op("ReduceProd", op("Shape", x)),
        ]

    def matrix_makers(self):
        op, pick, x = self.op, self.random.choice, self.random.choice(self.matrices)
        a, b, axis = self.number(), self.number(), pick([0, 1])

        def concat(*parts):
            return op("Concat", *parts, axis=0)

        def clamp(n):
            return op("Min", op("Abs", n), [9])

        def make_range():
            ends = [op("Squeeze", n) for n in (a, b)]
            return op("Unsqueeze", op("Range", *ends, pick([1, 2, -1])), [axis])

        def make_expand():
            return op("Expand", op("ReduceSum", x, [0]), concat(self.size(x, axis), [1]))

        return [
            lambda: op("Slice", x, a, pick([b, [2**62], [-(2**62)]]), [axis], [pick([1, 2, -1])]),
            lambda: op("Slice", x, [0], a, [axis]),
            lambda: op("Reshape", x, concat(op("Max", self.size(x, axis), [1]), [-1])),
            lambda: op("Concat", x, x, axis=axis),
            lambda: op("Transpose", x),
            lambda: op("Pad", x, concat(clamp(a), [0, 1], self.size(x, axis))),
            lambda: op("Tile", x, concat(clamp(a), [1])),
            lambda: op("Add", op("ReduceSum", x, [axis]), x),
            make_range,
            make_expand,
        ]


def check(seed):
    """Compare one graph with onnxruntime, and return the number of sizes that both could run."""
    graph = RandomGraph(seed)
    outputs = " ".join(graph.numbers + graph.matrices[1:])
    model = model_of(graph.nodes, {}, outputs, graph.initializers)
    model.graph.input.append(helper.make_tensor_value_info("x", 7, ["rows", "columns"]))
    program, session, compared = load(model), onnxruntime_session(model), 0
    for rows, columns in SIZES:
        feed = {"x": np.arange(rows * columns).reshape(rows, columns)}
        try:
            want = session.run(None, feed)
        except (failures.Fail, failures.InvalidArgument):
            continue
        assert_same(list(program.run_sync(feed).values()), want)
        compared += 1
    return compared


def test_random_graphs_match_onnxruntime():
    assert sum(map(check, range(60))) > 300


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print(f"seed {seed}: {check(seed)} sizes")
