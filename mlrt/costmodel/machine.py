"""Predicts how long a kernel call takes on a machine, from that machine's calibration.

Native code is priced by `native_rates`. In NumPy, a call takes a fixed dispatch time, plus a
compute time. The compute time is the estimate of the kernel's work rule, scaled by how far off that
rule was for the most similar measured samples. So the model does not need to know which
implementation a kernel chooses.
"""

from __future__ import annotations

import copy
import math
import os
from collections import defaultdict

import attrs
import numpy as np

from mlrt.costmodel.calibration_file import (
    BUILT_IN,
    Calibration,
    Sample,
    calibration_path,
    cpu_name,
)
from mlrt.costmodel.features import BROADCAST, CostFeatures
from mlrt.costmodel.native_features import NativeFeatures
from mlrt.costmodel.native_rates import NativeRates, scaled
from mlrt.costmodel.python_counts import coldness
from mlrt.errors import InputError
from mlrt_ops.core import dtypes
from mlrt_ops.core.work import DISPATCH_NS
from mlrt_ops.kernels.matmul import MATMUL

_UNMEASURED_DISPATCH_NS = (DISPATCH_NS * 4, DISPATCH_NS * 8)  # With warm and with cold caches.
_MIN_SQUARED_DISTANCE = 0.1  # Keeps the weight of a sample that matches exactly finite.
_WEIGHT_EXPONENT = -2.5  # Of the squared distance. It is steep, so the nearest samples dominate.
_NATIVE_FORMS = ("lone", "taped")  # Of the samples of native code, in a calibration of version 1.
_TEXT = dtypes.NAMES[dtypes.STRING]
_MAX_TIME_PER_COMPUTE = 20  # A sample's time is taken as at most this many times its compute.


@attrs.frozen
class Price:
    """The predicted time of one kernel call."""

    warm_ns: float  # The dispatch time with warm caches. It is spent in Python, under the GIL.
    cold_ns: float  # The dispatch time with cold caches.
    compute_ns: float  # The rest, on one worker.
    serial: float  # The fraction of `compute_ns` that more workers do not shorten.

    def fixed_ns(self, traffic: float) -> float:
        """Return the dispatch time, if `traffic` bytes have moved since this kernel last ran."""
        return self.warm_ns + (self.cold_ns - self.warm_ns) * coldness(traffic)


def _coordinates(features: CostFeatures) -> list[float]:
    """Return the call's position in the space where distances to samples are measured.

    The axes are scaled so that one unit along any of them changes a kernel's rate about as much.
    Each is clamped to the range in which it affects the rate.
    """
    intensity = (features.flops + 1) / (features.bytes + 1) if features.flops else 1
    return [
        math.log2(features.reference_ns + 1000) * 0.7,
        math.log2(intensity) * 1.5,
        math.log2(min(max(features.row, 1), 1024)) * 0.6,
        math.log2(min(max(features.depth, 1), 1024)) * 0.4,
        math.log2(max(features.growth, 1e-3)) * 0.4,
        math.log2(max(features.terms, 1)) * 0.7,
        math.log2(max(features.weights, 2**18)) * 0.6,
        4 if features.weights else 0,  # Keeps calls with constant weights far from those without.
    ]


