"""The small programs that calibration times: every kernel's examples grown, and sweeps of a few.

None is taken from any model. The sweeps are grids over what changes a kernel's rate.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, Location, Module, Port, Signature, Value
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.kernel import Example, Kernel
from mlrt_ops.core.types import TensorList
from mlrt_ops.kernels import KERNELS

_HERE = Location("calibration")
_GROWN = (1 << 12, 1 << 16, 1 << 19)  # Elements.
_NOISE = 1 << 23
_MOST_LAYERS = 8


@functools.cache
def _noise(dtype: DType) -> Array:
    values = np.random.default_rng(0).random(1 << 16) * (100 if dtype.kind in "iu" else 1) + 0.05
    return np.resize(values.astype(dtype), _NOISE)


def forget_noise() -> None:
    _noise.cache_clear()


def noise(*shape: int, dtype: Any = F32, skip: int = 0) -> Array:
    """Probes share this memory, so that all of them together need little."""
    start = skip % (_NOISE - math.prod(shape) + 1)
    return _noise(np.dtype(dtype))[start : start + math.prod(shape)].reshape(shape)


class Sketch:
    """Builds a function, and collects the inputs to call it with."""

    def __init__(self) -> None:
        self._builder = Builder(Signature(ENTRY, (), (), _HERE, exported=True), {})
        self.inputs: list[Array] = []

    def input(self, array: Array) -> Value:
        self.inputs.append(array)
        self._builder.params.append(self._builder.parameter(types.type_of(array)))
        return self._builder.params[-1]

    def noise(self, *shape: int, dtype: Any = F32) -> Value:
        return self.input(noise(*shape, dtype=dtype, skip=sum(x.size for x in self.inputs)))

    def constant(self, array: Any) -> Value:
        return self._builder.constant(array, _HERE)

    def op(self, name: str, *operands: Value, **attributes: Any) -> Value:
        return self._builder.emit(name, operands, attributes, _HERE)[0]

    def module(self, *results: Value) -> Module:
        def ports(values: Sequence[Value], prefix: str) -> tuple[Port, ...]:
            return tuple(Port(f"{prefix}{i}", types.public(v.type)) for i, v in enumerate(values))

        builder = self._builder
        builder.signature = attrs.evolve(
            builder.signature, params=ports(builder.params, "x"), results=ports(results, "y")
        )
        return Module({ENTRY: builder.finish(results, _HERE)})


Probe = Callable[[Sketch], Value]


def _on_floats(example: Example) -> bool:
    return any(isinstance(x, tuple) for x in example.operands)


def examples_of(kernel: Kernel) -> list[Example]:
    """The most ordinary first."""
    return sorted(kernel.examples, key=_on_floats, reverse=True)


def operands_of(example: Example, dtype: Any = F32) -> list[Any]:
    given = (noise(*x, dtype=dtype) if isinstance(x, tuple) else x for x in example.operands)
    return [x if isinstance(x, TensorList) or x is None else np.asarray(x) for x in given]


def _grow(
    kernel: Kernel, example: Example, dtype: Any, ends: Sequence[int], size: int, sketch: Sketch
) -> Value:
    """Every axis as long as one of the first operand's `ends` grows with it."""
    operands = operands_of(example, dtype)
    data = len(operands) - len(kernel.dynamic_names(len(operands), example.attributes))
    lengths = {operands[0].shape[end] for end in ends}
    growing = sum(length in lengths for length in operands[0].shape)
    factor = max(1, round((size / operands[0].size) ** (1 / growing)))
    values = []
    for index, (x, given) in enumerate(zip(operands, example.operands, strict=True)):
        repeats = [factor if length in lengths and index < data else 1 for length in x.shape]
        if isinstance(given, tuple):
            values.append(sketch.noise(*np.multiply(x.shape, repeats).astype(int), dtype=dtype))
        elif max(repeats, default=1) == 1:
            values.append(sketch.constant(x))
        elif x.size * math.prod(repeats) > _NOISE:
            raise ValueError("too large")
        else:
            values.append(sketch.input(np.tile(x, repeats)))
    return sketch.op(kernel.name, *values, **example.attributes)


