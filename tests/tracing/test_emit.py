"""`mlrt.emit`: what an item holds, and the order of items in every kind of program."""

import collections
import dataclasses
import enum
import random

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt.api.program import module_of
from mlrt.ir.interpreter import interpret
from tests.helpers import assert_same, floats, function_of, program

INT = mlrt.TensorSpec((), "int64")
Span = collections.namedtuple("Span", "start stop")


@dataclasses.dataclass
class Step:
    token: object
    note: str


def items_of(runnable, *inputs):
    with runnable.stream_sync(*inputs) as items:
        return list(items)


def under_many_schedules(runnable, *inputs, seeds=15):
    """Return the distinct sequences of integer items that the schedules give."""

    async def test(runtime):
        async with runnable.stream(*inputs) as items:
            return tuple([int(item) async for item in items])

    return set(mlrt.testing.explore(test, seeds))


@pytest.fixture
def delayed():
    """A kernel that returns its first operand after as many seconds as its second."""

    @mlrt.kernel("test.delayed", results=[INT])
    async def delayed(value, seconds):
        await trio.sleep(float(seconds))
        return value

    return delayed


def nested(x):
    mlrt.emit(x)
    mlrt.emit((x[0],))
    mlrt.emit({"sum": x.sum(), 'it\'s "x"\n': [x, None, "é"], -1: ()})
    mlrt.emit(Span(1, x.max()))
    mlrt.emit(Step(x[1], "_"))
    mlrt.emit(mlrt.TensorList([x, x[:1]]))
    mlrt.emit("done")


NESTED_ITEMS = """[array([4, 5]), (array(4),), {'sum': array(9), 'it\\'s "x"\\n': [array([4, 5]), \
None, 'é'], -1: ()}, Span(start=array(1), stop=array(5)), Step(token=array(5), note='_'), \
[array([4, 5]), array([4])], 'done']"""


@pytest.mark.parametrize("suffix", ["", ".mlrt", ".mlir"])
def test_items_keep_their_structure(tmp_path, suffix):
    x, runnable = np.array([4, 5]), mlrt.function(nested)
    if suffix:
        runnable.program(x).save(tmp_path / f"nested{suffix}")
        runnable = mlrt.load(tmp_path / f"nested{suffix}")
    assert repr(items_of(runnable, x)) == NESTED_ITEMS


def test_the_interpreter_gives_the_same_items():
    x, items = np.array([4, 5]), []
    interpret(module_of(mlrt.trace(nested, x)), "main", [x], items)
    assert repr(items) == NESTED_ITEMS


def test_items_share_memory_with_nothing():
    table, variable = np.arange(6.0).reshape(2, 3), mlrt.Variable(np.ones(3))

    @mlrt.function
    def views(x):
        y = x + 1
        for _ in range(2):
            mlrt.emit([x, x.T, x[:, ::2], y, y, table, variable, np.broadcast_to(x[0], (4, 3))])
        return y

    x = floats(2, 3)
    with views.stream_sync(x) as items:
        arrays = [array for item in items for array in item]
        others = [x, table, variable.read(), items.result()]
    for index, array in enumerate(arrays):
        assert array.flags.owndata and array.flags.c_contiguous and array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in others + arrays[:index])
    np.testing.assert_array_equal(arrays[1], x.T)


@pytest.mark.parametrize("size", [4, 500_000])
def test_a_loop_that_writes_in_place_leaves_its_items_alone(size):
    def trip(state):
        i, buffer = state
        mlrt.emit(buffer)
        buffer = buffer.copy()
        buffer[i] = i + 1
        mlrt.emit(buffer[:4])
        return i + 1, buffer

    def fill(buffer):
        return mlrt.while_loop(lambda state: state[0] < 3, trip, (0, buffer))[1]

    compiled = mlrt.trace(fill, np.zeros(size, int))
    assert any(plan.owned_params for plan in compiled._entry.plan.functions.values())
    items = items_of(compiled, np.zeros(size, int))
    assert [item[:3].sum() for item in items] == [0, 1, 1, 3, 3, 6]


