"""Loading whole files: the sample models, and damaged, unsupported or oversized ones."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.cases import random_floats, random_ints
from tests.frontends.tflite.model_builder import Model, assert_close, interpreter, invoke, load

F32 = np.float32
SAMPLES = """cifar_resnet_int8 conformer_f32 face_detect_f16 hello_world_f32 kws_int8
    mnist_lstm_f32 mobilenet_v1_uint8 multi_signature while_loop""".split()  # noqa: SIM905


def random_input(shape, dtype):
    if np.dtype(dtype).kind in "iu":
        return random_ints(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)
    return np.asarray(random_floats(*shape) > 0 if dtype == np.bool_ else random_floats(*shape))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_matches_before_and_after_it_is_saved(name, models, tmp_path):
    path = models / f"{name}.tflite"
    program = mlrt.load(path)
    program.save(tmp_path / "saved.mlrt")
    for loaded, batch in ((program, 1), (mlrt.load(tmp_path / "saved.mlrt"), 3)):
        reference = interpreter(path.read_bytes())
        inputs = [
            random_input(np.where(d["shape_signature"] < 0, batch, d["shape"]), d["dtype"])
            for d in reference.get_input_details()
        ]
        assert_close(loaded.run_sync(*inputs), invoke(reference, inputs))


def small_model():
    graph = Model().graph()
    x, w = graph.input(F32, [-1, 4, 4, 2]), graph.constant(random_floats(3, 2, 2, 2))
    y = graph.op("CONV_2D", x, w, graph.constant(random_floats(3)), stride_h=1, stride_w=1)
    y = graph.op("QUANTIZE", y, dtype=np.int8, scheme=(0.1, 2))
    y = graph.op("RESHAPE", y, graph.constant([-1, 48]), dtype=np.int8, scheme=(0.1, 2))
    graph.model.add_signature("serve", graph, {"x": x}, {"y": y})
    return graph.returns(y)


def assert_rejected(model, folder, message):
    with pytest.raises(mlrt.ProgramError, match=f"model.tflite.*{message}"):
        load(model, folder)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\x08\x07\x12\x07pytorch" + bytes(99), "not a TFLite model"),
        (b"<!DOCTYPE html><html></html>", "not a TFLite model"),
        (b"PK\3\4" + bytes(99), "zip archive"),
    ],
)
def test_another_format(data, message, tmp_path):
    assert_rejected(data, tmp_path, message)


def test_every_truncation_is_refused(tmp_path):
    data = small_model().bytes()
    for size in range(1, len(data.rstrip(b"\0"))):
        assert_rejected(data[:size], tmp_path, "truncated")


def test_damage_gives_an_mlrt_error_or_a_working_program(tmp_path):
    data, rng, successes = small_model().bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(8, len(data), 2)] = rng.choice([0, 1, 3, 127, 255], 2)
        with contextlib.suppress(mlrt.Error):
            load(damaged.tobytes(), tmp_path).run_sync(random_floats(1, 4, 4, 2))
            successes += 1
    assert 0 < successes < 300


def test_an_upper_case_suffix_and_appended_metadata(tmp_path):
    (path := tmp_path / "MODEL.TFLITE").write_bytes(small_model().bytes() + b"PK\3\4labels.txt")
    assert mlrt.load(path)["serve"].run_sync(x=random_floats(2, 4, 4, 2))["y"].shape == (2, 48)


def test_all_unsupported_operators_are_listed(tmp_path):
    graph = Model().graph()
    x = graph.op("SKIP_GRAM", graph.input())
    for custom in ("Mine", "FlexErf", "Mine"):
        x = graph.op("CUSTOM", x, custom=custom)
    listed = r"SKIP_GRAM \(1 node\), custom FlexErf \(1 node\), custom Mine \(2 nodes\); Flex"
    assert_rejected(graph.returns(x), tmp_path, listed)


def test_a_cycle_of_operators(tmp_path):
    graph = Model().graph()
    x, a, b = graph.input(), graph.tensor(), graph.tensor()
    graph.add("ADD", [x, b], [a])
    graph.add("NEG", [a], [b])
    assert_rejected(graph.returns(b), tmp_path, "cycle")


def nested_branches(depth, last):
    model = Model()
    for index in range(depth):
        graph = model.graph()
        flag, callee = graph.input(bool), index + 1 if index + 1 < depth else last
        branches = {"then_subgraph_index": callee, "else_subgraph_index": callee}
        graph.returns(
            flag if callee is None else graph.op("IF", flag, flag, dtype=bool, **branches)
        )
    return model


@pytest.mark.parametrize(
    ("depth", "last", "message"),
    [(3, 1, "cycle"), (2, 9, "subgraph 9 of 2"), (99, None, "nested"), (30, None, "nesting")],
)
def test_cyclic_or_excessive_subgraph_nesting(depth, last, message, tmp_path):
    assert_rejected(nested_branches(depth, last), tmp_path, message)


HUGE = [2**20, 2**20]


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g.constant(F32([1]), shape=HUGE),
        lambda g: g.tensor(shape=HUGE, is_variable=True),
        lambda g: g.input(F32, HUGE),
        lambda g: g.input(F32, [2**31 - 1] * 4),
        lambda g: g.op("FILL", g.constant(HUGE), g.constant(1.0)),
        lambda g: g.op("TILE", g.input(F32, [1, 1]), g.constant(HUGE)),
    ],
)
def test_a_tiny_file_with_an_enormous_tensor(make, tmp_path):
    graph = Model().graph()
    assert_rejected(
        graph.returns(graph.op("NEG", make(graph))),
        tmp_path,
        "(enormous|holds only|too large|more than|elements)",
    )


def test_an_error_names_the_operator_and_the_shapes(tmp_path):
    graph = Model().graph()
    y = graph.op("ADD", graph.input(F32, [3]), graph.input(F32, [4]))
    assert_rejected(graph.returns(y), tmp_path, r"ADD -> t2.*\[3\] with \[4\]")


def test_only_reading_tflite_needs_the_extra(tmp_path):
    load(small_model(), tmp_path).save(tmp_path / "model.mlrt")
    script = (
        "import sys; sys.modules['tflite'] = None; import mlrt;"
        "mlrt.load('model.mlrt'); mlrt.load('model.tflite')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "ProgramError: model.tflite: reading TFLite needs an extra" in done.stderr
