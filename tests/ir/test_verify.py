import pytest

import mlrt
from tests.helpers import program

SET = "func.func @set(%x: I, %p: P) { mlrt.promise(%p, %x) return }\n"
PAIR = "%p, %f = mlrt.allocate_futures() {num = 1}\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (PAIR + "%y = mlrt.await(%f)", "promise %p in @main is never set"),
        (
            PAIR + "mlrt.promise(%p, %x)\nmlrt.promise(%p, %x)",
            "4:1: promise %p in @main is set twice.*3:1",
        ),
        (PAIR + "mlrt.call(%x, %p) {callee = @set}\nmlrt.promise(%p, %x)", "is set twice"),
        (PAIR + "%h = mlrt.async(%x, %p) {callee = @set}", "handle %h in @main is never joined"),
        (
            PAIR + "%h = mlrt.async(%x, %p) {callee = @set} mlrt.await_all_handle(%h, %h)",
            "joined twice",
        ),
        (PAIR + "mlrt.promise(%f, %x)", "operand 0 must be !mlrt.promise, got !mlrt.future"),
        (PAIR + "%y = np.add(%f, %x)", "operand 0 must be a tensor"),
        (PAIR + "mlrt.map_fn(%x, %p) {body = @set}", "cannot go to every iteration"),
        ("%h = mlrt.async(%x) {callee = @main}", "@main must return nothing"),
        ("mlrt.call(%x) {callee = @set}", "@set takes 2 arguments, got 1"),
        ("%y = mlrt.cond(%x, %x) {then = @main, else = @main}", "needs an i1 condition"),
        ("%c = np.less(%x, %x) %y = mlrt.while(%c, %x) {body = @main}", "and then a condition"),
    ],
)
def test_broken_programs_are_refused_at_load(body, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        program(f"{SET}func.func @main(%x: I) -> I {{ {body}\nreturn %x }}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("func.func @main() { return }\nfunc.func @f(%p: P) { return }", "%p in @f is never set"),
        (SET, "no entry point"),
        ("func.func @main(%f: F) { return }", "only tensors and lists"),
        ("func.func @main() { return } func.func @main() { return }", "defined twice"),
        ('func.func @main(%a: I, %b: I {mlrt.name = "a"}) { return }', "two inputs named 'a'"),
    ],
)
def test_broken_modules_are_refused(text, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        program(text)
