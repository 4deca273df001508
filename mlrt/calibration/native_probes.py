"""The probes for native code: a few layers each, of seeded random kinds and sizes.

No probe is taken from a real model. Between them they reach every kind of microkernel, with
epilogues, bands and loops, at sizes from a few elements to more than a cache holds.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.api.program import Program
from mlrt.api.variables import Variable
from mlrt.calibration.probes import Probe, Sketch, kernels_in, noise
from mlrt.ir.graph import Value
from mlrt.tracing.control_flow import while_loop
from mlrt.tracing.function import trace
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import F32, I32
from mlrt_ops.core.forests import INDEX, Forest
from mlrt_ops.core.work import Sweep

_I8, _U8 = np.dtype(np.int8), np.dtype(np.uint8)
_MAX_LAYER_FLOPS = 50_000_000  # Half a millisecond or so. More would only take longer to time.
_MAX_IMAGE_ELEMENTS = 1_200_000
_CHANNELS = (8, 12, 16, 20, 28, 32, 40, 56, 64, 80, 112, 128, 176, 208, 256, 352, 448, 704)
WEIGHT_FORMATS = ("float32", "float16", "int8", "4-bit", "4-bit rounded")


def _size(rng: random.Random, low: float, high: float) -> int:
    """Return a size that is as likely in one octave as in another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def _shape(x: Value) -> tuple[int, ...]:
    shape: Any = types.shape_of(x.type)
    return tuple(shape)


def _weights(*shape: int, fan_in: int) -> Any:
    """Return weights that keep values near 1, since subnormal numbers would be slow."""
    return noise(*shape) * np.float32(1.8 / fan_in)


def _activation(name: str, x: Value, sketch: Sketch) -> Value:
    def scalar(value: float) -> Value:
        return sketch.constant(np.float32(value))

    if name == "swish":
        return sketch.op("np.multiply", x, sketch.op("nn.sigmoid", x))
    if name == "hard swish":
        gate = sketch.op("np.maximum", sketch.op("np.add", x, scalar(3)), scalar(0))
        gate = sketch.op("np.divide", sketch.op("np.minimum", gate, scalar(6)), scalar(6))
        return sketch.op("np.multiply", x, gate)
    if name == "nn.layer_norm":
        return sketch.op(name, x, *(sketch.constant(noise(_shape(x)[-1])) for _ in range(2)))
    return sketch.op(name, x) if name else x


