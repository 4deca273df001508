"""`map_fn` and `async_while`, and the lists that such loops gather."""

import numpy as np
import pytest
import trio

import mlrt
from tests.helpers import I64, check, floats, function_of, program

MAP = """
func.func @body(%before: F, %after: P, %i: I, %scale: I) -> I {
  %slow = test.work(%i)
  %y = np.multiply(%slow, %scale)
  %list = mlrt.await(%before) : !mlrt.list<I>
  %longer = mlrt.list_append(%list, %i)
  mlrt.promise(%after, %longer)
  return %y
}
func.func @main(%n: I, %scale: I) -> (tensor<?xi64>, tensor<?xi64>) {
  %empty = mlrt.list() {element = I}
  %order, %ys = mlrt.map_fn(%n, %empty, %scale) {body = @body, carried = 1, limit = 3}
  %a = mlrt.list_stack(%order)
  %b = mlrt.list_stack(%ys)
  return %a, %b
}"""

PIPELINE = """
func.func @body(%again: P, %i: F, %next: P, %sum: F, %total: P, %n: I) {
  %one = np.const() {value = dense<1> : I}
  %now = mlrt.await(%i) : I
  %then = np.add(%now, %one)
  mlrt.promise(%next, %then)
  %more = np.less(%then, %n)
  mlrt.promise(%again, %more)
  %slow = test.work(%now)
  %before = mlrt.await(%sum) : I
  %after = np.add(%before, %slow)
  mlrt.promise(%total, %after)
  return
}
func.func @main(%n: I, %unused: I) -> I {
  %zero = np.const() {value = dense<0> : I}
  %start = np.less(%zero, %n)
  %i, %sum = mlrt.async_while(%start, %zero, %zero, %n) {body = @body, invariants = 1, limit = 3}
  %total = mlrt.await(%sum)
  return %total
}"""


@pytest.mark.parametrize("n", [-1, 0, 1, 7])
def test_loops_agree_with_the_reference(n):
    mlrt.kernel("test.work", results=[I64])(lambda i: i + 1)
    order, ys = check(MAP, n, 10)
    assert (order.tolist(), ys.tolist()) == (list(range(n)), [10 * (i + 1) for i in range(n)])
    assert check(PIPELINE, n, 0) == [sum(range(1, n + 1))]


@pytest.mark.parametrize("text", [MAP, PIPELINE], ids=["map_fn", "async_while"])
async def test_iterations_overlap_up_to_the_limit(text, autojump_clock):
    started = {}

    @mlrt.kernel("test.work", results=[I64])
    async def work(i):
        started[int(i)] = trio.current_time()
        await trio.sleep(1)
        return i

    await program(text).run(7, 1)
    assert started == {i: i // 3 for i in range(7)}


async def test_writes_stay_in_order_when_later_iterations_finish_first(autojump_clock):
    @mlrt.kernel("test.work", results=[I64])
    async def work(i):
        await trio.sleep(10 - int(i))
        return i

    order, ys = (await program(MAP).run(5, 2)).values()
    assert (order.tolist(), ys.tolist()) == ([0, 1, 2, 3, 4], [0, 2, 4, 6, 8])


@pytest.mark.parametrize("text", [MAP, PIPELINE], ids=["map_fn", "async_while"])
def test_a_failing_iteration_ends_the_loop(text):
    started = []
    mlrt.kernel("test.work", results=[I64])(lambda i: started.append(i) or 1 // (int(i) - 4))
    with pytest.raises(mlrt.KernelError, match="ZeroDivisionError"):
        program(text).run_sync(10**9, 1)
    assert len(started) <= 8


def test_a_pipeline_that_nobody_awaits_still_finishes_within_its_call():
    started = []
    mlrt.kernel("test.work", results=[I64])(lambda i: started.append(int(i)) or i)
    program(PIPELINE.replace("%total = mlrt.await(%sum)\n  return %total", "return %n")).run_sync(
        5, 0
    )
    assert sorted(started) == [0, 1, 2, 3, 4]


def test_list_kernels():
    body = """
      %rows = mlrt.list_unstack(%a)
      %count = mlrt.list_length(%rows)
      %first = mlrt.list_get(%rows, %b)
      %last = np.const() {value = dense<-1> : I}
      %changed = mlrt.list_set(%rows, %last, %first)
      %flat = mlrt.list_concatenate(%changed)
      %same = mlrt.list_stack(%rows)
      return %count, %flat, %same"""
    x = floats(3, 2)
    count, flat, same = check(function_of(body, x, np.int64(0), results=3), x, 0)
    assert (count, flat.tolist(), same.tolist()) == (3, x[[0, 1, 0]].ravel().tolist(), x.tolist())
    with pytest.raises(mlrt.KernelError, match="index 3 is out of range for a list of 3"):
        check(function_of(body, x, np.int64(0), results=3), x, 3)


def test_lists_as_inputs_and_outputs():
    type = "!mlrt.list<tensor<?xf32>>"
    loaded = mlrt.parse(f"func.func @main(%x: {type}) -> {type} {{ return %x }}")
    items = [floats(2), [1, 2, 3]]
    got = loaded.run_sync(items)["output_0"]
    assert [item.tolist() for item in got] == [items[0].tolist(), [1, 2, 3]]
    assert not np.shares_memory(got[0], items[0])
