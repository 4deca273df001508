"""The clock and random draws are refused where they reach the program, and only there."""

import contextlib
import copy
import cProfile
import dataclasses
import datetime
import functools
import gc
import io
import logging
import pstats
import random
import secrets
import sys
import time
import types
import uuid
import weakref
from time import time as seconds

import numpy as np
import pytest

import mlrt
from tests.tracing.common import ROWS, X, agree, assert_alike, refused

log = logging.getLogger(__name__)
ERA = 10**12  # A clock divided by this is always 0, so two runs agree.
FROZEN, DOUBTFUL, HARMLESS = [], [], []


def frozen(function):
    FROZEN.append(function)
    return function


def doubtful(function):
    DOUBTFUL.append(function)
    return function


def harmless(function):
    HARMLESS.append(function)
    return function


@frozen
def coarse_time(x):
    return x + time.time() // ERA  # here


@frozen
def under_another_name(x):
    era = int(seconds() / ERA)  # here
    offset, scale = era * 2, 3
    return x * scale + offset


@frozen
def branches_on_the_date(x):
    if datetime.date.today().year > 9000:  # here
        x = -x
    return x


@frozen
def chooses_by_the_date(x):
    is_late = datetime.datetime.now() > datetime.datetime(9000, 1, 1)  # here
    return -x if is_late else x


@frozen
def formats_the_time(x):
    return x * len(time.strftime("%Y"))  # here


