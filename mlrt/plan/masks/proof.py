"""Proves that a body gives the same outputs on just the positions that its gates leave open.

The invariant is that an element has its true value if all its positions are kept. Ops that work
slice by slice preserve it. So does a sum over positions whose other terms are zero, a softmax or a
maximum whose other scores are far lower, and reading one of the first or last few positions, if
those are kept. An output with a position axis has to be zero at the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from mlrt.ir.graph import Op, Value
from mlrt.plan.masks.axes import Axes, Crossing, Factor, Layout, Use
from mlrt.plan.masks.bounds import DIVISIONS, MAXIMA, shifted_operand
from mlrt.plan.masks.flat_code import (
    CannotSkip,
    FlatCode,
    Part,
    attributes_of,
    data_operands,
    kernel_of,
    type_of,
)
from mlrt.plan.masks.gates import Gate, Masking, Role, Roles, ScoreGate, ZeroGate
from mlrt_ops.core import index_expr
from mlrt_ops.core.kernel import KernelKind

_PRODUCTS = ("np.multiply", "np.matmul", "np.einsum")
_MONOTONIC = frozenset(
    (*DIVISIONS, "np.add", "np.subtract", "np.multiply", "np.maximum", "np.where", "np.astype")
)
_PARTIAL_ON_INTEGERS = (*DIVISIONS, "np.floor_divide", "np.remainder", "np.fmod", "np.power")
_MAX_MASKING_DEPTH = 6
_MAX_SEARCH_DEPTH = 12
_UNMASKED = "combines positions that no mask excludes"


@attrs.frozen
class _Finding:
    """A gate, with the op that it is for and the scores that it masks."""

    gate: Gate
    op: Op
    scores: Sequence[Value] = ()


def has_factor(layout: Layout, factor: Factor | None) -> bool:
    return any(factor in axis for axis in layout)


def _factors_of_masks(code: FlatCode, axes: Axes) -> set[Factor]:
    masked: set[Factor] = set()
    for op in code.body:
        if op.name in _MONOTONIC or op.name in _PRODUCTS:
            for use in (Use(op, position) for position in range(len(op.operands))):
                if code.parts[use.value] is Part.INPUTS and _may_be_mask(code, use):
                    masked.update(*axes.of(use))
    return masked


def masked_factors(code: FlatCode, axes: Axes) -> list[Factor]:
    """Return the factors that the body reduces over, and along which it applies some mask."""
    masked = _factors_of_masks(code, axes)
    kinds = (KernelKind.NORMALIZATION, KernelKind.REDUCTION, KernelKind.CONTRACTION)
    for op in code.body:  # An axis of a weight matrix holds features, even if they are sparse.
        if kernel_of(op).kind is KernelKind.CONTRACTION:
            weights = [i for i, x in enumerate(op.operands) if code.parts[x] is Part.CONSTANT]
            masked.difference_update(*(axis for i in weights for axis in axes.of(Use(op, i))))
    reduced = (x.factor for x in axes.crossings if kernel_of(x.op).kind in kinds)
    leaves = (leaf for factor in reduced for leaf in factor.leaves())
    return list(dict.fromkeys(leaf for leaf in leaves if leaf in masked))


def _may_be_mask(code: FlatCode, use: Use) -> bool:
    """Whether an operand comes from integers or is broadcast, as a float residual is not."""
    inputs = (code.inputs[position] for position in code.inputs_of([use.value]))
    if any(type_of(value).dtype.kind in "biu" for value in inputs):
        return True
    is_elementwise = kernel_of(use.op).kind is KernelKind.ELEMENTWISE
    return is_elementwise and type_of(use.value).shape != type_of(use.op.results[0]).shape


class Proof:
    """The conditions under which slices of the factor `positions` can be left out.

    Attributes:
        rows: A factor whose slices are independent and can run apart, if there is one.
        gates: Each gate, with the body's values that it masks.
        gated: The softmaxes, exponentials and maxima that have a gate.
        finite: The values that have to be finite, each with the op that needs it.
        lookups: The prelude's indices, with the size that each has to be within.
        first, last: How many positions at each end are read by their index.
    """

    def __init__(self, code: FlatCode, axes: Axes, positions: Factor) -> None:
        """Raises `CannotSkip` if there is no proof."""
        self._code, self._axes, self.positions = code, axes, positions
        self.rows = self._find_rows()
        self.gates: dict[Gate, list[Value]] = {}
        self.gated: set[Op] = set()
        self.finite: dict[Value, Op] = {}
        self.lookups: list[tuple[Value, Factor]] = []
        self.first = self.last = 0
        self._users: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in code.body:
            for value in op.operands:
                self._users[value].append(op)
        crossings = [x for x in axes.crossings if positions in x.factor.leaves()]
        self._crossing = {x.op for x in crossings}
        for crossing in crossings:
            self._cross(crossing)
        for op in code.body:
            self._check_errors(op)
        for value in filter(code.is_body, code.outputs):
            self._check_output(value)

    def _find_rows(self) -> Factor | None:
        axes, code = self._axes, self._code
        outputs = [axes.of(value) for value in code.outputs if code.is_body(value)]
        crossed = {leaf for x in axes.crossings for leaf in x.factor.leaves()}
        candidates = _factors_of_masks(code, axes) - crossed
        layouts = [axes.of(op.results[0]) for op in code.body]
        for factor in (x for layout in outputs[:1] for axis in layout for x in axis):
            if (
                factor in candidates
                and all((factor,) in layout for layout in outputs)
                and all(sum(axis.count(factor) for axis in layout) <= 1 for layout in layouts)
            ):
                return factor
        return None

    def _cross(self, crossing: Crossing) -> None:
        op = crossing.op
        if not crossing.axes or len(dict(crossing.axes)) < len(crossing.axes):  # Or a diagonal.
            raise CannotSkip("rearranges or makes positions", op)
        uses = [(Use(op, position), axis) for position, axis in crossing.axes]
        if op.name in ("np.sum", "np.matmul", "np.einsum"):
            self._accept(op, self._any_zero(uses, 0))
            self.finite[op.results[0]] = op
        elif op.name == "nn.softmax" or op.name in MAXIMA:
            self._accept(op, self._low(op, *uses[0]))
        elif op.name == "np.mean":
            raise CannotSkip("counts every position, masked or not", op)
        elif not self._reads_an_end(op, *crossing.axes[0]) or len(crossing.factor.leaves()) > 1:
            is_range = op.name == "nn.extent"
            reason = "finds one range for all positions, as dynamic quantization does"
            raise CannotSkip(reason if is_range else "reads across positions", op)
        crossed = (x for x in self._axes.crossings if x.op is op and x.axes)
        if sum(x.factor.leaves().count(self.positions) for x in crossed) > 1:
            raise CannotSkip("reads across two axes of positions at once", op)

    def _accept(self, op: Op, findings: Sequence[_Finding] | None) -> None:
        if findings is None:
            raise CannotSkip(_UNMASKED, op)
        for finding in findings:
            self.gates.setdefault(finding.gate, []).extend(finding.scores)
            self.finite.update(dict.fromkeys(finding.scores, finding.op))
            if isinstance(finding.gate, ScoreGate):
                self.gated.add(finding.op)

    def _reads_an_end(self, op: Op, position: int, axis: int) -> bool:
        """Whether `op` selects fixed positions near the ends, which are then kept."""
        indices = _selected_indices(op, axis) if position == 0 else None
        if indices is None:
            return False
        self.first = max(self.first, max(indices) + 1)
        self.last = max(self.last, -min(indices))
        return True

    def _check_errors(self, op: Op) -> None:
        """Make sure that `op` cannot fail at a skipped position, where nothing would notice."""
        kernel, result = kernel_of(op), op.results[0]
        if not kernel.effects.pure:
            raise CannotSkip("checks every position", op)
        if not has_factor(self._axes.of(result), self.positions):
            return
        if type_of(result).dtype.kind in "iu" and op.name in _PARTIAL_ON_INTEGERS:
            raise CannotSkip("may fail at any position", op)
        indices = [x for x in op.operands[1:] if self._code.parts[x] is not Part.CONSTANT]
        if kernel.kind in (KernelKind.GATHER, KernelKind.SCATTER) and indices:
            indexed = [
                x for x in self._axes.crossings if x.op is op and x.axes and not x.axes[0][0]
            ]
            if kernel.kind is KernelKind.SCATTER or len(indexed) != 1 or len(indices) != 1:
                raise CannotSkip("has indices that cannot be checked beforehand", op)
            if self._code.is_body(indices[0]):
                raise CannotSkip("has indices that cannot be checked beforehand", op)
            self.lookups.append((indices[0], indexed[0].factor))

    def _check_output(self, value: Value) -> None:
        layout = self._axes.of(value)
        if not has_factor(layout, self.positions):
            return
        assert value.op is not None
        findings = None
        if len(found := self._position_axes(layout)) == 1 and len(layout[found[0]]) == 1:
            findings = self._zero_result(value.op, found[0], 0)
        if findings is None:
            raise CannotSkip("gives an output that has a value for every position", value.op)
        self._accept(value.op, findings)
        self.finite[value] = value.op

    def _position_axes(self, layout: Layout) -> list[int]:
        return [axis for axis, factors in enumerate(layout) for x in factors if x is self.positions]

    def _roles(self, layout: Layout, key_axis: int) -> Roles:
        def role(axis: int, factor: Factor) -> Role:
            if factor is self.positions:
                return Role.KEY if axis == key_axis else Role.QUERY
            return Role.ROW if factor is self.rows else Role.OTHER

        return tuple(
            tuple((role(axis, x), x.size) for x in factors) for axis, factors in enumerate(layout)
        )

    def _any_zero(self, uses: Sequence[tuple[Use, int]], depth: int) -> list[_Finding] | None:
        """Return the gates under which one factor of a product is zero along its axis."""
        parts = self._code.parts
        for use, axis in sorted(uses, key=lambda x: _mask_rank(self._code, x[0])):
            if parts[use.value] >= Part.INPUTS and (findings := self._zero(use, axis, depth)):
                return findings
        return None

    def _zero(self, use: Use, axis: int, depth: int) -> list[_Finding] | None:
        """Return the gates under which an operand is zero, at the skipped indices of `axis`."""
        layout, value = self._axes.of(use), use.value
        if layout[axis].count(self.positions) != 1 or depth > _MAX_SEARCH_DEPTH:
            return None
        if value.op is None or not self._code.is_body(value):
            return [_Finding(ZeroGate(value, self._roles(layout, axis)), use.op)]
        return self._zero_result(value.op, axis, depth + 1)

    def _zero_result(self, op: Op, axis: int, depth: int) -> list[_Finding] | None:
        kernel, rank = kernel_of(op), type_of(op.results[0]).rank
        if op.name == "nn.softmax":
            is_along = attributes_of(op)["axis"] % rank == axis
            return self._low(op, Use(op, 0), axis) if is_along else None
        if shifted := shifted_operand(op):
            is_along = [x % rank for x in attributes_of(shifted[1])["axis"] or ()] == [axis]
            return self._low(op, Use(shifted[1], 0), axis) if is_along else None
        sources = list(self._sources(op, axis))
        if op.name in (*_PRODUCTS, "np.sum", "np.mean"):
            findings = self._any_zero(sources, depth)
            # A sum over the queries has to be zero in the terms of the skipped ones too.
            return findings and (_for_all_queries(findings) if op in self._crossing else findings)
        if op.name == "np.where":
            return self._zero_choice(op, sources, depth)
        keeps_zeros = ("np.astype", "np.negative", "nn.slice", *DIVISIONS)
        if kernel.copies_elements or op.name in keeps_zeros:
            return self._any_zero([x for x in sources if x[0].position == 0], depth)
        return None

    def _zero_choice(
        self, op: Op, sources: Sequence[tuple[Use, int]], depth: int
    ) -> list[_Finding] | None:
        """`_zero_result` for a `where` that has a constant 0 on one side."""
        axis_of = {use.position: axis for use, axis in sources}
        for zero, other in ((2, 1), (1, 2)):
            if (constant := op.operands[zero].constant) is None or constant.any():
                continue
            if self._code.parts[op.operands[0]] is Part.INPUTS and 0 in axis_of:
                roles = self._roles(self._axes.of(Use(op, 0)), axis_of[0])
                return [_Finding(ZeroGate(op.operands[0], roles, is_inverted=zero == 1), op)]
            if other in axis_of:
                return self._zero(Use(op, other), axis_of[other], depth)
        return None

    def _sources(self, op: Op, axis: int) -> Iterator[tuple[Use, int]]:
        """Yield each operand's axis whose positions become those of the result's `axis`."""
        if kernel_of(op).reshapes:
            after = self._position_axes(self._axes.of(op.results[0]))
            yield Use(op, 0), self._position_axes(self._axes.of(Use(op, 0)))[after.index(axis)]
            return
        for position, axis_map in enumerate(self._axes.maps[op]):
            if axis_map.count(axis) == 1:
                yield Use(op, position), axis_map.index(axis)

    def _low(self, op: Op, use: Use, axis: int) -> list[_Finding] | None:
        """Return the gate under which the scores `use` are negligible along `axis`, for `op`."""
        value = use.value
        if self._axes.of(use)[axis] != (self.positions,):
            return None
        while value.op and self._code.is_body(value) and kernel_of(value.op).reshapes:
            ((source, axis),) = self._sources(value.op, axis)
            if self._axes.of(source)[axis] != (self.positions,):
                return None
            value = source.value
        scores: list[Value] = []
        if (masking := self._masking(value, axis - type_of(value).rank, scores, 0)) is None:
            return None
        roles = self._roles(self._axes.of(value), axis)
        gate = ScoreGate(masking, roles, axis - len(roles), self._is_guarded(op))
        return [_Finding(gate, op, scores)]

    def _is_guarded(self, op: Op) -> bool:
        """Whether `op` is a softmax that is used only as `where(isnan(x), constant, x)`."""
        x = op.results[0]

        def is_guard(user: Op) -> bool:
            if user.name != "np.where":
                return False
            test, replacement, kept = user.operands
            is_test = test.op is not None and test.op.name == "np.isnan" and x in test.op.operands
            return is_test and kept is x and replacement.constant is not None

        users = self._users[x]
        guards = [user for user in users if is_guard(user)]
        tests = [guard.operands[0] for guard in guards]
        return (
            op.name == "nn.softmax"
            and x not in self._code.outputs
            and all(user in guards or user.results[0] in tests for user in users)
        )

    def _masking(self, value: Value, axis: int, scores: list[Value], depth: int) -> Masking | None:
        """Return the ops that mask `value` along `axis`, and add what they mask to `scores`."""
        op, code = value.op, self._code
        if op is None or not code.is_body(value) or depth > _MAX_MASKING_DEPTH:
            return None
        if not self._is_monotonic(op):
            return self._selected_masking(op, axis, scores, depth)
        operands: list[Value | Masking | None] = []
        masked: list[Value] = []
        has_mask = False
        for x in op.operands:
            inner = self._masking(x, axis, masked, depth + 1)
            operands.append(inner if code.is_body(x) else x)
            shape = type_of(x).shape
            is_along = len(shape) >= -axis and shape[axis] != 1
            has_mask |= inner is not None or (code.parts[x] is Part.INPUTS and is_along)
            if code.is_body(x) and inner is None:
                masked.append(x)
        if not has_mask:
            return None
        scores += masked
        return Masking(op, tuple(operands), tuple(type_of(x).dtype for x in op.operands))

    def _selected_masking(
        self, op: Op, axis: int, scores: list[Value], depth: int
    ) -> Masking | None:
        """`_masking` for an op that selects some queries, such as the first, by fixed indices."""
        if op.name not in ("np.getitem", "np.take", "nn.slice"):
            return None
        x, *others = op.operands
        axis_map, axis = self._axes.maps[op][0], axis + type_of(op.results[0]).rank
        if axis not in axis_map or any(other.constant is None for other in others):
            return None
        inner = self._masking(x, axis_map.index(axis) - len(axis_map), scores, depth + 1)
        return inner and Masking(op, (inner, *others), tuple(type_of(y).dtype for y in op.operands))

    def _is_monotonic(self, op: Op) -> bool:
        if op.name not in _MONOTONIC or type_of(op.results[0]).dtype.kind in "biuc":
            return False
        fixed = 0 if op.name == "np.where" else 1 if op.name in DIVISIONS else None
        return fixed is None or not self._code.is_body(op.operands[fixed])


def _for_all_queries(findings: Sequence[_Finding]) -> list[_Finding]:
    def without_queries(roles: Roles) -> Roles:
        return tuple(
            tuple((Role.OTHER if role is Role.QUERY else role, size) for role, size in axis)
            for axis in roles
        )

    gates = (attrs.evolve(x.gate, roles=without_queries(x.gate.roles)) for x in findings)
    return [attrs.evolve(x, gate=gate) for x, gate in zip(findings, gates, strict=True)]


def _mask_rank(code: FlatCode, use: Use) -> int:
    """Order the factors of a product by how likely each is to be the one that masks."""
    if code.is_body(use.value):
        return 1
    return 0 if _may_be_mask(code, use) and kernel_of(use.op).kind is KernelKind.ELEMENTWISE else 2


def _selected_indices(op: Op, axis: int) -> Sequence[int] | None:
    """Return the extreme indices that `op` selects along `axis`, if they are fixed numbers."""
    attributes, operands = attributes_of(op), data_operands(op)
    part: object = None
    if op.name == "np.take" and (indices := operands[1].constant) is not None and indices.size:
        return None if attributes["axis"] is None else (int(indices.min()), int(indices.max()))
    if op.name == "np.getitem" and len(operands) == 1:
        key = [x for x in index_expr.parse(attributes["key"]) if x is not None]
        is_after_ellipsis = ... in key and axis >= key.index(...)
        part = key[axis - type_of(operands[0]).rank if is_after_ellipsis else axis]
    elif op.name == "nn.slice":
        starts, ends, steps = (attributes[name] for name in ("starts", "ends", "steps"))
        axes = [x % type_of(operands[0]).rank for x in attributes["axes"] or range(len(starts))]
        at = axes.index(axis)
        part = slice(starts[at], ends[at], steps[at] if steps else 1)
    if isinstance(part, slice):
        return _slice_ends(part)
    return (part,) if isinstance(part, int) else None


def _slice_ends(part: slice) -> Sequence[int] | None:
    """Return the first and last index of a slice that counts both from the same end."""
    start = part.start or 0
    stop = index_expr.PAST_THE_END if part.stop is None else part.stop
    if not (isinstance(start, int) and isinstance(stop, int)) or part.step not in (None, 1):
        return None
    if start < 0 and (stop < 0 or stop >= index_expr.PAST_THE_END):
        return start, -1
    return (start, stop - 1) if 0 <= start < stop < index_expr.PAST_THE_END else None
