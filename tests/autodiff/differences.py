"""Checks derivatives of both modes against central differences."""

import numpy as np

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt.tracing import record
from mlrt.values import pytrees
from mlrt_ops.core import types


def is_inexact(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"


def mapped(change, *nested):
    """Over the arrays of trees, and of the tensor lists in them."""

    def leaf(*each):
        if isinstance(each[0], mlrt.TensorList):
            return mlrt.TensorList(map(change, *each))
        return change(*each)

    structure = pytrees.flatten(nested[0])[1]
    leaves = [pytrees.leaves_like(structure, tree) for tree in nested]
    return pytrees.build(structure, map(leaf, *leaves))


def random_like(tree, random):
    def draw(x):
        real, imaginary = random.standard_normal((2, *np.shape(x)))
        return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

    return mapped(lambda x: draw(x) if is_inexact(x) else None, tree)


def arrays(tree):
    leaves = pytrees.flatten(tree)[0]
    return [x for leaf in leaves for x in (leaf if isinstance(leaf, mlrt.TensorList) else [leaf])]


def dot(a, b):
    pairs = [(x, y) for x, y in zip(arrays(a), arrays(b), strict=True) if y is not None]
    assert [(x.shape, x.dtype) for x, _ in pairs] == [(y.shape, y.dtype) for _, y in pairs]
    return sum(np.vdot(x, y).real for x, y in pairs)


def blurred(tree, names):
    """Specs that hide the sizes: equal ones under one name, or else all apart."""

    def spec(x):
        if isinstance(x, mlrt.TensorList) or x is None:
            return x
        return mlrt.TensorSpec([f"n{size}" if names else None for size in x.shape], x.dtype)

    leaves, structure = pytrees.flatten(tree)
    return pytrees.build(structure, map(spec, leaves))


def runner(function, specs, compiled):
    """Runs `function` on arrays like `specs`, and gives a flat list of arrays."""
    if compiled:
        program = mlrt.trace(function, *specs)
    else:
        module = record.record(function, *specs)

    def run(*args):
        leaves = [x for x in pytrees.flatten(args)[0] if x is not None]
        if compiled:
            results = program(*leaves).values()
        else:
            given = [types.TensorList(list(x)) if type(x) is mlrt.TensorList else x for x in leaves]
            results = interpret(module, "main", given)
        lists = [x.items() if type(x) is types.TensorList else x for x in results]
        return [mlrt.TensorList(x) if type(x) is list else np.asarray(x) for x in lists]

    return run


def check(function, *primals, specs=None, compiled=True, tolerance=1e-5):
    """`function` takes floats and gives a tuple of them."""
    random, step = np.random.default_rng(1), 1e-6
    is_exact, specs = specs is None, tuple(specs or primals)
    plain = runner(function, specs, compiled=False)
    tangents = random_like(primals, random)
    ahead, behind = (
        plain(*mapped(lambda x, t, h=h: np.asarray(x + h * t), primals, tangents))
        for h in (step, -step)
    )
    slopes = mapped(lambda a, b: (a - b) / (2 * step), ahead, behind)
    assert all(np.isfinite(x).all() for x in arrays(slopes))
    weights = random_like(ahead, random)

    def both(primals, tangents, weights):
        _, pullback = mlrt.vjp(function, *primals)
        return pullback(tuple(weights)), mlrt.jvp(function, primals, tangents)[1]

    given = (primals, tangents, weights)
    loose = (specs, specs, weights if is_exact else blurred(weights, False))
    found = runner(both, loose, compiled)(*given)
    count = len(pytrees.flatten(primals)[0])
    for got, want in zip(arrays(found[count:]), arrays(slopes), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True, err_msg="forward")
    got, want = dot(found[:count], arrays(tangents)), dot(slopes, weights)
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg="reverse")
