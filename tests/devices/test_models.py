"""Real models and ONNX's node cases on a device.

The long form runs every node case and sample model, and ResNet-50 if MLRT_EXPORTS has it:

    MLRT_TEST_LONG=1 pytest -s tests/devices/test_models.py
"""

import os
import re
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import mlrt
from benchmarks import harness, real_models
from mlrt import passes
from mlrt.frontends.onnx import convert
from tests import decoders
from tests.devices.common import DEVICE, host_kernels
from tests.devices.test_kernels import IS_LONG
from tests.frontends.onnx import test_conformance as conformance
from tests.helpers import floats

long_form = pytest.mark.skipif(not IS_LONG, reason="part of the long form")


def assert_match(got, want):
    assert list(got) == list(want)
    for name, wanted in want.items():
        limit = 1e-3 * np.abs(wanted.astype(float)).max(initial=0) + 1e-6
        np.testing.assert_allclose(got[name], wanted, 0, limit, strict=True, err_msg=name)


def assert_one_launch(program, feed, traffic):
    placed = program.with_options(device=DEVICE)
    placed(feed)
    traffic.clear()
    assert_match(placed(feed), program(feed))
    assert len(traffic.launches) == 1 and len(traffic.uploads) == len(feed)


def test_minilm_is_one_launch(minilm, traffic):
    feed = harness.minilm_inputs(2, 12)
    feed["attention_mask"][1, 7:] = 0
    assert_one_launch(mlrt.load(minilm), feed, traffic)


@long_form
def test_resnet_is_one_launch(traffic):
    if not (path := Path(os.environ.get("MLRT_EXPORTS", ""), "resnet.onnx")).exists():
        pytest.skip("MLRT_EXPORTS does not name a folder with resnet.onnx")
    assert_one_launch(mlrt.load(path), {"pixel_values": floats(2, 3, 224, 224)}, traffic)


@long_form
def test_a_second_process_compiles_nothing(minilm, tmp_path):
    script = """if True:
        import sys, jax, mlrt
        events = []
        jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
        placed = mlrt.load(sys.argv[1]).with_options(device="xla-cpu:0")
        placed(**{name: [[1, 1]] for name in placed.inputs})
        print(sum("backend_compile" in event for event in events))
    """
    for seed, compilations in enumerate([1, 0]):
        env = os.environ | {"MLRT_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        printed = subprocess.check_output([sys.executable, "-c", script, minilm], env=env)
        assert int(printed) == compilations


def test_a_decoder_keeps_its_cache_on_the_device(tmp_path, traffic):
    onnx.save(decoders.decoder(layers=1), path := tmp_path / "decoder.onnx")
    step = mlrt.load(path).with_options(device=DEVICE, keep_on_device=True)
    names = [name for name in step.inputs if name.startswith("past_key_values.")]
    cache = {name: np.zeros((1, 2, 0, 8), "f4") for name in names}
    text, new = [], [3, 1, 4]
    for _ in range(3):
        positions = np.arange(len(text), len(text := text + new))[None]
        traffic.clear()
        logits, *present = step(
            input_ids=[new], attention_mask=[[1] * len(text)], position_ids=positions, **cache
        ).values()
        cache, new = dict(zip(names, present, strict=True)), [np.asarray(logits)[0, -1].argmax()]
    assert [*text[3:], *new] == decoders.greedy_tokens(path, [3, 1, 4], 3)
    assert len(traffic.launches) == 1 and len(traffic.uploads) == 3


def test_sample_models(models):
    paths = sorted([*models.glob("*.onnx"), *models.glob("*.tflite")])
    for path in paths if IS_LONG else [models / "mnist.onnx", models / "silero_vad.onnx"]:
        if not path.stem.startswith("multi_signature"):
            feed = real_models.feed_for(path, mlrt.load(path))
            assert_match(mlrt.load(path).with_options(device=DEVICE)(feed), mlrt.load(path)(feed))


@long_form
def test_onnx_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Many overflow or divide by zero on purpose.
        cases = load_model_tests(kind="node")
    failures, on_host, count = {}, Counter(), 0
    for case in cases:
        if any(re.search(pattern, case.name) for pattern in conformance.DIFFERENT):
            continue
        try:
            program = mlrt.Program(passes.optimize(convert(case.model, case.name)))
        except mlrt.ProgramError:
            continue  # `test_conformance` says which may be refused.
        placed, count = program.with_options(device=DEVICE), count + 1
        on_host.update(host_kernels(placed)[:1])
        # These expect small results to within 1e-7, beside large ones.
        if case.name.startswith(("test_dft", "test_geglu_tanh")):
            case.atol = 1e-4
        try:
            for inputs, wanted in case.data_sets:
                outputs = list(placed(*conformance.arrays(inputs)).values())
                conformance.compare(outputs, conformance.arrays(wanted), case)
        except (AssertionError, mlrt.Error) as error:
            failures[case.name] = str(error)
    print(f"{count - on_host.total()} of {count} run wholly on the device. The rest: {on_host}")
    assert failures == {}
    assert on_host.total() < count / 4
