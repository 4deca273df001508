"""A decorated function follows its caller's context variables and thread-locals."""

import contextvars
import logging
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import mlrt
from tests.tracing.common import X, assert_alike

log = logging.getLogger(__name__)
SCALE = contextvars.ContextVar("scale", default=1)


def under(value, function):
    def run():
        SCALE.set(value)
        return function(X)

    return contextvars.copy_context().run(run)


def through_a_list(x):
    factors = []
    factors.append(SCALE.get())
    return x * factors[0]


def unless_none(x):
    return x if SCALE.get() is None else -x


def in_an_except_block(x):
    scale = SCALE.get() or 0
    try:
        return {}["missing"]
    except KeyError:
        return x * scale


@pytest.mark.parametrize(
    "function",
    [
        in_an_except_block,
        lambda x: x * (contextvars.copy_context()[SCALE] or 0),
        lambda x: x * (SCALE.get() or 0),
        lambda x, get=SCALE.get: x * (get() or 0),
        lambda x: mlrt.cond(x[0, 0] < 0, lambda: x * (SCALE.get() or 0), lambda: x),
        lambda x: x if SCALE.get() is None else through_a_list(x),
        unless_none,
    ],
)
def test_each_value_of_a_context_variable_is_traced_once(function):
    compiled = mlrt.function(function)
    for value in (2, None, 5) * 2:
        assert_alike(under(value, compiled), under(value, function))
    assert compiled.cached_traces == 3


def test_a_value_that_was_stored_away_is_followed():
    compiled = mlrt.function(through_a_list)
    for value in (2, 5):
        assert_alike(under(value, compiled), X * value)


def test_what_a_context_variable_holds_is_watched():
    settings, compiled = {"scale": 2}, mlrt.function(lambda x: x * SCALE.get()["scale"])
    under(settings, compiled)
    settings["scale"] = 3
    assert_alike(under(settings, compiled), X * 3)


def test_a_librarys_context_variable(monkeypatch):
    library = types.ModuleType("installed_settings")
    library.__file__, library.SCALE = "site-packages/installed_settings.py", SCALE
    exec("def scale(): return SCALE.get()", vars(library))
    monkeypatch.setitem(sys.modules, library.__name__, library)
    compiled = mlrt.function(lambda x: x * library.scale())
    for value in (2, 5):
        assert_alike(under(value, compiled), X * value)


def test_a_variable_that_is_only_logged_causes_no_new_trace(monkeypatch):
    def stamp(record):
        record.request = SCALE.get()
        return True

    def f(x, verbose=False):
        request = SCALE.get()
        log.warning("request %s, or %s", request, str(SCALE.get() or "-"))
        line = "request {}".format(request)  # noqa: UP032
        log.log(logging.INFO, line)
        if verbose:
            print(request)
        return x + 1

    monkeypatch.setattr(log, "filters", [stamp])
    compiled = mlrt.function(f)
    for request in ("a", "b", "c"):
        under(request, compiled)
    assert compiled.cached_traces == 1


def test_counting_in_a_context_variable_is_refused():
    def f(x):
        SCALE.set(SCALE.get() + 1)
        return x * (SCALE.get() // 100)

    with pytest.raises(mlrt.TraceError, match="reads `SCALE`, and changes it"):
        under(1, mlrt.function(f))


@pytest.mark.parametrize("is_async", [False, True])
def test_each_thread_gets_its_own_locals(is_async):
    local = threading.local()

    def plain(x):
        return x * getattr(local, "scale", 1)

    async def awaited(x):
        return plain(x)

    compiled = mlrt.function(awaited if is_async else plain)

    def call(scale):
        if scale != 1:
            local.scale = scale
        return compiled.run_sync(X)

    for scale in (1, 2, 3) * 2:
        with ThreadPoolExecutor(1) as new_thread:
            assert_alike(new_thread.submit(call, scale).result(), X * scale)
    assert compiled.cached_traces == 3