def test_an_item_is_the_value_at_the_time_of_the_emit():
    @mlrt.function
    def accumulate(x):
        total = x.copy()
        for _ in range(3):
            mlrt.emit(total)
            total += x

    assert [item[0] for item in items_of(accumulate, np.ones(2))] == [1, 2, 3]


def test_equal_and_constant_emits_all_happen_once_on_every_call():
    @mlrt.function
    def repeat(x):
        for value in (x, x, 1, 1):
            mlrt.emit(value)
        return x * 2

    for _ in range(4):  # Later calls of a short function would take the inline path.
        assert repeat(np.int64(7)) == 14
        assert items_of(repeat, np.int64(7)) == [7, 7, 1, 1]


def test_independent_work_overlaps_and_its_items_keep_program_order(delayed):
    @mlrt.function
    def race(x):
        for index, seconds in enumerate([2, 1, 3]):
            mlrt.emit(delayed(x + index, seconds))
        mlrt.emit(x + 3)

    async def test(runtime):
        async with race.stream(np.int64(0)) as items:
            return [(int(item), round(trio.current_time())) async for item in items]

    for timeline in mlrt.testing.explore(test, seeds=10):
        assert timeline == [(0, 2), (1, 2), (2, 3), (3, 3)]


def test_calls_branches_and_loops_keep_program_order(delayed):
    inner = mlrt.trace(lambda x: mlrt.emit(delayed(x, 3)), INT)

    def condition(i):
        mlrt.emit(i)
        return i < 5

    def everything(x):
        inner(x)
        mlrt.cond(x == 0, lambda: mlrt.emit(delayed(1, 2)), lambda: mlrt.emit(-1))
        mlrt.case(x + 1, [lambda: inner(-1), lambda: inner(2)])
        mlrt.while_loop(condition, lambda i: delayed(i + 1, 1), x + 3)
        mlrt.map(lambda i: mlrt.emit(delayed(i, 9 - i)), np.arange(6, 9))
        mlrt.emit(9)

    assert under_many_schedules(mlrt.trace(everything, INT), 0) == {tuple(range(10))}


CONCURRENT_LOOPS = """
func.func @row(%i: I) {
  %three = np.const() {value = dense<3> : I}
  %seconds = np.subtract(%three, %i)
  %late = test.delayed(%i, %seconds)
  mlrt.emit(%late)
  return
}
func.func @trip(%again: P, %previous: F, %next: P) {
  %i = mlrt.await(%previous) : I
  %one = np.const() {value = dense<1> : I}
  %two = np.const() {value = dense<2> : I}
  %j = np.add(%i, %one)
  %more = np.less(%i, %two)
  mlrt.promise(%next, %j)
  mlrt.promise(%again, %more)
  mlrt.call(%i) {callee = @row}
  return
}
func.func @main(%n: I) -> I {
  %zero = np.const() {value = dense<0> : I}
  %true = np.const() {value = dense<true> : tensor<i1>}
  mlrt.map_fn(%n) {body = @row, limit = 8}
  %future = mlrt.async_while(%true, %zero) {body = @trip}
  %last = mlrt.await(%future) : I
  %costly = np.positive(%n) {cost = 9000000}
  mlrt.emit(%costly)
  %other = np.negative(%n) {cost = 90000000}
  return %other
}"""


def test_the_iterations_of_concurrent_loops_emit_in_order(delayed):
    assert under_many_schedules(program(CONCURRENT_LOOPS), 3) == {(0, 1, 2, 0, 1, 2, 3)}


def test_a_spawned_function_emits_between_its_start_and_its_result(delayed):
    def child(x):
        mlrt.emit(10)
        mlrt.emit(11)
        return x

    def parent(x):
        mlrt.emit(delayed(x, 1))
        future = mlrt.spawn(child, x)
        mlrt.emit(1)
        future.result()
        mlrt.emit(2)

    orders = under_many_schedules(mlrt.trace(parent, INT), 0, seeds=30)
    assert orders <= {(0, 1, 10, 11, 2), (0, 10, 1, 11, 2), (0, 10, 11, 1, 2)}


