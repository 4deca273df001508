import pytest

from tests.profiler.programs import ideal_machine


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache" / "calibration.json"


@pytest.fixture
def ideal(cache):
    ideal_machine().save(cache)
