"""Registry-wide: each kernel's record agrees with what the kernel does.

`test_kernel_results` checks the results themselves.
"""

import numpy as np
import pytest

from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.kernel import KernelKind, define
from mlrt_ops.core.types import RuleError, TensorList, TensorType, UnrankedType
from mlrt_ops.kernels import KERNELS
from tests.helpers import check, function_of
from tests.ops.examples import cases


def test_every_kernel_has_examples():
    assert [name for name, kernel in KERNELS.items() if not kernel.examples] == []


def test_a_name_cannot_be_defined_twice():
    add = KERNELS["np.add"]
    with pytest.raises(ValueError, match="'np.add' is already defined"):
        define("np.add", kind=add.kind, run=np.subtract, type_rule=add.type_rule)
    assert KERNELS["np.add"] is add


def test_a_built_in_kernel_needs_a_kind():
    with pytest.raises(ValueError, match="needs a kind"):
        define("np.unclassified", run=np.add, type_rule=KERNELS["np.add"].type_rule)
    assert "np.unclassified" not in KERNELS


@pytest.mark.parametrize("case", cases())
def test_inferred_type_and_aliasing_are_true(case):
    operands = case.operands
    result = case.run(*operands)
    (inferred,) = case.kernel.infer(case.constant_types, case.attributes)
    types.check(result, inferred, {})
    if isinstance(inferred, TensorType) and inferred.values is not None:
        assert list(inferred.values) == np.ravel(result).tolist()
    if not case.kernel.aliases:
        assert not any(np.shares_memory(result, x) for x in operands if isinstance(x, np.ndarray))
        assert not isinstance(result, np.ndarray) or result.flags.writeable


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.prepare))
@np.errstate(all="ignore")
def test_a_prepared_form_gives_the_same_bits(case):
    linked = case.kernel.link(case.types, case.attributes)
    np.testing.assert_array_equal(linked(*case.operands), case.run(), strict=True)


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.kind is KernelKind.VIEW))
def test_a_view_shares_its_operands_memory(case):
    operands = case.operands
    assert case.kernel.aliases and np.shares_memory(case.run(*operands), operands[0])


def symbolic(x):
    return TensorType(x.dtype, tuple(dims.symbol(f"n{size}") for size in x.shape))


@pytest.mark.parametrize("case", cases())
def test_types_stay_true_when_less_is_known(case):
    result = case.run()
    sizes = {f"n{size}": size for x in case.operands for size in getattr(x, "shape", ())}
    for loosen in (symbolic, lambda x: UnrankedType(x.dtype), lambda x: types.TENSOR):
        if case.kernel.name == "mlrt.dims" and loosen is not symbolic:
            continue
        loose = [loosen(x) if isinstance(x, TensorType) else x for x in case.types]
        (inferred,) = case.kernel.infer(loose, case.attributes)
        types.check(result, types.map_dims(inferred, lambda d: dims.substitute(d, sizes)), {})


def is_static(type):
    type = types.innermost_type(type)
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


# These give an unknown size only because the type of a list or an optional does not hold it: the
# list's length, each item's shape, or whether the optional is empty. No element decides it.
SHAPED_BY_STRUCTURE = {
    "mlrt.list",
    "mlrt.list_concatenate",
    "mlrt.list_sizes",
    "mlrt.list_stack",
    "mlrt.optional_get",
}


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.name not in SHAPED_BY_STRUCTURE))
def test_a_shape_follows_from_shapes_and_the_deciding_operands(case):
    kernel, attributes = case.kernel, case.attributes
    deciding = kernel.operands_that_decide_shape(len(case.types), attributes)
    if not is_static(kernel.infer(case.types, attributes)[0]):
        assert deciding, "the result's shape depends on elements, so set shape_operands"
    if not is_static(kernel.infer(case.constant_types, attributes)[0]):
        assert kernel.shape_operands is not None, "operands for attributes do not explain it"


def shapes_of(value):
    if isinstance(value, TensorList):
        return list(map(shapes_of, value.items()))
    return None if value is None else value.shape


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.shape_operands))
def test_other_operands_do_not_change_the_shape(case):
    deciding = case.kernel.operands_that_decide_shape(len(case.types), case.attributes)
    zeroed = [
        x if position in deciding or isinstance(x, TensorList) else np.zeros_like(x)
        for position, x in enumerate(case.operands)
    ]
    assert shapes_of(case.run(*zeroed)) == shapes_of(case.run())


@pytest.mark.parametrize(
    ("name", "count", "attributes", "positions"),
    [
        ("np.add", 2, {}, []),
        ("np.nonzero", 1, {}, [0]),
        ("np.bincount", 2, {}, [0]),
        ("np.arange", 3, {}, [0, 1, 2]),
        ("np.getitem", 3, {"key": "?, ?:"}, [1, 2]),
        ("np.reshape", 1, {"shape": (2,)}, []),
        ("np.reshape", 2, {}, [1]),
        ("np.pad", 3, {"before": (1,)}, [2]),
    ],
)
def test_operands_that_decide_shape(name, count, attributes, positions):
    assert KERNELS[name].operands_that_decide_shape(count, attributes) == positions


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("np.add", [(2, 3), (4,)], {}, r"cannot broadcast shape \[2, 3\] with \[4\]"),
        ("np.matmul", [(8, 64), (10, 64)], {}, "left has 64 columns but the right has 10 rows"),
        ("np.reshape", [(6,)], {"shape": (4, -1)}, "6 elements do not divide by 4"),
        ("np.reshape", [(6,)], {"shape": (-2, 3)}, "must be -1"),
        ("np.sum", [(2, 3)], {"axis": (2,)}, "axis 2 is out of range"),
        ("np.transpose", [(2, 3)], {"axes": (0, 0)}, "twice"),
        ("np.squeeze", [(2, 3)], {"axis": (0,)}, "must be 1"),
        ("np.concatenate", [(2, 3), (2, 4)], {}, "cannot join"),
        ("np.take", [(2, 3), (2,)], {}, "indices must be integers"),
        ("nn.conv", [(1, 3, 4), (2, 2, 1)], {}, "do not fit 3 input channels"),
        ("nn.max_pool", [(1, 1, 2)], {"window": (3,)}, "does not fit"),
        ("np.exp", [(2,), (2,)], {}, "takes 1 operand, got 2"),
    ],
)
def test_rules_say_what_is_wrong(name, shapes, attributes, message):
    with pytest.raises(RuleError, match=message):
        KERNELS[name].infer([TensorType(np.dtype("f4"), shape) for shape in shapes], attributes)


def test_integer_division_truncates():
    a, b = np.array([7, -7, 7, -7, -128], np.int8), np.array([2, 2, -2, -2, 3], np.int8)
    (got,) = check(function_of("%r = nn.divide(%a, %b) return %r", a, b), a, b)
    assert got.tolist() == [3, -3, -3, 3, -42]


def test_lists_are_values_although_they_share_storage():
    base = TensorList([np.int64(0)])
    first, second = base.append(np.int64(1)), base.append(np.int64(2))
    assert (base.items(), first.items(), second.items()) == ([0], [0, 1], [0, 2])
    with pytest.raises(IndexError):
        base[1]


def test_a_matmul_of_narrow_integers_has_their_type():
    x = np.array([[3, -2], [1, 7]]).astype(dtypes.BY_NAME["i4"])
    got = KERNELS["np.matmul"].run(x, x)
    assert (got.dtype, got.tolist()) == (x.dtype, [[7, -4], [-6, -1]])
