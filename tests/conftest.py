import os
from pathlib import Path

import pytest
from hypothesis import settings

from mlrt.ir import registry
from mlrt_ops.team import Team

os.environ["MLRT_WORKERS"] = "2"
os.environ["MLRT_CACHE_DIR"] = str(Path(__file__).with_name("no_cache"))  # Not the user's own.
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def forget_kernels():
    before = dict(registry.USER_KERNELS)
    yield
    registry.USER_KERNELS.clear()
    registry.USER_KERNELS.update(before)


@pytest.fixture
def launches(monkeypatch):
    """The number of pieces of each native kernel that has run."""
    seen = []
    launch = Team.launch

    def spy(self, plan, pieces, arrays):
        seen.append(pieces)
        launch(self, plan, pieces, arrays)

    monkeypatch.setattr(Team, "launch", spy)
    return seen


@pytest.fixture(scope="session")
def models():
    folder = os.environ.get("MLRT_TEST_MODELS", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MLRT_TEST_MODELS does not name a folder of sample models")
    return Path(folder)


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
