"""Registry-wide: each kernel's gradient, in both modes, agrees with finite differences.

Each example is tried as it is, and a share of them in each other way: compiled with named sizes,
with unknown sizes, on complex numbers, and differentiated twice. `python -m
tests.autodiff.test_rules` tries them all in every way.
"""

import numpy as np
import pytest

import mlrt
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.tracer import emit
from mlrt_ops.core import attributes, types
from mlrt_ops.core.gradient_rule import NotDifferentiable, ZeroGradient
from mlrt_ops.core.types import RuleError, TensorList, is_inexact
from mlrt_ops.kernels import KERNELS
from tests.autodiff import differences
from tests.autodiff.cases import CASES

POSITIVE = ("sqrt", "log", "log2", "log10", "power", "float_power")
DOMAINS = {
    **{f"np.{name}": lambda x: np.abs(x) + 0.5 for name in POSITIVE},
    **{f"np.{name}": np.tanh for name in ("arcsin", "arccos", "arctanh", "log1p")},
    "nn.root": lambda x: np.abs(x) + 0.5,
    "np.arccosh": lambda x: np.abs(x) + 1.5,
}
# Floats that set what the kernel does. Asking for their gradient is an error.
SETTINGS = {"nn.rescale": (1, 2), "nn.rescale_transpose": (1, 2), "nn.roi_align": (1,)}
# Floats that the example has on a step.
STEPS = {"nn.roi_max_pool": (1,), "np.linalg.lstsq": (2,)}
# These have no one phase for their vectors, or are defined only for real numbers.
NOT_COMPLEX = ("np.linalg.eigh", "np.linalg.svd", "np.view", "np.where", "np.interp", "np.arange")


def widened(x, domain, seed):
    if isinstance(x, TensorList):
        return mlrt.TensorList(widened(item.shape, domain, seed) for item in x.items())
    if isinstance(x, tuple):
        return np.asarray(domain(np.random.default_rng(seed).standard_normal(x)))
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x


def kind_of(x):
    return types.type_of(TensorList(list(x)) if isinstance(x, mlrt.TensorList) else x)


def result_of(kernel, operands, given):
    normal = attributes.normalize(given, kernel.attributes)
    return kernel.infer(list(map(kind_of, operands)), normal)[0]


def trials(kernel):
    """The examples from floats to floats, in float64."""
    for example in [*kernel.examples, *CASES.get(kernel.name, ())]:
        domain = DOMAINS.get(kernel.name, lambda x: x)
        operands = [widened(x, domain, seed) for seed, x in enumerate(example.operands)]
        given = example.attributes
        if given.get("dtype") in (np.float32, np.complex64):
            continue
        if kernel.name == "np.linalg.svd" and given.get("full_matrices", True):
            operands = [operands[0][..., : operands[0].shape[-1], :]]  # Extra columns are free.
            operands[0] = operands[0] + np.tri(operands[0].shape[-1])
        has_floats = any(is_inexact(kind_of(x)) for x in operands)
        if has_floats and is_inexact(result_of(kernel, operands, given)):
            yield operands, given


def complex_trials(kernel):
    def turned(x):
        is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        return np.asarray(x + 0.3j * np.cos(7 * x + 1)) if is_float else x

    is_tried = kernel.name.startswith("np.") and kernel.name not in NOT_COMPLEX
    for operands, given in trials(kernel) if is_tried else ():
        changed = list(map(turned, operands))
        try:
            result_of(kernel, changed, given)
            with np.errstate(all="ignore"):
                normal = attributes.normalize(given, kernel.attributes)
                kernel.bind(list(map(kind_of, changed)), normal)(*changed)
        except (RuleError, TypeError, AttributeError, np.exceptions.ComplexWarning):
            continue
        yield changed, given


def as_function(kernel, operands, given):
    """A function of the operands that are floats, and those operands."""
    fixed = SETTINGS.get(kernel.name, ()) + STEPS.get(kernel.name, ())
    moving = [at for at, x in enumerate(operands) if is_inexact(kind_of(x)) and at not in fixed]

    def function(*floats):
        new = dict(zip(moving, floats, strict=True))
        result = emit(kernel, *(new.get(at, x) for at, x in enumerate(operands)), **given)
        if isinstance(result.type, types.OptionalType):
            result = emit("mlrt.optional_get", result)
        return (make_tracer(result.value),)

    def blurred(names):
        """The weights of a convolution keep their shape."""
        kept = 1 if kernel.name.startswith("nn.conv") else None
        return [
            operands[at] if at == kept else differences.blurred(operands[at], names)
            for at in moving
        ]

    function.blurred = blurred
    return function, [operands[at] for at in moving]


def as_it_is(function, primals):
    differences.check(function, *primals, compiled=False)


def compiled_with_named_sizes(function, primals):
    differences.check(function, *primals, specs=function.blurred(True))


def with_unknown_sizes(function, primals):
    differences.check(function, *primals, specs=function.blurred(False), compiled=False)


def twice(function, primals):
    def gradient(*floats):
        result, pullback = mlrt.vjp(function, *floats)
        return pullback(result)

    differences.check(gradient, *primals, compiled=False, tolerance=1e-4)


def cases(source, way, label):
    return [
        pytest.param(way, *as_function(kernel, *trial), id=f"{name}-{index}{label}")
        for name, kernel in KERNELS.items()
        if callable(kernel.gradient)
        or isinstance(kernel.gradient, ZeroGradient)
        or name == "np.view"
        if name != "mlrt.stop_gradient"
        for index, trial in enumerate(source(kernel))
    ]


PLAIN = cases(trials, as_it_is, "")
OTHERS = [
    *cases(trials, compiled_with_named_sizes, "-named"),
    *cases(trials, with_unknown_sizes, "-unknown"),
    *cases(trials, twice, "-twice"),
    *cases(complex_trials, as_it_is, "-complex"),
]


def takes_floats_to_floats(kernel):
    """Tries floats in place of the examples' integers too, so that no example need show it."""
    for example in kernel.examples:
        operands = [widened(x, np.positive, 0) for x in example.operands]
        floats = [
            x.astype(float) if getattr(x, "dtype", "") in ("i2", "i4") else x for x in operands
        ]
        for each in (operands, floats):
            try:
                result = result_of(kernel, each, example.attributes)
            except RuleError:
                continue
            if is_inexact(result) and any(is_inexact(kind_of(x)) for x in each):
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
    tried = {case.id.rpartition("-")[0] for case in PLAIN}
    assert [n for n, k in KERNELS.items() if callable(k.gradient) and n not in tried] == []


@pytest.mark.parametrize(("way", "function", "primals"), PLAIN + OTHERS[::9])
def test_both_modes_match_finite_differences(way, function, primals):
    way(function, primals)


if __name__ == "__main__":
    failed = 0
    for case in PLAIN + OTHERS:
        try:
            case.values[0](*case.values[1:])
        except Exception as error:
            failed += 1
            print(f"{case.id}: {type(error).__name__}: {error}")
    print(f"{len(PLAIN + OTHERS)} cases, {failed} failed")
    raise SystemExit(bool(failed))
