"""The limit on BLAS's threads."""

import threading

import pytest
import threadpoolctl

from mlrt_ops.host import blas
from tests.helpers import check, floats, function_of


def test_blas_is_limited_only_while_in_use(monkeypatch):
    monkeypatch.setattr(blas.one_thread, "_libraries", None)  # Other tests may have loaded SciPy's.

    def blas_threads():
        return {
            entry["num_threads"]
            for entry in threadpoolctl.threadpool_info()
            if entry["user_api"] == "blas"
        }

    if not blas_threads():
        pytest.skip("this NumPy's BLAS cannot be controlled")
    with threadpoolctl.threadpool_limits(2):
        with blas.one_thread:
            assert blas_threads() == {1}
        limits = []

        def use():
            with blas.one_thread:
                limits.append(blas_threads())

        worker = threading.Thread(target=use)  # threadpoolctl itself ignores a second thread.
        worker.start()
        worker.join()
        assert limits == [{1}]
        a = floats(200, 200, dtype="f8")
        check(function_of("%r = np.matmul(%a, %a) return %r", a), a, tolerance=1e-9)
        assert blas_threads() == {2}
