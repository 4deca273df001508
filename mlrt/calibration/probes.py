"""The small programs that calibration times: each kernel's examples scaled up, and shape sweeps.

No probe is taken from a real model. A *sweep* is a grid over the sizes that change a kernel's rate.
A kernel joins a sweep through the `sweep` field of its definition.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, Location, Module, Port, Signature, Value
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.kernel import Example, Kernel
from mlrt_ops.core.types import TensorList
from mlrt_ops.core.work import Sweep
from mlrt_ops.kernels import KERNELS

_LOCATION = Location("calibration")
_LADDER_SIZES = (1 << 12, 1 << 16, 1 << 19)  # Elements of the first operand, on each rung.
_NOISE_ELEMENTS = 1 << 23  # The size of the largest operand.
_MOST_LAYERS = 8  # More would only make a probe slower to compile.
_F32_BYTES = 4


@functools.cache
def _noise_buffer(dtype: DType) -> Array:
    values = np.random.default_rng(0).random(1 << 16) * (100 if dtype.kind in "iu" else 1) + 0.05
    return np.resize(values.astype(dtype), _NOISE_ELEMENTS)


def forget_noise() -> None:
    """Free the buffers behind `noise`."""
    _noise_buffer.cache_clear()


def noise(*shape: int, dtype: Any = F32, skip: int = 0) -> Array:
    """Return positive random numbers: a view, `skip` elements into a buffer that probes share."""
    start = skip % (_NOISE_ELEMENTS - math.prod(shape) + 1)
    return _noise_buffer(np.dtype(dtype))[start : start + math.prod(shape)].reshape(shape)


class Sketch:
    """Builds the function of a probe, and collects the inputs to call it with."""

    def __init__(self) -> None:
        self._builder = Builder(Signature(ENTRY, (), (), _LOCATION, exported=True), {})
        self.inputs: list[Array] = []

    def input(self, array: Array) -> Value:
        """Add a parameter to the function, to be called with `array`."""
        self.inputs.append(array)
        self._builder.params.append(self._builder.parameter(types.type_of(array)))
        return self._builder.params[-1]

    def noise(self, *shape: int, dtype: Any = F32) -> Value:
        """Add a parameter, to be called with random numbers that no earlier input has."""
        return self.input(noise(*shape, dtype=dtype, skip=sum(x.size for x in self.inputs)))

    def constant(self, array: Any) -> Value:
        return self._builder.constant(array, _LOCATION)

    def op(self, name: str, *operands: Value, **attributes: Any) -> Value:
        return self._builder.emit(name, operands, attributes, _LOCATION)[0]

    def module(self, *results: Value) -> Module:
        def ports(values: Sequence[Value], prefix: str) -> tuple[Port, ...]:
            return tuple(
                Port(f"{prefix}{i}", types.erase_internal_dims(v.type))
                for i, v in enumerate(values)
            )

        builder = self._builder
        builder.signature = attrs.evolve(
            builder.signature, params=ports(builder.params, "x"), results=ports(results, "y")
        )
        return Module({ENTRY: builder.finish(results, _LOCATION)})


Probe = Callable[[Sketch], Value]


def _has_random_floats(example: Example) -> bool:
    return any(isinstance(x, tuple) for x in example.operands)


def examples_of(kernel: Kernel) -> list[Example]:
    """Return the kernel's examples, with those on floats first, as they are the most typical."""
    return sorted(kernel.examples, key=_has_random_floats, reverse=True)


def operands_of(example: Example, dtype: Any = F32) -> list[Any]:
    """Return the example's operands as values, with random numbers of `dtype` for each shape."""
    operands = (noise(*x, dtype=dtype) if isinstance(x, tuple) else x for x in example.operands)
    return [x if isinstance(x, TensorList) or x is None else np.asarray(x) for x in operands]


