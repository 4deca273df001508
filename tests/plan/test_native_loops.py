"""Loops inside native regions: counted ones, and conditional ones that the data ends."""

import re
import threading

import numpy as np
import pytest
import trio

import mlrt
from mlrt_ops.cpu.thread_pool import IntraOpPool
from tests.helpers import I64, assert_same, floats

W = floats(24, 24, seed=1) / 5
H = floats(5, 24)
ROWS = mlrt.TensorSpec(("rows", 24), "float32")
ROW = mlrt.TensorSpec((24,), "float32")


def assert_matches_numpy(program, function, *inputs):
    want = function(*inputs)
    want = [np.asarray(x) for x in (want if isinstance(want, tuple) else [want])]
    assert_same(list(program(*inputs).values()), want, 1e-4)


def appended(rows, *items):
    rows = rows.copy()
    for item in items:
        rows.append(item)
    return rows


def loops_in(plans):
    """The plans that have a conditional loop."""
    return [plan for plan in plans if plan.has_conditional_loop]


def test_one_template_serves_every_length_of_a_recurrence(region_runs, templates):
    def recur(xs):
        def trip(state):
            at, h, rows = state
            h = np.tanh(h @ W + xs[at])
            return at + 1, h, appended(rows, h)

        initial = (0, H[0], mlrt.TensorList(element=ROW))
        _, h, rows = mlrt.while_loop(lambda state: state[0] < xs.shape[0], trip, initial)
        return h, rows.stack()

    program = mlrt.trace(recur, ROWS)
    for rows in (40, 17, 128, 99):
        assert_matches_numpy(program, recur, floats(rows, 24))
    assert len(region_runs) == 4 and len(templates) == 1


# For each counter: its step, and its test against the limit.
COUNTERS = {
    "less": (1, lambda i, n: i < n),
    "at most": (3, lambda i, n: i <= n),
    "greater": (-2, lambda i, n: i > -n),
    "at least": (-1, lambda i, n: 2 * i + 1 >= -n),
    "two bounds": (2, lambda i, n: (i < n) & (i < 61)),
    "unequal": (1, lambda i, n: (i != n) & (i < 90)),
    "away from its bound": (-1, lambda i, n: (i < n) & (i > -50)),
}


@pytest.mark.parametrize("counter", COUNTERS)
def test_counts_may_come_from_the_data(counter, region_runs):
    step, test = COUNTERS[counter]

    def count(first, n, h):
        trip = lambda s: (s[0] + step, np.tanh(s[1] @ W) + s[0].astype("f4") / 99)  # noqa: E731
        return mlrt.while_loop(lambda state: test(state[0], n), trip, (first, h))

    program = mlrt.trace(count, I64, I64, H)
    for first, n in [(0, 40), (1, 41), (-30, 0), (-30, 1), (50, 50), (50, 49), (70, -3), (-3, 100)]:
        assert_matches_numpy(program, count, np.int64(first), np.int64(n), H)
    assert any(region.op_count > 5 for region in region_runs)


@pytest.mark.parametrize(
    ("dtype", "first", "step", "test"),
    [
        ("int8", 100, 9, lambda i: i < 126),
        ("uint8", 200, 7, lambda i: i < 253),
        ("int8", 3, 1, lambda i: i * np.int8(4) < 125),
        ("int8", -100, 1, lambda i: i - np.int8(100) < 0),
        ("uint8", 0, 1, lambda i: i - np.uint8(1) < 90),
        ("int32", 2**31 - 50, 1, lambda i: i + np.int32(60) < np.int32(2**31 - 1)),
    ],
)
def test_a_counter_or_its_test_wraps_around_as_in_numpy(dtype, first, step, test, native_plans):
    def count(h):
        def trip(state):
            i, trips, h = state
            return i + np.array(step, dtype), trips + 1, np.tanh(h @ W)

        initial = (np.array(first, dtype), 0, h)
        return mlrt.while_loop(lambda s: test(s[0]) & (s[1] < 300), trip, initial)

    with np.errstate(over="ignore"):
        assert_matches_numpy(mlrt.trace(count, H), count, H)


def decay(h, limit):
    """Shrinks `h` until it is under `limit`, and keeps each value."""

    def trip(state):
        trips, h, rows = state
        h = h * np.float32(0.99) + 0 * np.tanh(h @ W)
        return trips + 1, h, appended(rows, h)

    initial = (0, h, mlrt.TensorList([h * 2]))
    trips, h, rows = mlrt.while_loop(lambda state: state[1].max() > limit, trip, initial)
    return trips, h, rows.stack()