@pytest.mark.parametrize(
    ("index", "seconds", "expected"), [(0, 1, (1, 2, 4)), (9, 1, (1, 3, 4)), (0, 9, (1, 3, 4))]
)
def test_an_attempts_items_stay_and_end_where_it_fails(delayed, index, seconds, expected):
    def attempt(index, seconds):
        mlrt.emit(1)
        mlrt.emit(delayed(np.full_like(index, 2, shape=1)[index], seconds))

    def guarded(index, seconds):
        mlrt.try_call(attempt, lambda *_: mlrt.emit(3), index, seconds, timeout=5)
        mlrt.emit(4)

    compiled = mlrt.trace(guarded, INT, INT)
    assert under_many_schedules(compiled, index, seconds, seeds=5) == {expected}


def test_replicas_emit_in_turn():
    @mlrt.function
    def shards(x):
        replicas = mlrt.Replicas(2)
        return replicas.run(lambda part: mlrt.emit(part.sum()), replicas.split(x))

    assert under_many_schedules(shards, np.arange(4), seeds=5) <= {(1, 5), (5, 1)}


def cubed_in_steps(x):
    def trip(state):
        mlrt.emit(state[1].sum())
        return state[0] + 1, state[1] * x

    y = mlrt.while_loop(lambda state: state[0] < 2, trip, (0, x))[1]
    mlrt.cond(y.sum() > 0, lambda: mlrt.emit(y.sum()), lambda: None)
    return mlrt.map(lambda value: mlrt.emit(value) or value, y).sum()


@pytest.mark.parametrize(
    ("derive", "expected"),
    [
        (mlrt.grad, [3, 12]),
        (lambda f: lambda x: mlrt.jvp(f, (x,), (np.ones(2),))[1], 15),
        (lambda f: mlrt.grad(lambda x: mlrt.grad(f)(x).sum()), [6, 12]),
    ],
)
def test_a_gradient_emits_what_its_function_does_once(derive, expected):
    with mlrt.function(derive(cubed_in_steps)).stream_sync(np.array([1.0, 2.0])) as items:
        assert list(items) == [3, 5, 9, 1, 8]
        assert items.result().tolist() == expected


def layers(x):
    activations = [x]
    for index in range(6):
        activations.append(np.tanh(activations[-1] @ x))
        mlrt.emit((index, activations[-1][0, 0]))
    y = activations.pop()
    while activations:
        y = np.tanh(y @ activations.pop())
    return y


def test_a_memory_budget_repeats_no_emit():
    x = floats(128, 128) / 8
    compiled = mlrt.trace(layers, x)
    fitted, _ = mlrt.fit_memory(compiled, 6 * x.nbytes)
    assert fitted.text().count("np.matmul") > compiled.text().count("np.matmul")
    np.testing.assert_allclose(items_of(fitted, x), items_of(compiled, x), atol=1e-5)
    assert [index for index, _ in items_of(fitted, x)] == list(range(6))


def test_the_ops_around_an_emit_stay_native():
    def two_layers(x):
        hidden = np.tanh(x @ x)
        mlrt.emit(hidden)
        return np.tanh(hidden @ x)

    compiled = mlrt.trace(two_layers, floats(256, 256))
    compiled.warm_up()
    regions = compiled.explain().regions
    assert [region.backend for region in regions] == ["native", "control", "native"]
    assert "mlrt.emit" in regions[1].reason


def test_the_cost_model_takes_a_readers_time():
    rows = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), floats(10, 4))
    assert mlrt.cost(rows).predicted_s < 0.01
    assert mlrt.cost(rows, times={"mlrt.emit": "1s"}).predicted_s == pytest.approx(10, rel=0.01)


