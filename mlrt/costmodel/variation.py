"""How the time of a call varies under load: with the pause before it, and from call to call."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

PAUSES_NS = (0, 2e6, 20e6)  # That are priced. After the longest, the caches hold nothing of use.
_DRAWS = 1000  # Before they repeat.


class Pace(NamedTuple):
    """Factors on the times of one call."""

    kernels: float = 1  # On those that the model prices, and not on stated ones.
    work: float = 1  # On all its work.
    waits: float = 1


@attrs.frozen
class Variation:
    """For each field of `Pace`, its values at evenly spaced quantiles."""

    kernels: Sequence[float] = (1,)
    work: Sequence[float] = (1,)
    waits: Sequence[float] = (1,)
    after_pauses: Sequence[float] = (1,) * len(PAUSES_NS)  # A further factor on `kernels`.

    def after_pause(self, ns: float) -> float:
        return float(np.interp(ns, PAUSES_NS, self.after_pauses)) if ns else 1

    def mean(self) -> Iterator[Pace]:
        """Yield the average pace, for ever."""
        return itertools.repeat(Pace(*map(statistics.fmean, (self.kernels, self.work, self.waits))))

    def draws(self) -> Iterator[Pace]:
        """Yield paces for ever, in an order that is random, but the same each time."""
        rng = np.random.default_rng(1)
        columns = (
            rng.permutation(np.resize(np.array(quantiles, float), _DRAWS)).tolist()
            for quantiles in (self.kernels, self.work, self.waits)
        )
        return itertools.cycle(map(Pace, *columns))


def quantiles_of(values: Sequence[float], count: int) -> list[float]:
    """Return the middle values of `count` equal parts of the sorted `values`."""
    shares = (np.arange(count) + 0.5) / count
    return np.quantile(values, shares, method="inverted_cdf").tolist() if len(values) else []
