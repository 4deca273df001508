"""A tiny random language model in ONNX, laid out as Hugging Face's exporters lay out a Llama."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
MAX_POSITIONS = 512


class _Graph:
    """Collects nodes. `graph.MatMul(a, b)` adds one, and returns the name of its output."""

    def __init__(self):
        self.nodes, self.initializers = [], []

    def __getattr__(self, op_type):
        def add(*operands, output=None, **attributes):
            inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
            output = output or f"{op_type}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
            return output

        return add

    def _constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name


def decoder(layers=2, heads=4, cache_heads=2, width=8, vocabulary=64, seed=0):
    """Return a decoder with a key/value cache, rotary positions and grouped-query attention.

    `width` is that of one head. Each of the `cache_heads` serves `heads // cache_heads` queries.
    """
    g, rng = _Graph(), np.random.default_rng(seed)
    hidden, half = heads * width, width // 2

    def linear(x, rows, columns, output=None):
        return g.MatMul(x, rng.standard_normal((rows, columns)) / math.sqrt(rows), output=output)

    def normalize(x):
        mean_square = g.ReduceMean(g.Mul(x, x), axes=[-1])
        return g.Mul(g.Div(x, g.Sqrt(g.Add(mean_square, 1e-5))), rng.uniform(0.5, 1.5, hidden))

    def project(x, count):
        split = g.Reshape(linear(x, hidden, count * width), [0, 0, count, width])
        return g.Transpose(split, perm=[0, 2, 1, 3])

    def rotate(x):
        low, high = g.Slice(x, [0], [half], [3]), g.Slice(x, [half], [width], [3])
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=3), sin))

    def extend_cache(name, new):
        """Append to the cache, and return it with a copy of each head for each of its queries."""
        present = g.Concat(f"past_key_values.{name}", new, axis=2, output=f"present.{name}")
        batch, total = (g.Gather(g.Shape(present), [axis]) for axis in (0, 2))
        grouped = g.Concat(batch, [cache_heads, heads // cache_heads], total, [width], axis=0)
        repeated = g.Expand(g.Unsqueeze(present, [2]), grouped)
        return g.Reshape(repeated, g.Concat(batch, [heads], total, [width], axis=0))

    angles = np.outer(np.arange(MAX_POSITIONS), np.tile(1e4 ** (-np.arange(half) / half), 2))
    cos, sin = (g.Unsqueeze(g.Gather(f(angles), "position_ids"), [1]) for f in (np.cos, np.sin))
    past = g.Gather(g.Shape("past_key_values.0.key"), 2)
    total = g.Add(past, g.Gather(g.Shape("input_ids"), 1))
    is_earlier = g.LessOrEqual(g.Range(0, total, 1), g.Unsqueeze(g.Range(past, total, 1), [1]))
    is_real = g.Unsqueeze(g.Greater("attention_mask", 0), [1, 2])
    mask = g.Where(g.And(is_earlier, is_real), 0.0, np.finfo(np.float32).min)

    x = g.Gather(rng.standard_normal((vocabulary, hidden)), "input_ids")
    for layer in range(layers):
        y = normalize(x)
        keys = extend_cache(f"{layer}.key", rotate(project(y, cache_heads)))
        values = extend_cache(f"{layer}.value", project(y, cache_heads))
        scores = g.MatMul(rotate(project(y, heads)), g.Transpose(keys, perm=[0, 1, 3, 2]))
        weights = g.Softmax(g.Add(g.Mul(scores, width**-0.5), mask), axis=-1)
        mixed = g.Reshape(g.Transpose(g.MatMul(weights, values), perm=[0, 2, 1, 3]), [0, 0, hidden])
        x = g.Add(x, linear(mixed, hidden, hidden))
        y = normalize(x)
        gate, up = linear(y, hidden, 2 * hidden), linear(y, hidden, 2 * hidden)
        x = g.Add(x, linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), 2 * hidden, hidden))
    linear(normalize(x), hidden, vocabulary, output="logits")

    port = helper.make_tensor_value_info
    parts = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    new, old = "sequence_length", "past_sequence_length"
    both = f"{old} + {new}"
    inputs = [
        port("input_ids", INT64, ["batch_size", new]),
        port("attention_mask", INT64, ["batch_size", both]),
        port("position_ids", INT64, ["batch_size", new]),
        *(
            port(f"past_key_values.{x}", FLOAT, ["batch_size", cache_heads, old, width])
            for x in parts
        ),
    ]
    outputs = [
        port("logits", FLOAT, ["batch_size", new, vocabulary]),
        *(port(f"present.{x}", FLOAT, ["batch_size", cache_heads, both, width]) for x in parts),
    ]
    graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.initializers)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def greedy_tokens(path, prompt, count):
    """Return the next `count` tokens by onnxruntime, which reads the whole text again for each."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    empty_cache = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
        for x in session.get_inputs()
        if x.name.startswith("past_key_values.")
    }
    text = list(prompt)
    for _ in range(count):
        ids = np.array([text], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(text))[None],
        }
        (logits,) = session.run(["logits"], inputs | empty_cache)
        text.append(int(logits[0, -1].argmax()))
    return text[len(prompt) :]
