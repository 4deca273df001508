"""PyTorch is not in the test extra: its tests run where it is installed. JAX's are in `devices`."""

import gc

import ml_dtypes
import numpy as np
import pytest

import mlrt
from tests.tracing.common import X, assert_alike

ANY = "func.func @main(%x: !mlrt.tensor) -> !mlrt.tensor { %y = test.spy(%x) return %x }"
SHARED = ["bool", "uint8", "int64", "float16", "float32", "complex64", "bfloat16", "float8_e5m2"]


class Foreign:
    """Has DLPack's two methods, and nothing else."""

    def __init__(self, source, device=(1, 0)):
        self._source, self._device = source, device

    def __dlpack__(self, **options):
        return self._source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device


@pytest.fixture
def spy():
    """Runs a program on a tensor. Gives the array that a kernel saw, and the result."""
    received = []
    mlrt.kernel("test.spy", results=[mlrt.TensorSpec((), "bool")])(lambda x: not received.append(x))
    program = mlrt.parse(ANY)
    return lambda tensor: (program(tensor)["output_0"], received.pop())[::-1]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_in_and_out_without_a_copy(spy, dtype):
    array = X.astype(dtype)[:, ::-2]
    received, result = spy(Foreign(mlrt.to_dlpack(array)))
    assert received.ctypes.data == array.ctypes.data and not np.shares_memory(result, array)
    assert_alike(result, array)


def test_a_decorated_function_takes_any_producer():
    assert_alike(mlrt.function(lambda x: x + 1)(Foreign(X)), X + 1)


def test_another_device_is_named(spy):
    for call in (spy, mlrt.function(np.negative), mlrt.Variable):
        with pytest.raises(mlrt.InputError, match=r"CUDA device 1.*\.cpu\(\)"):
            call(Foreign(X, (2, 1)))
    with pytest.raises(mlrt.InputError, match="cannot carry"):
        mlrt.to_dlpack(np.zeros(1, ml_dtypes.int4))


@pytest.mark.parametrize("name", SHARED)
def test_pytorch(spy, name):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    received, result = spy(tensor)
    assert received.ctypes.data == tensor.data_ptr() and result.dtype.name == name
    round_trip, address = torch.from_dlpack(mlrt.to_dlpack(result)), result.ctypes.data
    del result
    gc.collect()
    assert round_trip.data_ptr() == address and round_trip.tolist() == tensor.tolist()


def test_pytorch_tensors_that_are_not_plain(spy):
    torch = pytest.importorskip("torch")
    assert spy(torch.tensor([1j]).conj().imag)[1] == -1
    assert spy(torch.tensor([1j]).conj())[1] == -1j
    with pytest.raises(mlrt.InputError, match="detach"):
        spy(torch.ones(2, requires_grad=True))
    with pytest.raises(mlrt.InputError, match="meta"):
        spy(torch.ones(2, device="meta"))


def test_a_function_follows_the_pytorch_weights_that_it_reads():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(3, 2)
    f = mlrt.function(lambda x: x @ layer.weight.detach().numpy().T)
    f(X)
    torch.nn.init.ones_(layer.weight)
    assert_alike(f(X), X @ np.ones((3, 2), np.float32))
