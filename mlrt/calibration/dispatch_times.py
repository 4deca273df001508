"""Times each kernel on its tiny examples: called again at once, and after other work."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from mlrt.calibration import probes
from mlrt.costmodel import features
from mlrt.costmodel.machine import COLD_BYTES
from mlrt_ops.core import attributes, types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels import KERNELS

_REPEATS = 16


def _bound_examples(kernel: Kernel) -> Iterator[tuple[str, tuple[Callable[..., Any], list[Any]]]]:
    """The first example under the kernel's name, and one of each other form."""
    forms: dict[str, tuple[Callable[..., Any], list[Any]]] = {}
    for example in probes.examples_of(kernel):
        operands = probes.operands_of(example)
        tensors = all(isinstance(x, np.ndarray) for x in operands)
        if tensors and features.is_elementwise(kernel) and not kernel.attributes:
            ranked = np.broadcast_arrays(*(x for x in operands if x.ndim))
            shaped = iter(map(np.ascontiguousarray, ranked))
            operands = [next(shaped) if x.ndim else x for x in operands]
        given = attributes.normalize(example.attributes, kernel.attributes)
        known = list(map(types.type_of, operands))
        forms.setdefault(
            features.form_of(kernel, known, given), (kernel.link(known, given), operands)
        )
        if kernel.prepare is not None:
            forms.setdefault("general", (kernel.bind(known, given), operands))
    for index, (form, bound) in enumerate(forms.items()):
        yield f"{kernel.name} {form}" if index else kernel.name, bound


def _typical(times: Sequence[float]) -> float:
    """A shared machine may have a fast pace and a slow one. A median would pick one of them."""
    return statistics.geometric_mean(sorted(times)[: max(1, len(times) - 1)])


class DispatchTimer:
    def __init__(self) -> None:
        self._bound = dict(pair for kernel in KERNELS.values() for pair in _bound_examples(kernel))
        self._bound[features.BROADCAST] = np.add, [probes.noise(2, 3), probes.noise(3)]
        self._times: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)

    def measure(self) -> None:
        other = probes.noise(COLD_BYTES // 8)
        with np.errstate(all="ignore"):
            for name, (run, operands) in self._bound.items():
                run(*operands)
                other.copy()
                start = perf_counter_ns()
                run(*operands)
                middle = perf_counter_ns()
                for _ in range(_REPEATS):
                    run(*operands)
                warm = (perf_counter_ns() - middle) / _REPEATS
                self._times[name].append((max(1, warm), max(1, middle - start)))

    def dispatch(self) -> dict[str, tuple[float, float]]:
        found: dict[str, tuple[float, float]] = {}
        for name, times in self._times.items():
            warm, cold = map(_typical, zip(*times, strict=True))
            found[name] = round(warm), round(cold)
        warm, cold = np.subtract(found[features.BROADCAST], found["np.add"]).clip(0).tolist()
        return found | {features.BROADCAST: (warm, cold)}
