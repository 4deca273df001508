"""A decorated function follows changes to its captured state, or raises: it is never stale."""

import functools
import itertools
import pickle
import random
import sys
import types
import weakref

import numpy as np
import pytest

import mlrt
from tests.tracing.common import X, assert_alike

SCALE = 2


def helper(x):
    return x * SCALE


def check_follows_changes(function, *changes):
    compiled = mlrt.function(function)
    assert_alike(compiled(X), function(X))
    for change in changes:
        before = function(X)
        change()
        assert not np.array_equal(before, function(X))
        assert_alike(compiled(X), function(X))


def test_a_global_of_a_helper(monkeypatch):
    check_follows_changes(
        lambda x: helper(x) + 1, lambda: monkeypatch.setitem(globals(), "SCALE", 3)
    )


def test_a_closure():
    bias = np.ones(3, np.float32)

    def rebind():
        nonlocal bias
        bias = bias + 1

    check_follows_changes(lambda x: x + bias * 2, rebind, lambda: bias.fill(7))


def test_attributes_and_containers():
    class Config:
        power = 1

        def __init__(self):
            self.layers, self.hidden = [{"w": np.ones(3)}], 0

        def __rsub__(self, x):
            return x - self.hidden

        __array_ufunc__ = None

    config = Config()
    check_follows_changes(
        lambda x: sum(x * layer["w"] for layer in config.layers) ** config.power - config,
        lambda: config.layers.append({"w": np.ones(3)}),
        lambda: config.layers[0].update(w=np.full(3, 5.0)),
        lambda: config.layers[1]["w"].fill(3),
        lambda: setattr(Config, "power", 2),
        lambda: setattr(config, "power", 3),
        lambda: setattr(config, "hidden", 3),
    )


def test_attributes_that_the_code_does_not_name():
    space = types.SimpleNamespace(w0=1, w1=2)
    check_follows_changes(
        lambda x: x * sum(getattr(space, f"w{i}") for i in range(2)),
        lambda: setattr(space, "w1", 5),
    )


def test_a_long_dict_a_partial_and_a_module(monkeypatch):
    vocabulary = {f"word {i}": i for i in range(5000)}
    check_follows_changes(
        lambda x: x + vocabulary["word 4000"], lambda: vocabulary.update({"word 4000": 1})
    )
    bias = np.ones(3)
    check_follows_changes(functools.partial(np.add, bias), lambda: bias.fill(2))
    monkeypatch.setitem(sys.modules, "my_settings", settings := types.ModuleType("my_settings"))
    settings.level = 1

    def imports(x):
        import my_settings

        return x + my_settings.level

    check_follows_changes(imports, lambda: setattr(settings, "level", 2))


def test_defaults_and_bound_keywords():
    def affine(x, scale=1, *, shift=0):
        return x * scale + shift

    class Layer:
        scale = 2
        apply = functools.partialmethod(lambda self, x, shift: x * self.scale + shift, shift=1)

    check_follows_changes(
        affine,
        lambda: setattr(affine, "__defaults__", (2,)),
        lambda: affine.__kwdefaults__.update(shift=1),
        lambda: setattr(affine, "__kwdefaults__", {"shift": 2}),
    )
    bound = functools.partial(affine)
    check_follows_changes(
        bound, lambda: bound.keywords.update(scale=3), lambda: bound.keywords.update(scale=4)
    )
    keywords = vars(Layer)["apply"].keywords
    check_follows_changes(lambda x: Layer().apply(x), lambda: keywords.update(shift=2))


def test_views_of_a_dict_and_weak_references():
    class Config:
        scale = 1

    settings, config = {"scale": 1}, Config()
    proxy, values, reference = (
        types.MappingProxyType(settings),
        settings.values(),
        weakref.ref(config),
    )
    check_follows_changes(lambda x: x * proxy["scale"], lambda: settings.update(scale=2))
    check_follows_changes(lambda x: x * sum(values), lambda: settings.update(other=2))
    check_follows_changes(lambda x: x * reference().scale, lambda: setattr(config, "scale", 2))


def test_a_large_array_is_read_only_while_a_trace_depends_on_it():
    weights = np.ones((3, 10_000), np.float32)
    alias = weights[:]
    f = mlrt.function(lambda x: x @ weights)
    f(X)
    with pytest.raises(ValueError, match="read-only"):
        weights[0, 5] = 2
    alias *= 2
    assert_alike(f(X), X @ weights)
    weights.flags.writeable = True
    weights[1, 7] = 5
    assert_alike(f(X), X @ weights)
    f.clear_cache()
    assert weights.flags.writeable


def loaded(folder, **options):
    np.save(folder / "weights.npy", np.ones((3, 10_000), np.float32))
    return np.load(folder / "weights.npy", **options)


