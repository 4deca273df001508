"""Where mlrt keeps what it can work out again."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("MLRT_CACHE_DIR"):
        return Path(chosen)
    usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "mlrt")
