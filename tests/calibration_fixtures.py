"""Fixtures that choose the calibration which the cost model finds."""

import pytest

from tests.profiler.programs import ideal_machine


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The path of the calibration file, in a cache folder that starts empty."""
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache" / "calibration.json"


@pytest.fixture
def ideal(cache):
    """Calibrate as a machine with no overheads, whose kernels take what their work rules say."""
    ideal_machine().save(cache)
