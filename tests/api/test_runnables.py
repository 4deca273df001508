"""A decorated function stands for a program wherever one is taken."""

import functools
import inspect

import numpy as np
import pytest

import mlrt
from mlrt import TensorSpec

ROWS, IDS = TensorSpec(("n", 3), "float32"), TensorSpec((None,), "int64")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def costed_inputs(function, **description):
    return mlrt.cost(function, **description).to_dict()["inputs"]


async def test_start_uses_the_trace_for_its_arguments():
    split = mlrt.function(lambda x, times: {"up": x * times, "range": (x.min(), x.max())})
    async with mlrt.open_runtime(1) as runtime:
        futures = runtime.start(split, X, times=2)
        assert list(futures) == ["up", "range.0", "range.1"]
        np.testing.assert_array_equal(await futures["up"], X * 2)
        declared = mlrt.function(lambda x: x + 1, signatures=[(ROWS,)])
        chained = runtime.start(declared, futures["up"])
        np.testing.assert_array_equal(await chained["output_0"], X * 2 + 1)
    split(X, times=2)
    assert split.cached_traces == 1


def test_signatures_come_before_descriptions_and_earlier_calls():
    negate = mlrt.function(lambda x: -x, signatures=[(ROWS,), (IDS,)])
    negate([1])
    assert (negate.inputs, negate.outputs) == ({"x": ROWS}, {"output_0": ROWS})
    assert (negate.input_names, negate.output_names) == (("x",), ("output_0",))
    assert costed_inputs(negate, shapes={"n": 5}) == {"x": "float32[5, 3]"}
    assert costed_inputs(negate, shapes={"x": (5,)}) == {"x": "int64[5]"}
    assert negate.cached_traces == 2
    for program in (mlrt.parse(negate.text()), negate.batched()):
        assert program([1])["output_0"].tolist() == [-1] and program(X)["output_0"].shape == (2, 3)


def test_a_description_makes_the_trace_that_the_call_then_runs():
    scale = mlrt.function(lambda x, by, times, offset=0: x * by * times + offset)
    description = {"shapes": {"x": (2, 3)}, "inputs": {"by": 0.5, "times": 4}}
    assert costed_inputs(scale, **description) == {"x": "float32[2, 3]", "by": "float64[]"}
    assert scale.explain(**description).regions
    np.testing.assert_array_equal(scale(X, 0.25, 4), X)
    assert scale.cached_traces == 1


@pytest.mark.parametrize(
    "other", [0.5, np.float32(2), np.array(2), 3, np.array(["a"]), mlrt.TensorList([X])], ids=repr
)
def test_the_latest_trace_supplies_what_a_description_leaves_out(other):
    first = mlrt.function(lambda batch, other: batch["ids"] + 1)
    first({"ids": np.arange(2)}, other=other)
    assert costed_inputs(first, shapes={"batch.ids": (7,)})["batch.ids"] == "int64[7]"
    first({"ids": np.arange(7)}, other=other)
    assert first.cached_traces == 2


@pytest.mark.parametrize("signatures", [[], [({"count": TensorSpec((), "int64")},)]])
def test_nested_inputs_steer_the_prediction(signatures):
    @mlrt.function(signatures=signatures)
    def repeat(options):
        return mlrt.while_loop(lambda i: i < options["count"], lambda i: i + 1, np.int64(0))

    few, many = (mlrt.cost(repeat, inputs={"options": {"count": np.int64(n)}}) for n in (1, 999))
    assert few.predicted_s < many.predicted_s


def test_without_a_description_it_is_the_most_recently_used_trace():
    negate = mlrt.function(lambda x: -x)
    for x in (X, np.arange(2), X):
        negate(x)
        assert negate.inputs == {"x": TensorSpec(x.shape, x.dtype)}
    assert mlrt.export({"negate": negate}).inputs == negate.program().inputs == negate.inputs


def test_a_stale_trace_is_compiled_again():
    dtype = np.float32
    cast = mlrt.function(lambda x: x.astype(dtype))
    cast(X)
    dtype = np.int8
    assert cast.outputs["output_0"].dtype == np.int8


def test_each_instance_has_its_own_traces_and_variables(tmp_path):
    class Counter:
        def __init__(self):
            self.total = mlrt.Variable(0.0, name="total")

        @mlrt.function
        def add(self, x):
            return self.total.assign_add(x)

    first, second = Counter(), Counter()
    first.add(2.0)
    with pytest.raises(mlrt.InputError, match="has not been traced"):
        second.add.text()
    second.add(5.0)
    assert float(first.add.variables["total"]) == 2
    mlrt.save_checkpoint(path := tmp_path / "state.safetensors", first.add)
    mlrt.load_checkpoint(path, second.add)
    assert float(second.total) == 2


