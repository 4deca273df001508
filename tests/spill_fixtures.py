"""Observes spill files from outside, through /proc."""

import re
import sys
from pathlib import Path

import pytest

from mlrt_ops.host import spill


@pytest.fixture
def spill_folder(tmp_path, monkeypatch):
    """A folder that gets this test's spill files, and no others."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    (folder := tmp_path / "spill").mkdir()
    try:
        spill._check_room(str(folder), 0)
    except OSError as error:
        pytest.skip(f"pytest's temporary folder cannot hold spill files: {error}")
    monkeypatch.setenv("MLRT_SPILL_DIR", str(folder))
    monkeypatch.delenv("MLRT_SPILL", raising=False)
    return folder


def spill_files(folder):
    """The resident bytes of each file in `folder` that this process has mapped."""
    pattern = rf" {re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+) kB"
    return [int(size) * 1024 for size in re.findall(pattern, Path("/proc/self/smaps").read_text())]


def resident_bytes(folder):
    return sum(spill_files(folder))
