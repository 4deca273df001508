"""A calibration: what this machine was measured to do, and from that, how long a load will take.

A kernel takes a fixed time, plus its work rule's time scaled by how the nearest samples of that
kernel compared with theirs. So the model needs to know nothing of which code a kernel chooses.
"""

from __future__ import annotations

import math
import os
import platform
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from mlrt import json_files
from mlrt.costmodel.features import BROADCAST, NATIVE, TAPED, CostFeatures
from mlrt.errors import InputError
from mlrt_ops.core.work import DISPATCH_NS
from mlrt_ops.host import cache_dir

VERSION = 1
BUILT_IN = Path(__file__).with_name("reference.json")
COLD_BYTES = 1 << 22  # After this much other traffic, a kernel's code has left the caches.


@attrs.frozen
class Overheads:
    """Nanoseconds, but for the last."""

    direct_call: float  # A whole call that needs no scheduler,
    call: float  # and one that does.
    function: float
    stream: float  # Starting one and joining it.
    promise: float  # Setting one and awaiting it.
    lap: float  # One trip round a loop.
    wake: float  # A sleeping thread.
    plain_kernel: float  # Round a user's own.
    async_kernel: float
    logging: float  # One event of a profile.
    crowding: float  # How many times longer a kernel takes while another worker is busy too.


@attrs.frozen
class Sample:
    load: CostFeatures
    ns: float
    serial: float  # The share of `ns` that more workers do not shorten.


@attrs.frozen
class Calibration:
    cpu: str
    overheads: Overheads
    # On tiny operands, run often and run rarely. A key is a kernel, perhaps with its form.
    dispatch: dict[str, tuple[float, float]]
    samples: list[Sample]

    def save(self, path: Path) -> None:
        json_files.write_text(path, json_files.encode("calibration", VERSION, self) + "\n")

    @staticmethod
    def load(path: Path) -> Calibration:
        return json_files.read(path, "calibration", VERSION, Calibration)

    def headlines(self) -> dict[str, Any]:
        def best(kernel: str, amount: Callable[[CostFeatures], int]) -> float:
            own = (s for s in self.samples if s.load.kernel == kernel)
            return max(
                (amount(s.load) / s.ns * 1e9 for s in own if s.load.dtype in ("f32", "matrix")),
                default=0,
            )

        fixed = self.overheads
        times = {
            "kernel_dispatch": self.dispatch["np.add"][0],
            "call": fixed.call,
            "stream": fixed.stream,
            "thread_hand-off": fixed.wake,
            "async_kernel": fixed.async_kernel,
        }
        loops = [s for s in self.samples if s.load.kernel == NATIVE]
        most = max((s.load.bytes for s in loops), default=0)  # Too much for the caches.
        rates = (s.load.bytes / s.ns * 1e9 for s in loops if s.load.bytes == most)
        return {
            "cpu": self.cpu,
            "kernels": sum(" " not in name for name in self.dispatch),
            "samples": len(self.samples),
            "times_s": {name: ns / 1e9 for name, ns in times.items()},
            "bytes_per_s": max(rates, default=0),
            "flops_per_s": {
                name: best(name, lambda x: x.flops) for name in ("np.matmul", "nn.conv")
            },
        }


@attrs.frozen
class Price:
    warm_ns: float  # Spent in Python, under the GIL.
    cold_ns: float
    compute_ns: float
    serial: float

    def fixed_ns(self, traffic: float) -> float:
        """`traffic` is the bytes that have moved since this kernel last ran."""
        return self.warm_ns + (self.cold_ns - self.warm_ns) * min(1, traffic / COLD_BYTES)


def cpu_name() -> str:
    try:
        with open("/proc/cpuinfo") as facts:
            return next(x for x in facts if x.startswith("model name")).partition(":")[2].strip()
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def calibration_path() -> Path:
    return cache_dir.folder() / "calibration.json"


def prepare_calibration_path() -> Path:
    path = calibration_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        advice = "set MLRT_CACHE_DIR to another folder"
        raise json_files.file_error(path, f"cannot write it: {error.strerror}; {advice}") from error
    return path


def _features(load: CostFeatures) -> list[float]:
    """Scaled so that one unit of each changes a kernel's rate about as much."""
    intensity = (load.flops + 1) / (load.bytes + 1) if load.flops else 1
    return [
        math.log2(load.reference_ns + 1000) * 0.7,
        math.log2(intensity) * 1.5,
        math.log2(min(max(load.row, 1), 1024)) * 0.6,
        math.log2(min(max(load.depth, 1), 1024)) * 0.4,
        math.log2(max(load.growth, 1e-3)) * 0.4,
        math.log2(max(load.terms, 1)) * 0.7,
        math.log2(max(load.weights, 2**18)) * 0.6,
        4 * bool(load.weights),
    ]


class Machine:
    def __init__(self, calibration: Calibration, calibrated: bool = True, note: str = "") -> None:
        self.overheads, self.calibrated, self.note = calibration.overheads, calibrated, note
        self._dispatch = calibration.dispatch
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in calibration.samples:
            self._samples[sample.load.kernel].append(sample)
        self._prices: dict[CostFeatures, Price] = {}

    @staticmethod
    def current() -> Machine:
        """This machine's calibration or else, with a note that says why, the built-in one."""
        path, reason = calibration_path(), "this machine is not calibrated"
        try:
            if os.path.exists(path):
                calibration = Calibration.load(path)
                if calibration.cpu == cpu_name():
                    return Machine(calibration, note="Costs are calibrated for this machine.")
                reason = f"the calibration is of another CPU ({calibration.cpu})"
        except InputError as error:
            reason = str(error)
        note = f"Costs are built-in ones: {reason}. Run `mlrt calibrate`."
        return Machine(Calibration.load(BUILT_IN), False, note)

    def price(self, load: CostFeatures) -> Price:
        if load not in self._prices:
            warm, cold = self._fixed(load)
            scale, serial = self._interpolate(load) if load.reference_ns else (0, 1)
            self._prices[load] = Price(warm, max(warm, cold), load.reference_ns * scale, serial)
        return self._prices[load]

    def _fixed(self, load: CostFeatures) -> tuple[float, float]:
        if load.form == TAPED:
            return 0, 0
        usual = self._dispatch.get(load.kernel, (DISPATCH_NS * 4, DISPATCH_NS * 8))
        warm, cold = self._dispatch.get(f"{load.kernel} {load.form}", usual)
        more = self._dispatch.get(BROADCAST, (0, 0)) if load.broadcasts else (0, 0)
        return warm + more[0], cold + more[1]

    def _interpolate(self, load: CostFeatures) -> tuple[float, float]:
        samples = [s for s in self._samples[load.kernel] if s.load.reference_ns]
        samples = [s for s in samples if s.load.dtype == load.dtype] or samples
        if not samples:
            return 1, 1
        offsets = np.array([_features(s.load) for s in samples]) - _features(load)
        weights = (np.square(offsets).sum(axis=1) + 0.1) ** -2.5
        rates = [
            max(s.ns - self._fixed(s.load)[0], s.ns / 20, 1) / s.load.reference_ns for s in samples
        ]
        return (
            math.exp(np.average(np.log(rates), weights=weights)),
            float(np.average([s.serial for s in samples], weights=weights)),
        )
