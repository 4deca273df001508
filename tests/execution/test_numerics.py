"""`with_options(check_numerics=True)`."""

import asyncio
import inspect
import logging
import pickle

import ml_dtypes
import numpy as np
import pytest
import trio

import mlrt
from tests.frontends.onnx.builders import model_of, node

GOOD, BAD = np.float32([1, 2, 3]), np.float32([1, -2, -3])
VECTOR = mlrt.TensorSpec(("n",), "float32")


def checked(function, **options):
    return mlrt.function(function, **options).with_options(check_numerics=True)


def failure(function, *arguments):
    with pytest.raises(mlrt.KernelError) as caught:
        function(*arguments)
    assert isinstance(caught.value.__cause__, FloatingPointError)
    return caught.value


def hidden_nan(x):
    """Its NaNs do not reach its result."""
    return np.fmax(np.log(x * 2) + 1, 0)


LOG_LINE = f"test_numerics.py:{inspect.getsourcelines(hidden_nan)[1] + 2}"


@pytest.mark.parametrize("copies", [1, 100_000], ids=["small", "native"])
def test_the_error_names_the_op_its_place_and_its_operands(copies):
    plain = mlrt.trace(hidden_nan, VECTOR)
    program, good, bad = plain.with_options(check_numerics=True), *np.tile([GOOD, BAD], copies)
    assert np.isfinite(plain(bad)["output_0"]).all()
    error = failure(program, bad)
    assert (error.kernel, error.location) == ("np.log", LOG_LINE)
    assert error.operand_types == (f"tensor<{bad.size}xf32>",)
    more = f"and {2 * copies - 1} more of {bad.size} elements"
    assert str(error).endswith(f"it gives nan at [1], {more}; operand 0 is -4.0 there")
    np.testing.assert_allclose(program(good)["output_0"], plain(good)["output_0"], 1e-6)
    for unchecked in (plain, program.with_options(check_numerics=None)):
        unchecked(bad)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "complex64"])
def test_an_infinity_that_vanishes_again_is_found(dtype):
    error = failure(checked(lambda x: 1 / np.exp(x)), np.array([1, 1000], dtype))
    assert error.kernel == "np.exp" and "inf" in str(error)


def test_a_product_gives_the_ranges_of_its_operands():
    weights = np.full((256, 256), 1e30, np.float32)
    x = np.full((64, 256), 1e9, np.float32)
    message = str(failure(checked(lambda x: np.tanh(x @ weights)), x))
    assert "np.matmul failed" in message and "operand 1 (a constant) is from 1e+30" in message


def test_a_models_node_is_named(tmp_path):
    nodes = [node("Sqrt", "x", "root"), node("IsNaN", "root", "y")]
    (path := tmp_path / "model.onnx").write_bytes(model_of(nodes, {"x": GOOD}).SerializeToString())
    mlrt.load(path).save(saved := tmp_path / "model.mlrt")
    for file in (path, saved):
        error = failure(mlrt.load(file).with_options(check_numerics=True), BAD)
        assert error.location == 'model.onnx, node "Sqrt -> root"'


def test_an_input_that_holds_a_nan_fails_where_it_is_first_computed_with():
    missing = np.float32([1, np.nan])
    assert checked(lambda x: np.nan_to_num(x[::-1]) + np.nanmean(x))(missing).tolist() == [1, 2]
    error = failure(checked(lambda x: x[None] + 1), missing)
    assert error.kernel == "np.add" and "operand 0 ('x') is already nan there" in str(error)
    assert failure(checked(lambda x: x * 2), np.float32([np.inf])).kernel == "np.multiply"
    error = failure(checked(lambda x: {"y": x[::-1]}), missing)
    assert "output 'y' has nan at [0]; no op computed that" in str(error)


