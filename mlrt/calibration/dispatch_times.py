"""Measures each kernel's dispatch time: the fixed cost of calling it on its tiny examples.

A *warm* time is for calling the kernel again at once. A *cold* time is for calling it after other
work has pushed its code out of the caches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any

import numpy as np

from mlrt.calibration import probes
from mlrt.calibration.typical import typical
from mlrt.costmodel import features
from mlrt.costmodel.python_counts import COLD_BYTES
from mlrt_ops.core import attributes, types
from mlrt_ops.core.dtypes import STRING
from mlrt_ops.core.kernel import Example, Kernel
from mlrt_ops.kernels import KERNELS
from mlrt_ops.kernels.byte_strings import MissingPackageError

_WARM_REPEATS = 16  # One warm call is too short for the clock.

_BoundCall = tuple[Callable[..., Any], list[Any]]  # A kernel's implementation, and its operands.


def _makes_text(example: Example) -> bool:
    """Whether even this tiny call is mostly compute, which is no guide to calls on numbers."""
    return any(isinstance(x, np.dtype) and x == STRING for x in example.attributes.values())


def _bound_examples(kernel: Kernel) -> Iterator[tuple[str, _BoundCall]]:
    """Yield an example call of each variant of the kernel, with its `Calibration.dispatch` key.

    A variant, or *form*, is a number of operands, or "general" for the path that is not
    specialised. The first form's key is the kernel's name, and the other keys add the form.
    """
    forms: dict[str, _BoundCall] = {}
    examples = probes.examples_of(kernel)
    for example in [x for x in examples if not _makes_text(x)] or examples:
        operands = probes.operands_of(example)
        all_tensors = all(isinstance(x, np.ndarray) for x in operands)
        if all_tensors and features.is_elementwise(kernel) and not kernel.attributes:
            # Give the operands one shape, since the cost of broadcasting is measured separately.
            ranked = np.broadcast_arrays(*(x for x in operands if x.ndim))
            shaped = iter(map(np.ascontiguousarray, ranked))
            operands = [next(shaped) if x.ndim else x for x in operands]
        example_attributes = attributes.normalize(example.attributes, kernel.attributes)
        operand_types = list(map(types.type_of, operands))
        forms.setdefault(
            features.form_of(kernel, operand_types, example_attributes),
            (kernel.link(operand_types, example_attributes), operands),
        )
        if kernel.prepare is not None:
            forms.setdefault("general", (kernel.bind(operand_types, example_attributes), operands))
    for index, (form, bound) in enumerate(forms.items()):
        yield f"{kernel.name} {form}" if index else kernel.name, bound


class DispatchTimer:
    """Collects dispatch times over several rounds."""

    def __init__(self) -> None:
        self._calls = dict(pair for kernel in KERNELS.values() for pair in _bound_examples(kernel))
        self._calls[features.BROADCAST] = np.add, [probes.noise(2, 3), probes.noise(3)]
        self._times: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)

    def measure(self) -> None:
        """Time every kernel once more."""
        ballast = probes.noise(COLD_BYTES // 8)  # Float32: with its copy, `COLD_BYTES` in all.
        with np.errstate(all="ignore"):
            for name, (run, operands) in self._calls.items():
                try:
                    run(*operands)
                except MissingPackageError:  # No program can use the kernel in this environment.
                    continue
                ballast.copy()  # Evicts the kernel from the caches.
                start = perf_counter_ns()
                run(*operands)
                middle = perf_counter_ns()
                for _ in range(_WARM_REPEATS):
                    run(*operands)
                warm = (perf_counter_ns() - middle) / _WARM_REPEATS
                self._times[name].append((max(1, warm), max(1, middle - start)))

    def results(self) -> dict[str, tuple[float, float]]:
        """Return the warm and cold nanoseconds of each kernel, and those that broadcasting adds."""
        by_name: dict[str, tuple[float, float]] = {}
        for name, times in self._times.items():
            warm, cold = typical(times)
            by_name[name] = round(warm), round(cold)
        warm, cold = np.subtract(by_name[features.BROADCAST], by_name["np.add"]).clip(0).tolist()
        return by_name | {features.BROADCAST: (warm, cold)}
