"""Runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

ALL = [
    "models",
    "real_models",
    "saved_models",
    "new_shapes",
    "masks",
    "decoders",
    "fused_operators",
    "needed_rows",
    "processes",
    "peak_memory",
    "batching",
    "serving",
    "scaling",
    "overhead",
    "concurrency",
    "urgency",
    "tracing",
    "numpy_functions",
    "onnx_layers",
    "onnx_operators",
    "quantized",
    "detection",
    "trees",
    "pipelines",
    "rematerialisation",
    "training",
    "prediction",
    "load_prediction",
    "profiling",
    "devices",
]

for name in sys.argv[1:] or ALL:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
