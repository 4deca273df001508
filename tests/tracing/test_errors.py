"""What a program cannot do is an error that names the line, and never a frozen value."""

import asyncio
import contextlib
import math
import statistics
import threading

import numpy as np
import pytest
import trio

import mlrt
from tests.tracing.common import ROWS, X, agree, refused

OUTSIDE = np.zeros((2, 3), np.float32)
CASES = []


def case(advice):
    return lambda function: CASES.append(pytest.param(function, advice, id=function.__name__))


@case("np.where.*mlrt.cond")
def branch(x):
    return x if x.sum() > 0 else -x  # here


@case("mlrt.while_loop")
def loop(x):
    while x.max() < 9:  # here
        x = x + 1


@case("np.where")
def builtin_max(x):
    return max(x[0, 0], 0)  # here


@case("np.where")
def swallowed(x):
    with contextlib.suppress(Exception):
        assert (x > 0).all()  # here
    return x


@case("cannot be traced.*mlrt.kernel")
def unsupported_and_swallowed(x):
    with contextlib.suppress(Exception):
        return np.array2string(x)  # here
    return x


@case("mlrt.kernel")
def unsupported_method(x):
    return x.tobytes()  # here


@case("Keep it an array")
def number(x):
    return math.sqrt(x[0, 0])  # here


@case("Keep it an array")
def counted(x):
    return [x for _ in range(x.shape[0])]  # here


@case("x.shape.0.")
def length(x):
    return x / len(x)  # here


@case("like=")
def converted(x):
    return np.asarray(x) + 1  # here


@case("like=")
def lookup(x):
    return OUTSIDE[x.argmax()]  # here


@case("like=")
def fills_a_real_array(x):
    out = np.zeros(3, np.float32)
    out[0] = x[0, 0]  # here


@case("needs a Python number")
def like_a_real_array(x):
    for model in (OUTSIDE, x):
        out = np.zeros(x.shape, like=model)  # here
    return out


@case("needs a Python number")
def like_a_real_array_that_is_then_used(x):
    out = np.empty(x.shape[0], like=OUTSIDE)  # here
    return x * out[0]


@case("needs a Python number")
def like_only_in_the_outer_call(x):
    return np.zeros(len(range(x.shape[0])), like=x)  # here


@case("NumPy's tile needs the value.*np.asarray.a, like=x.")
def numpy_runs_the_function_itself(x):
    return np.tile(OUTSIDE, (x.shape[0], 1))  # here


@case("np.minimum and np.maximum.$")
def builtin_min_of_sizes(x):
    return x[: min(x.shape[0], 2)]  # here


@case("one element.*2, 3.*any.*np.where")
def condition_is_an_array(x):
    return mlrt.cond(x.sum(0) + OUTSIDE > 0, np.abs, np.negative, x)  # here


@case("has no timeout.*mlrt.try_call")
def waits_with_a_timeout(x):
    return mlrt.spawn(np.sum, x).result(timeout=1)  # here


@case("a = a . x")
def accumulates_in_a_real_array(x):
    out = np.zeros(3, np.float32)
    out += x[0]  # here


@case("an argument.*x.copy")
def writes_to_an_argument(x):
    x[0] = 1  # here


@case("an argument.*x.copy")
def adds_to_a_view_of_an_argument(x):
    row = x[0]
    row += 1  # here


@case("outside the branch")
def writes_across_a_branch(x):
    y = x + 1
    mlrt.cond(x[0, 0] > 0, lambda: y.fill(0), lambda: None)  # here


@case("may share memory.*copy")
def writes_to_what_a_branch_passed_on(x):
    y = x + 1
    z = mlrt.cond(x[0, 0] > 0, lambda: y, lambda: -y)
    z += 1
    return y * 2  # here


@case("outside the function, branch")
def leaks_from_a_branch(x):
    mlrt.cond(x[0, 0] > 0, lambda: setattr(threading, "leaked", x + 1), lambda: None)
    return vars(threading).pop("leaked") * 2  # here


@case("changes `scale`.*Return the new value")
def a_branch_sets_a_local(x):
    scale = 1

    def larger():
        nonlocal scale
        scale = 2

    mlrt.cond(x[0, 0] > 0, larger, lambda: None)  # here
    return x * scale


@case("changes `trips`.*carry it in the state")
def a_loop_appends(x):
    trips = []
    mlrt.while_loop(lambda n: n < 3, lambda n: trips.append(1) or n + 1, 0)  # here
    return x * len(trips)


@case("changes `rng`")
def a_loop_draws(x):
    rng = np.random.default_rng(0)
    return mlrt.map(lambda row: row + rng.random(), x)  # here


@case("changes `flags`")
def a_branch_writes_to_a_real_array(x):
    flags = np.zeros(1)
    mlrt.cond(x[0, 0] > 0, lambda: flags.fill(1), lambda: None)  # here
    return x * flags


@case("differs from run to run.*argument")
def noise(x):
    return x + np.random.default_rng().random(3)  # here


@case("np.errstate.*np.isfinite")
def traps(x):
    with np.errstate(divide="raise"):
        return 1 / x  # here


@case("outside the traced function")
def makes_a_variable(x):
    return x + mlrt.Variable(1.0)  # here


@case("alike.*astype")
def branches_differ(x):
    return mlrt.cond(x[0, 0] > 0, lambda: x, lambda: x > 0)  # here


@case("dict of 'a'")
def state_changes_its_nesting(x):
    return mlrt.while_loop(lambda s: s["a"].sum() < 0, lambda s: (s["a"],), {"a": x})  # here


@case("got tensor<i64> and tensor<3xi64> at 1.n")
def state_changes_its_rank(x):
    state = True, {"n": 0}
    return mlrt.while_loop(lambda s: s[0], lambda s: (False, {"n": x.argmax(0)}), state)  # here


