"""Every implementation of every kernel, against an oracle that shares no code with it.

Most kernels have an entry in `references`. For the others, `run` is NumPy's function itself, so
comparing it with NumPy would prove nothing. For those, these tests check only what mlrt adds: the
inferred type, the specialised and in-place forms, and native code.
"""

import attrs
import numpy as np
import pytest

from mlrt_ops.core import types
from mlrt_ops.core.kernel import KernelKind, example
from mlrt_ops.core.types import TensorList
from mlrt_ops.kernels import KERNELS
from tests.ops.cpu.common import native
from tests.ops.examples import Case, cases, cases_of
from tests.ops.references import REFERENCES

NUMPY_ITSELF = {
    name
    for name, kernel in KERNELS.items()
    if name.startswith("np.") and kernel.run is getattr(np, name.removeprefix("np."), None)
}
IN_PLACE_ELEMENTS = 4096  # A ufunc does not reuse an operand that is smaller than this.


def unwrap(value):
    return value.items() if isinstance(value, TensorList) else value


def resolved_attributes(case):
    """How many data operands there are, and every attribute, including those from operands."""
    data, attributes = case.kernel.resolve(case.constant_types, case.attributes)
    return len(data), attributes


@np.errstate(all="ignore")
def expected(case):
    name = case.kernel.name
    reference = case.kernel.run if name in NUMPY_ITSELF else REFERENCES[name]
    count, attributes = resolved_attributes(case)
    return reference(*map(unwrap, case.operands[:count]), **attributes)


def assert_matches(got, want):
    got = unwrap(got)
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for got_item, want_item in zip(got, want, strict=True):
            assert_matches(got_item, want_item)
    elif want.dtype.kind in "fc":
        tolerance = max(2e-5, 2 * np.finfo(want.dtype).eps)
        np.testing.assert_allclose(got, want, tolerance, tolerance / 10, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def is_repeatable(case):
    return case.kernel.kind is not KernelKind.RANDOM or "seed" in case.attributes


def test_every_kernel_has_an_oracle_or_is_numpy_itself():
    assert sorted(KERNELS.keys() - NUMPY_ITSELF) == sorted(REFERENCES)
    assert [name for name in REFERENCES if REFERENCES[name] is KERNELS[name].run] == []


@pytest.mark.parametrize(
    "case", cases(lambda case: case.kernel.name not in NUMPY_ITSELF and is_repeatable(case))
)
def test_run_agrees_with_the_oracle(case):
    assert_matches(case.run(), expected(case))


def test_unseeded_random_numbers_are_uniform_and_differ():
    case = Case(KERNELS["nn.random"], example(shape=[10_000]))
    first, second = case.run(), case.run()
    assert 0 <= first.min() < 0.01 and 0.99 < first.max() < 1 and abs(first.mean() - 0.5) < 0.05
    assert (first != second).any()


@pytest.mark.parametrize("case", cases(lambda case: case.kernel.name in NUMPY_ITSELF))
def test_the_inferred_type_is_exactly_numpys(case):
    (inferred,) = case.kernel.infer(case.types, case.attributes)
    assert inferred == types.type_of(expected(case))


@pytest.mark.parametrize(
    "case", cases(lambda case: case.kernel.specialize(case.types, case.attributes))
)
@np.errstate(all="ignore")
def test_prepared_forms_agree_with_the_oracle(case):
    assert_matches(case.kernel.link(case.types, case.attributes)(*case.operands), expected(case))


@pytest.mark.parametrize("name", ["np.add", "np.subtract", "np.less", "np.greater"])
@pytest.mark.parametrize("pair", [(3, 5), (5, 3), (4, 4)])
def test_forms_for_loop_counters_agree_with_numpy(name, pair):
    case = Case(KERNELS[name], example(*np.int64(pair)))
    prepared = case.kernel.specialize(case.types, {})
    for operands in (case.operands, np.int64(pair)):  # As 0-d arrays, and as NumPy's scalars.
        assert_matches(prepared(*operands), expected(case))


def in_place_case(case):
    """`case` with operands large enough to be reused, or None if it cannot reuse the first."""
    if case.kernel.in_place is None:
        return None
    if isinstance(case.kernel.run, np.ufunc):
        first, *others = case.operands
        large = np.tile(first, (IN_PLACE_ELEMENTS, 1))
        case = attrs.evolve(case, example=example(large, *others))
    return case if case.kernel.infer(case.types, case.attributes)[0] == case.types[0] else None


@pytest.mark.parametrize("case", cases(in_place_case))
@np.errstate(all="ignore")
def test_in_place_forms_agree_with_the_oracle(case):
    case = in_place_case(case)
    first, *others = case.operands
    target = first.copy()
    got = case.kernel.link(case.types, case.attributes, overwritable=[0])(target, *others)
    assert got is target
    assert_matches(got, expected(case))


def assert_accepted_cases_match(name, run):
    """`run(case)` returns None if it declines a case, which it may not do for all of them."""
    results = [(run(case), case) for case in cases_of(KERNELS[name])]
    accepted = [(got, case) for got, case in results if got is not None]
    assert accepted, "every example was declined, so add one that is not"
    for got, case in accepted:
        assert_matches(got, expected(case))


@pytest.mark.parametrize("are_constant", [False, True])
@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.tune])
def test_threaded_forms_agree_with_the_oracle(threads, name, are_constant):
    def run(case):
        attributes = case.kernel.resolve(case.types, case.attributes)[1]
        constants = [x if are_constant else None for x in case.operands]
        return case.kernel.tune(constants, **attributes)(threads, *case.operands)

    assert_accepted_cases_match(name, run)


@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.scalar_expr])
def test_native_code_agrees_with_the_oracle(threads, name):
    def run(case):
        if not all(isinstance(x, np.ndarray) for x in case.operands):
            return None
        return native(threads, name, *case.operands, **case.example.attributes)

    assert_accepted_cases_match(name, run)
