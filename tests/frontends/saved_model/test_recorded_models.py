"""Every model that `oracle` makes gives TensorFlow's results, also after it has been saved."""

import os
from pathlib import Path

import numpy as np
import pytest

import mlrt
from mlrt.frontends.saved_model.folder import ModelFolder
from mlrt.frontends.saved_model.registry import OPERATORS
from tests.frontends.saved_model.builders import model_names
from tests.frontends.saved_model.recorded_calls import assert_matches, read_calls, replay

MORE = os.environ.get("MLRT_TEST_SAVED_MODELS")
MORE_FOLDERS = sorted(x.parent for x in Path(MORE).glob("*/calls.npz")) if MORE else []
RANDOM = {"Multinomial", "RandomStandardNormal", "RandomUniformInt"}  # These cannot be recorded.


def replay_all(program, folder):
    for call in read_calls(folder):
        replay(program, call)


@pytest.mark.parametrize("name", model_names())
def test_a_committed_model_matches_once_saved(name, saved_models, tmp_path, monkeypatch):
    if name.startswith("operators"):  # Compiling for each tiny case would take most of the time.
        monkeypatch.setenv("MLRT_NATIVE", "0")
    mlrt.load(saved_models / name).save(tmp_path / "model.mlrt")
    replay_all(mlrt.load(tmp_path / "model.mlrt"), saved_models / name)


@pytest.mark.parametrize("folder", MORE_FOLDERS, ids=lambda folder: folder.name)
def test_a_fresh_export_matches(folder, tmp_path):
    program = mlrt.load(folder)
    program.save(tmp_path / "model.mlrt")
    replay_all(program, folder)
    replay_all(mlrt.load(tmp_path / "model.mlrt"), folder)


def test_the_models_have_every_translator(saved_models):
    used = set()
    for path in saved_models.glob("*/saved_model.pb*"):
        graph = ModelFolder(path).read_meta_graph().graph_def
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        used.update(node.op for nodes in bodies for node in nodes)
    covered = {OPERATORS[name].translate for name in used & OPERATORS.keys()}
    assert {name for name, x in OPERATORS.items() if x.translate not in covered} == RANDOM


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("convnet_keras3", (64, 20, 20, 3)),
        ("masked_recurrent_keras3", (64, 30)),
        ("tiny_transformer_keras3", (64, 30)),
    ],
)
def test_a_keras_model_is_native(name, shape, saved_models):
    program = mlrt.load(saved_models / name)
    plan = program.explain(shapes={program.input_names[0]: shape})
    assert plan.native_share > 0.8, str(plan)


@pytest.mark.parametrize("name", ["convnet_keras3", "ranking_keras3", "masked_recurrent_keras3"])
def test_rows_are_proved_independent(name, saved_models):
    call = read_calls(saved_models / name)[-1]
    results = mlrt.load(saved_models / name).batched()(**call.inputs)
    assert_matches(results["output_0"], call.outputs["output_0"])


@pytest.mark.parametrize("name", ["v1_feature_columns", "v1_dynamic_rnn"])
def test_explain_needs_no_inputs(name, saved_models):
    assert mlrt.load(saved_models / name).explain().regions


@pytest.fixture
def zoo():
    folder = Path(os.environ.get("MLRT_TEST_ZOO", "")) / "saved_models"
    if not folder.is_dir():
        pytest.skip("MLRT_TEST_ZOO does not name a folder of real models")
    return folder


def test_tensorflow_servings_counter(zoo):
    program = mlrt.load(zoo / "counter")
    counts = [program["incr_counter"]()["output"], program["incr_counter_by"](3)["output"]]
    counts += [program[name]()["output"] for name in ("get_counter", "reset_counter")]
    assert counts == [1, 4, 4, 0]


def test_tensorflow_servings_half_plus_two(zoo):
    program = mlrt.load(zoo / "half_plus_two_tf2")
    assert program(np.float32([3]))["y"].tolist() == [3.5]
    record = b"\n\x0f\n\r\n\x01x\x12\x08\x12\x06\n\x04" + np.float32(5).tobytes()
    assert program["regress_x_to_y"]([record])["outputs"].tolist() == [[4.5]]