@frozen
def returns_the_time(x):
    return {"x": x, "year": time.gmtime().tm_year // 9000}  # here


@frozen
def rounds_the_time(x):
    now = time.time_ns()  # here
    return x + (now - now % ERA**2)


@frozen
def through_functions(x):
    def era():
        return time.monotonic() // ERA  # here

    def shifted(y, scale, by):
        return y * scale + by

    return shifted(x, 2, by=era())


@doubtful
def through_an_attribute(x):
    class Stamp:
        def __init__(self, at):
            self.at = at

    stamp = Stamp(time.time())  # here
    return x + stamp.at // ERA


@frozen
def through_a_closure(x):
    now = time.time()  # here
    return mlrt.map(lambda row: row + now // ERA, x)


@frozen
def through_a_comprehension(x):
    return x + np.array([time.time() // ERA for _ in range(3)])  # here


@frozen
def counts_trips(x):
    for _ in range(1 + int(time.time() // ERA)):  # here
        x = x * 2
    return x


@frozen
def writes_the_time(x):
    y = x.copy()
    y[0] = time.time() // ERA  # here
    return y


@frozen
async def awaits_the_time(x):
    async def era():
        return time.time() // ERA  # here

    return x + await era()


@frozen
def inside_a_numpy_function(x):
    return np.piecewise(x, [x > 0], [lambda y: y + time.time() // ERA, 0])  # here


@frozen
def inside_a_gradient_rule(x):
    def rule(g, result, y):
        return g + time.time() // ERA  # here

    double = mlrt.kernel("test.double", results=[ROWS], gradient=rule)(lambda y: 2 * y)
    return mlrt.grad(lambda y: double(y).sum())(x)


@frozen
def rare_draw(x):
    rng = np.random.default_rng()  # here
    return x * (rng.random() < 2)


@frozen
def rare_legacy_draw(x):
    return x * (np.random.RandomState().rand() < 2)  # here


@frozen
def rare_python_draw(x):
    return x if random.Random().random() < 2 else -x  # here


@frozen
def rare_secret(x):
    return x if secrets.randbits(128) else -x  # here


@frozen
def an_identifier(x):
    return x + uuid.uuid4().version  # here


@frozen
def under_a_name_that_is_used_again(x):
    now = time.time()  # here
    age = now // ERA
    age = age * x
    return age


@frozen
def in_an_except_block(x):
    era = time.time() // ERA  # here
    try:
        return {}["missing"]
    except KeyError:
        return x + era


@frozen
def stored_in_an_array(x):
    offsets = np.zeros(3)
    offsets[0] = time.time() // ERA  # here
    return x + offsets


@frozen
def through_its_own_key(x):
    run = {"scale": 2, "era": time.time() // ERA}  # here
    scale, era = run["scale"], run["era"]
    return x * scale + era


@frozen
def through_a_helpers_branch(x):
    def offset():
        if time.time() > ERA:  # here
            return 5
        return 3

    return x + offset()


@frozen
def through_its_own_attribute(x):
    class Dropout:
        def __init__(self):
            self.rng = np.random.default_rng()  # here

        def __call__(self, y):
            return y * (self.rng.random() < 2)

    return Dropout()(x)


@frozen
def a_seed_of_none(x, seed=None):
    return x * (np.random.RandomState(seed).rand() < 2)  # here


@frozen
def seeded_again_with_none(x):
    rng = random.Random()  # here
    rng.seed(None)
    return x * (rng.random() < 2)


@frozen
def draws_in_the_branch_that_is_taken(x, rate=2):
    rng = np.random.default_rng()  # here
    return x * (rng.random() < rate if rate else 1)


@frozen
def compares_a_tuple(x):
    now = time.localtime()  # here
    return -x if (now.tm_year, now.tm_mon) > (9000, 1) else x


@doubtful
def branches_on_a_list(x):
    return -x if max([time.time() // ERA, 0]) else x


@doubtful
def checks_a_deadline(x):
    if time.monotonic() > ERA:
        raise TimeoutError
    return x + 1


@doubtful
def through_text(x):
    return x + len(f"{datetime.date.today():%Y}")


@doubtful
def through_an_option(x):
    return x * types.SimpleNamespace(scale=2, began=time.time()).scale


@pytest.mark.parametrize("function", DOUBTFUL)
def test_a_nondeterministic_read_that_may_reach_the_program_is_warned_of(function, caplog):
    agree(function, (X,), (X,))
    assert caplog.text.count("reads the time, which may be used at test_observation.py") == 1


@pytest.mark.parametrize("function", FROZEN)
def test_a_nondeterministic_read_that_reaches_the_program_is_refused(function):
    with refused(function, "this reads (the time|a random number).*used at.*argument"):
        mlrt.trace(function, X)


@harmless
def prints_its_time(x):
    t = time.time()
    y = np.tanh(x)
    print(f"{datetime.datetime.now():%H:%M} {y!r} took {time.time() - t:.3f} s", x, time.ctime())
    for t in range(2):
        y = y + t
    return y


@harmless
def logs(x):
    request, began = uuid.uuid4(), time.perf_counter()
    log.warning("%s began %s", request, "early" if time.localtime().tm_hour < 12 else "late")
    for _ in range(2):
        x = x + 1
        if time.perf_counter() > began + 100:
            log.warning("%s is slow", request)
    return x


@harmless
def uses_timers(x):
    @contextlib.contextmanager
    def stopwatch(label):
        began = time.monotonic()
        try:
            yield
        finally:
            log.info("%s: %f", label, time.monotonic() - began)

    class Timer:
        began = None

        def __enter__(self):
            self.began = time.time()
            return self

        def __exit__(self, *_):
            self.slow = False
            if self.began and time.time() - self.began > 100:
                self.slow = True

    def timed(function):
        @functools.wraps(function)
        def wrapper(*args):
            began = time.time()
            result = function(*args)
            return result, began, time.time() - began

        return wrapper

    with stopwatch("all"), Timer():
        y, began, took = timed(np.sin)(x)
    print(began, took)
    return y + 1


@harmless
def passes_its_start_on(x):
    @dataclasses.dataclass
    class Span:
        label: str
        opened: float = dataclasses.field(default_factory=time.time)

    def layer(y, scale, since):
        print(time.time() - since, Span("layer").opened)
        return y * scale

    return layer(layer(x, 2, time.time()), since=time.time(), scale=3)


@harmless
def draws_from_seeds(x):
    rng = np.random.default_rng(0)
    draws = [
        np.random.RandomState(1).rand(),
        np.random.RandomState(seed=2).rand(),
        random.Random(3).random(),
        copy.deepcopy(rng).random(),
        np.random.Generator(rng.bit_generator.jumped()).random(),
    ]
    return x * sum(draws)


@harmless
def draws_only_in_training(x, training=False, rng=None):
    rng = np.random.default_rng(rng)
    if training:
        keep_mask = rng.random(x.shape) < 0.9
        x = x * keep_mask
    return x + 1


@harmless
def converts_a_fixed_time(x):
    return x + time.gmtime(0).tm_year + len(time.strftime("%Y", time.gmtime(0)))


@harmless
def keeps_a_timestamp_beside_its_settings(x):
    run = {"scale": 2, "began": time.time()}
    run["ended"] = time.time()
    pair = run["scale"], time.time()
    log.log(logging.INFO, "%s", run)
    return x * run["scale"] * pair[0]


@harmless
def has_a_logger_of_its_own(x):
    def note(message):
        line = f"{datetime.datetime.now()} {message}"
        if not line.endswith("\n"):
            line += "\n"
        io.StringIO().write(line)

    note("begins")
    return x * 2


@harmless
def seeds_afterwards(x):
    python, legacy, rng = random.Random(), np.random.RandomState(), np.random.default_rng()
    python.seed(0)
    legacy.seed(0)
    rng.bit_generator.state = np.random.PCG64(0).state
    keyed = np.random.Generator(np.random.Philox(key=5))
    return x * (python.random() + legacy.rand() + rng.random() + keyed.random())


@harmless
def draws_in_a_branch_that_is_not_taken(x, rate=0):
    rng = np.random.default_rng()
    return x * (rng.random() < rate if rate else 1)


@pytest.mark.parametrize("function", HARMLESS)
def test_a_nondeterministic_read_that_does_not_reach_the_program_is_harmless(function, caplog):
    assert agree(function, (X,), (X,)).cached_traces == 1
    assert "this reads" not in caplog.text


def test_logging_and_importing_do_not_even_cost_a_second_run(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time\nAT = time.time()\nSCALE = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "imported_late", None)  # So that it is removed afterwards.
    del sys.modules["imported_late"]
    runs = []

    def f(x):
        import imported_late

        runs.append(1)
        log.warning("tracing")
        return x * imported_late.SCALE

    assert_alike(mlrt.function(f)(X), X * 2)
    assert len(runs) == 1


def test_the_garbage_collector_does_not_cost_a_second_run():
    class Timed:
        def __del__(self):
            time.time()

    def timer(*_):
        time.perf_counter()

    runs = []

    def f(x):
        runs.append(1)
        weakref.finalize(Timed(), timer)
        gc.collect(0)
        return x + 1

    gc.callbacks.append(timer)
    try:
        mlrt.trace(f, X)
    finally:
        gc.callbacks.remove(timer)
    assert len(runs) == 1


def test_a_draw_that_is_made_once_and_kept_is_harmless():
    weights = functools.cache(lambda: np.random.default_rng().random(3))
    agree(lambda x: x * weights(), (X,))


def test_a_duration_is_refused_when_two_runs_differ():
    durations = iter([0, 0.001])

    def f(x):
        began = time.perf_counter_ns()
        time.sleep(next(durations))
        return x + (time.perf_counter_ns() - began)  # here

    with refused(f, "differs from run to run"):
        mlrt.trace(f, X)


@pytest.mark.parametrize(
    ("get", "put"), [(sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)]
)
def test_a_profiler_or_debugger_keeps_its_events(get, put):
    called, before = set(), get()

    def hook(frame, event, argument):
        called.add(frame.f_code.co_name)

    put(hook)
    try:
        with refused(coarse_time, "reads the time"):
            mlrt.trace(coarse_time, X)
        after = get()
    finally:
        put(before)
    assert after is hook and "coarse_time" in called


def test_cprofile_goes_on_afterwards():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        with refused(coarse_time, "reads the time"):
            mlrt.trace(coarse_time, X)
        afterwards()
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles
    assert sys.getprofile() is None


def test_a_profiler_in_c_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(sys, "getprofile", object)  # A profiler in C shows as a non-callable.
    monkeypatch.setattr(sys, "setprofile", lambda _: pytest.fail("the profiler was replaced"))
    with pytest.raises(mlrt.TraceError, match="differs from run to run"):
        mlrt.trace(lambda x: x + np.random.default_rng().random(), X)
    assert "cannot share Python's hook" in caplog.text
