"""Generated code for calls, branches, loops and promises, mostly against the interpreter."""

import numpy as np
import pytest

import mlrt
from tests.heap import heap_use
from tests.helpers import check, floats, function_of, program, reference

BRANCHES = """
func.func @neg(%x: I) -> I { %y = np.negative(%x) return %y }
func.func @sq(%x: I) -> I { %y = np.square(%x) return %y }
"""


def test_call_cond_and_case():
    text = (
        BRANCHES
        + """
    func.func @main(%c: tensor<i1>, %i: I, %x: I) -> (I, I, I) {
      %a = mlrt.call(%x) {callee = @sq}
      %b = mlrt.cond(%c, %x) {else = @sq, then = @neg}
      %d = mlrt.case(%i, %x) {branches = [@sq, @neg]}
      return %a, %b, %d
    }"""
    )
    assert check(text, True, 0, 3) == [9, -3, 9]
    assert check(text, False, 1, 3) == [9, 9, -3]
    for index in (2, -1):
        with pytest.raises(
            mlrt.KernelError, match=f"mlrt.case .* index {index} is out of range for 2"
        ):
            program(text).run_sync(True, index, 3)


@pytest.mark.parametrize(("n", "want"), [(0, [0, 1]), (10, [55, 89])])
def test_while_swaps_its_carried_values(n, want):
    text = """
    func.func @step(%n: I, %a: I, %b: I) -> (I, I, I, tensor<i1>) {
      %one = np.const() {value = dense<1> : I}
      %m = np.subtract(%n, %one)
      %sum = np.add(%a, %b)
      %again = np.greater(%n, %one)
      return %m, %b, %sum, %again
    }
    func.func @main(%n: I) -> (I, I) {
      %zero = np.const() {value = dense<0> : I}
      %one = np.const() {value = dense<1> : I}
      %start = np.greater(%n, %zero)
      %r:3 = mlrt.while(%start, %n, %zero, %one) {body = @step}
      return %r#1, %r#2
    }"""
    assert check(text, n) == want


def test_a_carried_value_may_grow_but_must_fit_the_body():
    text = """
    func.func @step(%x: tensor<SIZExf32>) -> (tensor<?xf32>, tensor<i1>) {
      %y = np.concatenate(%x, %x)
      %size = np.shape(%y)
      %limit = np.const() {value = dense<10> : I}
      %again = np.less(%size, %limit)
      %flag = np.all(%again)
      return %y, %flag
    }
    func.func @main(%x: tensor<2xf32>) -> tensor<1xi64> {
      %start = np.const() {value = dense<true> : tensor<i1>}
      %y = mlrt.while(%start, %x) {body = @step}
      %size = np.shape(%y)
      return %size
    }"""
    assert check(text.replace("SIZE", "?"), floats(2)) == [[16]]
    with pytest.raises(mlrt.KernelError, match="parameter 'x' of @step: expected tensor<2xf32>"):
        program(text.replace("SIZE", "2")).run_sync(floats(2))


RECURSION = """
func.func @zero(%n: I) -> I { return %n }
func.func @more(%n: I) -> I {
  %one = np.const() {value = dense<1> : I}
  %m = np.subtract(%n, %one)
  %rest = mlrt.call(%m) {callee = @main}
  %sum = np.add(%n, %rest)
  return %sum
}
func.func @main(%n: I) -> I {
  %any = np.astype(%n) {dtype = i1}
  %r = mlrt.cond(%any, %n) {then = @more, else = @zero}
  return %r
}"""


def test_recursion_goes_deep_but_not_for_ever():
    assert program(RECURSION).run_sync(20_000)["output_0"] == 20_000 * 20_001 // 2
    with pytest.raises(mlrt.KernelError, match="nest more than 250000 deep"):
        program(RECURSION).run_sync(-1)


def test_every_kind_of_promise_and_await():
    text = """
    func.func @late(%go: F, %x: I, %p: P, %done: P) {
      mlrt.await_control(%go)
      mlrt.promise(%p, %x)
      mlrt.promise_control(%done)
      return
    }
    func.func @main(%x: I) -> (I, I) {
      %p:2, %f:2 = mlrt.allocate_futures() {num = 2}
      %cp:2, %cf:2 = mlrt.allocate_control_futures() {num = 2}
      mlrt.promise_future(%p#1, %f#0)
      %h = mlrt.async(%cf#0, %x, %p#0, %cp#1) {callee = @late}
      mlrt.promise_control(%cp#0)
      %a, %b = mlrt.await_all(%f#1, %f#0)
      mlrt.await_all_control(%cf#0, %cf#1)
      mlrt.await_all_handle(%h)
      return %a, %b
    }"""
    assert check(text, 7) == [7, 7]


@pytest.mark.parametrize(
    ("send", "declared", "message"),
    [
        ("mlrt.promise(%p, %a)", ": tensor<f32>", "expected tensor<f32>, got tensor<i64>"),
        ("mlrt.promise_control(%p)", "", "expected !mlrt.tensor"),
    ],
)
def test_what_arrives_through_a_future_is_checked(send, declared, message):
    body = f"""%p, %f = mlrt.allocate_futures() {{num = 1}} {send}
        %r = mlrt.await(%f) {declared} return %r"""
    for run in (
        program(function_of(body, types=["I"])).run_sync,
        lambda x: reference(function_of(body, types=["I"]), x),
    ):
        with pytest.raises(mlrt.KernelError, match=f"mlrt.await failed.*{message}"):
            run(1)


def test_declared_results_are_checked_with_their_names():
    text = """func.func @main(%x: tensor<?xf32, ["n"]>, %y: tensor<?xf32>) -> tensor<?xf32, ["n"]> {
      return %y }"""
    assert program(text).run_sync([1], [2])["output_0"].tolist() == [2]
    with pytest.raises(mlrt.KernelError, match='return failed.*named "n", which is 1 elsewhere'):
        program(text).run_sync([1], [2, 3])


def test_an_index_out_of_range_is_a_kernel_error():
    loaded = mlrt.parse(
        function_of("%r = np.take(%a, %b) {axis = 0} return %r", floats(3), np.array([0], "u8"))
    )
    for index in (3, 2**64 - 1):
        with pytest.raises(
            mlrt.KernelError, match=f"np.take failed.*index {index} is out of bounds"
        ):
            loaded.run_sync(floats(3), [index])


@pytest.mark.parametrize("step", ["np.sin({})", "mlrt.call({}) {{callee = @f}}"])
def test_intermediates_are_freed_at_their_last_use(step):
    x = floats(1_000_000)
    lines = [f"%v{i + 1} = {step.format(f'%v{i}')}" for i in range(8)]
    loaded = mlrt.parse(f"""
        func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {{
            %y = np.cos(%x) %z = np.sin(%y) return %z }}
        func.func @main(%v0: tensor<?xf32>) -> tensor<?xf32> {{ {" ".join(lines)} return %v8 }}""")
    assert heap_use(lambda: loaded.run_sync(x)).peak < 2.2 * x.nbytes


def test_a_chain_of_100_000_ops():
    lines = [f"%v{i + 1} = np.{'add' if i % 3 else 'subtract'}(%v{i}, %v0)" for i in range(100_000)]
    text = "\n".join(["func.func @main(%v0: I) -> I {", *lines, "return %v100000 }"])
    assert program(text).run_sync(1)["output_0"] == 1 + 66_666 - 33_334
