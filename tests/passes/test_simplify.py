import numpy as np
import pytest

import mlrt
from tests.helpers import I64, check, floats, function_of, op_names, program

BATCH = 'tensor<?x?x6xf32, ["batch", "seq", ""]>'


def simplified_op_names(body, *arguments, types=None, results=1):
    text = function_of(body, *arguments, types=types, results=results)
    check(text, *arguments)
    return op_names(program(text))


def test_constants_fold_repeats_merge_and_dead_ops_go():
    body = """
      %two = np.const() {value = dense<2.0> : tensor<f32>}
      %four = np.multiply(%two, %two)
      %dead = np.sin(%a)
      %x = np.add(%a, %four)
      %y = np.add(%a, %four)
      %r = np.multiply(%x, %y)
      return %r"""
    assert simplified_op_names(body, floats(3)) == ["np.add", "np.multiply"]


def test_different_ops_do_not_merge():
    body = """
      %zero = np.const() {value = dense<0.0> : tensor<f32>}
      %minus = np.const() {value = dense<-0.0> : tensor<f32>}
      %p = np.divide(%a, %zero)
      %q = np.divide(%a, %minus)
      %s = np.sum(%a) {axis = [0]}
      %t = np.sum(%a) {axis = [1]}
      return %p, %q, %s, %t"""
    assert len(simplified_op_names(body, floats(2, 2), results=4)) == 4


@pytest.mark.parametrize("shape", [(2, 5, 6), (1, 1, 6), (0, 5, 6)])
def test_shape_arithmetic_becomes_one_read_of_the_input(shape):
    body = """
      %e = np.exp(%a)
      %s = np.shape(%e)
      %zero = np.const() {value = dense<[0]> : tensor<1xi64>}
      %one = np.const() {value = dense<[1]> : tensor<1xi64>}
      %tail = np.const() {value = dense<[2, 3]> : tensor<2xi64>}
      %batch = np.take(%s, %zero)
      %seq = np.take(%s, %one)
      %rows = np.multiply(%batch, %seq)
      %target = np.concatenate(%rows, %tail)
      %r = np.reshape(%e, %target)
      return %r"""
    assert simplified_op_names(body, floats(*shape), types=[BATCH]) == [
        "mlrt.dims",
        "np.exp",
        "np.reshape",
    ]


def test_sizes_that_may_broadcast_are_not_taken_as_equal():
    body = "%c = np.add(%a, %b) %s = np.shape(%c) return %s"
    for a, b in [(1, 4), (4, 1)]:
        (got,) = check(function_of(body, types=["tensor<?xf32>"] * 2), floats(a), floats(b))
        assert got.tolist() == [4]


def test_folding_never_blows_up_a_program(tmp_path):
    body = (
        "%c = np.const() {value = dense<1.0> : tensor<100000x100000xf32>} %r = np.exp(%c) return %r"
    )
    loaded = mlrt.parse(function_of(body))
    loaded.save(tmp_path / "small.mlrt")
    assert op_names(loaded) == ["np.exp"]
    assert (tmp_path / "small.mlrt").stat().st_size < 2000


def test_an_error_in_constants_waits_for_the_run():
    body = """%c = np.const() {value = dense<[1, 2]> : tensor<2xi64>}
      %r = np.take(%c, %c) return %r"""
    loaded = mlrt.parse(function_of(body))
    with pytest.raises(mlrt.KernelError, match="index 2 is out of bounds"):
        loaded.run_sync()


def test_a_declared_type_is_checked_even_if_only_its_shape_is_used():
    body = "%r = np.exp(%a) : tensor<3xf32> %s = np.shape(%r) return %s"
    loaded = mlrt.parse(function_of(body, types=["tensor<?xf32>"]))
    assert loaded.run_sync(floats(3))["output_0"].tolist() == [3]
    with pytest.raises(mlrt.KernelError, match="expected tensor<3xf32>, got tensor<4xf32>"):
        loaded.run_sync(floats(4))


@pytest.mark.parametrize(("pure", "calls"), [(False, 3), (True, 1)])
def test_users_kernels_stay_unless_pure(pure, calls):
    received = []
    mlrt.kernel("test.note", results=[I64], pure=pure)(lambda x: received.append(x) or x)
    body = """%u = test.note(%a) %v = test.note(%a) %n = np.negative(%a) %w = test.note(%n)
        %r = np.add(%u, %v) return %r"""
    assert program(function_of(body, np.int64(0))).run_sync(4)["output_0"] == 8
    assert len(received) == calls