def _product(weight_format: str, x: Value, width: int, sketch: Sketch) -> Value:
    """Multiply `x` by new constant weights, stored in one of `WEIGHT_FORMATS`."""
    depth = _shape(x)[-1]
    if weight_format == "int8":
        codes = noise(depth, width, dtype=_I8) - np.int8(50)
        scale, zero = sketch.constant(np.float32(0.1)), sketch.constant(np.uint8(3))
        constants = sketch.constant(codes), zero, sketch.constant(np.int8(0))
        (kernel,) = kernels_in(Sweep.INTEGER_MATMUL)
        sums = sketch.op(kernel.name, sketch.op("nn.quantize", x, scale, zero), *constants)
        floats = sketch.op("np.astype", sums, dtype=F32)
        return sketch.op("np.multiply", floats, sketch.constant(np.float32(0.01 / depth)))
    if weight_format.startswith("4-bit"):
        codes, scales = (
            noise(width, depth // 2, dtype=_U8).copy(),
            _weights(width, depth // 32, fan_in=depth),
        )
        constants = sketch.constant(codes), sketch.constant(scales), sketch.constant(np.uint8(4))
        options = {"depth": depth, "bits": 4, "block_size": 32}
        rounds = weight_format != "4-bit"
        return sketch.op("nn.matmul_quantized", x, *constants, round_input=rounds, **options)
    weights = sketch.constant(_weights(depth, width, fan_in=depth).astype(weight_format))
    (kernel,) = kernels_in(Sweep.MATMUL)
    return sketch.op(kernel.name, x, sketch.op("np.astype", weights, dtype=F32))


def _dense_layers(weight_format: str, rng: random.Random, sketch: Sketch) -> Value:
    step, least = (1, 8) if weight_format == "float32" else (64, 128)
    rows = _size(rng, 1, 600) if rng.random() < 0.8 else 1
    largest = min(1200, math.sqrt(_MAX_LAYER_FLOPS / rows))
    widths = [_size(rng, least, largest) // step * step for _ in range(4)]
    if step == 1:
        widths = [x if x < 24 or rng.random() < 0.3 else x // 16 * 16 for x in widths]
        widths[-1] = rng.choice([widths[-1], 1, 2])
    x = sketch.noise(rows, widths[0])
    for width in widths[1:]:
        x = _product(weight_format, x, width, sketch)
        x = sketch.op("np.add", x, sketch.constant(noise(width)))
        names = ("", "nn.relu", "nn.gelu", "np.tanh", "swish", "nn.layer_norm", "nn.softmax")
        x = _activation(rng.choice(names) if width >= 16 else "", x, sketch)
    return x


def _attention(rng: random.Random, sketch: Sketch) -> Value:
    """Build products of matrices that are no constants, and so are packed as the plan runs."""
    length, depth = _size(rng, 8, 400), rng.choice([16, 32, 48, 80])
    queries = rng.choice([1, 3, length, length])
    heads = _size(rng, 2, min(40, _MAX_LAYER_FLOPS / (4 * queries * length * depth)))
    q, k, v = (
        sketch.op("np.transpose", sketch.noise(rows, heads, depth), axes=axes)
        for rows, axes in ((queries, [1, 0, 2]), (length, [1, 2, 0]), (length, [1, 0, 2]))
    )
    scores = sketch.op("nn.softmax", sketch.op("np.matmul", q, k))
    mixed = sketch.op("np.transpose", sketch.op("np.matmul", scores, v), axes=[1, 0, 2])
    return sketch.op("np.reshape", mixed, shape=[queries, heads * depth])


def _convolution(
    x: Value, filters: int | None, taps: int, stride: int, rng: random.Random, sketch: Sketch
) -> Value:
    """Convolve `x`, depthwise if `filters` is None, with the ops that follow that in a model."""
    _, channels, *size = _shape(x)
    rank, groups = len(size), 1 if filters else channels
    shape = (filters or channels, channels // groups, *[taps] * rank)
    geometry = {"pads": [taps // 2] * 2 * rank, "strides": [stride] * rank, "groups": groups}
    if types.dtype_of(x.type) == F32:
        (kernel,) = kernels_in(Sweep.CONV)
        weights = sketch.constant(_weights(*shape, fan_in=math.prod(shape[1:])))
        y = sketch.op(kernel.name, x, weights, **geometry)
        y = sketch.op("np.add", y, sketch.constant(noise(shape[0], *[1] * rank)))
        if _shape(y) == _shape(x) and rng.random() < 0.5:
            y = sketch.op("np.add", y, x)
        return _activation(rng.choice(["", "nn.relu", "nn.relu", "swish", "hard swish"]), y, sketch)
    (kernel,) = kernels_in(Sweep.INTEGER_CONV)
    constants = (noise(*shape, dtype=_I8) - np.int8(50), np.int8(-3), np.int8(0))
    y = sketch.op(kernel.name, x, *map(sketch.constant, constants), **geometry)
    y = sketch.op("np.add", y, sketch.constant(noise(shape[0], *[1] * rank, dtype=I32)))
    scale = map(sketch.constant, (np.int32(3 << 29), np.int32(40)))
    y = sketch.op("nn.multiply_fixed", y, *scale, rounding="twice")
    y = sketch.op("np.maximum", y, sketch.constant(np.int32(-128)))
    y = sketch.op("np.minimum", y, sketch.constant(np.int32(127)))
    return sketch.op("np.astype", y, dtype=_I8)


def _image_layers(dtype: Any, rank: int, rng: random.Random, sketch: Sketch) -> Value:
    side = _size(rng, 5, 250) if rank == 2 else _size(rng, 8, 8000)
    x = sketch.noise(1, rng.choice([1, 3, 3, 16, 40]), *[side] * rank, dtype=dtype)
    for _ in range(5):
        _, channels, *size = _shape(x)
        kind = rng.choice(["dense", "point", "point", "depthwise", "depthwise", "pool"])
        taps = 1 if kind == "point" else rng.choice([3, 3, 3, 5])
        stride = 2 if taps > 1 and min(size) > 6 and rng.random() < 0.25 else 1
        if kind == "pool" and min(size) > 6 and channels >= 8:
            name = rng.choice(kernels_in(Sweep.POOL)).name if dtype == F32 else "nn.max_pool"
            x = sketch.op(name, x, window=[2] * rank, strides=[2] * rank)
        elif kind == "depthwise" and channels >= 16:
            x = _convolution(x, None, taps, stride, rng, sketch)
        else:
            pixels = math.prod(size) / stride**rank
            flops = 2 * pixels * channels * taps**rank / (1 if dtype == F32 else 2)
            most = min(_MAX_LAYER_FLOPS / flops, _MAX_IMAGE_ELEMENTS / pixels)
            choices = [count for count in _CHANNELS if count <= most][-8:] or [4]
            x = _convolution(x, rng.choice(choices), taps, stride, rng, sketch)
    return x


def _large_images(rng: random.Random, sketch: Sketch) -> Value:
    """Build layers with so little work for each element that moving their images bounds them."""
    side, channels = _size(rng, 60, 200), rng.choice([40, 56, 80])
    x = _convolution(sketch.noise(1, 8, side, side), channels, 1, 1, rng, sketch)
    y = _convolution(x, None, 3, stride := rng.choice([1, 2]), rng, sketch)
    sketch.also_return([sketch.op("np.max", x, axis=[2, 3])])  # So the image is stored, not banded.
    return _convolution(y if stride > 1 else sketch.op("np.multiply", x, y), 8, 1, 1, rng, sketch)


def _planar_stencil(rng: random.Random, sketch: Sketch) -> Value:
    side = _size(rng, 10, 120)
    x = sketch.noise(1, _size(rng, 2, 40), side, side)
    if rng.random() < 0.3:
        x = sketch.op("nn.max_pool", x, window=[2, 2], strides=[2, 2])
    else:
        x = _convolution(x, None, 3, rng.choice([1, 2]), rng, sketch)
    return _convolution(x, 16, 1, 1, rng, sketch)


def _binary(name: str, dtype: Any = F32) -> Callable[[Value, Sketch], Value]:
    def build(x: Value, sketch: Sketch) -> Value:
        other = sketch.input(noise(*_shape(x), dtype=dtype) + np.dtype(dtype).type(1))
        if dtype == F32:
            return sketch.op(name, x, other)
        converted = sketch.op(name, sketch.op("np.astype", x, dtype=np.dtype(dtype)), other)
        return sketch.op("np.astype", converted, dtype=F32)

    return build


def _gather(x: Value, sketch: Sketch, axis: int) -> Value:
    size = _shape(x)[axis]
    (kernel,) = kernels_in(Sweep.GATHER)
    return sketch.op(kernel.name, x, sketch.input(np.arange(size) * 7 % size), axis=axis)


def _centre(x: Value, sketch: Sketch, axis: int, reduction: int) -> Value:
    name = kernels_in(Sweep.REDUCTION)[reduction].name
    return sketch.op("np.subtract", x, sketch.op(name, x, axis=[axis], keepdims=True))


def _transposed(x: Value, sketch: Sketch, dtype: Any) -> Value:
    x = sketch.op("np.transpose", sketch.op("np.astype", x, dtype=np.dtype(dtype)), axes=[1, 0])
    x = sketch.op("np.reshape", x, shape=list(_shape(x)[::-1]))
    return sketch.op("np.astype", x, dtype=F32)


def _rotated(x: Value, sketch: Sketch) -> Value:
    return sketch.op("np.concatenate", x, sketch.op("np.negative", x), axis=1)


_PASSES: Sequence[Callable[[Value, Sketch], Value]] = (
    *map(_binary, ("np.add", "np.multiply", "np.divide", "np.maximum")),
    _binary("np.add", np.float64),
    _binary("np.multiply", np.int32),
    *(functools.partial(_activation, name) for name in ("np.tanh", "nn.softmax", "nn.layer_norm")),
    *(functools.partial(_gather, axis=axis) for axis in (0, 1)),
    *(functools.partial(_centre, axis=a, reduction=r) for a in (0, 1) for r in (0, 1)),
    *(functools.partial(_transposed, dtype=dtype) for dtype in (F32, F32, _I8)),
    _rotated,
)


def _passes(rng: random.Random, sketch: Sketch) -> Value:
    """Build passes over one matrix: loops, gathers, reductions and copies."""
    elements = _size(rng, 200, 1_000_000)
    columns = rng.choice([4, 16, 20, 48, 100, 250, 640])
    x, results = sketch.noise(max(2, elements // columns), columns), []
    for build in rng.sample(_PASSES, 3 if elements > 200_000 else 5):
        results.append(build(x, sketch))
    sketch.also_return(results[1:])
    sketch.also_return([_tiny_layers(1, 1, 0, sketch)])  # As a model, it is never left to NumPy.
    return results[0]


def _forest(rng: random.Random, sketch: Sketch) -> Value:
    """Build complete trees with random splits. Each tree's nodes are numbered level by level."""
    trees, depth, targets = _size(rng, 4, 200), rng.randint(3, 8), rng.choice([1, 1, 4])
    leaves, features = 1 << depth, 24
    splits, tree = leaves - 1, np.arange(trees)[:, None]
    nodes = np.arange(1, 2 * leaves - 1)  # All but the root, in the order of their parents.
    children = np.where(nodes < splits, tree * splits, (trees - 1) * splits + tree * leaves) + nodes
    chosen = np.random.default_rng(0).integers(features, size=(trees * splits, 1))
    entries = trees * leaves * targets
    forest = Forest(
        roots=(tree[:, 0] * splits).astype(INDEX),
        splits=np.hstack([chosen, children.reshape(-1, 2), 0 * chosen]).astype(INDEX),
        thresholds=noise(trees * splits),
        leaf_starts=np.arange(0, entries + 1, targets, dtype=INDEX),
        targets=np.arange(entries, dtype=INDEX) % targets,
        weights=noise(entries),
    )
    x = sketch.noise(_size(rng, 1, 200_000 / (trees * depth)), features)
    sketch.also_return([_tiny_layers(1, 1, 0, sketch)])
    options = {"targets": targets, "steps": trees * depth}
    return sketch.op("nn.tree_ensemble", x, *map(sketch.constant, forest), **options)


def _detections(rng: random.Random, sketch: Sketch) -> Value:
    """Build the suppression of a detector's boxes, of which few score high enough."""
    boxes, classes, count = _size(rng, 500, 4000), rng.choice([1, 1, 20]), _size(rng, 10, 100)
    sketch.also_return([_tiny_layers(1, 1, 0, sketch)])
    limits = {"count": count, "per_class": count, "max_overlap": 0.5, "min_score": 0.9}
    operands = sketch.noise(1, boxes, 4), sketch.noise(1, boxes, classes)
    return sketch.op("nn.select_boxes", *operands, **limits)


def _tiny_layers(inputs: int, outputs: int, callbacks: int, sketch: Sketch) -> Value:
    """Build a model that has next to no work, to time the Python around its plan."""
    x = sketch.noise(2, 16)
    for _ in range(inputs - 1):
        x = sketch.op("np.add", x, sketch.noise(2, 16))
    for layer in range(2 + 40 * callbacks):
        x = sketch.op("nn.relu", _product("float32", x, 16, sketch))
        if layer % 40 == 2:
            x = sketch.op("np.sort", x)
    sketch.also_return(
        [sketch.op("np.add", x, sketch.constant(np.float32(n))) for n in range(1, outputs)]
    )
    return x


def _returns_inputs(count: int, sketch: Sketch) -> Value:
    sketch.also_return([sketch.noise(2, 16) for _ in range(count)])
    return _tiny_layers(1, 1, 0, sketch)


def _small_layers(rng: random.Random, sketch: Sketch) -> Value:
    """Build commands too short to time one by one. Their weights fill some caches."""
    width = rng.choice([16, 48, 64, 96, 128])
    x, activation = (
        sketch.noise(rng.choice([1, 1, 2, 6]), width),
        rng.choice(["nn.relu", "np.tanh"]),
    )
    for _ in range(_size(rng, 12, 50)):
        x = _activation(activation, _product("float32", x, width, sketch), sketch)
    return x


def _repeated_pass(layers: int, sketch: Sketch) -> Value:
    """Build one row's pass over 256 KB of weights a layer, to find where each cache ends."""
    x = sketch.noise(1, 256)
    for _ in range(layers):
        x = _product("float32", x, 256, sketch)
    return x


def _weight_pass(weight_format: str, rows: int, sketch: Sketch) -> Value:
    """Build a few rows' pass over weights, which then bound its time, as in a decoder's step."""
    x = sketch.noise(rows, 640)
    for width in (768, 640) if weight_format == "float32" else (1536, 640):
        x = _product(weight_format, x, width, sketch)
    return x


def _rows_through_layers(rows: int, layers: int, sketch: Sketch) -> Value:
    """Build a chain of matmuls with 1 MB of weights each. With few rows it is memory-bound."""
    x = sketch.noise(rows, 512)
    for _ in range(layers):
        x = _product("float32", x, 512, sketch)
    return x


def _stream(sketch: Sketch) -> Value:
    sketch.also_return([_tiny_layers(1, 1, 0, sketch)])
    return sketch.op("np.add", sketch.noise(300, 500), sketch.noise(300, 500))


def _seeded(label: str, count: int, build: Callable[..., Value], *arguments: Any) -> list[Probe]:
    def probe(seed: str, sketch: Sketch) -> Value:
        return build(*arguments, random.Random(seed), sketch)

    return [functools.partial(probe, f"{label} {number}") for number in range(count)]


def sweeps() -> dict[str, Sequence[Probe]]:
    """Return the probes that are timed with warm caches, by the label to show meanwhile."""
    narrow = [x for name in WEIGHT_FORMATS[1:] for x in _seeded(name, 5, _dense_layers, name)]
    return {
        "calls": [
            functools.partial(_tiny_layers, *counts)
            for counts in ((1, 1, 0), (3, 1, 0), (9, 1, 0), (1, 3, 0), (1, 9, 0), (1, 1, 1))
        ],
        "outputs": [functools.partial(_returns_inputs, count) for count in (1, 3)],
        "small layers": _seeded("small", 10, _small_layers),
        "caches": [
            functools.partial(_repeated_pass, layers) for layers in (2, 3, 4, 5, 6, 8, 12, 20)
        ],
        "dense layers": _seeded("dense", 30, _dense_layers, "float32"),
        "narrow weights": narrow,
        "attention": _seeded("attention", 12, _attention),
        "convolutions": [
            *_seeded("image", 36, _image_layers, F32, 2),
            *_seeded("signal", 4, _image_layers, F32, 1),
            *_seeded("large", 7, _large_images),
            *_seeded("planes", 5, _planar_stencil),
        ],
        "integer convolutions": _seeded("bytes", 14, _image_layers, _I8, 2),
        "trees": _seeded("forest", 8, _forest),
        "detections": _seeded("boxes", 4, _detections),
        "loops and copies": _seeded("passes", 24, _passes),
    }


def _recurrence(width: int) -> tuple[Program, list[Any]]:
    """Return a loop of tiny commands, whose time is mostly the driver's."""
    weights, x = _weights(width, width, fan_in=width), noise(40, 1, width)

    def loop(x: Any) -> Any:
        def step(state: Any) -> Any:
            gate = np.tanh(state[1] @ weights + x[state[0]])
            return state[0] + 1, np.tanh(gate @ weights) * gate

        return while_loop(lambda state: state[0] < len(x), step, (0, x[0]))[1]

    return trace(loop, x), [x]


def _with_state(count: int) -> tuple[Program, list[Any]]:
    weights, x = _weights(16, 16, fan_in=16), noise(2, 16)
    variables = [Variable(x.copy()) for _ in range(count)]

    def step(x: Any) -> Any:
        for variable in variables:
            x = np.tanh(x + variable.read())
            variable.assign(x)
        return np.tanh(x @ weights) @ weights

    return trace(step, x), [x]


def traced() -> list[tuple[Program, list[Any]]]:
    """Return the programs that have loops or variables, with their inputs."""
    return [*map(_recurrence, (8, 24, 64, 200)), *map(_with_state, (1, 3, 9))]


def pause_probes() -> list[Probe]:
    """Return the probes that are timed after pauses: one for a core's own cache, and two larger."""
    return [functools.partial(_rows_through_layers, 1, layers) for layers in (1, 4, 10)]


def crowding_probes() -> list[Probe]:
    """Return a long probe to keep a core busy, and then those that are timed beside it."""
    sizes = (96, 24), (2, 24), (96, 2)
    return [functools.partial(_rows_through_layers, *size) for size in sizes]


def memory_probes() -> list[Probe]:
    """Return the probes that are timed in turn, with other data read between their runs."""
    cases = [(name, 1) for name in WEIGHT_FORMATS] + [("int8", 8)]
    cases += [("float32", rows) for rows in (5, 14, 40)]
    return [*(functools.partial(_weight_pass, *case) for case in cases), _stream]