def _scaled_example(
    kernel: Kernel,
    example: Example,
    dtype: Any,
    seed_axes: Sequence[int],
    size: int,
    sketch: Sketch,
) -> Value:
    """Build the example with a first operand of about `size` elements.

    The first operand's `seed_axes` grow, and so does every other axis of the same length.
    """
    operands = operands_of(example, dtype)
    data_count = len(operands) - len(kernel.dynamic_names(len(operands), example.attributes))
    lengths = {operands[0].shape[axis] for axis in seed_axes}
    growing = sum(length in lengths for length in operands[0].shape)
    factor = max(1, round((size / operands[0].size) ** (1 / growing)))
    values = []
    for index, (x, original) in enumerate(zip(operands, example.operands, strict=True)):
        repeats = [factor if length in lengths and index < data_count else 1 for length in x.shape]
        if isinstance(original, tuple):
            values.append(sketch.noise(*np.multiply(x.shape, repeats).astype(int), dtype=dtype))
        elif max(repeats, default=1) == 1:
            values.append(sketch.constant(x))
        elif x.size * math.prod(repeats) > _NOISE_ELEMENTS:
            raise ValueError("too large")
        else:
            values.append(sketch.input(np.tile(x, repeats)))
    return sketch.op(kernel.name, *values, **example.attributes)


def scaled_examples(kernel: Kernel) -> Iterator[list[list[Probe]]]:
    """Yield ladders, which are lists of ever larger probes, made from the kernel's examples.

    Each rung of a ladder lists several ways to grow the example, not all of which need be valid.
    """
    for index, example in enumerate(examples_of(kernel)[:2]):
        for dtype in (F32, np.float64) if _has_random_floats(example) and not index else (F32,):
            seed_choices = ((0, -1), (0,), (-1,))
            yield [
                [
                    functools.partial(_scaled_example, kernel, example, dtype, seed_axes, size)
                    for seed_axes in seed_choices
                ]
                for size in _LADDER_SIZES
            ]


def _kernels_in(sweep: Sweep) -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if kernel.sweep is sweep]


