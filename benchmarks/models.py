"""Large models and made-up ones, each from saved bytecode, beside the fastest peer.

`real_models` has the smaller real ones. ResNet-50 and ViT are exported from
PyTorch (`pip install torch transformers onnxscript`), and kept in MLRT_EXPORTS if that is set.
Arguments choose the rows whose names contain them.
"""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from llvmlite import ir

import mlrt
from benchmarks import harness, peers
from mlrt_ops.cpu.llvm import jit
from mlrt_ops.cpu.llvm.builder import FunctionBuilder, Variable
from mlrt_ops.cpu.microkernels import vector_unit
from tests.frontends.onnx import large_models

_TURN_S = 0.05
Feed = dict[str, np.ndarray]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def peak_flops() -> float:
    """Measure one core's peak flops a second, with independent float32 FMAs on registers."""
    lanes, chains, trips = vector_unit().lanes, 12, 5_000_000
    module, vector = ir.Module(), ir.VectorType(ir.FloatType(), lanes)
    code = FunctionBuilder(module, "spin", 1)
    (memory,) = code.parameters
    x, *starts = (code.load(memory + 64 * index, vector) for index in range(chains + 1))
    sums = [Variable(code, start) for start in starts]
    with code.range(0, trips):
        for total in sums:
            total.set(code.intrinsic("fmuladd", x, x, total.get()))
    for index, total in enumerate(sums):
        code.store(memory + 64 * index, total.get())
    code.ir.ret_void()
    library, zeros = jit.Library(jit.compile(module), "spin"), np.zeros(256, np.float32)
    spin = partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.entry), zeros.ctypes.data)
    return 2 * lanes * chains * trips / min(timeit.repeat(spin, number=1, repeat=100))


def save_and_reload(path: Path) -> mlrt.Program:
    with tempfile.TemporaryDirectory() as folder:
        mlrt.load(path).save(saved := Path(folder, "saved.mlrt"))
        return mlrt.load(saved)


def compare_with_peers(
    name: str, program: mlrt.Program, feed: Feed, threads: int, *others: Any
) -> float:
    """Print a row that compares `program` with the quickest of `others`, and return the ratio."""
    start = time.perf_counter()
    others[0]()
    once = time.perf_counter() - start
    ours, *theirs = harness.compare(
        partial(program.run_sync, feed),
        *others,
        repeat=max(1, round(_TURN_S / once)),
        rounds=15 if once > 0.2 else 21,
        settle_s=harness.SETTLE_S * (threads > 1),
    )
    kernels = mlrt.cost(program, inputs=feed).to_dict()["kernels"]
    flops = sum(k["flops"] for k in kernels if k["name"] in ("np.matmul", "nn.conv"))
    is_quantized = any(k["name"].endswith("_integer") for k in kernels)
    share = f"{flops / ours / threads / PEAK:.0%}" if flops > 1e5 and not is_quantized else ""
    times = " | ".join(map(harness.seconds, (ours, min(theirs))))
    print(f"| {name} | {threads} | {times} | {ours / min(theirs):.2f} | {share} |", flush=True)
    return ours / min(theirs)


def _is_close(got: np.ndarray, want: np.ndarray) -> bool:
    return bool(np.abs(got - want).max() <= 1e-4 * max(1, np.abs(want).max() / 10))


def _is_correlated(got: np.ndarray, want: np.ndarray) -> bool:
    """A loose check for quantized models, in which one different rounding grows with each layer."""
    return bool(np.corrcoef(got.ravel(), want.ravel())[0, 1] > 0.99)


