"""Locates the folder for files that mlrt can recreate: compiled code and calibrations."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def folder() -> Path:
    """`MLRT_CACHE_DIR`, or else `mlrt` in the user's cache folder. It may not exist yet."""
    if override := os.environ.get("MLRT_CACHE_DIR"):
        return Path(override)
    default = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(
        sys.platform, "~/.cache"
    )
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "mlrt")
