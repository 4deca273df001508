"""Programs, inputs and comparisons that many tests share."""

import re

import numpy as np
import trio

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt.text import parser
from mlrt_ops.core.types import TensorList, type_of

I64 = mlrt.TensorSpec((), "int64")

SQUARE = """
func.func @square(%x: tensor<?xf32>, %p: !mlrt.promise) {
  %y = np.multiply(%x, %x) {cost = 500}
  mlrt.promise(%p, %y)
  return
}

func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32> {mlrt.name = "y"}) {
  %p, %f = mlrt.allocate_futures() {num = 1}     // num promises, then num futures
  %h = mlrt.async(%x, %p) {callee = @square}
  %one = np.const() {value = dense<1.0> : tensor<f32>}
  %s = mlrt.await(%f)
  %y = np.add(%s, %one)
  mlrt.await_handle(%h)
  return %y
}
"""

FOREVER = """
func.func @step(%x: I) -> (I, tensor<i1>) {
  %y = np.add(%x, %x) {cost = COST}
  %again = np.const() {value = dense<true> : tensor<i1>}
  return %y, %again
}
func.func @main(%x: I) -> I {
  %start = np.const() {value = dense<true> : tensor<i1>}
  %y = mlrt.while(%start, %x) {body = @step}
  return %y
}
"""


def expand(text):
    """Expand the type abbreviations I (an int64 scalar), P (a promise) and F (a future)."""
    abbreviations = {"I": "tensor<i64>", "P": "!mlrt.promise", "F": "!mlrt.future"}
    return re.sub(r"(?<![\w%@\"])[IPF](?![\w\"])", lambda match: abbreviations[match[0]], text)


def program(text):
    """Compile program text that may use the abbreviations of `expand`."""
    return mlrt.parse(expand(text))


def forever(cost):
    """Return an endless loop, each of whose trips is stated to take `cost` nanoseconds."""
    return program(FOREVER.replace("COST", str(cost)))


def function_of(body, *arrays, results=1, types=None):
    """Return the text of a @main around `body`. Its %a, %b, ... have the types of `arrays`."""
    types = types or [type_of(array) for array in arrays]
    params = ", ".join(f"%{chr(97 + i)}: {type}" for i, type in enumerate(types))
    return f"func.func @main({params}) -> ({', '.join(['!mlrt.tensor'] * results)}) {{\n{body}\n}}"


def reference(text, *arguments):
    """Return the results of @main in the reference interpreter."""
    results = interpret(parser.parse(expand(text)), "main", list(map(np.asarray, arguments)))
    return [r.items() if isinstance(r, TensorList) else np.asarray(r) for r in results]


def assert_same(got, want, tolerance=0.0):
    """Compare nested lists of arrays, with dtypes and shapes. Only floats get the tolerance."""
    assert len(got) == len(want)
    for left, right in zip(got, want, strict=True):
        if isinstance(right, list):
            assert_same(left, right, tolerance)
        elif tolerance and right.dtype.kind == "f":
            np.testing.assert_allclose(left, right, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(left, right, strict=True)


def check(text, *arguments, tolerance=0.0):
    """Return the results of compiled `text`, which the reference interpreter must agree with."""
    got = list(program(text).run_sync(*arguments).values())
    assert_same(got, reference(text, *arguments), tolerance)
    return got


def op_names(compiled, function="main"):
    """Return the names of a compiled function's ops, without its constants."""
    ops = compiled._module.functions[function].ops
    return [op.name for op in ops if op.name != "np.const"]


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


async def gather(compiled, requests):
    """Run the requests concurrently, and return the outputs or the error of each.

    A request is one input, or a tuple of several.
    """
    answers = [None] * len(requests)

    async def ask(index, request):
        inputs = request if isinstance(request, tuple) else [request]
        try:
            answers[index] = await compiled.run(*inputs)
        except mlrt.Error as error:
            answers[index] = error

    async with trio.open_nursery() as nursery:
        for index, request in enumerate(requests):
            nursery.start_soon(ask, index, request)
    return answers