def _dense_layers(
    kernel: Kernel, rows: int, depth: int, width: int, weight_bytes: int, sketch: Sketch
) -> Value:
    """Build dense layers with about `weight_bytes` of weights, for realistic cache misses."""
    x = sketch.noise(rows, depth)
    for layer in range(min(_MOST_LAYERS, max(1, weight_bytes // (2 * _F32_BYTES * depth * width)))):
        for shape in ((depth, width), (width, depth)):
            matrix = noise(*shape, skip=layer * 2 * depth * width + (shape[0] != depth) * 64)
            x = sketch.op(kernel.name, x, sketch.constant(matrix * np.float32(2 / shape[0])))
            x = sketch.op("np.add", x, sketch.constant(noise(shape[1])))
            x = sketch.op("nn.gelu" if shape[0] == depth else "nn.softmax", x)
    return x


def _batched_matmul(
    kernel: Kernel, batch: int, rows: int, depth: int, width: int, dtype: Any, sketch: Sketch
) -> Value:
    a, b = (sketch.noise(batch, *shape, dtype=dtype) for shape in ((rows, depth), (depth, width)))
    return sketch.op(kernel.name, a, b)


def _conv_layer(
    kernel: Kernel,
    channels: tuple[int, int],
    size: Sequence[int],
    window: tuple[int, int],
    groups: int,
    sketch: Sketch,
) -> Value:
    """Build a convolution with the ops that follow it in a model, which share its loop nest.

    `channels` is (input, output), and `window` is (taps, stride) along every axis.
    """
    (in_channels, out_channels), (taps, stride), rank = channels, window, len(size)
    is_integer = kernel.sweep is Sweep.INTEGER_CONV
    dtype = np.int8 if is_integer else F32
    x = sketch.noise(1, in_channels, *size, dtype=dtype)
    filters = noise(out_channels, in_channels // groups, *[taps] * rank, dtype=dtype)
    zero_points = [np.int8(3), np.int8(0)] if is_integer else []
    constants = map(sketch.constant, [filters, *zero_points])
    geometry = {"pads": [taps // 2] * 2 * rank, "strides": [stride] * rank}
    y = sketch.op(kernel.name, x, *constants, groups=groups, **geometry)
    bias = sketch.constant(noise(out_channels, *[1] * rank, dtype=np.int32 if is_integer else F32))
    y = sketch.op("nn.relu", sketch.op("np.add", y, bias))
    if is_integer:
        scale = map(sketch.constant, (np.int32(3 << 29), np.int32(40)))
        y = sketch.op("nn.multiply_fixed", y, *scale, rounding="twice")
        return sketch.op("np.astype", y, dtype=np.dtype(np.int8))
    pool = "nn.max_pool" if taps > 1 else "nn.average_pool"
    return sketch.op(pool, y, window=[2] * rank, strides=[2] * rank, padding="same_upper")


# (input channels, output channels, side)
_IMAGES = (
    *((2, 10, 24), (4, 20, 80), (12, 12, 12), (24, 24, 44), (96, 96, 6), (80, 80, 24)),
    *((280, 280, 10), (10, 10, 150), (20, 2, 100)),
)
# (input channels, output channels, length, taps, stride)
_SIGNALS = (
    *((1, 1, 9000, 100, 2), (1, 40, 9000, 200, 50), (1, 200, 500, 200, 100)),
    *((100, 100, 6, 3, 1), (100, 100, 300, 5, 1), (20, 20, 5000, 7, 1)),
)


def _conv_sweep() -> Iterator[Probe]:
    for kernel in (*_kernels_in(Sweep.CONV), *_kernels_in(Sweep.INTEGER_CONV)):
        for inputs, outputs, side in _IMAGES:
            conv = functools.partial(_conv_layer, kernel, (inputs, outputs), (side, side))
            yield from (functools.partial(conv, window, 1) for window in ((1, 1), (3, 1)))
            if inputs == outputs:  # Depthwise.
                yield from (functools.partial(conv, (3, stride), inputs) for stride in (1, 2))
            if inputs * outputs < 200:  # Wide windows are quick enough only with few channels.
                yield from (functools.partial(conv, window, 1) for window in ((5, 2), (7, 1)))
    for kernel in _kernels_in(Sweep.CONV):
        for inputs, outputs, length, taps, stride in _SIGNALS:
            yield functools.partial(
                _conv_layer, kernel, (inputs, outputs), (length,), (taps, stride), 1
            )


def _integer_matmul(kernel: Kernel, rows: int, depth: int, width: int, sketch: Sketch) -> Value:
    x, weights = sketch.noise(rows, depth, dtype="u1"), noise(depth, width, dtype="i1")
    constants = map(sketch.constant, (weights, np.uint8(3), np.int8(0)))
    return sketch.op(kernel.name, x, *constants)


def _fused_chain(
    names: Sequence[str], rows: int, columns: int, sketch: Sketch, *, broadcasts: bool
) -> Value:
    """Build a chain of the kernels `names`. With `broadcasts`, their second operand is a column."""
    x, other = (
        sketch.noise(rows, columns),
        sketch.noise(*((rows, 1) if broadcasts else (rows, columns))),
    )
    for name in names:
        x = sketch.op(name, x, *[other] * (KERNELS[name].arity[0] - 1))
    return x


def _outer_sum(side: int, sketch: Sketch) -> Value:
    """Build a probe whose results, of over 32 MB, come fresh from the system and fit no cache."""
    x = sketch.op("np.add", sketch.noise(side, 1), sketch.noise(1, side))
    flat = sketch.op("np.reshape", x, shape=[-1])
    return sketch.op("np.multiply", flat, flat)


def _relayout(run: int, side: int, sketch: Sketch) -> Value:
    """Build a transposing copy in which `run` elements at a time stay adjacent."""
    moved = sketch.op("np.transpose", sketch.noise(side, side, run), axes=[1, 0, 2])
    return sketch.op("np.reshape", moved, shape=[-1])


def _gather(kernel: Kernel, rows: int, columns: int, sketch: Sketch) -> Value:
    indices = sketch.input(np.arange(rows) * 7 % 1024)
    return sketch.op(kernel.name, sketch.constant(noise(1024, columns)), indices, axis=0)


def _reduce(kernel: Kernel, rows: int, columns: int, axis: int, sketch: Sketch) -> Value:
    return sketch.op(kernel.name, sketch.noise(rows, columns), axis=[axis])


def _pool(kernel: Kernel, channels: int, side: int, sketch: Sketch) -> Value:
    return sketch.op(
        kernel.name, sketch.noise(1, channels, side, side), window=[2, 2], strides=[2, 2]
    )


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


def _grid(build: Callable[..., Value], *arguments: Iterable[Any]) -> list[Probe]:
    """Return a probe for each combination of `build`'s arguments."""
    return [functools.partial(build, *values) for values in itertools.product(*arguments)]


def _matmul_sweep() -> Iterator[Probe]:
    few_bytes, many_bytes = 1 << 19, 24 << 20  # Weights that fit in a cache, and ones that do not.
    layer_sizes = ((20, 28), (48, 96), (192, 320), (512, 1024))
    # (batch, rows, depth, width)
    shapes = [(1, n, n, n) for n in (24, 96, 200, 400)]
    shapes += [(10, 20, 40, 20), (10, 100, 40, 100), (10, 100, 100, 40), (1, 1, 600, 600)]
    shapes += [(3, 700, 12, 700), (3, 700, 700, 12), (200, 6, 6, 6), (1, 3000, 20, 20)]
    for kernel in _kernels_in(Sweep.MATMUL):
        for rows, (depth, width) in itertools.product((1, 4, 12, 36, 108, 324), layer_sizes):
            yield functools.partial(_dense_layers, kernel, rows, depth, width, few_bytes)
            if depth == 512 and rows < 200:
                yield functools.partial(_dense_layers, kernel, rows, depth, width, many_bytes)
        for shape, dtype in itertools.product(shapes, (F32, np.float64)):
            yield functools.partial(_batched_matmul, kernel, *shape, dtype)


def _fused_loop_sweep() -> Iterator[Probe]:
    sizes = ((24, 200), (100, 500), (1500, 24), (500, 700), (2000, 1100))
    for names, (rows, columns) in itertools.product(_CHAINS, sizes):
        yield functools.partial(_fused_chain, names, rows, columns, broadcasts=False)
        if len(names) >= 3:
            yield functools.partial(_fused_chain, names, rows, columns, broadcasts=True)


def sweeps() -> dict[str, Sequence[Probe]]:
    """Return the probes of every sweep, by the label that calibration shows while timing them."""
    relayouts = [
        functools.partial(_relayout, run, round((size / run) ** 0.5))
        for run, size in itertools.product((1, 4, 48), _LADDER_SIZES)
    ]
    return {
        "memory": [functools.partial(_outer_sum, 2900)],
        "matrix products": list(_matmul_sweep()),
        "integer products": _grid(
            _integer_matmul, _kernels_in(Sweep.INTEGER_MATMUL), (1, 10, 100), (320,), (640,)
        ),
        "convolutions": list(_conv_sweep()),
        "fused loops": list(_fused_loop_sweep()),
        "copies": [*relayouts, *_grid(_gather, _kernels_in(Sweep.GATHER), (20, 900), (16, 500))],
        "reductions": [
            *_grid(_reduce, _kernels_in(Sweep.REDUCTION), (30, 900), (12, 300), (0, 1)),
            *_grid(_pool, _kernels_in(Sweep.POOL), (12,), (16, 90)),
        ],
    }