class Machine:
    """Prices kernel calls from one calibration.

    Attributes:
        overheads: The runtime's own costs.
        rates: The costs of native code, and of the Python around it.
        spread: Quantiles of a kernel's time over its usual time, which disturbances lengthen.
        calibrated: False if the built-in calibration stands in for this machine's own.
        note: A sentence for the user, which says which calibration is in use.
    """

    def __init__(self, calibration: Calibration, calibrated: bool = True, note: str = "") -> None:
        self.overheads, self.calibrated, self.note = calibration.overheads, calibrated, note
        self._dispatch, self.rates = calibration.dispatch, NativeRates(calibration.rates)
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in calibration.samples:
            if sample.load.form not in _NATIVE_FORMS:
                self._samples[sample.load.kernel].append(sample)
        self._prices: dict[object, Price] = {}
        self.spread, self._clock_ns = calibration.spread or [1], 0.0

    @staticmethod
    def current() -> Machine:
        """Use this machine's calibration, or else the built-in one with a note that says why."""
        path, reason = calibration_path(), "this machine is not calibrated"
        try:
            if os.path.exists(path):
                calibration = Calibration.load(path)
                if calibration.cpu == cpu_name():
                    return Machine._of_this_cpu(calibration)
                reason = f"the calibration is of another CPU ({calibration.cpu})"
        except InputError as error:
            reason = str(error)
        note = f"Costs are built-in ones: {reason}. Run `mlrt calibrate`."
        return Machine(Calibration.load(BUILT_IN), calibrated=False, note=note)

    @staticmethod
    def _of_this_cpu(calibration: Calibration) -> Machine:
        """Use `calibration`. If it timed kernels but has no rates, scale the built-in ones."""
        note = "Costs are calibrated for this machine."
        if not calibration.has_native_rates and (flops := calibration.peak_flops(MATMUL)):
            built_in = Calibration.load(BUILT_IN)
            scale = built_in.peak_flops(MATMUL) / flops
            calibration = attrs.evolve(
                calibration, rates=scaled(built_in.rates, scale) | calibration.rates
            )
            note = (
                "Costs are calibrated for this machine, but by an older mlrt or without native "
                "code, so those of native code are estimates. Run `mlrt calibrate`."
            )
        return Machine(calibration, note=note)

    def for_profiled_calls(self) -> Machine:
        """Return this machine, with native commands that read the clock as they do in a profile."""
        machine = copy.copy(self)
        machine._clock_ns, machine._prices = self.rates["profile.clock"], {}
        return machine

    def price(self, features: CostFeatures | NativeFeatures, outside: float = 0) -> Price:
        """Price one call. `outside` is the other bytes touched since its native plan last ran."""
        if isinstance(features, NativeFeatures):
            key = features, outside
            if key not in self._prices:
                self._prices[key] = self._price_native(features, features.footprint + outside)
            return self._prices[key]
        if features not in self._prices:
            warm_ns, cold_ns = self._dispatch_ns(features)
            scale, serial = self._interpolate(features) if features.reference_ns else (0, 1)
            compute_ns = features.reference_ns * scale
            self._prices[features] = Price(warm_ns, max(warm_ns, cold_ns), compute_ns, serial)
        return self._prices[features]

    def _price_native(self, features: NativeFeatures, footprint: float) -> Price:
        rates, alone_ns, helped_ns = self.rates, 0.0, 0.0
        for command in features.commands:
            alone_ns += (ns := rates.alone(command, footprint).ns)
            helped_ns += rates.with_helpers(command, footprint) if command.barriers else ns
            clock_ns = self._clock_ns * command.clock_reads
            alone_ns += clock_ns
            helped_ns += clock_ns * command.share
        # The fraction for which Amdahl's law gives the time on all of the plan's workers.
        part = 1 / features.workers
        serial = (helped_ns / alone_ns - part) / (1 - part) if alone_ns and part < 1 else 1
        return Price(0, 0, alone_ns, max(0, serial))

    def _dispatch_ns(self, features: CostFeatures) -> tuple[float, float]:
        """Return the call's time in Python, with warm caches and with cold ones."""
        any_form = self._dispatch.get(features.kernel, _UNMEASURED_DISPATCH_NS)
        warm_ns, cold_ns = self._dispatch.get(f"{features.kernel} {features.form}", any_form)
        if not features.broadcasts:
            return warm_ns, cold_ns
        extra_warm_ns, extra_cold_ns = self._dispatch.get(BROADCAST, (0, 0))
        return warm_ns + extra_warm_ns, cold_ns + extra_cold_ns

    def _interpolate(self, features: CostFeatures) -> tuple[float, float]:
        """Return the call's compute time over its `reference_ns`, and its serial fraction.

        Both are averages over the kernel's samples, of the same dtype if there are any, weighted
        by inverse distance.
        """
        samples = [s for s in self._samples[features.kernel] if s.load.reference_ns]
        numeric = [s for s in samples if s.load.dtype != _TEXT]  # Text is a thousand times slower.
        samples = [s for s in samples if s.load.dtype == features.dtype] or numeric
        if not samples:
            return 1, 1
        offsets = np.array([_coordinates(s.load) for s in samples]) - _coordinates(features)
        weights = (np.square(offsets).sum(axis=1) + _MIN_SQUARED_DISTANCE) ** _WEIGHT_EXPONENT
        scales = [self._compute_ns(s) / s.load.reference_ns for s in samples]
        return (
            math.exp(np.average(np.log(scales), weights=weights)),
            float(np.average([s.serial for s in samples], weights=weights)),
        )

    def _compute_ns(self, sample: Sample) -> float:
        """Return the sample's time without dispatch. The floor keeps noise from making it zero."""
        warm_ns, _ = self._dispatch_ns(sample.load)
        return max(sample.ns - warm_ns, sample.ns / _MAX_TIME_PER_COMPUTE, 1)