def test_a_variable_is_named_and_is_not_written():
    total = mlrt.Variable(np.float32([np.nan]), name="total")
    assert "variable 'total'" in str(failure(checked(lambda: total.read() * 2)))
    total.assign(np.float32([1]))
    failure(checked(lambda x: total.assign_add(np.log(x))), BAD[1:2])
    assert total.read().tolist() == [1]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_attention_masks_are_allowed_but_hide_no_other_fault(masked):
    causal = np.triu(np.full((3, 3), masked, np.float32), 1)
    padding, scores = np.float32([0, 0, masked]), np.ones((3, 3), np.float32)

    @checked
    def attend(scores, padding):
        return softmax(np.where(causal < 0, -np.inf, scores) / 2) + softmax(
            causal + padding + scores
        )

    assert attend(scores, padding)[0].tolist() == [2, 0, 0]
    overflowing = np.float32([[-3e38, 0, 0]] * 3)
    error = failure(attend, overflowing, np.float32([-3e38, 0, masked]))
    assert error.kernel == "np.add" and "-inf at [0, 0]" in str(error)


def test_a_row_that_is_wholly_masked_fails_and_so_does_a_mask_that_is_returned():
    assert failure(checked(softmax), np.float32([-np.inf] * 2)).kernel == "np.subtract"
    assert failure(checked(lambda x: np.where(x > 0, x, -np.inf) + 1), BAD).kernel == "return"


def test_a_wholly_masked_row_is_allowed_if_its_nans_are_replaced():
    def attend(scores, replace):
        weights = mlrt.nn.softmax(scores)
        return np.where(np.isnan(weights) & replace, 0, weights) * 2

    masked = np.float32([-np.inf] * 2)
    assert checked(attend)(masked, np.array(True)).tolist() == [0, 0]
    assert failure(checked(attend), masked, np.array(False)).kernel == "np.where"


def in_loop(x):
    return mlrt.while_loop(lambda s: s[0] < 50, lambda s: (s[0] + 1, hidden_nan(x) + s[1]), (0, x))


@pytest.mark.parametrize(
    "function",
    [
        in_loop,
        lambda x: mlrt.cond(x[0] > 0, hidden_nan, np.negative, x),
        lambda x: mlrt.map(hidden_nan, x),
        lambda x: mlrt.spawn(hidden_nan, x).result(),
        lambda x: mlrt.batch_function(hidden_nan, x),
        lambda x: mlrt.try_call(lambda: x[x.argmin() + 9] * x, lambda: hidden_nan(x)),
    ],
    ids=["loop", "branch", "map", "stream", "batch", "fallback"],
)
def test_control_flow_is_checked(function):
    function = checked(function, signatures=[(VECTOR,)])
    function(GOOD)
    assert failure(function, BAD).location == LOG_LINE


def test_a_branch_that_is_not_taken_does_not_fail():
    assert checked(lambda x: mlrt.cond(x.min() > 0, np.log, np.abs, x))(BAD).tolist() == [1, 2, 3]


def test_try_call_falls_back_and_logs_the_op(caplog):
    with caplog.at_level(logging.INFO, "mlrt"):
        assert checked(lambda x: mlrt.try_call(hidden_nan, np.abs, x))(BAD).tolist() == [1, 2, 3]
    assert f"falls back: {LOG_LINE}: np.log failed" in caplog.text


@pytest.mark.parametrize("kind", ["plain", "blocking", "async"])
def test_a_users_kernel_is_checked(kind):
    def pair(x):
        return x, np.where(x < 0, np.float32("nan"), x)

    async def async_pair(x):
        return pair(x)

    register = mlrt.kernel("test.pair", results=[VECTOR] * 2, blocking=kind == "blocking")
    kernel = register(async_pair if kind == "async" else pair)
    function = checked(lambda x: kernel(x + 0)[0])
    assert function(GOOD).tolist() == [1, 2, 3]
    error = failure(function, BAD)
    assert error.kernel == "test.pair" and "its result 1 has nan at [1]" in str(error)


