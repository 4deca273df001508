"""Registry-wide: each kernel's facts agree with what it does."""

import numpy as np
import pytest

from mlrt_ops.core import attributes, dims, dtypes, types
from mlrt_ops.core.types import RuleError, TensorList, TensorType, UnrankedType
from mlrt_ops.kernels import KERNELS
from tests.helpers import check, floats, function_of

CASES = [
    pytest.param(kernel, example, id=f"{name}-{index}")
    for name, kernel in KERNELS.items()
    for index, example in enumerate(kernel.examples)
]


def operands_of(example):
    made = [
        floats(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(example.operands)
    ]
    made = [x if isinstance(x, TensorList) else np.array(x) for x in made]
    for x in made:
        if isinstance(x, np.ndarray):
            x.flags.writeable = False  # A kernel that writes to an operand then fails.
    return made


def test_every_kernel_has_examples():
    assert [name for name, kernel in KERNELS.items() if not kernel.examples] == []


@pytest.mark.parametrize(("kernel", "example"), CASES)
def test_inferred_type_and_aliasing_are_true(kernel, example):
    operands = operands_of(example)
    given = attributes.normalize(example.attributes, kernel.attributes)
    exact = [
        types.constant_type(x) if isinstance(x, np.ndarray) else types.type_of(x) for x in operands
    ]
    with np.errstate(all="ignore"):
        result = kernel.bind(exact, given)(*operands)
    (inferred,) = kernel.infer(exact, given)
    types.check(result, inferred, {})
    if isinstance(inferred, TensorType) and inferred.values is not None:
        assert list(inferred.values) == np.ravel(result).tolist()
    if not kernel.aliases:
        assert not any(np.shares_memory(result, x) for x in operands if isinstance(x, np.ndarray))


@pytest.mark.parametrize(("kernel", "example"), CASES)
def test_linked_forms_agree_and_new_results_can_be_reused(kernel, example):
    operands = operands_of(example)
    given = attributes.normalize(example.attributes, kernel.attributes)
    kinds = list(map(types.type_of, operands))
    with np.errstate(all="ignore"):
        want = kernel.bind(kinds, given)(*operands)
        if not isinstance(want, np.ndarray) or not kernel.effects.pure:
            return
        assert kernel.aliases or want.flags.writeable
        np.testing.assert_array_equal(kernel.link(kinds, given)(*operands), want, strict=True)
        if kernel.in_place and kinds[0] == types.type_of(want):
            got = kernel.link(kinds, given, [0])(operands[0].copy(), *operands[1:])
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("kernel", "example"), CASES)
def test_types_stay_true_when_less_is_known(kernel, example):
    operands = operands_of(example)
    given = attributes.normalize(example.attributes, kernel.attributes)
    exact = list(map(types.type_of, operands))
    with np.errstate(all="ignore"):
        result = kernel.bind(exact, given)(*operands)
    sizes = {f"n{size}": size for size in range(20)}

    def symbolic(x):
        return TensorType(x.dtype, tuple(dims.symbol(f"n{size}") for size in x.shape))

    for blur in (symbolic, lambda x: UnrankedType(x.dtype), lambda x: types.TENSOR):
        if kernel.name == "mlrt.dims" and blur is not symbolic:
            continue
        (inferred,) = kernel.infer(
            [blur(t) if isinstance(t, TensorType) else t for t in exact], given
        )
        types.check(result, types.map_dims(inferred, lambda d: dims.substitute(d, sizes)), {})


@pytest.mark.parametrize(
    ("name", "shapes", "given", "message"),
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
def test_rules_say_what_is_wrong(name, shapes, given, message):
    with pytest.raises(RuleError, match=message):
        KERNELS[name].infer([TensorType(np.dtype("f4"), shape) for shape in shapes], given)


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


def test_a_product_of_narrow_integers_has_their_type():
    x = np.array([[3, -2], [1, 7]]).astype(dtypes.BY_NAME["i4"])
    got = KERNELS["np.matmul"].run(x, x)
    assert (got.dtype, got.tolist()) == (x.dtype, [[7, -4], [-6, -1]])