def onnx_model(
    name: str,
    path: Path,
    feed: Feed,
    thread_counts: tuple[int, ...] = (1, 2),
    agrees: Callable[..., bool] = _is_close,
) -> float:
    """Compare with the peers at each number of threads, and return the last ratio."""
    loaded, ratio = save_and_reload(path), 0.0
    for threads in thread_counts:
        others = list(peers.all_for(path, feed, threads).values())
        if "towers" in name:
            others.append(
                partial(harness.session(str(path), threads, parallel=True).run, None, feed)
            )
        with harness.on_workers(loaded, threads) as program:
            for got, want in zip(program.run_sync(feed).values(), others[0](), strict=True):
                assert got.shape == want.shape and agrees(got, want), name
            ratio = compare_with_peers(name, program, feed, threads, *others)
    return ratio


def _save_onnx(folder: Path, nodes: list[Any], feed: Feed, weights: Feed) -> Path:
    helper = onnx.helper
    inputs = [helper.make_tensor_value_info(name, 1, x.shape) for name, x in feed.items()]
    outputs = [helper.make_tensor_value_info(nodes[-1].output[0], 1, None)]
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "made", inputs, outputs, constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path := folder / "made.onnx")
    return path


def chain(folder: Path) -> None:
    node, (_, names) = onnx.helper.make_node, harness.chain(1000, 64)
    nodes = [node(name[:3].title(), [f"v{i}", "y"], [f"v{i + 1}"]) for i, name in enumerate(names)]
    feed = dict(zip(("v0", "y"), np.random.default_rng(0).random((2, 64), "f4"), strict=True))
    onnx_model("a chain of 1,000 ops on 64 floats", _save_onnx(folder, nodes, feed, {}), feed, (1,))


def towers(folder: Path, rows: int, width: int) -> None:
    """Four perceptrons of six layers, whose results are added."""
    node, nodes, weights = onnx.helper.make_node, [], {}
    rng = np.random.default_rng(0)
    for tower in "abcd":
        for layer in range(6):
            x, y = f"{tower}{layer}" if layer else "x", f"{tower}{layer + 1}"
            weights[f"w{y}"] = rng.standard_normal((width, width), "f4") * width**-0.5
            weights[f"b{y}"] = rng.standard_normal(width, "f4")
            nodes.append(node("MatMul", [x, f"w{y}"], [f"m{y}"]))
            nodes += [node("Add", [f"m{y}", f"b{y}"], [f"s{y}"]), node("Relu", [f"s{y}"], [y])]
    nodes.append(node("Sum", [f"{tower}6" for tower in "abcd"], ["y"]))
    feed = {"x": noise(rows, width)}
    onnx_model(f"four towers, {rows}x{width}", _save_onnx(folder, nodes, feed, weights), feed, (2,))


def _exported_model(name: str, folder: Path) -> None:
    try:
        path, *_ = large_models.exported(name, True, Path(os.environ.get("MLRT_EXPORTS", folder)))
    except ImportError as error:
        print(f"{name} is left out: {error}")
        return
    onnx_model(name, path, {"pixel_values": noise(1, 3, 224, 224)})


def rows(folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield each label that an argument may select, with the function that prints its rows."""
    for shape in ((1, 16), (1, 128), (16, 128)):
        name, feed = "MiniLM {}x{}".format(*shape), harness.minilm_inputs(*shape)
        yield name, partial(onnx_model, name, Path(harness.minilm_path()), feed)
    quantized, feed = Path(harness.minilm_path("model_quantized")), harness.minilm_inputs(1, 128)
    name = "MiniLM int8 1x128"
    yield name, partial(onnx_model, name, quantized, feed, agrees=_is_correlated)
    for name in ("resnet", "vit"):
        yield name, partial(_exported_model, name, folder)
    yield "chain", partial(chain, folder)
    for shape in ((1, 256), (16, 128), (64, 256)):
        yield "towers", partial(towers, folder, *shape)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    PEAK = peak_flops()
    print(f"One core's peak is {PEAK / 1e9:.0f} GFLOP/s.")
    print("| model | threads | mlrt | peer | ratio | of peak |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for label, run in rows(Path(scratch)):
            if not sys.argv[1:] or any(word in label for word in sys.argv[1:]):
                run()
