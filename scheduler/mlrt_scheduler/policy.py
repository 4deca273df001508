"""The scheduling policy."""

from __future__ import annotations

from typing import Any

HEAVY_NS = 100_000
SLICE_S = 0.0007
BACK_EDGE: Any = object()
