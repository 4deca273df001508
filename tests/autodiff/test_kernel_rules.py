"""Registry-wide: each kernel's gradient, in both modes, agrees with finite differences.

Every example is checked with static shapes. A sample is also checked in other variants: compiled
with named sizes, with unknown sizes, on complex numbers, and differentiated twice. `python -m
tests.autodiff.test_kernel_rules` checks every example in every variant.
"""

import numpy as np
import pytest

import mlrt
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import emit
from mlrt_ops.core import attributes, types
from mlrt_ops.core.gradient_rule import NotDifferentiable, ZeroGradient
from mlrt_ops.core.types import RuleError, TensorList, is_inexact
from mlrt_ops.kernels import KERNELS
from tests.autodiff import finite_differences
from tests.autodiff.rule_examples import EXTRA_EXAMPLES

POSITIVE = ("sqrt", "log", "log2", "log10", "power", "float_power")
DOMAINS = {
    **{f"np.{name}": lambda x: np.abs(x) + 0.5 for name in POSITIVE},
    **{f"np.{name}": np.tanh for name in ("arcsin", "arccos", "arctanh", "log1p")},
    "nn.root": lambda x: np.abs(x) + 0.5,
    "np.arccosh": lambda x: np.abs(x) + 1.5,
}
# Positions of float operands that configure the kernel. Asking for their gradient is an error.
SETTINGS = {"nn.rescale": (1, 2), "nn.rescale_transpose": (1, 2), "nn.roi_align": (1,)}
# Positions of float operands whose example values lie on a discontinuity.
AT_DISCONTINUITY = {"nn.roi_max_pool": (1,), "np.linalg.lstsq": (2,)}
# These have no unique phase for their vectors, or are defined only for real numbers.
NOT_COMPLEX = ("np.linalg.eigh", "np.linalg.svd", "np.view", "np.where", "np.interp", "np.arange")


def to_float64(x, domain, seed):
    """An example's operand in double precision. For a shape, random values in `domain`."""
    if isinstance(x, TensorList):
        return mlrt.TensorList(to_float64(item.shape, domain, seed) for item in x.items())
    if isinstance(x, tuple):
        return np.asarray(domain(np.random.default_rng(seed).standard_normal(x)))
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x


def type_of(x):
    return types.type_of(TensorList(list(x)) if isinstance(x, mlrt.TensorList) else x)


def result_type(kernel, operands, attrs):
    normal = attributes.normalize(attrs, kernel.attributes)
    return kernel.infer(list(map(type_of, operands)), normal)[0]


def real_examples(kernel):
    """Yield `(operands, attributes)` in float64, for the examples that map floats to floats."""
    for example in [*kernel.examples, *EXTRA_EXAMPLES.get(kernel.name, ())]:
        domain = DOMAINS.get(kernel.name, lambda x: x)
        operands = [to_float64(x, domain, seed) for seed, x in enumerate(example.operands)]
        attrs = example.attributes
        if attrs.get("dtype") in (np.float32, np.complex64):
            continue
        if kernel.name == "np.linalg.svd" and attrs.get("full_matrices", True):
            operands = [
                operands[0][..., : operands[0].shape[-1], :]
            ]  # Extra columns are not unique.
            operands[0] = operands[0] + np.tri(operands[0].shape[-1])
        has_floats = any(is_inexact(type_of(x)) for x in operands)
        if has_floats and is_inexact(result_type(kernel, operands, attrs)):
            yield operands, attrs


def complex_examples(kernel):
    def to_complex(x):
        is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        return np.asarray(x + 0.3j * np.cos(7 * x + 1)) if is_float else x

    is_tried = kernel.name.startswith("np.") and kernel.name not in NOT_COMPLEX
    for operands, attrs in real_examples(kernel) if is_tried else ():
        complex_operands = list(map(to_complex, operands))
        try:
            result_type(kernel, complex_operands, attrs)
            with np.errstate(all="ignore"):
                normal = attributes.normalize(attrs, kernel.attributes)
                kernel.bind(list(map(type_of, complex_operands)), normal)(*complex_operands)
        except (RuleError, TypeError, AttributeError, np.exceptions.ComplexWarning):
            continue
        yield complex_operands, attrs


