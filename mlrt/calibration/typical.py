"""The one time that stands for several measurements of the same thing."""

from __future__ import annotations

from typing import Any

import numpy as np

_MAX_SPREAD = 1.3  # A time that is longer than the shortest by more than this was disturbed.


def typical(times: Any) -> Any:
    """Return the median of the undisturbed times, along the first axis.

    On a shared host, other tenants slow a core by half for seconds at a time. A plain median would
    then describe the fast machine for some probes and the slow one for others.
    """
    ordered = np.sort(np.asarray(times, float), axis=0)
    counts = (ordered <= ordered[0] * _MAX_SPREAD).sum(axis=0, keepdims=True)
    lower, upper = (
        np.take_along_axis(ordered, at, 0)[0] for at in ((counts - 1) // 2, counts // 2)
    )
    return ((lower + upper) / 2).tolist()
