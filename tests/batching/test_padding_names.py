"""`pad` finds a dimension by the name that a kernel or a called program gives it."""

import numpy as np
import pytest

import mlrt
from tests import helpers
from tests.helpers import gather
from tests.tracing.common import reloaded

COUNT = mlrt.TensorSpec((), "int64")
TOKENS = mlrt.TensorSpec(("batch", "length"), "int64")
NO_TOKENS = (np.zeros((1, 1), np.int64),) * 2


@mlrt.kernel("test.count_up", results=[TOKENS, TOKENS], cost=1, pure=True)
def count_up(n):
    return np.arange(1, n + 1)[None], np.ones((1, n), np.int64)


def through_a_program(n):
    program = mlrt.parse("""
        func.func @main(%n: tensor<i64>)
            -> (tensor<?x?xi64, ["batch", "length"]>, tensor<?x?xi64, ["batch", "length"]>) {
          %ids, %mask = test.count_up(%n)
          return %ids, %mask
        }""")
    return program(n).values()


def masked(ids, mask):
    return (ids * mask).sum(1), ids * mask


async def check(program, calls):
    """The calls must merge, and each must get what it gets alone."""
    answers = await gather(program, calls)
    assert program.batch_statistics().batches == 1
    for got, inputs in zip(answers, calls, strict=True):
        helpers.assert_same(got.values(), program.run_sync(*inputs).values())


@pytest.mark.parametrize(
    "tokenize",
    [
        count_up,
        through_a_program,
        lambda n: (lambda ids, mask: (ids * mask + 1, mask))(*count_up(n)),
        lambda n: mlrt.try_call(count_up, NO_TOKENS, n),
        lambda n: mlrt.cond(n > 0, count_up, lambda _: NO_TOKENS, n),
        lambda n: mlrt.spawn(count_up, n).result(),
    ],
)
async def test_a_result_names_the_dimension(tokenize, tmp_path):
    def f(n):
        fills = {"length": {"ids": 9, "mask": 0}}
        return mlrt.batch_function(masked, *tokenize(n), pad=fills, max_delay=5)

    await check(reloaded(mlrt.trace(f, COUNT), tmp_path, ".mlir"), [(5,), (7,), (6,)])


@pytest.mark.parametrize("size", [None, "n"])
async def test_a_program_names_a_dimension_of_its_input(size):
    double = mlrt.trace(lambda ids: ids * 2, TOKENS)

    def f(ids):
        return mlrt.batch_function(np.negative, double(ids)["output_0"], pad={"length": 0})

    program = mlrt.trace(f, mlrt.TensorSpec((1, size), "int64"))
    await check(program, [(count_up(n)[0],) for n in (5, 7, 6)])


async def test_two_calls_give_two_sizes():
    def f(m, n):
        both = count_up(m)[0], count_up(n)[0]
        return mlrt.batch_function(
            lambda a, b: (a + b.sum(1)[:, None], b), *both, pad={"length": 0}
        )

    await check(mlrt.trace(f, COUNT, COUNT), [(5, 9), (6, 8), (6, 9)])


def test_an_unknown_name_is_refused_with_a_list_of_the_names():
    with pytest.raises(mlrt.TraceError, match=r"named 'width' to pad; there are \['length'\]"):
        mlrt.trace(lambda n: mlrt.batch_function(masked, *count_up(n), pad={"width": 0}), COUNT)