@pytest.mark.parametrize("workers", [1, 3])
async def test_a_conditional_loop_makes_any_number_of_trips(workers, native_plans, templates):
    program, counts = mlrt.trace(decay, ROWS, np.float32(0)), []
    async with mlrt.open_runtime(workers) as runtime:
        program = program.with_options(runtime=runtime)
        for rows, share in [(5, 2), (3, 0.995), (16, 0.985), (2, 0.5), (7, 1e-9), (5, np.nan)]:
            h = floats(rows, 24)
            assert_matches_numpy(program, decay, h, np.float32(h.max() * share))
            counts.append(int(decay(h, np.float32(h.max() * share))[0]))
    assert counts == [0, 1, 2, 69, 2062, 0] and len(loops_in(native_plans)) >= 6
    assert sum(region.lone_loop is not None for region in templates) == 1


def test_a_list_that_is_carried_twice_grows_apart(native_plans):
    def fork(h):
        def trip(state):
            h, a, b = state
            return h / 2, appended(a, h), appended(b, -h, np.tanh(h @ W))

        rows = mlrt.TensorList([h, h + 1])
        lists = mlrt.while_loop(lambda state: state[0].max() > 1, trip, (h, rows, rows))[1:]
        return tuple(x.stack() for x in (*lists, rows, appended(rows, h * 3)))

    program = mlrt.trace(fork, H)
    for scale in (0, 100, 1e9):
        assert_matches_numpy(program, fork, H * np.float32(scale))
    assert len(loops_in(native_plans)) >= 3


def test_the_items_of_a_loops_list_share_no_memory(native_plans):
    def collect(h):
        trip = lambda state: (np.abs(state[0] @ W) / 9, appended(*state[::-1]))  # noqa: E731
        return mlrt.while_loop(lambda s: s[0].max() > 1, trip, (h, mlrt.TensorList([h[:2]])))[1]

    h = H * 1000
    items = mlrt.trace(collect, H)(h)["output_0"]
    assert_same(items, list(collect(h)), 1e-4)
    assert len(items) > 3 and loops_in(native_plans)
    for index, item in enumerate(items):
        assert not any(np.shares_memory(item, other) for other in (h, *items[:index]))


def follow(links, start):
    """Follows links until one is -1."""
    trip = lambda state: (links[state[0]], state[1] + np.tanh(state[1] @ W))  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] != -1, trip, (start, H))


def test_an_index_out_of_range_fails_only_if_its_trip_is_made(native_plans):
    program = mlrt.trace(follow, mlrt.TensorSpec((None,), "int64"), I64)
    links = np.array([3, 99, -1, 2, 1])
    assert_matches_numpy(program, follow, links, np.int64(0))
    assert_matches_numpy(program, follow, links[:0], np.int64(-1))
    with pytest.raises(mlrt.KernelError, match=r"test_native_loops.py.*index 99 is out of bounds"):
        program(links, 4)
    assert len(loops_in(native_plans)) >= 2


def test_an_invariant_lookup_is_not_made_without_a_trip(native_plans):
    def add_row(h, table, row):
        return mlrt.while_loop(lambda h: h.max() < 50, lambda h: h + np.exp(table[row]), h)

    program = mlrt.trace(add_row, H, H, I64)
    assert_matches_numpy(program, add_row, H, H, np.int64(2))
    assert_matches_numpy(program, add_row, H + 99, H, np.int64(77))
    assert len(loops_in(native_plans)) >= 2


def test_a_bounded_counter_indexes_a_loop_that_may_end_early(native_plans):
    def scan(xs, limit):
        def trip(state):
            at, h, rows = state
            rows = rows.copy()
            rows[at] = h = h + np.abs(xs[at])
            return at + 1, h, rows

        test = lambda state: (state[0] < xs.shape[0]) & (state[1].sum() < limit)  # noqa: E731
        return mlrt.while_loop(test, trip, (0, np.zeros(24, "f4"), xs))

    program = mlrt.trace(scan, ROWS, np.float32(0))
    for rows, limit in [(9, 60), (9, 1e9), (1, 1e9), (0, 1e9), (40, 300), (40, -1), (16, 1e9)]:
        assert_matches_numpy(program, scan, floats(rows, 24), np.float32(limit))
    assert len(loops_in(native_plans)) >= 6


def test_the_bound_of_a_loop_that_may_end_early_can_be_an_input(native_plans):
    def greedy(h, limit):
        def trip(state):
            at, h, tokens = state
            tokens = tokens.copy()
            tokens[at] = np.argmax(h := np.tanh(h @ W))
            return at + 1, h, tokens

        goes_on = lambda state: (state[0] < limit) & (np.abs(state[1]).max() > 0.3)  # noqa: E731
        return mlrt.while_loop(goes_on, trip, (0, h, np.zeros(60, np.int64)))

    program = mlrt.trace(greedy, ROW, np.int64(0))
    for limit in (30, 60, 45):
        assert_matches_numpy(program, greedy, H[0], np.int64(limit))
    assert len(loops_in(native_plans)) == 3