@case("a list of 0.*mlrt.TensorList")
def state_is_a_growing_list(x):
    return mlrt.while_loop(lambda rows: x.sum() > 0, lambda rows: [*rows, x], [])  # here


@case("expected one value, got a list")
def fallback_is_a_list(x):
    return mlrt.try_call(np.abs, [], x)  # here


@case("3.*2")
def shapes_differ(x):
    return x @ OUTSIDE  # here


@case("in a kernel")
async def sleeps(x):
    await Pause()  # here


class Pause:
    def __await__(self):
        return iter([None])


@pytest.mark.parametrize(("function", "advice"), CASES)
def test_refused(function, advice):
    for attempt in (mlrt.trace, lambda f, spec: mlrt.function(f, signatures=[(spec,)]).run_sync(X)):
        with refused(function, advice):
            attempt(function, ROWS)
    assert not OUTSIDE.any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mlrt.cond(x.sum() > 0, x, -x), "needs a function, not an array"),
        (lambda x: mlrt.try_call(x.sum(), 0), "needs a function, not an array"),
        (lambda x: mlrt.try_call(np.sum, 0, x, timeout="1"), "zero or more seconds"),
        (lambda x: mlrt.spawn(x.sum()), "needs a function, not an array"),
        (lambda x: mlrt.map(x, np.sum), "needs a function, not an array"),
        (lambda x: mlrt.map(np.sum, [1, 2]), "goes over arrays with rows"),
        (lambda x: mlrt.case(x.argmin(), np.abs, np.negative, x), "a list of functions"),
        (lambda x: mlrt.while_loop(lambda i, y: i < 3, np.abs, (0, x)), "its one argument"),
    ],
)
def test_misused_control_flow_is_named_with_and_without_tracing(function, message):
    with pytest.raises(mlrt.InputError, match=message):
        function(X)
    with pytest.raises(mlrt.TraceError, match=f"test_errors.py.*{message}"):
        mlrt.trace(function, X)


def test_an_error_inside_a_library_names_the_line_that_called_it():
    def f(x):
        return statistics.fmean(x[0])

    caller = f"test_errors.py:{f.__code__.co_firstlineno + 1}"
    with pytest.raises(mlrt.TraceError, match=f"in statistics, which is called at {caller}"):
        mlrt.trace(f, X)


@pytest.mark.parametrize("option", [True, 2, "a"])
def test_an_option_that_trace_made_an_input_can_be_bound(option):
    with pytest.raises(mlrt.TraceError, match="bind it with functools.partial"):
        mlrt.trace(lambda x, mode: x if mode == option else -x, X, option)


def test_numpys_own_complaint_about_zeros_is_not_hidden():
    with pytest.raises(TypeError, match="flaot32"):
        mlrt.trace(lambda x: np.zeros(x.shape, "flaot32", like=x), ROWS)


def test_a_leaked_value_is_refused_outside_and_in_another_trace():
    leaked = []
    mlrt.trace(lambda x: leaked.append(x) or x, X)
    for use in (
        lambda: leaked[0] + 1,
        lambda: np.asarray(leaked[0]),
        lambda: mlrt.trace(lambda x: x + leaked[0], X),
        lambda: mlrt.trace(lambda x: leaked[0], X),
        lambda: mlrt.function(np.negative)(leaked[0]),
    ):
        with pytest.raises(mlrt.TraceError, match="outside the function"):
            use()


def test_what_a_program_cannot_return_or_change():
    def forever(x):
        return mlrt.cond(x.sum() > 9, lambda: x, lambda: forever(x + 1))

    def extends(batch):
        batch["y"] = batch["x"] + 1

    for function, argument, message in [
        (lambda x: f"total: {x.sum()}", X, "formatted from a traced value"),
        (lambda x: {x.shape[0]}, X, "cannot return .* type set"),
        (lambda x: (yield x), X, "generator\n(.*\n)?.*mlrt.emit"),
        (forever, X, "calls itself.*\n.*mlrt.while_loop"),
        (extends, {"x": X}, "changes a list, dict or dataclass"),
    ]:
        with pytest.raises(mlrt.TraceError, match=message):
            mlrt.function(function)(argument)


async def test_the_hosts_queues_promises_and_calls_are_refused():
    program = mlrt.trace(np.negative, X)
    promise, future = mlrt.promise()

    async with mlrt.open_runtime(1) as runtime:
        (queue := runtime.queue("jobs")).put_sync(X)
        for step in (queue.get_sync, lambda: promise.set(1), lambda: runtime.start(program, X)):
            with pytest.raises(mlrt.TraceError, match="would happen once"):
                mlrt.trace(step)
        assert queue.size() == 1 and not future.done()


async def hurried_in_trio(x):
    with trio.move_on_after(1):  # here
        return x


async def hurried_in_asyncio(x):
    async with asyncio.timeout(1):  # here
        return x


async def gathers(x):
    return await asyncio.gather(x, x)  # here


@pytest.mark.parametrize("function", [hurried_in_trio, hurried_in_asyncio, gathers])
def test_an_event_loops_timeouts_and_tasks_are_not_lost(function):
    for run in (lambda f: trio.run(f, X), lambda f: asyncio.run(f(X))):
        with refused(function, "no event loop.*mlrt.try_call"):
            run(mlrt.function(function))


def test_writes_that_a_program_can_make_mean_what_they_do_in_numpy():
    def f(x):
        y = x * 2
        row, alias = y[0], y
        y += 1
        row[1:] = 0
        with np.errstate(divide="ignore"):
            return alias, row, 1 / y, isinstance(x, np.ndarray), np.isscalar(x.sum())

    agree(f, (X,))
