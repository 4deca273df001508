"""`mlrt.load(outputs=...)` for ONNX models, and the option's errors."""

import json
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlrt
from mlrt.cli import main
from tests.frontends.onnx.builders import model_of, node

X = np.float32([-1, 2])


@pytest.fixture
def path(tmp_path):
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    branch = helper.make_graph([node("Neg", "block/relu", "inner")], "branch", [], [result])
    nodes = [
        helper.make_node("Mystery", ["chosen", "late_weight"], ["y"], domain="custom"),
        helper.make_node("Mul", ["x", "weight"], ["block/scaled"], name="scale"),
        node("Relu", "block/scaled", "block/relu"),
        node("If", "flag", "chosen", then_branch=branch, else_branch=branch),
    ]
    model = model_of(nodes, {"x": X, "flag": np.array(True)})
    model.graph.initializer.append(numpy_helper.from_array(np.float32([3, 4]), "weight"))
    # Its data is in a file that is missing, so that reading it would fail.
    late = model.graph.initializer.add(name="late_weight", data_type=TensorProto.FLOAT, dims=[2])
    late.data_location = TensorProto.EXTERNAL
    late.external_data.add(key="location", value="missing.bin")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    return path


def test_any_tensors_become_the_outputs_and_the_rest_is_left_out(path, tmp_path):
    with pytest.raises(mlrt.ProgramError, match="Mystery"):
        mlrt.load(path)
    program = mlrt.load(path, outputs=["chosen", "block/scaled", "weight", "x", "chosen"])
    program.save(saved := tmp_path / "cut.mlrt")
    for loaded in (program, mlrt.load(saved)):
        outputs = [(name, x.tolist()) for name, x in loaded(X, True).items()]
        assert outputs == [
            ("chosen", [0, -8]),
            ("block/scaled", [-3, 8]),
            ("weight", [3, 4]),
            ("x", [-1, 2]),
        ]


def test_the_inputs_stay_and_the_other_options_apply(path):
    program = mlrt.load(path, outputs="block/relu", shapes={"x": (None, 2)}, trainable=True)
    assert program.input_names == ("x", "flag") and list(program.variables) == ["weight"]
    assert program(X[None], True)["block/relu"].tolist() == [[0, 8]]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("RELU", "unknown tensor 'RELU': did you mean 'block/relu'"),
        (["x", "block/scald"], "did you mean 'block/scaled'"),
        ("\x1b" * 9999, r"the model has .*'chosen'"),
        ("scale", "that is a node, which computes 'block/scaled'"),
        ("inner", "inside the If node"),
        ([], "one or more names"),
        ([0], "one or more names"),
        (b"x", "one or more names"),
    ],
    ids=range(8),
)
def test_a_bad_name_is_explained(path, outputs, message):
    with pytest.raises(mlrt.InputError, match=message) as caught:
        mlrt.load(path, outputs=outputs)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 1000


@pytest.mark.parametrize("suffix", ["mlrt", "mlir"])
def test_a_compiled_file_is_refused(path, suffix):
    mlrt.load(path, outputs="chosen").save(saved := path.with_suffix(f".{suffix}"))
    with pytest.raises(mlrt.ProgramError, match="load the original model with `outputs`"):
        mlrt.load(saved, outputs="chosen")


def test_the_commands_take_tensors_and_check_numerics(path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code

    run = ["run", path, "--tensor", "block/relu", "--tensor", "x", "-i", "flag=true", "--json"]
    assert command(*run, "-i", "x=[1,-1]") == 0
    assert json.loads(capsys.readouterr().out) == {"block/relu": [3, 0], "x": [1, -1]}
    assert command(*run, "-i", "x=[1,-3e38]", "--check-numerics") == 1
    assert 'node "scale": np.multiply failed' in capsys.readouterr().err
    assert command("compile", path, "--tensor", "chosen", "-o", path.with_suffix(".mlrt")) == 0
    assert mlrt.load(path.with_suffix(".mlrt")).output_names == ("chosen",)
