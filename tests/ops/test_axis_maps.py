"""What the kernel records say of their axes is true."""

import numpy as np
import pytest

from mlrt_ops.core import types
from mlrt_ops.core.axis_maps import KernelUse
from mlrt_ops.kernels import KERNELS
from tests.helpers import assert_same, floats
from tests.ops.examples import cases


def has_axis_map(case):
    return case.kernel.axis_map and all(isinstance(x, np.ndarray) for x in case.operands)


@pytest.mark.parametrize("case", cases(has_axis_map))
def test_mapped_axes_keep_slices_apart(case):
    """Reversing every operand axis that maps to one result axis must only reverse that axis."""
    operands, result = case.operands, np.asarray(case.run())
    data, attributes = case.kernel.resolve(case.constant_types, case.attributes)
    maps = case.kernel.axis_map(KernelUse(data, attributes, types.type_of(result), operands))
    assert list(map(len, maps)) == [x.rank for x in data]
    for target, size in enumerate(result.shape):
        sources = [[axis for axis, to in enumerate(axis_map) if to == target] for axis_map in maps]
        sizes = {x.shape[axis] for x, axes in zip(data, sources, strict=True) for axis in axes}
        if sizes - {1} == {size}:
            flipped = [np.flip(x, axes) for x, axes in zip(operands, sources, strict=False)]
            got = case.run(*map(np.asarray, flipped), *operands[len(data) :])
            assert_same([np.flip(got, target)], [result], 1e-5)


@pytest.mark.parametrize(
    ("name", "indices", "attributes", "key"),
    [
        ("np.take", [np.array([[-1]])], {"axis": -2}, np.s_[:, -1, None, None, :]),
        ("np.take", [np.array([0, 1])], {"axis": 1}, np.s_[:, (0, 1), :]),
        ("np.take", [np.array(0)], {}, None),
        ("np.getitem", [np.array(2)], {"key": "None, ..., ?, 1:"}, np.s_[None, :, 2, 1:]),
        ("np.getitem", [np.array(2)], {"key": "?:"}, None),
        ("np.getitem", [np.array([2])], {"key": "?"}, np.s_[(2,), :, :]),
        ("nn.slice", [], {"starts": (-2,), "ends": (2**63 - 1,), "axes": (1,)}, np.s_[:, -2::1, :]),
        ("nn.slice", [], {"starts": (2,), "ends": (0,), "steps": (-1,)}, None),
    ],
)
def test_a_constant_key_selects_what_its_kernel_does(name, indices, attributes, key):
    kernel, operands = KERNELS[name], [floats(3, 4, 5), *indices]
    operand_types = list(map(types.constant_type, operands))
    result = kernel.bind(operand_types, attributes)(*operands)
    use = KernelUse(*kernel.resolve(operand_types, attributes), types.type_of(result), operands)
    assert kernel.constant_key(use) == key
    if key is not None:
        assert_same([operands[0][key]], [result])


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.reshapes))
def test_a_reshape_keeps_the_order_of_elements(case):
    assert case.run().ravel().tolist() == case.operands[0].ravel().tolist()


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.replicates))
def test_replication_tiles_the_operand(case):
    x, result = case.operands[0], case.run()
    sizes = (1,) * (result.ndim - x.ndim) + x.shape
    repeats = [size // max(1, original) for size, original in zip(result.shape, sizes, strict=True)]
    assert_same([result], [np.tile(x, repeats)])


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.copies_elements))
def test_copied_elements_come_from_the_first_operand(case):
    assert np.isin(case.run(), case.operands[0]).all()


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.size_attribute))
def test_the_size_attribute_is_one_that_an_operand_may_give(case):
    assert case.kernel.attributes[case.kernel.size_attribute].dynamic