def as_function(kernel, operands, attrs):
    """The kernel as a function of its differentiable operands, and those operands."""
    fixed = SETTINGS.get(kernel.name, ()) + AT_DISCONTINUITY.get(kernel.name, ())
    float_positions = [
        index for index, x in enumerate(operands) if is_inexact(type_of(x)) and index not in fixed
    ]

    def function(*floats):
        replacements = dict(zip(float_positions, floats, strict=True))
        result = emit(
            kernel, *(replacements.get(index, x) for index, x in enumerate(operands)), **attrs
        )
        if isinstance(result.type, types.OptionalType):
            result = emit("mlrt.optional_get", result)
        return (make_tracer(result.value),)

    def symbolic_specs(names):
        """The weights of a convolution keep their shape."""
        static_position = 1 if kernel.name.startswith("nn.conv") else None
        return [
            operands[index]
            if index == static_position
            else finite_differences.symbolic_specs(operands[index], names)
            for index in float_positions
        ]

    function.symbolic_specs = symbolic_specs
    return function, [operands[index] for index in float_positions]


def check_static(function, primals):
    finite_differences.check(function, *primals, compiled=False)


def check_named_sizes(function, primals):
    finite_differences.check(function, *primals, specs=function.symbolic_specs(True))


def check_unknown_sizes(function, primals):
    finite_differences.check(
        function, *primals, specs=function.symbolic_specs(False), compiled=False
    )


def check_second_order(function, primals):
    def gradient(*floats):
        result, pullback = mlrt.vjp(function, *floats)
        return pullback(result)

    finite_differences.check(gradient, *primals, compiled=False, tolerance=1e-4)


def cases(source, check, label):
    return [
        pytest.param(check, *as_function(kernel, *example), id=f"{name}-{index}{label}")
        for name, kernel in KERNELS.items()
        if callable(kernel.gradient)
        or isinstance(kernel.gradient, ZeroGradient)
        or name == "np.view"
        if name != "mlrt.stop_gradient"
        for index, example in enumerate(source(kernel))
    ]


STATIC_CASES = cases(real_examples, check_static, "")
VARIANT_CASES = [
    *cases(real_examples, check_named_sizes, "-named"),
    *cases(real_examples, check_unknown_sizes, "-unknown"),
    *cases(real_examples, check_second_order, "-twice"),
    *cases(complex_examples, check_static, "-complex"),
]


def takes_floats_to_floats(kernel):
    """Also tries floats in place of an example's integers, in case no example has floats."""
    for example in kernel.examples:
        operands = [to_float64(x, np.positive, 0) for x in example.operands]
        floats = [
            x.astype(float) if getattr(x, "dtype", "") in ("i2", "i4") else x for x in operands
        ]
        for candidates in (operands, floats):
            try:
                result = result_type(kernel, candidates, example.attributes)
            except RuleError:
                continue
            if is_inexact(result) and any(is_inexact(type_of(x)) for x in candidates):
                return True
    return False


def test_every_float_kernel_has_a_rule_or_a_reason():
    lacking = [n for n, k in KERNELS.items() if k.gradient is None and takes_floats_to_floats(k)]
    assert lacking == []
    assert all(
        k.gradient.reason
        for k in KERNELS.values()
        if type(k.gradient) in (ZeroGradient, NotDifferentiable)
    )


def test_every_rule_is_tried():
    tried = {case.id.rpartition("-")[0] for case in STATIC_CASES}
    assert [n for n, k in KERNELS.items() if callable(k.gradient) and n not in tried] == []


@pytest.mark.parametrize(("check", "function", "primals"), STATIC_CASES + VARIANT_CASES[::9])
def test_both_modes_match_finite_differences(check, function, primals):
    check(function, primals)


if __name__ == "__main__":
    failed = 0
    for case in STATIC_CASES + VARIANT_CASES:
        try:
            case.values[0](*case.values[1:])
        except Exception as error:
            failed += 1
            print(f"{case.id}: {type(error).__name__}: {error}")
    print(f"{len(STATIC_CASES + VARIANT_CASES)} cases, {failed} failed")
    raise SystemExit(bool(failed))
