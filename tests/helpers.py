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
    """Tests write I for an int64 scalar, and P and F for a promise and a future."""
    short = {"I": "tensor<i64>", "P": "!mlrt.promise", "F": "!mlrt.future"}
    return re.sub(r"(?<![\w%@\"])[IPF](?![\w\"])", lambda match: short[match[0]], text)


def program(text):
    return mlrt.parse(expand(text))


def forever(cost):
    return program(FOREVER.replace("COST", str(cost)))


def function_of(body, *arrays, results=1, types=None):
    """A @main of %a, %b, ... whose types are those of `arrays`, around `body`."""
    types = types or [type_of(array) for array in arrays]
    params = ", ".join(f"%{chr(97 + i)}: {type}" for i, type in enumerate(types))
    return f"func.func @main({params}) -> ({', '.join(['!mlrt.tensor'] * results)}) {{\n{body}\n}}"


def reference(text, *arguments):
    results = interpret(parser.parse(expand(text)), "main", list(map(np.asarray, arguments)))
    return [r.items() if isinstance(r, TensorList) else np.asarray(r) for r in results]


def assert_same(got, want, tolerance=0.0):
    assert len(got) == len(want)
    for left, right in zip(got, want, strict=True):
        if isinstance(right, list):
            assert_same(left, right, tolerance)
        elif tolerance and right.dtype.kind == "f":
            np.testing.assert_allclose(left, right, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(left, right, strict=True)


def check(text, *arguments, tolerance=0.0):
    """Run `text` compiled and in the reference interpreter; both must agree."""
    got = list(program(text).run_sync(*arguments).values())
    assert_same(got, reference(text, *arguments), tolerance)
    return got


def op_names(compiled, function="main"):
    ops = compiled._module.functions[function].ops
    return [op.name for op in ops if op.name != "np.const"]


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


async def gather(compiled, requests):
    """Each one's outputs or error, from concurrent calls. A tuple is several inputs."""
    answers = [None] * len(requests)

    async def ask(index, given):
        try:
            answers[index] = await compiled.run(*given if isinstance(given, tuple) else [given])
        except mlrt.Error as error:
            answers[index] = error

    async with trio.open_nursery() as nursery:
        for index, given in enumerate(requests):
            nursery.start_soon(ask, index, given)
    return answers