def test_plain_python_drops_the_item_but_a_kernel_is_told():
    assert cubed_in_steps(np.array([1.0, 2.0])) == 9

    @mlrt.kernel("test.emits", results=[])
    def emits(x):
        mlrt.emit(x)

    with pytest.raises(mlrt.KernelError, match="a kernel cannot emit"):
        items_of(mlrt.trace(lambda x: emits(x), INT), 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "cannot return .* type object"),
        (enum.Enum("Colour", "red").red, "cannot hold a Colour"),
        ({1.5: 1}, "keys .* must be strings or ints"),
        (dataclasses.make_dataclass("Hidden", ["_x"])(1), "public names"),
    ],
)
def test_what_an_item_cannot_hold_is_refused(value, message):
    with pytest.raises(mlrt.TraceError, match=f"(?s)test_emit.py.*{message}"):
        mlrt.trace(lambda: mlrt.emit(value))


def test_traced_code_cannot_read_a_stream():
    inner = mlrt.trace(mlrt.emit, INT)
    with pytest.raises(mlrt.TraceError, match="its items become the caller's own"):
        mlrt.trace(lambda x: items_of(inner, x), INT)


def test_an_atomic_update_cannot_emit():
    total = mlrt.Variable(0)
    with pytest.raises(mlrt.Error, match="cannot emit"):
        mlrt.trace(lambda: total.update(lambda old: mlrt.emit(old) or old))


@pytest.mark.parametrize("assume_independent", [False, True])
def test_a_batched_step_cannot_emit(assume_independent):
    def step(rows):
        mlrt.cond(rows.sum() > 0, lambda: mlrt.emit(rows), lambda: None)
        return rows

    with pytest.raises(mlrt.Error, match=r"test_emit.py.*mlrt.emit cannot be batched"):
        mlrt.trace(
            lambda x: mlrt.batch_function(step, x, assume_independent=assume_independent),
            mlrt.TensorSpec(("n", 2), "float32"),
        )


def test_text_without_a_structure_gives_a_value_or_a_tuple():
    text = function_of("mlrt.emit(%a) mlrt.emit(%a, %a) mlrt.emit() return", np.int64(0), results=0)
    assert items_of(mlrt.parse(text), 3) == [3, (3, 3), ()]


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ("(_, _)", "places for 2 operands, not 1"),
        ("None", "places for 0 operands"),
        *(
            (structure, "is not valid")
            for structure in [
                *("", "x", "(_", "_ + 1", "f(_)", "a.b(x=_)", "f(**_)", "f(_x=_)", "{_: _}"),
                *("{[]: _}", "{**_}", "{1: _, 1: None}", "(_, 1)", "[" * 999, "-" * 9999 + "_"),
            ]
        ),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_structure_is_refused(structure, message):
    body = f'mlrt.emit(%a) {{structure = "{structure}"}} return'
    with pytest.raises(mlrt.ProgramError, match=f":2:1: mlrt.emit: .*{message}"):
        mlrt.parse(function_of(body, np.int64(0), results=0))


def random_function(seed):
    """A function of a matrix whose branches of products emit at random, in calls and loops too."""

    def function(x):
        rng, values = random.Random(seed), [x]
        for _ in range(12):
            a, b, kind = rng.choice(values), rng.choice(values), rng.randrange(6)

            def step(y, b=b):
                mlrt.emit(y[0])
                return np.tanh(y @ b)

            if kind == 0:
                mlrt.emit(a[::-1, 1])
            elif kind == 1:
                values.append(mlrt.cond(a[0, 0] > 0, step, np.negative, a))
            elif kind == 2:
                trip = lambda state: (state[0] + 1, step(state[1]))  # noqa: E731
                values.append(mlrt.while_loop(lambda state: state[0] < 2, trip, (0, a))[1])
            else:
                values.append(step(a) if kind == 3 else np.tanh(a @ b))
        return values[-1], rng.choice(values)

    return function


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_emit_what_plain_python_does(seed, monkeypatch):
    x, function = floats(192, 192, seed=seed) / 14, random_function(seed)
    compiled = mlrt.trace(function, x)
    expected = []
    monkeypatch.setattr(mlrt, "emit", expected.append)
    function(x)
    promise, future = mlrt.promise()
    promise.set(x)
    for argument in (x, x, future):
        assert_same(items_of(compiled, argument), expected, tolerance=1e-4)