def test_every_way_to_make_a_call_is_checked():
    function = checked(hidden_nan, signatures=[(VECTOR,)])
    passed_on = checked(lambda x: (x[1:], x + 1 > 0))

    async def start(runnable, x):
        async with mlrt.open_runtime(feedback=True) as runtime:
            return await runtime.start(runnable, x)["output_0"]

    async def start_with_future(program):
        promise, future = mlrt.promise()
        promise.set(BAD)
        await start(program, future)

    def stream(runnable):
        with runnable.stream_sync(BAD) as items:
            items.result()

    for runnable in (function, function.program(), pickle.loads(pickle.dumps(function))):
        errors = [
            failure(trio.run, runnable.run, BAD),
            failure(asyncio.run, runnable.run(BAD)),
            failure(trio.run, start, runnable, BAD),
            failure(trio.run, start_with_future, runnable),
            failure(stream, runnable),
        ]
        with mlrt.profile():
            errors.append(failure(runnable.with_options(timeout=60), BAD))
        assert {error.location for error in errors} == {LOG_LINE}
    assert failure(trio.run, start, passed_on, np.float32([0, -np.inf])).kernel == "return"


def test_an_item_has_to_be_finite():
    with checked(lambda x: mlrt.map(mlrt.emit, x)).stream_sync(np.float32([1, np.inf])) as items:
        assert next(items) == 1
        assert failure(next, items).kernel == "mlrt.emit"


def test_in_a_batch_only_the_bad_call_fails():
    unchecked = mlrt.trace(hidden_nan, VECTOR).batched(max_delay=0.05)
    program = unchecked.with_options(check_numerics=True)

    async def main():
        calls = [program.run(x) for x in (GOOD, GOOD, BAD, GOOD)] + [unchecked.run(BAD)]
        return await asyncio.gather(*calls, return_exceptions=True)

    failed = [isinstance(outcome, mlrt.KernelError) for outcome in asyncio.run(main())]
    assert failed == [False, False, True, False, False]
    assert failure(checked(hidden_nan, signatures=[(VECTOR,)]).batched(), BAD).kernel == "np.log"


def test_the_option_is_validated_and_belongs_on_the_outer_function():
    function = checked(hidden_nan)
    with pytest.raises(mlrt.InputError, match="check_numerics"):
        function.with_options(check_numerics="yes")
    with pytest.raises(mlrt.TraceError, match="its own options would not apply"):
        mlrt.trace(lambda x: function(x), VECTOR)


def test_what_follows_from_shapes_alone_counts_as_a_constant():
    def bucketed(x):
        distances = np.arange(x.shape[0], like=x)
        return x * np.where(distances < 1, 0, np.log(distances))

    program = mlrt.trace(bucketed, VECTOR).with_options(check_numerics=True)
    np.testing.assert_allclose(program(GOOD)["output_0"], GOOD * np.log([1, 1, 2]))
    assert failure(program, np.float32([np.inf, 1])).kernel == "np.multiply"


@pytest.mark.parametrize("size", [3, 400], ids=["rejoined", "in streams"])
def test_a_function_with_streams_is_checked_but_for_what_follows_from_shapes(size):
    def program(positions_of):
        def branches(x):
            positions = positions_of(x)
            d, y = np.abs(positions[:, None] - positions) / 1e3, x[:, None] * x
            return np.exp(d) @ d @ d @ d @ y, np.where(d == 0, 0, np.log(d)) @ d @ d @ y

        traced = mlrt.trace(branches, VECTOR)
        assert "mlrt.async" in traced.text()
        return traced.with_options(check_numerics=True)

    x = np.ones(size, np.float32)
    from_shapes = program(lambda x: np.arange(x.shape[0], like=x).astype(np.float32))
    assert np.isfinite(from_shapes(x)["output_1"]).all()
    assert failure(program(lambda x: x), x).kernel == "np.log"
