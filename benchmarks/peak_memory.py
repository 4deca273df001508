"""The peak resident memory of a new process that loads a model and runs it, beside onnxruntime.

It needs Linux. The decoders come from the folder that MLRT_TEST_DECODERS names, which
`export_decoders.py` fills. ResNet-50 is exported from PyTorch, and kept in MLRT_EXPORTS if that is
set. Arguments choose the rows whose names contain them.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import mlrt
from benchmarks import harness, peers
from tests.frontends.onnx import large_models

# A child runs SCRIPT with a runtime and a workload, and imports nothing that they do not need.
SCRIPT = """import json, sys, time, numpy as np
{imports}
start = time.process_time()
{load}
load_s = time.process_time() - start
rng = np.random.default_rng(0)
{work}
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print(json.dumps(dict(peak_mb=peak * 1024 / 1e6, load_s=load_s, result=result.ravel().tolist())))
"""
OURS = {"imports": "import mlrt", "load": "run = mlrt.load(sys.argv[1]).run_sync"}
THEIRS = {
    "imports": "import onnxruntime",
    "load": """options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 2, 3
session = onnxruntime.InferenceSession(sys.argv[1], options)
names = [output.name for output in session.get_outputs()]
run = lambda feed: dict(zip(names, session.run(None, feed)))""",
}

EMBED = """for batch, length in {shapes}:
    ids = rng.integers(1000, 30000, (batch, length))
    feed = dict(input_ids=ids, attention_mask=ids // ids, token_type_ids=0 * ids)
    result = run(feed)["last_hidden_state"][0, -1].copy()
"""
MANY_SHAPES = "[(16, 128), *rng.permutation(np.mgrid[1:11, 1:101].reshape(2, -1).T)[:300]]"
CLASSIFY = """for _ in range(2):
    result = run(dict(pixel_values=rng.standard_normal((1, 3, 224, 224), np.float32)))["logits"]
"""
# The tokens are given, not sampled, so that a near tie cannot send the two sides different ways.
GENERATE = """names_of = [f"{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
cache, total = [np.zeros((1, 3, 0, 64), np.float32)] * len(names_of), 0
for count in [400] + [1] * 16:
    total += count
    feed = {f"past_key_values.{name}": x for name, x in zip(names_of, cache)}
    feed["input_ids"] = rng.integers(0, 49152, (1, count))
    feed["attention_mask"] = np.ones((1, total), np.int64)
    feed["position_ids"] = np.arange(total - count, total)[None]
    outputs = run(feed)
    result = outputs.pop("logits")[0, -1].copy()
    cache = [outputs.pop(f"present.{name}") for name in names_of]
"""
# Quantized activations round differently, so this shows only that both sides ran the same model.
_MIN_CORRELATION = 0.8


def measure(side: dict[str, str], model: Path, work: str, scratch: Path) -> dict[str, Any]:
    # Both sides get compiled bytecode, as an installed package has.
    settings = {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    settings |= {"MLRT_CACHE_DIR": str(scratch / "cache"), "MLRT_WORKERS": "2"}
    command = [sys.executable, "-c", SCRIPT.format(**side, work=work), str(model)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def print_row(name: str, model: Path, work: str, scratch: Path) -> None:
    mlrt.load(model).save(saved := scratch / "saved.mlrt")
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    sides = (OURS, model), (OURS, model), (OURS, saved), (THEIRS, model)
    cold, warm, compiled, peer = runs = [measure(*side, work, scratch) for side in sides]
    for ours in (cold, warm, compiled):
        assert np.corrcoef(ours["result"], peer["result"])[0, 1] > _MIN_CORRELATION, name
    cells = [f"{run['peak_mb']:.0f}" for run in runs]
    cells.append(", ".join(f"{run['peak_mb'] / peer['peak_mb']:.2f}" for run in (cold, warm)))
    cells.append(", ".join(f"{run['load_s']:.2f}" for run in (warm, compiled, peer)))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def resnet(scratch: Path) -> Path:
    return large_models.exported("resnet", True, Path(os.environ.get("MLRT_EXPORTS", scratch)))[0]


def resnet_qdq(scratch: Path) -> Path:
    feed = {"pixel_values": large_models.noise(1, 3, 224, 224)}
    return peers.in_qdq_form(resnet(scratch), feed, scratch)


def rows() -> Iterator[tuple[str, Callable[[Path], Path], str]]:
    """Yield each row's name, a function that gets its model given a folder, and its workload."""

    def minilm(variant: str = "model") -> Callable[[Path], Path]:
        return lambda _: Path(harness.minilm_path(variant))

    for shape in ((1, 128), (16, 128)):
        yield "MiniLM {}x{}".format(*shape), minilm(), EMBED.format(shapes=[shape] * 2)
    yield "MiniLM, 300 shapes", minilm(), EMBED.format(shapes=MANY_SHAPES)
    yield "MiniLM int8 1x128", minilm("model_quantized"), EMBED.format(shapes=[(1, 128)] * 2)
    yield "ResNet-50", resnet, CLASSIFY
    yield "ResNet-50 QDQ", resnet_qdq, CLASSIFY
    if not (decoders := os.environ.get("MLRT_TEST_DECODERS")):
        print("SmolLM2 is left out: MLRT_TEST_DECODERS is not set")
        return
    for name, suffix in {"float32": "", "float16": "_f16", "int8": "_int8", "4-bit": "_q4"}.items():
        path = Path(decoders, f"smol{suffix}.onnx")
        yield f"SmolLM2 {name}", lambda _, path=path: path, GENERATE


def main(scratch: Path) -> None:
    print("Peaks are in MB. Load times are seconds of CPU: .onnx, .mlrt and onnxruntime.")
    print(
        "| work | `.onnx`, cold | `.onnx` | `.mlrt` | onnxruntime | ratio, cold and warm "
        "| load times |"
    )
    print("|---" * 7 + "|")
    for name, model, work in rows():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            try:
                print_row(name, model(scratch), work, scratch)
            except ImportError as error:
                print(f"{name} is left out: {error}")


if __name__ == "__main__":
    if sys.platform != "linux":
        print("peak_memory is left out: it needs Linux")
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
