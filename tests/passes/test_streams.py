import threading

import numpy as np
import pytest

import mlrt
from mlrt.passes.rejoin import rejoin
from tests.helpers import I64, check, floats, function_of, op_names, program


def costs_by_stream(compiled):
    functions = compiled._module.functions.values()
    return [[op.cost for op in function.ops if op.fixed_cost] for function in functions]


def test_cheap_siblings_are_packed_up_to_the_threshold():
    #  4  4  11  4  4      With a threshold of 10, the first three 4s make a stream. The
    #   \  \  |  /  /      last is left over, and stays with the 11 and the join.
    #       join
    text = """
    func.func @main(%x: I) -> tensor<5xi64> attributes {mlrt.cost_threshold = 10} {
      %a = np.negative(%x) {cost = 4}
      %b = np.abs(%x) {cost = 4}
      %c = np.square(%x) {cost = 11}
      %d = np.sign(%x) {cost = 4}
      %e = np.invert(%x) {cost = 4}
      %r = np.stack(%a, %b, %c, %d, %e) {cost = 1}
      return %r
    }"""
    check(text, -3)
    assert costs_by_stream(program(text)) == [[11, 4, 1], [4, 4, 4]]


def test_chains_and_cheap_branches_do_not_split():
    chain = "%x = np.exp(%a) {cost = 9000000} %r = np.sin(%x) {cost = 9000000} return %r"
    cheap = "%x = np.cos(%a) %y = np.sin(%a) %r = np.add(%x, %y) return %r"
    for body in (chain, cheap):
        assert list(mlrt.parse(function_of(body, floats(4)))._module.functions) == ["main"]


def test_heavy_branches_split_by_their_estimated_cost():
    body = "%x = np.matmul(%a, %a) %y = np.matmul(%b, %b) %r = np.add(%x, %y) return %r"
    a, b = floats(300, 300), floats(300, 300, seed=1)
    check(function_of(body, a, b), a, b, tolerance=1e-3)
    compiled = mlrt.parse(function_of(body, a, b))
    assert op_names(compiled) == [
        *("mlrt.allocate_futures", "mlrt.async", "np.matmul"),
        *("mlrt.await", "np.add", "mlrt.await_handle"),
    ]
    assert op_names(compiled, "main_stream_1") == ["np.matmul", "mlrt.promise"]
    joined = rejoin(compiled._module, "main")
    assert [op.name for op in joined.ops] == ["np.matmul", "np.matmul", "np.add"]


def test_branches_really_run_at_once():
    both = threading.Barrier(2, timeout=20)
    mlrt.kernel("test.meet", results=[I64])(lambda x: both.wait() * 0 + x)
    body = "%x = test.meet(%a) %y = test.meet(%a) %r = np.add(%x, %y) return %r"
    assert program(function_of(body, np.int64(0))).run_sync(2)["output_0"] == 4


def test_a_single_branch_that_ends_in_a_promise_stays_in_its_function():
    text = """
    func.func @work(%x: I, %p: P) {
      %y = np.square(%x) {cost = 9000000}
      mlrt.promise(%p, %y)
      return
    }
    func.func @main(%x: I) -> I {
      %p, %f = mlrt.allocate_futures() {num = 1}
      %h = mlrt.async(%x, %p) {callee = @work}
      %y = mlrt.await(%f)
      %z = np.negative(%y) {cost = 9000000}
      mlrt.await_handle(%h)
      return %z
    }"""
    assert list(program(text)._module.functions) == ["work", "main"]


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_keep_their_meaning(seed, tmp_path):
    rng = np.random.default_rng(seed)
    lines = ["%v0 = np.abs(%a)"]
    for index in range(1, 60):
        left, right = rng.integers(max(0, index - rng.choice([3, 60])), index, 2)
        name, cost = (
            rng.choice(["add", "subtract", "multiply"]),
            rng.choice([0, 60_000, 300_000]),
        )
        lines.append(f"%v{index} = np.{name}(%v{left}, %v{right}) {{cost = {cost}}}")
    lines.append(f"%r = np.stack({', '.join(f'%v{i}' for i in range(0, 60, 3))}) return %r, %v59")
    text = function_of("\n".join(lines), types=["tensor<?xi64>"], results=2)
    want = check(text, np.arange(3))
    compiled = mlrt.parse(text)
    assert len(compiled._module.functions) > 1
    compiled.save(tmp_path / "p.mlrt")
    for again in (mlrt.load(tmp_path / "p.mlrt"), mlrt.parse(compiled.text())):
        np.testing.assert_equal(list(again.run_sync(np.arange(3)).values()), want)
