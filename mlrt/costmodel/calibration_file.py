"""The saved form of a calibration: what `mlrt calibrate` measured, and where the file is kept.

The field names of these classes, and of `CostFeatures`, are the keys of that JSON file. Renaming
one makes every saved calibration unreadable. Version 1 had no `rates` and no `spread`, and it had
samples of native code.
"""

from __future__ import annotations

import platform
import tempfile
from pathlib import Path
from typing import Any

import attrs

from mlrt import json_files
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.native_rates import DISTANCE_BITS, NativeRates
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.cpu.microkernels import vector_unit
from mlrt_ops.host import cache_dir
from mlrt_ops.kernels.conv import CONV
from mlrt_ops.kernels.elementwise import ADD
from mlrt_ops.kernels.matmul import MATMUL

VERSION = 2
BUILT_IN = Path(__file__).with_name("reference.json")  # For machines that are not calibrated.
_FLOAT32_VARIANTS = ("f32", "matrix")  # `CostFeatures.dtype` in NumPy, and natively in version 1.


@attrs.frozen
class Overheads:
    """The runtime's own costs. All are in nanoseconds, except `crowding`."""

    direct_call: float  # A whole call on the inline path, which needs no scheduler.
    call: float  # A whole call under the scheduler.
    function: float  # Calling one of the program's functions from another.
    stream: float  # Starting a stream and joining it.
    promise: float  # Setting a promise and awaiting its future.
    lap: float  # One trip of a loop.
    wake: float  # Waking a sleeping thread.
    plain_kernel: float  # Calling a user's synchronous kernel.
    async_kernel: float  # Calling a user's async kernel.
    logging: float  # Recording one event of a profile.
    crowding: float  # How many times longer a kernel takes while another worker is busy too.


@attrs.frozen
class Sample:
    """The measured time of one kernel call."""

    load: CostFeatures  # The call that was timed.
    ns: float  # Its time on one worker.
    serial: float  # The fraction of `ns` that more workers do not shorten.


@attrs.frozen
class Calibration:
    """Everything that was measured on one machine."""

    cpu: str  # See `cpu_name`.
    overheads: Overheads
    # Each kernel's nanoseconds on tiny operands, with warm caches and with cold ones. A key is a
    # kernel's name, alone or followed by a space and a `CostFeatures.form`.
    dispatch: dict[str, tuple[float, float]]
    samples: list[Sample]  # Of kernels that run in NumPy.
    # The nanoseconds for each event in and around native code: see `native_rates`.
    rates: dict[str, float] = attrs.Factory(dict)
    # Evenly spaced quantiles of a kernel's time over its usual time, as the host disturbed it.
    spread: list[float] = attrs.Factory(list)

    @property
    def has_native_rates(self) -> bool:
        return "gemm.multiply_add" in self.rates

    def save(self, path: Path) -> None:
        json_files.write_text(path, json_files.encode("calibration", VERSION, self) + "\n")

    @staticmethod
    def load(path: Path) -> Calibration:
        """Read a file of any version. Raises InputError if it is not valid."""
        migrations = {1: _from_version_1}
        return json_files.read(path, "calibration", VERSION, Calibration, migrations)

    def summary(self) -> dict[str, Any]:
        """Return the main figures, which `mlrt calibrate` prints."""
        times_ns = {
            "kernel_dispatch": self.dispatch[ADD.name][0],
            "call": self.overheads.call,
            "stream": self.overheads.stream,
            "thread_hand-off": self.overheads.wake,
            "async_kernel": self.overheads.async_kernel,
        }
        return {
            "cpu": self.cpu,
            "kernels": sum(" " not in name for name in self.dispatch),
            "samples": len(self.samples),
            "times_s": {name: ns / 1e9 for name, ns in times_ns.items()},
            "bytes_per_s": self._memory_bandwidth(),
            "flops_per_s": {kernel.name: self.peak_flops(kernel) for kernel in (MATMUL, CONV)},
        }

    def _memory_bandwidth(self) -> float:
        """Return the bytes a second at which one core reads weights that are in no cache."""
        if self.has_native_rates:
            rates = NativeRates(self.rates)
            return 1e9 / (rates[f"read.{DISTANCE_BITS[-1]}"] * rates["gemm_weights.transfers"])
        largest = max(self.samples, key=lambda sample: sample.load.bytes, default=None)
        return largest.load.bytes / largest.ns * 1e9 if largest else 0

    def peak_flops(self, kernel: Kernel) -> float:
        """Return the float32 flops a second that `kernel` reaches on one core, at best."""
        if self.has_native_rates:  # One microkernel serves both kinds of product.
            return 2e9 * vector_unit().lanes / NativeRates(self.rates)["gemm.best"]
        rates = (
            sample.load.flops / sample.ns * 1e9
            for sample in self.samples
            if sample.load.kernel == kernel.name and sample.load.dtype in _FLOAT32_VARIANTS
        )
        return max(rates, default=0)


def _from_version_1(record: Any) -> Any:
    return record | {"rates": {}, "spread": []} if isinstance(record, dict) else record


def cpu_name() -> str:
    """Return the CPU's model name. A calibration is used only on the model that it measured."""
    try:
        with open("/proc/cpuinfo") as cpuinfo:
            model_line = next(line for line in cpuinfo if line.startswith("model name"))
        return model_line.partition(":")[2].strip()
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def calibration_path() -> Path:
    return cache_dir.folder() / "calibration.json"


def prepare_calibration_path() -> Path:
    """Create the calibration's folder and return its path. Raises InputError if not writable."""
    path = calibration_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        advice = "set MLRT_CACHE_DIR to another folder"
        raise json_files.file_error(path, f"cannot write it: {error.strerror}; {advice}") from error
    return path
