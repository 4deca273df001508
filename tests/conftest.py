import gc
import os
import sysconfig
from pathlib import Path

import pytest
from hypothesis import settings

from mlrt.ir import registry
from mlrt_ops.cpu.thread_pool import IntraOpPool

pytest_plugins = [
    "tests.calibration_fixtures",
    "tests.native_fixtures",
    "tests.spill_fixtures",
    "tests.urgency_fixtures",
]

# These start JAX, after which a process cannot fork, so `test_devices.py` runs them in their own.
collect_ignore = ["devices"]

os.environ["MLRT_WORKERS"] = "2"
os.environ["MLRT_NATIVE"] = "strict"  # So that NumPy cannot hide a broken native plan.
# Tests leave the user's cache alone. This one holds compiled code, and no calibration.
os.environ["MLRT_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "mlrt")
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Tests that collect garbage would otherwise walk all that was imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On free-threaded Python, which cannot install every extra, skip a test that needs one."""
    try:
        return (yield)
    except Exception as error:
        if sysconfig.get_config_var("Py_GIL_DISABLED") and "needs an extra" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def forget_kernels():
    """Unregister the kernels that a test registers."""
    before = dict(registry.USER_KERNELS)
    yield
    registry.USER_KERNELS.clear()
    registry.USER_KERNELS.update(before)


@pytest.fixture
def launches(monkeypatch):
    """A list that records how many helper threads each launched native segment asks for."""
    helper_counts = []
    launch = IntraOpPool.launch

    def spy(self, encoding, arrays, segment, times):
        helper_counts.append(segment.helpers)
        return launch(self, encoding, arrays, segment, times)

    monkeypatch.setattr(IntraOpPool, "launch", spy)
    return helper_counts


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
