"""Sizes that only a run can tell: how a user gives them, and how guesses are reported."""

import numpy as np
import pytest

import mlrt
from mlrt import TensorSpec
from mlrt.api.program import first_entry
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Predictor
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt_ops.core.types import TensorType
from tests.helpers import floats

pytestmark = pytest.mark.usefixtures("ideal")
TABLE, WEIGHTS = floats(50, 64), floats(64, 96, seed=1)
FLOPS_PER_TOKEN = 2 * 64 * 96


def pipeline(rows="rows", tokens="tokens"):
    specs = [TensorSpec((rows, tokens), "int64"), TensorSpec((rows,), "float32")]

    @mlrt.kernel("app.tokenize", results=specs)
    def tokenize(text):
        words = len(text.item().split())
        return np.ones((3, words), np.int64), np.ones(3, np.float32)

    def score(text):
        ids, weight = tokenize(text)
        return np.tanh(np.asarray(TABLE, like=ids)[ids] @ WEIGHTS).sum((1, 2)) * weight

    return score


def tokens_priced(program, **options):
    kernels = mlrt.cost(program, **options).to_dict()["kernels"]
    return sum(k["flops"] for k in kernels if k["name"] == "np.matmul") / FLOPS_PER_TOKEN


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"rows": 8, "tokens": 40}},
        {"shapes": {"app.tokenize[0]": (8, 40), "app.tokenize[1]": 8}},
        {"shapes": {"rows": 8, "tokens": 7, "tokenize[0]": (8, 40)}},
        {"inputs": {"app.tokenize": (np.ones((8, 40), int), np.ones(8))}},
    ],
)
def test_a_kernels_sizes_can_be_given(options, tmp_path):
    program = mlrt.trace(pipeline(), "")
    program.save(tmp_path / "saved.mlrt")
    called = mlrt.function(pipeline())
    called("a b")
    for runnable in (program, mlrt.load(tmp_path / "saved.mlrt"), called):
        assert tokens_priced(runnable, **options) == 8 * 40
        assert mlrt.cost(runnable, **options).to_dict()["assumed_shapes"] == {}
    assert program.explain(**options).to_dict()["assumed_shapes"] == {}


@pytest.mark.parametrize(
    ("names", "guessed", "text"),
    [
        (("rows", "tokens"), {"rows": 1, "tokens": 1}, "rows=1, tokens=1"),
        ((None, None), {"app.tokenize[0]": [1, 1], "app.tokenize[1]": [1]}, "app.tokenize[0]=1x1"),
    ],
)
def test_guesses_are_reported_under_keys_that_can_be_given(names, guessed, text):
    program = mlrt.trace(pipeline(*names), "")
    for report in (mlrt.cost(program), program.explain()):
        assert report.to_dict()["assumed_shapes"] == guessed
        assert f"guessed: {text}" in " ".join(str(report).split())
    assert mlrt.cost(program, shapes=guessed).to_dict()["assumed_shapes"] == {}


def test_only_the_missing_sizes_are_guessed():
    summary = mlrt.cost(mlrt.trace(pipeline(), ""), shapes={"rows": 8}).to_dict()
    assert summary["assumed_shapes"] == {"tokens": 1}


def test_a_size_that_the_data_decides_can_be_given():
    program = mlrt.trace(lambda x: np.tanh(x[x[:, 0] > 0] @ WEIGHTS), floats(500, 64))
    ((key, shape),) = mlrt.cost(program).to_dict()["assumed_shapes"].items()
    assert shape == [500, 64]
    assert tokens_priced(program, shapes={key: (30, 64)}) == 30
    assert tokens_priced(program, shapes={key: 30}) == 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"token": 3}}, "unknown input 'token'.*decide the sizes of 'rows', 'tokens'"),
        ({"shapes": {"tokens": (3, 4)}}, "takes one size"),
        ({"shapes": {"app.tokenize": (1, 2, 3)}}, r"cannot have shape \[1, 2, 3\]: it gives"),
        ({"shapes": {"app.tokenize[2]": 3}}, "unknown input"),
        ({"inputs": {"tokens": 3}}, "is a dimension"),
        ({"inputs": {"app.tokenize": 3}}, "has 2 results"),
        ({"inputs": {"app.tokenize[0]": [1]}}, "the value for"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(mlrt.InputError, match=message):
        mlrt.cost(mlrt.trace(pipeline(), ""), **options)


def test_each_run_of_an_op_takes_the_next_of_its_measured_sizes():
    spec = TensorSpec((None, 64), "float32")
    fetch = mlrt.kernel("app.fetch", results=[spec])(lambda n: floats(int(n), 64))

    def step(state):
        return state[0] + 1, state[1] + (fetch(state[0]) @ WEIGHTS).sum()

    loop = mlrt.trace(lambda x: mlrt.while_loop(lambda s: s[0] < 3, step, (0, x)), np.float32(0))
    entry = first_entry(loop)
    model = PlanModel(entry.plan, entry.name)
    (op_id,) = {x for x in model.op_ids.values() if x.name == "app.fetch"}
    runs = [[TensorType(np.dtype("f4"), (rows, 64))] for rows in (5, 70, 300)]
    predictor = Predictor(model, Machine.current(), Scenario(results={op_id: runs}), 1)
    totals = predictor.predict([AbstractValue.of(np.float32(0))]).interpreter.totals
    flops = sum(x.flops for op_id, x in totals.items() if op_id.name == "np.matmul")
    assert flops == 375 * FLOPS_PER_TOKEN


def test_warm_up_plans_for_a_kernels_sizes(monkeypatch):
    from mlrt.plan.native_region import NativeRegion

    program = mlrt.trace(pipeline(), "")
    program.warm_up(shapes={"rows": 3, "tokens": 2000})
    monkeypatch.setattr(NativeRegion, "lower", lambda *_: pytest.fail("it was planned again"))
    for words in (100, 1900):
        program.run_sync("a " * words)
