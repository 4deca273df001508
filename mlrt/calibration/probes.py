"""The small programs that calibration times: each kernel's examples scaled up, and shape sweeps.

No probe is taken from a real model. A *sweep* is a grid over the sizes that change a kernel's rate.
A kernel joins a sweep through the `sweep` field of its definition. These probes are for kernels
that run in NumPy, and `native_probes` has those for native code.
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
        self._other_results: list[Value] = []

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

    def also_return(self, values: Sequence[Value]) -> None:
        self._other_results += values

    def module(self, *returned: Value) -> Module:
        results = (*returned, *self._other_results)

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
        ladders: dict[Any, Sequence[int]] = {F32: _LADDER_SIZES}
        if _has_random_floats(example) and not index:
            ladders[np.float64] = (1 << 13, 1 << 18)
            if isinstance(kernel.run, np.ufunc):
                ladders[np.complex64] = _LADDER_SIZES[:1]
        for dtype, sizes in ladders.items():
            yield [
                [
                    functools.partial(_scaled_example, kernel, example, dtype, seed_axes, size)
                    for seed_axes in ((0, -1), (0,), (-1,))
                ]
                for size in sizes
            ]


def kernels_in(sweep: Sweep) -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if kernel.sweep is sweep]


def _batched_matmul(
    kernel: Kernel, batch: int, rows: int, depth: int, width: int, dtype: Any, sketch: Sketch
) -> Value:
    a, b = (sketch.noise(batch, *shape, dtype=dtype) for shape in ((rows, depth), (depth, width)))
    return sketch.op(kernel.name, a, b)


def _outer_sum(side: int, sketch: Sketch) -> Value:
    """Build a probe whose results, of over 32 MB, come fresh from the system and fit no cache."""
    x = sketch.op("np.add", sketch.noise(side, 1), sketch.noise(1, side))
    flat = sketch.op("np.reshape", x, shape=[-1])
    return sketch.op("np.multiply", flat, flat)


def _relayout(run: int, side: int, sketch: Sketch) -> Value:
    """Build a transposing copy in which `run` elements at a time stay adjacent."""
    moved = sketch.op("np.transpose", sketch.noise(side, side, run), axes=[1, 0, 2])
    return sketch.op("np.reshape", moved, shape=[-1])


def _cast(size: int, dtype: Any, sketch: Sketch) -> Value:
    return sketch.op("np.astype", sketch.noise(size), dtype=np.dtype(dtype))


def _gather(kernel: Kernel, rows: int, columns: int, sketch: Sketch) -> Value:
    indices = sketch.input(np.arange(rows) * 7 % 1024)
    return sketch.op(kernel.name, sketch.constant(noise(1024, columns)), indices, axis=0)


def _reduce(
    kernel: Kernel, rows: int, columns: int, axis: int, dtype: Any, sketch: Sketch
) -> Value:
    return sketch.op(kernel.name, sketch.noise(rows, columns, dtype=dtype), axis=[axis])


def _pool(kernel: Kernel, channels: int, side: int, sketch: Sketch) -> Value:
    return sketch.op(
        kernel.name, sketch.noise(1, channels, side, side), window=[2, 2], strides=[2, 2]
    )


def _grid(build: Callable[..., Value], *arguments: Iterable[Any]) -> list[Probe]:
    """Return a probe for each combination of `build`'s arguments."""
    return [functools.partial(build, *values) for values in itertools.product(*arguments)]


def _matmul_sweep() -> Iterator[Probe]:
    # (batch, rows, depth, width)
    shapes = [(1, n, n, n) for n in (24, 96, 200, 400)]
    shapes += [(10, 20, 40, 20), (10, 100, 40, 100), (10, 100, 100, 40), (1, 1, 600, 600)]
    shapes += [(3, 700, 12, 700), (3, 700, 700, 12), (200, 6, 6, 6), (1, 3000, 20, 20)]
    shapes += [(1, 1, 48, 96), (1, 4, 20, 28), (1, 12, 48, 96), (1, 4, 192, 320)]
    for kernel in kernels_in(Sweep.MATMUL):
        for shape, dtype in itertools.product(shapes, (F32, np.float64)):
            yield functools.partial(_batched_matmul, kernel, *shape, dtype)


def sweeps() -> dict[str, Sequence[Probe]]:
    """Return the probes of every sweep, by the label that calibration shows while timing them."""
    relayouts = [
        functools.partial(_relayout, run, round((size / run) ** 0.5))
        for run, size in itertools.product((1, 4, 48), _LADDER_SIZES)
    ]
    return {
        "memory": [functools.partial(_outer_sum, 2900)],
        "matrix products": list(_matmul_sweep()),
        "copies": [
            *relayouts,
            *_grid(_cast, _LADDER_SIZES, (np.int32, np.complex64)),
            *_grid(_gather, kernels_in(Sweep.GATHER), (20, 900), (16, 500)),
        ],
        "reductions": [
            *_grid(
                _reduce, kernels_in(Sweep.REDUCTION), (30, 900), (12, 300), (0, 1), (F32, np.uint8)
            ),
            *_grid(_pool, kernels_in(Sweep.POOL), (12,), (16, 90)),
        ],
    }