def test_traced_code_may_ask_for_a_functions_variables():
    weight = mlrt.Variable(np.float32(3), name="weight")
    loss = mlrt.function(lambda x: (x * weight).sum(), signatures=[(ROWS,)])
    gradients = mlrt.function(lambda x: mlrt.grad(lambda _: loss(x))(loss.variables))
    assert gradients(X) == {"weight": X.sum()}


def test_a_function_that_needs_no_arguments_needs_no_description():
    ones = mlrt.function(lambda count=2: np.ones(count))
    assert ones.inputs == {} and ones.outputs == {"output_0": TensorSpec((2,), "float64")}
    ones()
    assert ones.cached_traces == 1


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({}, "has not been traced.*`signatures`.*`shapes` or `inputs`"),
        ({"shapes": {"x": (2,)}}, "missing a required argument: 'y'; give each parameter"),
        ({"shapes": {"x": 2, "y": 2, "z": 2}}, "unknown input 'z': @main takes 'x', 'y'"),
        ({"shapes": {"x": (2.5,), "y": 2}}, "must be whole sizes"),
        ({"shapes": {"x": (2**40, 2**40), "y": 2}}, "no tensor can have shape"),
        ({"shapes": {"x": 2}, "inputs": {"x": X}}, "both a value and a shape"),
    ],
)
def test_errors_say_what_to_give(description, message):
    with pytest.raises(mlrt.InputError, match=message):
        mlrt.cost(mlrt.function(lambda x, y: x + y), **description)


async def test_a_plain_function_is_refused():
    async with mlrt.open_runtime(1) as runtime:
        for use in (mlrt.cost, runtime.start, functools.partial(mlrt.fit_memory, budget=1)):
            with pytest.raises(mlrt.InputError, match="decorated with @mlrt.function, not ufunc"):
                use(np.negative)


def test_wrapping_and_probing_trace_nothing():
    untraced = mlrt.function(lambda x: -x)
    assert not hasattr(untraced, "variables") and inspect.getmembers(untraced)
    declared = mlrt.function(lambda x: -x, signatures=[(ROWS,)])
    functools.wraps(declared)(lambda x: x)
    assert declared.input_names == ("x",)
    for inner in (untraced, declared):
        mlrt.function(lambda x, inner=inner: mlrt.batch_function(inner, x))(X)
        assert inner.cached_traces == 0


def test_fit_memory_gives_a_program_with_the_functions_options():
    @mlrt.function
    def maxima(x):
        sums = [np.cumsum(x + n, axis=0) for n in range(8)]
        return [total.max(axis=0) for total in sums]

    x = np.ones((4096, 64), np.float32)
    fitted, report = mlrt.fit_memory(maxima, "4MB", shapes={"x": x.shape})
    assert report.peak_after_bytes <= 4_000_000 < report.peak_before_bytes
    np.testing.assert_array_equal(list(fitted(x).values()), maxima(x))
    with pytest.raises(mlrt.DeadlineError):
        mlrt.fit_memory(maxima.with_options(timeout=0), "4MB")[0](x)
    assert mlrt.fit_memory(maxima, "1GB")[0](x)  # The cached trace did not take the timeout.


@pytest.mark.parametrize("signatures", [[], [(IDS,), (ROWS,)]])
def test_a_profile_repartitions_the_function_that_it_measured(signatures):
    both = mlrt.function(lambda x: (np.sort(x), np.cumsum(x)), signatures=signatures)
    with mlrt.profile() as profile:
        expected = both(X)
    np.testing.assert_array_equal(profile.repartition(both)(X)["output_1"], expected[1])
    with pytest.raises(mlrt.InputError, match="another program"):
        profile.repartition(mlrt.function(lambda x: -x, signatures=[(IDS,), (ROWS,)]))


def test_users_can_still_keep_their_own_data_under_these_names():
    function = mlrt.function(np.negative)
    program = function.program(np.ones(2))
    function.variables, program.inputs = ["mine"], "mine too"
    assert (function.variables, program.inputs) == (["mine"], "mine too")
    assert list(function.program(np.ones(2)).inputs) == list(program.input_names)