def grown(kernel: Kernel) -> Iterator[list[list[Probe]]]:
    """Ladders of ever larger probes. Each rung has several ways to grow, which may not be valid."""
    for index, example in enumerate(examples_of(kernel)[:2]):
        for dtype in (F32, np.float64) if _on_floats(example) and not index else (F32,):
            ways = ((0, -1), (0,), (-1,))
            yield [
                [functools.partial(_grow, kernel, example, dtype, ends, size) for ends in ways]
                for size in _GROWN
            ]


def _layers(rows: int, depth: int, width: int, weights: int, sketch: Sketch) -> Value:
    """Products with enough constant matrices that they come from as far away as a model's do."""
    x = sketch.noise(rows, depth)
    for layer in range(min(_MOST_LAYERS, max(1, weights // (8 * depth * width)))):
        for shape in ((depth, width), (width, depth)):
            matrix = noise(*shape, skip=layer * 2 * depth * width + (shape[0] != depth) * 64)
            x = sketch.op("np.matmul", x, sketch.constant(matrix * np.float32(2 / shape[0])))
            x = sketch.op("np.add", x, sketch.constant(noise(shape[1])))
            x = sketch.op("nn.gelu" if shape[0] == depth else "nn.softmax", x)
    return x


def _product(batch: int, rows: int, depth: int, width: int, dtype: Any, sketch: Sketch) -> Value:
    a, b = (sketch.noise(batch, *shape, dtype=dtype) for shape in ((rows, depth), (depth, width)))
    return sketch.op("np.matmul", a, b)


def _conv(
    name: str,
    channels: tuple[int, int],
    size: Sequence[int],
    window: tuple[int, int],
    groups: int,
    sketch: Sketch,
) -> Value:
    """`window` is the taps and the stride, along every axis."""
    whole, rank = name.endswith("integer"), len(size)
    dtype, (taps, stride) = np.int8 if whole else F32, window
    x = sketch.noise(1, channels[0], *size, dtype=dtype)
    filters = noise(channels[1], channels[0] // groups, *[taps] * rank, dtype=dtype)
    rest = map(sketch.constant, [filters, np.int8(3), np.int8(0)] if whole else [filters])
    steps = {"pads": [taps // 2] * 2 * rank, "strides": [stride] * rank}
    y = sketch.op(name, x, *rest, groups=groups, **steps)
    # In a model it shares a stage with what follows it.
    bias = sketch.constant(noise(channels[1], *[1] * rank, dtype=np.int32 if whole else F32))
    y = sketch.op("nn.relu", sketch.op("np.add", y, bias))
    if whole:
        scale = map(sketch.constant, (np.int32(3 << 29), np.int32(40)))
        y = sketch.op("nn.multiply_fixed", y, *scale, rounding="twice")
        return sketch.op("np.astype", y, dtype=np.dtype(np.int8))
    pool = "nn.max_pool" if taps > 1 else "nn.average_pool"
    return sketch.op(pool, y, window=[2] * rank, strides=[2] * rank, padding="same_upper")


def _convs() -> Iterator[Probe]:
    images = [(2, 10, 24), (4, 20, 80), (12, 12, 12), (24, 24, 44), (96, 96, 6), (80, 80, 24)]
    for name in ("nn.conv", "nn.conv_integer"):
        for given, made, side in (*images, (280, 280, 10), (10, 10, 150), (20, 2, 100)):
            conv = functools.partial(_conv, name, (given, made), (side, side))
            yield from (functools.partial(conv, window, 1) for window in ((1, 1), (3, 1)))
            if given == made:
                yield from (functools.partial(conv, (3, stride), given) for stride in (1, 2))
            if given * made < 200:
                yield from (functools.partial(conv, window, 1) for window in ((5, 2), (7, 1)))
    signals = [(1, 1, 9000, 100, 2), (1, 40, 9000, 200, 50), (1, 200, 500, 200, 100)]
    signals += [(100, 100, 6, 3, 1), (100, 100, 300, 5, 1), (20, 20, 5000, 7, 1)]
    for given, made, length, taps, stride in signals:
        yield functools.partial(_conv, "nn.conv", (given, made), (length,), (taps, stride), 1)


def _integer_product(rows: int, depth: int, width: int, sketch: Sketch) -> Value:
    x, weights = sketch.noise(rows, depth, dtype="u1"), noise(depth, width, dtype="i1")
    rest = map(sketch.constant, (weights, np.uint8(3), np.int8(0)))
    return sketch.op("nn.matmul_integer", x, *rest)


def _chain(names: Sequence[str], rows: int, row: int, spread: bool, sketch: Sketch) -> Value:
    x, other = sketch.noise(rows, row), sketch.noise(*((rows, 1) if spread else (rows, row)))
    for name in names:
        x = sketch.op(name, x, *[other] * (KERNELS[name].arity[0] - 1))
    return x


def _outer(side: int, sketch: Sketch) -> Value:
    """Results of over 32 MB, which come fresh from the system and fit no cache."""
    x = sketch.op("np.add", sketch.noise(side, 1), sketch.noise(1, side))
    flat = sketch.op("np.reshape", x, shape=[-1])
    return sketch.op("np.multiply", flat, flat)


def _relayout(run: int, side: int, sketch: Sketch) -> Value:
    moved = sketch.op("np.transpose", sketch.noise(side, side, run), axes=[1, 0, 2])
    return sketch.op("np.reshape", moved, shape=[-1])


def _gather(rows: int, row: int, sketch: Sketch) -> Value:
    indices = sketch.input(np.arange(rows) * 7 % 1024)
    return sketch.op("np.take", sketch.constant(noise(1024, row)), indices, axis=0)


def _reduce(name: str, rows: int, row: int, axis: int, sketch: Sketch) -> Value:
    return sketch.op(name, sketch.noise(rows, row), axis=[axis])


def _pool(name: str, channels: int, side: int, sketch: Sketch) -> Value:
    return sketch.op(name, sketch.noise(1, channels, side, side), window=[2, 2], strides=[2, 2])


_CHAINS = (
    ("np.add",),
    ("np.tanh",),
    ("nn.relu",),
    ("np.multiply", "np.add", "np.maximum"),
    ("np.multiply", "np.add", "np.subtract") * 4,
    ("np.add", "nn.gelu"),
    ("np.multiply", "np.tanh", "np.add", "nn.sigmoid"),
    ("np.add", "nn.softmax"),
)


def sweeps() -> dict[str, Sequence[Probe]]:
    """By family."""
    grid, bind = itertools.product, functools.partial
    layers = [
        bind(_layers, rows, depth, width, weights)
        for rows, (depth, width), weights in grid(
            (1, 4, 12, 36, 108, 324),
            ((20, 28), (48, 96), (192, 320), (512, 1024)),
            (1 << 19, 24 << 20),
        )
        if weights < 1 << 20 or (depth == 512 and rows < 200)
    ]
    products = [
        bind(_product, batch, rows, depth, width, dtype)
        for (batch, rows, depth, width), dtype in grid(
            [(1, n, n, n) for n in (24, 96, 200, 400)]
            + [(10, 20, 40, 20), (10, 100, 40, 100), (10, 100, 100, 40), (1, 1, 600, 600)]
            + [(3, 700, 12, 700), (3, 700, 700, 12), (200, 6, 6, 6), (1, 3000, 20, 20)],
            (F32, np.float64),
        )
    ]
    sizes = ((24, 200), (100, 500), (1500, 24), (500, 700), (2000, 1100))
    loops = [
        bind(_chain, names, rows, row, spread)
        for names, (rows, row), spread in grid(_CHAINS, sizes, (False, True))
        if not (spread and len(names) < 3)
    ]
    return {
        "memory": [bind(_outer, 2900)],
        "matrix products": [*layers, *products],
        "integer products": [bind(_integer_product, n, 320, 640) for n in (1, 10, 100)],
        "convolutions": list(_convs()),
        "fused loops": loops,
        "copies": [
            *(bind(_relayout, r, round((n / r) ** 0.5)) for r, n in grid((1, 4, 48), _GROWN)),
            *(bind(_gather, rows, row) for rows, row in grid((20, 900), (16, 500))),
        ],
        "reductions": [
            *(
                bind(_reduce, *each)
                for each in grid(("np.sum", "np.max"), (30, 900), (12, 300), (0, 1))
            ),
            *(
                bind(_pool, *each)
                for each in grid(("nn.max_pool", "nn.average_pool"), (12,), (16, 90))
            ),
        ],
    }
