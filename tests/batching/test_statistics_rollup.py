"""Requests count in each program or function that they pass through."""

import gc

import mlrt
from tests.helpers import floats, gather

ROWS = mlrt.TensorSpec(("batch", 4), "float32")
CALLS = [(floats(1, 4, seed=seed),) for seed in range(6)]


def counts(runnable):
    statistics = runnable.batch_statistics()
    return statistics.requests, statistics.batches


async def test_a_function_and_the_program_that_it_calls_both_count():
    inner = mlrt.trace(lambda x: x * 2, ROWS).batched()
    f = mlrt.function(lambda x: inner(x)["output_0"] + 1, signatures=[(ROWS,)])
    assert counts(f) == (0, 0)
    await gather(f, CALLS)
    assert counts(f) == counts(inner) == counts(f.with_options(timeout=60)) == (6, 1)
    await gather(inner, CALLS)
    assert (counts(f), counts(inner)) == ((6, 1), (12, 2))


def test_totals_outlast_the_traces():
    inner = mlrt.trace(lambda x: x * 2, ROWS).batched()
    f = mlrt.function(lambda x: mlrt.batch_function(abs, inner(x)["output_0"]), max_traces=1)
    for rows in (1, 2, 3):
        f(floats(rows, 4))
    f.clear_cache()
    gc.collect()
    assert (counts(f), counts(inner)) == ((6, 6), (3, 3))


def test_requests_count_through_programs_that_have_gone():
    inner = mlrt.trace(lambda x: x * 2, ROWS).batched()
    outer = mlrt.export({"main": mlrt.trace(lambda x: inner(x)["output_0"], ROWS)})
    gc.collect()
    outer(*CALLS[0])
    assert counts(outer) == counts(inner) == (1, 1)
