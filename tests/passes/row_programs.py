"""Seeded random programs that end in selections, as text, with their inputs."""

import random

import numpy as np

from mlrt.text import parser
from mlrt_ops.core.types import TensorType

WIDTH = 8
# The sizes that each input declares, or None for its own name. Sizes that differ in name may be
# given as 1, or wrongly.
_INPUTS = {"x": ("b", "s", WIDTH), "y": ("b2", "s2", WIDTH), "m": ("b", "s3", 1)}
_UNARY = ["np.tanh({})", "nn.softmax({}) {{axis = AXIS}}", "np.cumsum({}) {{axis = AXIS}}"]
_KEYS = [
    "0",
    "0",
    "-1",
    "-1",
    "1",
    "-2",
    "5",
    ":1",
    ":2",
    "-1:",
    "-2:",
    "1:3",
    "-3:-1",
    ":4:2",
    "1:",
]


class RandomProgram:
    """Builds `text` op by op. Every value in `self._pool` has the shape (batch, rows, WIDTH)."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._lines, self._static = [], self._random.random() < 0.3
        self._pool = ["%x", "%x", "%y"]
        steps = [self._unary, self._binary, self._binary, self._dense, self._norm, self._attention]
        steps += [self._flattened, self._rotated, self._transposed]
        self._callee = ""
        for _ in range(self._random.randint(2, 7)):
            if self._lines and not self._callee and self._random.random() < 0.15:
                self._move_into_callee()
            step = self._random.choice(steps)
            self._pool.append(step(self._pick()))
        if not self._callee and self._random.random() < 0.2:
            self._move_into_callee()
        last = self._pool[-1]
        results = [self._selection(last)]
        while self._random.random() < 0.35:
            results.append(self._selection(self._random.choice([last, self._pick()])))
        if self._random.random() < 0.2:
            results.append(self._emit(f"np.shape({self._pick()})"))
        if self._callee and self._random.random() < 0.3:
            results.append(self._selection("%p"))
        if self._random.random() < 0.1:
            results.append(self._pick())
        self.text = self._callee + self._function("main", results, "!mlrt.tensor")

    def _function(self, name, results, result_type):
        params = ", ".join(f"%{name}: {self._type(shape)}" for name, shape in _INPUTS.items())
        outputs = ", ".join([result_type] * len(results))
        body = "\n".join([*self._lines, f"return {', '.join(results)}"])
        return f"func.func @{name}({params}) -> ({outputs}) {{\n{body}\n}}\n"

    def _move_into_callee(self):
        """Make the ops so far a function of two results, and start again with a call of it."""
        type = self._type(_INPUTS["x"]) if self._static else "tensor<?x?x?xf64>"
        # An unused result goes, and its errors with it, so only the one that is used can fail.
        results = [self._random.choice([self._dense("%x"), self._pool[-1]]), self._pool[-1]]
        self._callee = self._function("inner", results, type)
        self._lines = ["%p, %q = mlrt.call(%x, %y, %m) {callee = @inner}"]
        self._pool = ["%q"]

    def inputs(self):
        """Arrays for one call. Their sizes mostly agree."""
        choose = self._random.choice
        batch, rows = choose([1, 2, 3]), choose([0, 1, 2, 3, 6, 6, 7, 7])
        if "copy_zeros = true" in self.text:
            rows = rows or 2  # A reshape would mistake the empty axis for a size to copy.
        sizes = {"b": batch, "s": rows, "b2": choose([batch] * 5 + [1, 2])}
        sizes |= {name: choose([rows] * 8 + [1, 1, 4]) for name in ("s2", "s3")}
        generator = np.random.default_rng(self._random.randrange(100))
        shapes = [[self._size(size) or sizes[size] for size in shape] for shape in _INPUTS.values()]
        return [generator.standard_normal(shape) for shape in shapes]

    def _size(self, size):
        if isinstance(size, int):
            return size
        return {"b": 16, "s": 64}[size[0]] if self._static else None

    def _type(self, shape):
        sizes = "".join(f"{self._size(size) or '?'}x" for size in shape)
        names = ", ".join(f'"{"" if self._size(size) else size}"' for size in shape)
        return f"tensor<{sizes}f64, [{names}]>"

    def _pick(self):
        return self._random.choice(self._pool[-2:] * 3 + self._pool)

    def _emit(self, op):
        self._lines.append(f"%v{len(self._lines)} = {op}")
        return f"%v{len(self._lines) - 1}"

    def _constant(self, value):
        array = np.asarray(value)
        type = TensorType(array.dtype, array.shape)
        return self._emit(f"np.const() {{value = dense<{array.tolist()}> : {type}}}")

    def _weights(self, *shape):
        generator = np.random.default_rng(self._random.randrange(100))
        return self._constant(generator.standard_normal(shape).round(2) / 2)

    def _reshape(self, x, like, sizes):
        """Reshape as exporters do, with sizes that are read from `like` at run time."""
        shape = self._emit(f"mlrt.dims({like}) {{sizes = {sizes}}}".replace("'", '"'))
        copies = self._random.choice(["true", "false"])
        return self._emit(f"np.reshape({x}, {shape}) {{copy_zeros = {copies}}}")

    def _unary(self, x):
        axis = str(self._random.choice([-1, -1, -1, 0, 1]))
        return self._emit(self._random.choice(_UNARY).format(x).replace("AXIS", axis))

    def _binary(self, x):
        other = self._random.choice([self._pick(), self._pick(), "%m", self._weights(WIDTH)])
        operands = self._random.sample([x, other], 2)
        return self._emit(f"np.{self._random.choice(['add', 'multiply'])}({', '.join(operands)})")

    def _dense(self, x):
        return self._emit(f"np.matmul({x}, {self._weights(WIDTH, WIDTH)})")

    def _norm(self, x):
        if self._random.random() < 0.5:
            return self._emit(f"nn.layer_norm({x}, {self._weights(WIDTH)}, {self._weights(WIDTH)})")
        axis = self._random.choice([-1, -1, 0, 1])
        mean = self._emit(f"np.mean({x}) {{axis = [{axis}], keepdims = true}}")
        return self._emit(f"np.subtract({x}, {mean})")

    def _heads(self, x, like):
        sizes = self._random.choice([["d0", "d1", "-1", "4"], ["d0", "-1", "2", "4"]])
        heads = self._reshape(self._dense(x), like, sizes)
        return self._emit(f"np.transpose({heads}) {{axes = [0, 2, 1, 3]}}")

    def _attention(self, x):
        like = self._random.choice([x, x, x, "%x"])
        queries, keys, values = (self._heads(x, like) for _ in range(3))
        keys = self._emit(f"np.transpose({keys}) {{axes = [0, 1, 3, 2]}}")
        scores = self._emit(f"np.matmul({queries}, {keys})")
        if self._random.random() < 0.7:
            mask = self._emit("np.expand_dims(%m) {axis = [1]}")
            scores = self._emit(f"np.add({scores}, {mask})")
        mixed = self._emit(f"np.matmul({self._emit(f'nn.softmax({scores})')}, {values})")
        mixed = self._emit(f"np.transpose({mixed}) {{axes = [0, 2, 1, 3]}}")
        sizes = self._random.choice([["d0", "d1", "-1"], ["d0", "d1", "8"], ["d0", "-1", "8"]])
        merged = self._reshape(mixed, self._random.choice([like, mixed]), sizes)
        return self._emit(f"np.add({self._dense(merged)}, {x})")

    def _flattened(self, x):
        rows = self._dense(self._emit(f"np.reshape({x}) {{shape = [-1, {WIDTH}]}}"))
        sizes = self._random.choice([["d0", "d1", "8"], ["d0", "d1", "-1"], ["d1", "d0", "8"]])
        return self._reshape(rows, self._random.choice([x, x, "%x"]), sizes)

    def _rotated(self, x):
        low = self._emit(f"nn.slice({x}) {{starts = [0], ends = [4], axes = [2]}}")
        high = self._emit(
            f'np.getitem({self._random.choice([x, self._pick()])}) {{key = "..., 4:"}}'
        )
        return self._emit(f"np.concatenate({high}, {low}) {{axis = -1}}")

    def _transposed(self, x):
        swapped = self._emit(f"np.transpose({x}) {{axes = [1, 0, 2]}}")
        return self._emit(f"np.transpose({self._dense(swapped)}) {{axes = [1, 0, 2]}}")

    def _selection(self, x):
        choose, axis = self._random.choice, self._random.choice([1, 1, 1, 1, 0, 2])
        form = choose(["getitem", "getitem", "take", "slice", "array"])
        if form == "take":
            index = self._constant(choose([0, -1, 2, [0], [[-1]], [2, 0], [[-1, -3]], [0, -1]]))
            return self._emit(f"np.take({x}, {index}) {{axis = {axis}}}")
        if form == "array":
            key = ", ".join("?" if a == axis else choose([":", ":", "0", "-2:"]) for a in range(3))
            index = self._constant(choose([[1, 0], [-1], 1, [-2, -1]]))
            return self._emit(f'np.getitem({x}, {index}) {{key = "{key}"}}')
        if form == "slice":
            start, end = choose([(0, 1), (-1, 2**63 - 1), (-2, 2**31 - 1), (1, 3), (0, -1)])
            bounds = f"starts = [{start}], ends = [{end}], axes = [{axis}]"
            return self._emit(f"nn.slice({x}) {{{bounds}}}")
        key = [choose(_KEYS) if a == axis or self._random.random() < 0.2 else ":" for a in range(3)]
        if self._random.random() < 0.2:
            key.insert(choose(range(3)), "None")
        return self._emit(f'np.getitem({x}) {{key = "{", ".join(key)}"}}')

    def module(self):
        return parser.parse(self.text)
