"""The NumPy kernels that split their work into tasks for the intra-op pool."""

import numpy as np
import pytest

from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.kernels import KERNELS, einsum, matmul
from mlrt_ops.kernels.matmul import shared_matmul
from tests.helpers import floats


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1030, 40), (40, 530)),
        ((5, 90, 200), (200, 199)),
        ((7, 7000), (7000, 350)),
        ((1100, 1999), (1999,)),
    ],
)
def test_blas_matmul_in_tiles(threads, left, right):
    a, b = floats(*left, dtype="f8"), floats(*right, seed=1, dtype="f8")
    np.testing.assert_allclose(shared_matmul(threads, a, b), a @ b, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "i4", "?"])
def test_a_deep_matmul_is_summed_in_steps_that_can_be_cancelled(threads, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_STEP_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_STEP_INTEGER_MULTIPLICATIONS", 1)
    a, b = floats(2, 9, 700, dtype=dtype), floats(700, 5, seed=1, dtype=dtype)
    matmul._matmul_in_steps(
        threads := threads.for_one_call(), a, b, out := np.empty((2, 9, 5), dtype)
    )
    np.testing.assert_allclose(out, a @ b, 1e-9, 1e-9)
    threads.cancel_flag[0] = 1
    with pytest.raises(KernelCancelled):
        matmul._matmul_in_steps(threads, a, b, out)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("ij,kj->ik", (23, 4), (6, 4)),
        ("ij,kj", (6, 4), (23, 4)),
        ("bij,bjk->kbi", (23, 3, 4), (1, 4, 5)),
        ("...j,j...->...", (2, 23, 4), (4, 23)),
        ("ii,j->ji", (23, 23), (3,)),
        (",i", (), (23,)),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i4"])
def test_einsum_in_tasks(threads, subscripts, left, right, dtype, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_MULTIPLICATIONS", 1)
    monkeypatch.setattr(einsum, "_TASK_ROWS", 5)
    a, b = floats(*left, dtype=dtype), floats(*right, seed=1, dtype=dtype)
    tuned = KERNELS["np.einsum"].tune([None, None], subscripts=subscripts)
    want = np.einsum(subscripts, a, b)
    np.testing.assert_allclose(tuned(threads, a, b), want, 1e-2, 1e-2, strict=True)


@pytest.mark.parametrize("subscripts", ["ij,kj->ik", "ji,jk->ki", "ij,jk->ik", "ij,kj->ij"])
def test_einsum_of_a_matrix_with_itself(threads, subscripts, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_MULTIPLICATIONS", 1)
    a = floats(400, 400)
    tuned = KERNELS["np.einsum"].tune([None, None], subscripts=subscripts)
    np.testing.assert_allclose(tuned(threads, a, a), np.einsum(subscripts, a, a), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk,kl->li", [(40, 30), (30, 50), (50, 20)]),
        ("...ij,...jk,k", [(6, 1, 40, 30), (5, 30, 50), (50,)]),
        ("ij,jk,ki,ll->", [(40, 30), (30, 50), (50, 40), (3, 3)]),
        ("bi,ijk,bj->bk", [(60, 20), (20, 30, 40), (1, 30)]),
    ],
)
def test_einsum_of_several_operands_in_tasks(threads, subscripts, shapes, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_MULTIPLICATIONS", 1)
    monkeypatch.setattr(einsum, "_TASK_ROWS", 7)
    operands = [floats(*shape, seed=index, dtype="f8") for index, shape in enumerate(shapes)]
    tuned = KERNELS["np.einsum"].tune([None] * len(shapes), subscripts=subscripts)
    want = np.einsum(subscripts, *operands)
    np.testing.assert_allclose(tuned(threads, *operands), want, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize(
    ("kernel", "options", "operands"),
    [
        ("np.einsum", {"subscripts": "ij,jk,kl"}, [floats(60, 60)] * 3),
        (
            "nn.non_max_suppression",
            {},
            [floats(1, 9, 4), floats(1, 1, 9), np.int64(9), np.float32(0.5), np.float32(-9)],
        ),
    ],
)
def test_kernels_of_many_steps_stop_when_cancelled(threads, kernel, options, operands):
    tuned, cancellable = (
        KERNELS[kernel].tune([None] * len(operands), **options),
        threads.for_one_call(),
    )
    np.testing.assert_allclose(
        tuned(cancellable, *operands), KERNELS[kernel].run(*operands, **options), 1e-3, 1e-3
    )
    cancellable.cancel_flag[0] = 1
    with pytest.raises(KernelCancelled):
        tuned(cancellable, *operands)


def test_a_matrix_times_its_transpose_is_exactly_symmetric(threads):
    a = floats(1100, 20)
    got = shared_matmul(threads, a, a.T)
    np.testing.assert_allclose(got, a @ a.T, 1e-4, 1e-4)
    assert np.array_equal(got, got.T)
