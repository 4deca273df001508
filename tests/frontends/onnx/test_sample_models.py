"""Real models against onnxruntime, after a round trip through a .mlrt file."""

import subprocess
import sys

import numpy as np
import pytest

import mlrt
from tests.frontends.onnx.builders import onnxruntime_session
from tests.helpers import floats


@pytest.fixture
def load_both(models, tmp_path):
    """A function that loads a sample model as an mlrt program and an onnxruntime session."""

    def load_both(name):
        mlrt.load(models / name).save(tmp_path / "saved.mlrt")
        return mlrt.load(tmp_path / "saved.mlrt"), onnxruntime_session(models / name)

    return load_both


def assert_close(got, want):
    for left, right in zip(got, want, strict=True):
        np.testing.assert_allclose(left, right, 0, 1e-3 * np.ptp(right), strict=True)


def voice(seconds, rate):
    """A vowel whose pitch wavers, with pauses."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * 130 * time + 6 * np.sin(2 * np.pi * 3 * time)
    sound = sum(np.sin(n * phase) / (1 + abs(n - 5)) for n in range(1, 25))
    sound *= np.maximum(np.sin(2 * np.pi * 1.5 * time), 0)
    return (0.2 * sound + 0.003 * floats(len(time))).astype("f4")


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("mnist.onnx", floats(1, 1, 28, 28)),
        ("basic_pitch.onnx", voice(4, 22050)[: 2 * 43844].reshape(2, -1, 1)),
    ],
    ids=["mnist", "basic_pitch"],
)
def test_models_of_one_input(load_both, name, x):
    program, session = load_both(name)
    assert_close(program.run_sync(x).values(), session.run(None, {session.get_inputs()[0].name: x}))


def test_silero_vad_over_a_stream(load_both):
    program, session = load_both("silero_vad.onnx")

    def listen(run, rate, step, batch):
        sound, state = voice(1.5 * batch, rate).reshape(batch, -1), np.zeros((2, batch, 128), "f4")
        probabilities, width = [], step + step // 8
        for start in range(0, sound.shape[1] - width, step):
            feed = {"input": sound[:, start : start + width], "state": state, "sr": np.array(rate)}
            probability, state = run(feed)
            probabilities.append(probability)
        return np.array(probabilities), state

    for stream in ((16000, 512, 1), (8000, 256, 1), (16000, 512, 3)):
        want = listen(lambda feed: session.run(None, feed), *stream)
        assert np.ptp(want[0]) > 0.05  # The model detects some speech.
        assert_close(listen(lambda feed: program.run_sync(feed).values(), *stream), want)


IN_A_NEW_PROCESS = """
import sys, numpy as np, mlrt
assert "onnx" not in sys.modules and "llvmlite" not in sys.modules
program = mlrt.load(sys.argv[1] + "/minilm.mlrt")
for index in range(int(sys.argv[2])):
    case = dict(np.load(f"{sys.argv[1]}/{index}.npz"))
    want = case.pop("want")
    np.testing.assert_allclose(program.run_sync(case)["last_hidden_state"], want, 0, 1e-4)
assert "onnx" not in sys.modules
"""


def test_minilm_from_saved_bytecode_in_a_new_process(minilm, tmp_path):
    loaded, session = mlrt.load(minilm), onnxruntime_session(minilm)
    loaded.save(tmp_path / "minilm.mlrt")
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 2), (1, 17), (3, 7), (5, 33), (1, 128), (16, 40), (1, 512)]
    for index, (batch, length) in enumerate(shapes):
        mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype("i8")
        mask[1:2] = 0  # A row that is all padding.
        inputs = {
            "input_ids": rng.integers(0, 30522, mask.shape) * mask,
            "attention_mask": mask,
            "token_type_ids": rng.integers(0, 2, mask.shape),
        }
        np.savez(tmp_path / f"{index}.npz", want=session.run(None, inputs)[0], **inputs)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path, str(len(shapes))], check=True)

    assert loaded.run_sync(*np.zeros((3, 0, 5), "i8"))["last_hidden_state"].shape == (0, 5, 384)
    with pytest.raises(
        mlrt.KernelError, match='word_embeddings/Gather".*index 30522 is out of bounds'
    ):
        loaded.run_sync([[30522]], [[1]], [[0]])
    with pytest.raises(mlrt.KernelError, match="embeddings/Add_1.*513"):
        loaded.run_sync(*np.zeros((3, 1, 513), "i8"))
