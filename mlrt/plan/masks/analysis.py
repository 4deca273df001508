"""Analyses a region for a pattern of its inputs' sizes, and decides what each call skips."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.graph import Value
from mlrt.plan import thresholds
from mlrt.plan.masks import groups
from mlrt.plan.masks.axes import Axes
from mlrt.plan.masks.body import POSITIONS, ROWS, Body
from mlrt.plan.masks.bounds import Bound, BoundFinder, bound_of_input
from mlrt.plan.masks.flat_code import (
    CannotSkip,
    FlatCode,
    Part,
    concrete,
    data_operands,
    flatten,
    kernel_of,
    type_of,
)
from mlrt.plan.masks.gates import UNDERFLOW, Gate, ScoreGate, needed_positions
from mlrt.plan.masks.prelude import Prelude, Values
from mlrt.plan.masks.proof import Proof, masked_factors
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import dims
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.core.types import TensorType

_MAX_FACTORS = 4  # That are tried as the positions.
_KEPT_BOUNDS = 16


@attrs.frozen(eq=False)
class Selection:
    """What one call computes."""

    values: Values
    groups: Sequence[groups.Group]


def analyse(region: NativeRegion, input_types: Sequence[TensorType]) -> MaskPlan | str | None:
    """Return how `region` skips positions, or why it cannot, or None if it has no mask."""
    if any(0 in x.shape for x in input_types):
        return None
    flat = flatten(region, input_types)
    axes, reason = Axes(flat), None
    for positions in masked_factors(flat, axes)[:_MAX_FACTORS]:
        if flat.refusal:
            return flat.refusal.reason
        try:
            return MaskPlan(flat, axes, Proof(flat, axes, positions))
        except CannotSkip as error:
            reason = reason or error.reason
    return reason


class MaskPlan:
    """A region whose masked positions can be skipped. It is thread-safe.

    Attributes:
        mask_inputs: The positions of the inputs that its gates follow from.
    """

    def __init__(self, code: FlatCode, axes: Axes, proof: Proof) -> None:
        self.code, self._axes, self._proof = code, axes, proof
        self.mask_inputs = code.inputs_of([x for gate in proof.gates for x in gate.sources])
        if not self.mask_inputs:
            raise CannotSkip("no input decides which positions count")
        self._prelude, self._finder = Prelude(code), BoundFinder(code, axes, proof.gated)
        self.body = Body(code, axes, proof)
        operands = (x for op in code.body for x in data_operands(op))
        self._bounded = list(
            dict.fromkeys(x for x in operands if code.parts[x] in (Part.SIZES, Part.INPUTS))
        )
        sources = (type_of(x).shape for gate in proof.gates for x in gate.sources)
        gate_elements = dims.total(map(dims.product, sources))
        self._prelude_elements = self._prelude.elements + gate_elements
        self._magnitudes: LruCache[dict[Gate, float] | str] = LruCache()
        self._work_ps, self._weight_bytes = _products_of(self.body)

    def extent(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Return the numbers of rows and of positions."""
        proof = self._proof
        rows, length = concrete([proof.rows.size if proof.rows else 1, proof.positions.size], sizes)
        return rows, length

    def _row_ns(self, sizes: Mapping[str, int], length: int) -> float:
        return concrete([self._work_ps], {**sizes, ROWS: 1, POSITIONS: length})[0] / 1000

    def check_size(self, sizes: Mapping[str, int]) -> None:
        """Raise `CannotSkip` if a call of these sizes has too little to gain."""
        self.code.check_guesses(sizes)
        rows, length = self.extent(sizes)
        work_ns = rows * self._row_ns(sizes, length)
        if work_ns < thresholds.MIN_MASKED_WORK_NS:
            raise CannotSkip("it has too little work at these shapes")
        elements = dims.substitute(self._prelude_elements, sizes, 1)
        prelude_ns = concrete([elements], sizes)[0] * thresholds.PRELUDE_ELEMENT_NS
        if prelude_ns > work_ns * thresholds.MAX_PRELUDE_SHARE:
            raise CannotSkip("its masks would take too long to compute beforehand")

    def select(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Selection:
        """Return the groups to run. Raises `CannotSkip` if the call is to run whole."""
        self.check_size(sizes)
        if all(_is_uniform(inputs[position]) for position in self.mask_inputs):
            raise CannotSkip("its mask is the same everywhere")
        values = self._prelude.run(inputs, sizes)
        for indices, factor in self._proof.lookups:
            (size,) = concrete([factor.size], sizes)
            if not -size <= int(values[indices].min()) <= int(values[indices].max()) < size:
                raise CannotSkip("an index is out of range")
        bounds = tuple(bound_of_input(values[x]) for x in self._bounded)
        magnitudes = self._score_magnitudes(bounds, sizes)
        rows, length = self.extent(sizes)
        read = np.zeros((rows, length), bool)
        read[:, : self._proof.first] = read[:, max(0, length - self._proof.last) :] = True
        needs = [gate.needs(values, sizes, magnitude) for gate, magnitude in magnitudes.items()]
        costs = groups.Costs(
            functools.cache(functools.partial(self._row_ns, sizes)),
            thresholds.GROUP_NS + self._weight_bytes * thresholds.GROUP_NS_PER_WEIGHT_BYTE,
        )
        chosen = groups.form_groups(
            needed_positions(needs, read), costs, self.body.shares_positions
        )
        if costs.of(chosen) > rows * costs.row_ns(length) * thresholds.MAX_KEPT_SHARE:
            raise CannotSkip("too few positions are masked")
        return Selection(values, chosen)

    def _score_magnitudes(
        self, prelude: tuple[Bound, ...], sizes: Mapping[str, int]
    ) -> dict[Gate, float]:
        """Return a bound on the scores of each gate, if all that has to be finite is."""
        rounded = {name: 1 << (size - 1).bit_length() for name, size in sizes.items()}
        key = (prelude, *rounded.values())
        if (found := self._magnitudes.get(key)) is None:
            with np.errstate(all="ignore"):
                bounds = self._finder.find(dict(zip(self._bounded, prelude, strict=True)), rounded)
            found = self._magnitudes.put(key, self._by_gate(bounds), _KEPT_BOUNDS)
        if isinstance(found, str):
            raise CannotSkip(found)
        return found

    def _by_gate(self, bounds: Mapping[Value, Bound]) -> dict[Gate, float] | str:
        for value, op in self._proof.finite.items():
            if not bounds[value].is_finite:
                cause = self._first_unbounded(value, bounds).op
                source = f"{cause.name} at {cause.location}" if cause else "an input"
                return CannotSkip(f"needs finite values, and {source} has no bound", op).reason
        return {
            gate: max((bounds[x].magnitude for x in scores), default=0)
            for gate, scores in self._proof.gates.items()
        }

    def _first_unbounded(self, value: Value, bounds: Mapping[Value, Bound]) -> Value:
        while value.op and self.code.is_body(value):
            unbounded = [x for x in data_operands(value.op) if not bounds[x].is_finite]
            if not unbounded:
                break
            value = unbounded[0]
        return value

    def check_ordinary_call(self, sizes: Mapping[str, int]) -> None:
        """Raise `CannotSkip` if no call of these sizes would skip, with inputs of about 1."""
        self.check_size(sizes)
        magnitudes = self._score_magnitudes((Bound(1, 1),) * len(self._bounded), sizes)
        for gate, magnitude in magnitudes.items():
            if not isinstance(gate, ScoreGate):
                continue
            if 1 < (drop := self._largest_drop(gate) or 0) < 2 * magnitude + UNDERFLOW:
                raise CannotSkip(
                    f"lowers scores by {drop:g}, which may leave them a weight, since they are "
                    f"only known to be within {magnitude:.3g} of zero",
                    gate.masking.op,
                )

    def _largest_drop(self, gate: ScoreGate) -> float | None:
        """Return the largest constant that a gate's mask is made of, unless an input is a float."""
        code = self.code
        if any(
            type_of(code.inputs[i]).dtype.kind not in "biu" for i in code.inputs_of(gate.sources)
        ):
            return None
        reached = set(gate.sources)
        for op in reversed(code.ops):
            if op.results[0] in reached and not code.is_body(op.results[0]):
                reached.update(op.operands)
        constants = (x.constant for x in reached if x.constant is not None and x.constant.size)
        return max((float(np.abs(x.astype(float)).max()) for x in constants), default=None)


def _is_uniform(x: Any) -> bool:
    return bool(np.min(x) == np.max(x))


def _products_of(body: Body) -> tuple[Dim, int]:
    """Return the picoseconds that a group's products take, and the bytes of their weights."""
    work_ps: Dim = 0
    weight_bytes = 0
    for op in body.originals:
        if (kernel := kernel_of(op)).kind is KernelKind.CONTRACTION:
            operands, attributes = kernel.resolve(op.operand_types, op.attributes)
            work = kernel.work(operands, type_of(op.results[0]), attributes)  # type: ignore[arg-type]
            work_ps += attrs.evolve(work, bytes=0).picoseconds
            weights = (type_of(x) for x in op.operands)
            weight_bytes += sum(
                (dims.static_size(x.shape) or 0) * x.dtype.itemsize for x in weights
            )
    return work_ps, weight_bytes
