"""Constant folding of kernels and fusion groups."""

import warnings

import numpy as np

from mlrt_ops.core import constant_folding, dims
from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.types import ListType, TensorType, type_of
from mlrt_ops.kernels import KERNELS


def fold(name, *operands, **attributes):
    operand_types = [type_of(operand) for operand in operands]
    constants = dict(enumerate(operands))
    return constant_folding.fold_kernel(KERNELS[name], attributes, operand_types, constants)


def test_elements_are_inferred_only_if_all_are_numbers():
    elements = constant_folding.inferred_elements(TensorType(I64, (2, 1), (3, 4)))
    assert (elements.dtype, elements.tolist()) == (I64, [[3], [4]])
    assert constant_folding.inferred_elements(TensorType(I64, (2,), (3, dims.symbol("n")))) is None
    assert constant_folding.inferred_elements(TensorType(I64, (2,))) is None


def test_the_members_of_a_group_read_earlier_results():
    members = [Member(KERNELS["np.add"], {}, (0, 1)), Member(KERNELS["np.multiply"], {}, (2, 0))]
    x, y = np.float32([1, 2]), np.float32([10, 20])
    folded = constant_folding.fold_group(members, [type_of(x), type_of(y)], {0: x, 1: y})
    assert folded.value.tolist() == [11, 44]


def test_an_operand_that_is_not_read_needs_no_value_and_no_memory():
    huge = TensorType(F32, (1 << 20, 1 << 20))
    folded = constant_folding.fold_kernel(KERNELS["np.shape"], {}, [huge], {})
    assert folded.value.tolist() == [1 << 20, 1 << 20]


def test_a_list_has_no_placeholder():
    unknown = ListType(TensorType(F32, (2,)))
    assert constant_folding.fold_kernel(KERNELS["mlrt.list_length"], {}, [unknown], {}) is None


def test_a_failure_gives_none_and_an_empty_optional_does_not():
    assert fold("np.take", np.int64([1, 2]), np.int64([2])) is None
    assert fold("mlrt.optional", element=TensorType(F32, ())).value is None


def test_floating_point_errors_neither_warn_nor_raise():
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        assert fold("np.divide", np.float32([1]), np.float32([0])).value.tolist() == [np.inf]


def test_an_operand_is_the_result_only_if_their_types_are_the_same():
    where = KERNELS["np.where"]
    operand_types = [type_of(np.True_), TensorType(F32, (2, 3)), TensorType(F32, (3,))]
    (result_type,) = where.infer(operand_types, {})

    def identity(condition):
        constants = [condition, None, None]
        return constant_folding.identity_operand(where, operand_types, constants, result_type)

    assert identity(np.array(True)) == 1
    assert identity(np.array(False)) is None  # That operand would be broadcast.
    assert identity(None) is None
