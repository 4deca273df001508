"""One-dimensional convolution and correlation."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import emit
from mlrt.tracing.numpy.support.casts import as_tracer
from mlrt.tracing.numpy.support.registration import implements


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return emit("np.convolve", *np.atleast_1d(as_tracer(a), as_tracer(v)), mode=mode)


implements(np.correlate)(lambda a, v, mode="valid": emit("np.correlate", a, v, mode=mode))
