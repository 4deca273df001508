import warnings
from unittest import mock

import numpy as np
import pytest

import mlrt
from mlrt.batching import padding
from mlrt.batching.join_split import Request
from tests import helpers
from tests.helpers import floats, gather

SEQUENCE = mlrt.TensorSpec(("batch", "n"), "float32")


def masked_mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1), np.pad(x * mask, ((0, 0), (1, 0)))


def requests(*lengths):
    return [(floats(1, n, seed=n), np.ones((1, n), "f4")) for n in lengths]


async def check(program, batched, calls):
    for got, inputs in zip(await gather(batched, calls), calls, strict=True):
        helpers.assert_same(got.values(), program.run_sync(*inputs).values(), 1e-5)


@pytest.mark.parametrize("fill", [0, {"x": 7, "mask": 0}])
async def test_lengths_merge_and_are_trimmed(fill):
    program = mlrt.trace(masked_mean, SEQUENCE, SEQUENCE)
    batched = program.batched(pad={"n": fill})
    await check(program, batched, requests(5, 7, 6, 7))
    assert batched.batch_statistics().batches == 1


async def test_without_pad_only_equal_lengths_merge():
    program = mlrt.trace(masked_mean, SEQUENCE, SEQUENCE)
    batched = program.batched()
    await check(program, batched, requests(5, 7, 5, 7))
    assert batched.batch_statistics().batches == 2


@pytest.mark.parametrize(
    ("function", "fill"),
    [
        (masked_mean, 1),
        (lambda x, mask: x.mean(1), 0),
        (lambda x, mask: x[:, ::-1], 0),
        (lambda x, mask: (mask >= 0).sum(1), 0),
        (lambda x, mask: np.where(x > 0, x.mean(1, keepdims=True), -1e30), 0),
    ],
    ids=["wrong fill", "unmasked mean", "reversed", "integers", "beside a huge number"],
)
async def test_padding_that_changes_an_answer_is_reported_and_never_used(
    function, fill, monkeypatch
):
    # Not `pytest.warns`, which on free-threaded Python misses the warnings of other threads.
    monkeypatch.setattr(warnings, "warn", warn := mock.Mock())
    program = mlrt.trace(function, SEQUENCE, SEQUENCE)
    batched = program.batched(pad={"n": fill})
    await check(program, batched, requests(5, 6, 6))
    await check(program, batched, requests(5, 6, 5, 6))
    warn.assert_called_once_with(mock.ANY, RuntimeWarning, stacklevel=1)
    assert "padding changes the answer: for n = " in warn.call_args.args[0]
    counts = batched.batch_statistics()
    assert counts.padding_differs and counts.batches == 3


async def test_a_warning_that_is_an_error_is_logged_and_harms_no_request(caplog, monkeypatch):
    monkeypatch.setattr(warnings, "warn", mock.Mock(side_effect=RuntimeWarning))
    program = mlrt.trace(lambda x, mask: x.mean(1), SEQUENCE, SEQUENCE)
    await check(program, program.batched(pad={"n": 0}), requests(5, 6))
    assert "padding changes the answer" in caplog.text


def test_comparing_goes_on_after_the_initial_checks():
    def batch(*lengths):
        return [Request([], 1, (n,), {}, None) for n in lengths]

    checker, usual, checks = padding.PaddingChecker(), batch(9, 10), []
    for _ in range(600):
        checks.append(checker.to_check(usual))
        for index in checks[-1]:
            checker.record_pass(usual[index], usual)
    assert [number for number, check in enumerate(checks) if check] == [*range(16), 271, 527]
    assert checker.to_check(batch(10, 8, 9)) == [1]  # More padding than was ever compared.


def test_far_lengths_are_not_padded_to_one_another():
    waiting = [Request([], 1, (n,), {}, None) for n in (10, 200, 11, 10, 190, 10)]
    assert [request.area for request in padding.choose_batch(waiting, 32)] == [10, 10, 10, 11]
    assert [request.area for request in padding.choose_batch(waiting[1:], 32)] == [200, 190]


def test_under_a_backlog_the_older_half_goes_first():
    waiting = [Request([], 1, (10 if index % 2 else 100,), {}, None) for index in range(1, 45)]
    assert padding.choose_batch(waiting, 32) == waiting[:22:2]
    assert padding.choose_batch(waiting[::2], 32) == waiting[::2]


async def test_two_dimensions():
    image = mlrt.TensorSpec(("batch", "height", "width"), "float32")
    program = mlrt.trace(lambda x: x.mT * 2, image)
    batched = program.batched(pad={"height": 0, "width": 0})
    await check(program, batched, [(floats(1, 8, 9),), (floats(2, 9, 8),)])
    assert batched.batch_statistics().batches == 1


@pytest.mark.parametrize(
    ("function", "pad", "message"),
    [
        (masked_mean, {"n": {"x": 0}}, r"a fill for each of \['mask', 'x'\]"),
        (masked_mean, {"n": "zero"}, "the fill for 'x'"),
        (masked_mean, {"length": 0}, r"there are \['batch', 'n'\]"),
        (lambda x, mask: x[:, ::2], {"n": 0}, "cannot be trimmed"),
    ],
)
def test_wrong_padding_is_refused(function, pad, message):
    with pytest.raises(mlrt.Error, match=message):
        mlrt.trace(function, SEQUENCE, SEQUENCE).batched(pad=pad)


async def test_a_traced_step_pads_a_program_by_its_inputs_names():
    inner = mlrt.trace(masked_mean, SEQUENCE, SEQUENCE)

    def outer(a, b):
        return mlrt.batch_function(inner, a + 1, b, pad={"n": {"x": 3, "mask": 0}})

    batched, calls = mlrt.trace(outer, SEQUENCE, SEQUENCE), requests(5, 6)
    for got, inputs in zip(await gather(batched, calls), calls, strict=True):
        helpers.assert_same(got.values(), outer(*inputs).values(), 1e-6)
    assert batched.batch_statistics().batches == 1