def spin(h):
    return mlrt.while_loop(lambda h: h.max() < 9, lambda h: np.tanh(h @ W), h)


def count_for_a_minute(h):
    trip = lambda state: (state[0] + 1, np.tanh(state[1] @ W))  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] < 10**8, trip, (0, h))[1]


def spin_inside_a_loop(h):
    """The inner loop ends at once in the outer one's first trips, and then never."""

    def trip(state):
        at, counts = state
        counts = counts.copy()
        counts[at] = spin(h + (3 - at).astype("f4") * 99)[0, 0]
        return at + 1, counts

    return mlrt.while_loop(lambda state: state[0] < 9, trip, (0, np.zeros(50_000) + h[0, 0]))[1]


ENDLESS = [spin, count_for_a_minute, spin_inside_a_loop]


@pytest.mark.parametrize("function", ENDLESS)
def test_a_deadline_stops_an_endless_loop(function):
    program = mlrt.trace(function, H)
    program.warm_up()
    with pytest.raises(mlrt.DeadlineError):
        program.with_options(timeout=0.03)(H)


@pytest.mark.parametrize("function", ENDLESS)
async def test_an_endless_loop_gives_way_to_a_later_call_on_one_worker(function, monkeypatch):
    endless, other = mlrt.trace(function, H), mlrt.trace(np.sort, x := floats(90_000))
    looping, launch = threading.Event(), IntraOpPool.launch

    def spy(self, encoding, arrays, segment, times):
        if segment.end_trip > 1000:
            looping.set()
        return launch(self, encoding, arrays, segment, times)

    monkeypatch.setattr(IntraOpPool, "launch", spy)
    with trio.fail_after(30):
        async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, endless, H)
            assert await trio.to_thread.run_sync(looping.wait, 20)
            assert_same(list((await runtime.run(other, x)).values()), [np.sort(x)])
            nursery.cancel_scope.cancel()


async def test_a_loop_sees_what_another_call_writes_to_a_variable(region_runs):
    flag = mlrt.Variable(np.float32(0))

    def wait(h):
        return mlrt.while_loop(lambda h: h.max() + flag < 9, lambda h: np.tanh(h @ W), h)

    program = mlrt.trace(wait, floats(300, 24))
    assert "read a variable afresh" in " ".join(str(program.explain()).split())
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(program.run, floats(300, 24))
            while len(region_runs) < 5:
                await trio.lowlevel.checkpoint()
            await mlrt.trace(lambda: flag.assign_add(np.float32(99))).run()


@pytest.mark.parametrize("trips", [0, 1, 700])
def test_a_profile_counts_each_trip(trips, native_plans):
    def count_down(x):
        return mlrt.while_loop(lambda x: x[0, 0] > 0, lambda x: x - 1 + 0 * np.sin(x @ W), x)

    program, x = mlrt.trace(count_down, H), np.full((5, 24), trips, "f4")
    with mlrt.profile() as profile:
        assert not program(x)["output_0"].any()
    runs = [k["runs"] for k in profile.to_dict()["kernels"] if k["name"] == "np.matmul"]
    assert runs == ([trips] if trips else [])
    assert loops_in(native_plans)


def test_the_cost_of_a_conditional_loop_follows_its_stated_trips():
    program = mlrt.trace(spin, floats(300, 24))
    none, some, many = (
        mlrt.cost(program, trips={"*": trips}).to_dict()["predicted_s"] for trips in (0, 1000, 9000)
    )
    assert 8.5 < (many - none) / (some - none) < 9.5 and none < some / 20


def reshaping(x):
    return mlrt.while_loop(lambda x: x.sum() < 1e5, lambda x: np.concatenate([x, np.abs(x)]), x)


def sorting(x):
    return mlrt.while_loop(lambda x: x.max() > 1, lambda x: np.sort(x @ W) / 9, x)


def nesting(x):
    inner = lambda x: mlrt.while_loop(lambda x: x.min() < -1, lambda x: x / 2, x)  # noqa: E731
    return mlrt.while_loop(lambda x: x.max() > 1, lambda x: inner(x @ W) / 9, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reshaping, "it lengthens what it carries"),
        (sorting, r"stops at mlrt.while.*np.sort has no native form"),
        (nesting, r"stops at mlrt.while.*it depends on the data"),
    ],
)
def test_other_loops_are_driven_from_python(function, reason):
    program = mlrt.trace(function, mlrt.TensorSpec((None, 24), "float32"))
    assert_matches_numpy(program, function, x := floats(300, 24) * 9)
    (loop,) = [r for r in program.explain(inputs={"x": x}).regions if r.backend == "control"]
    assert re.search(reason, loop.reason)
