"""Checks JVPs and VJPs against central differences."""

import numpy as np

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt.values import pytrees
from mlrt_ops.core import types
from tests.tracing.common import record


def is_inexact(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"


def map_arrays(function, *trees):
    """Apply `function` to the corresponding arrays of several trees, inside tensor lists too."""

    def map_leaf(*items):
        if isinstance(items[0], mlrt.TensorList):
            return mlrt.TensorList(map(function, *items))
        return function(*items)

    structure = pytrees.flatten(trees[0])[1]
    leaves = [pytrees.leaves_like(structure, tree) for tree in trees]
    return pytrees.build(structure, map(map_leaf, *leaves))


def random_like(tree, random):
    def draw(x):
        real, imaginary = random.standard_normal((2, *np.shape(x)))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

    return map_arrays(lambda x: draw(x) if is_inexact(x) else None, tree)


def arrays(tree):
    leaves = pytrees.flatten(tree)[0]
    return [x for leaf in leaves for x in (leaf if isinstance(leaf, mlrt.TensorList) else [leaf])]


def dot(a, b):
    pairs = [(x, y) for x, y in zip(arrays(a), arrays(b), strict=True) if y is not None]
    assert [(x.shape, x.dtype) for x, _ in pairs] == [(y.shape, y.dtype) for _, y in pairs]
    return sum(np.vdot(x, y).real for x, y in pairs)


def symbolic_specs(tree, names):
    """Specs without static sizes. Equal sizes share a name if `names`, or else all are unknown."""

    def spec(x):
        if isinstance(x, mlrt.TensorList) or x is None:
            return x
        return mlrt.TensorSpec([f"n{size}" if names else None for size in x.shape], x.dtype)

    leaves, structure = pytrees.flatten(tree)
    return pytrees.build(structure, map(spec, leaves))


def make_runner(function, specs, compiled):
    """Trace `function` on `specs`. The returned callable runs it, giving a flat list of arrays."""
    if compiled:
        program = mlrt.trace(function, *specs)
    else:
        module = record(function, *specs)

    def run(*args):
        leaves = [x for x in pytrees.flatten(args)[0] if x is not None]
        if compiled:
            results = program(*leaves).values()
        else:
            arguments = [
                types.TensorList(list(x)) if type(x) is mlrt.TensorList else x for x in leaves
            ]
            results = interpret(module, "main", arguments)
        lists = [x.items() if type(x) is types.TensorList else x for x in results]
        return [mlrt.TensorList(x) if type(x) is list else np.asarray(x) for x in lists]

    return run


def check(function, *primals, specs=None, compiled=True, tolerance=1e-5):
    """Check both modes of `function`, which takes floats and returns a tuple of them.

    The JVP is compared directly. The VJP is compared through `<vjp(u), v> == <u, jvp(v)>`.
    """
    random, step = np.random.default_rng(1), 1e-6
    has_static_shapes, specs = specs is None, tuple(specs or primals)
    run_primal = make_runner(function, specs, compiled=False)
    tangents = random_like(primals, random)
    above, below = (
        run_primal(*map_arrays(lambda x, t, h=h: np.asarray(x + h * t), primals, tangents))
        for h in (step, -step)
    )
    expected_tangents = map_arrays(lambda a, b: (a - b) / (2 * step), above, below)
    assert all(np.isfinite(x).all() for x in arrays(expected_tangents))
    cotangents = random_like(above, random)

    def vjp_and_jvp(primals, tangents, cotangents):
        _, pullback = mlrt.vjp(function, *primals)
        return pullback(tuple(cotangents)), mlrt.jvp(function, primals, tangents)[1]

    arguments = (primals, tangents, cotangents)
    argument_specs = (
        specs,
        specs,
        cotangents if has_static_shapes else symbolic_specs(cotangents, False),
    )
    results = make_runner(vjp_and_jvp, argument_specs, compiled)(*arguments)
    count = len(pytrees.flatten(primals)[0])
    for got, want in zip(arrays(results[count:]), arrays(expected_tangents), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True, err_msg="forward")
    got, want = dot(results[:count], arrays(tangents)), dot(expected_tangents, cotangents)
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg="reverse")
