"""Random numbers: uniform in [0, 1), or standard normal."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.attributes import INT, SIZES, one_of
from mlrt_ops.core.kernel import Effects, KernelKind, define, example, tensor_rule
from mlrt_ops.core.work import Work

_NUMBER_FLOPS = {"uniform": 40, "normal": 120}  # The cost of one number, by distribution.
_GENERATOR_FLOPS = 200_000  # The cost of creating a generator.


def _random(shape: tuple[int, ...], distribution: str, seed: int | None) -> Any:
    # Only the old generator promises the same numbers from a seed in every NumPy.
    generator: Any = (
        np.random.default_rng() if seed is None else np.random.RandomState(seed % 2**32)
    )
    return (
        generator.random(shape) if distribution == "uniform" else generator.standard_normal(shape)
    )


define(
    "nn.random",  # With a seed, every run gives the same numbers. Without one, each differs.
    kind=KernelKind.RANDOM,
    run=_random,
    type_rule=tensor_rule(lambda shape, **_: shape, lambda **_: dtypes.F64),
    arity=(0, 0),
    attributes={"shape": SIZES, "distribution": one_of("uniform", "normal"), "seed": INT(None)},
    effects=Effects(pure=False),
    work=lambda _, result, attributes: Work(
        result.size * _NUMBER_FLOPS[attributes["distribution"]] + _GENERATOR_FLOPS
    ),
    examples=[example(shape=[2, 3]), example(np.array([4]), distribution="normal", seed=1)],
)