@pytest.mark.parametrize("use", [lambda w: w, lambda w: w.T.T, lambda w: w[:, :9000]])
@pytest.mark.parametrize(
    "make",
    [
        loaded,
        lambda folder: loaded(folder, mmap_mode="r+"),
        lambda _: np.ones((10_000, 4), np.float32).T[1:],
        lambda _: np.frombuffer(bytearray(120_000), np.float32).reshape(3, -1),
    ],
)
def test_a_large_view_can_be_made_writable_again(make, use, tmp_path):
    weights = make(tmp_path)
    f = mlrt.function(lambda x: x @ use(weights))
    for value in (5, 6):
        f(X)
        assert not weights.flags.writeable
        weights.flags.writeable = True
        weights[1, 7] = value
        assert_alike(f(X), X @ use(weights))
    f.clear_cache()
    assert weights.flags.writeable


def test_a_view_and_its_base_are_let_go_in_either_order():
    base = np.ones((10_000, 3), np.float32)
    view = base.T
    functions = [mlrt.function(lambda x: x @ view), mlrt.function(lambda x: x @ base.T)]
    for order in (functions, functions[::-1]):
        for f in functions:
            f(X)
        order[0].clear_cache()
        assert not base.flags.writeable and view.flags.writeable == (order is functions)
        order[1].clear_cache()
        assert base.flags.writeable and view.flags.writeable


def test_a_base_that_the_user_has_is_read_only_too():
    flat = np.ones(60_000, np.float32)
    weights = flat[:30_000].reshape(3, -1)
    f = mlrt.function(lambda x: x @ weights)
    f(X)
    with pytest.raises(ValueError, match="read-only"):
        flat[7] = 5
    flat.flags.writeable = True
    flat[7] = 5
    assert_alike(f(X), X @ weights)


def test_a_loaded_array_can_be_made_writable_under_several_traces(tmp_path):
    weights = loaded(tmp_path)
    functions = [mlrt.function(lambda x: x @ weights), mlrt.function(lambda x: x @ weights.T.T)]
    for f, x in itertools.product(functions, (X, X[:1])):
        f(x)
    weights.flags.writeable = True
    weights[1, 7] = 5
    for f in functions:
        assert_alike(f(X), X @ weights)


def unpickled(columns):
    return pickle.loads(pickle.dumps(np.ones((3, columns), np.float32), protocol=4))


def test_an_array_that_could_not_be_made_writable_again_is_compared_whole():
    weights = unpickled(10_000)
    check_follows_changes(lambda x: x @ weights, lambda: weights.__setitem__((1, 7), 5))


def test_a_very_large_unpickled_array_stays_read_only():
    weights = unpickled(100_000)
    f = mlrt.function(lambda x: x @ weights)
    f(X)
    f.clear_cache()
    assert not weights.flags.writeable


def test_a_program_keeps_copies():
    bias = np.ones(3, np.float32)
    program = mlrt.trace(lambda x: x + bias, X)
    bias[:] = 5
    assert_alike(program.run_sync(X)["output_0"], X + 1)


def test_an_array_that_is_reused_while_tracing_counts_as_it_was_then():
    def f(x):
        step = np.zeros(3, np.float32)
        for i in range(3):
            step[i] = i + 1
            x = x * 2 + step
        return x

    check_follows_changes(f)


def test_setting_up_on_first_use_and_counters_are_harmless():
    tables, runs = {}, [0]

    @mlrt.function
    def f(x):
        if "ramp" not in tables:
            tables["ramp"] = np.arange(3, dtype=np.float32)
        return x + tables["ramp"]

    @mlrt.function
    def g(x):
        runs[0] += 1
        return x

    for _ in range(3):
        assert_alike(f(g(X)), X + X[0] + 2)
    assert runs == [1]


def test_python_state_is_refused():
    state = types.SimpleNamespace(step=0, total=np.zeros(3), v=mlrt.Variable(1.0))
    stack, numbers, buffer = [1, 2, 3], itertools.count(), np.zeros(1)

    rng = np.random.default_rng(0)

    def counts(x):
        step = state.step
        state.step = step + 1
        return x * (step // 100)

    def sums(x):
        state.total = state.total + x[0]

    def rebinds(x):
        state.v = state.v + 1

    for function, message in [
        (counts, "reads `step`, and changes it"),
        (sums, "stores a traced value in `total`"),
        (rebinds, "stores a traced value in `v`"),
        (lambda x: x + stack.pop(), "differs from run to run"),
        (lambda x: np.roll(x, next(numbers)), "differs from run to run"),
        (lambda x: x if random.random() < 2 else -x, "reads `random`"),
        (lambda x: x if np.random.rand() < 2 else -x, "reads `random`"),  # noqa: NPY002
        (lambda x: x if rng.random() < 2 else -x, "reads `rng`"),
        (lambda x: buffer.fill(1), "writes to `buffer`"),
    ]:
        with pytest.raises(mlrt.TraceError, match=f"(?s)captured_state.py:.*{message}.*Variable"):
            mlrt.function(function)(X)
