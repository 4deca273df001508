"""Chooses the faster ways to run one fusion group: a single-kernel region, or a tuned kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlrt.plan import thresholds
from mlrt.plan.boundaries import has_native_form
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import types
from mlrt_ops.core.kernel import KernelKind, Tuned

# Kernels of these kinds gain from native code even alone. Those that move data gain only by fusion.
_COMPUTE_KINDS = (KernelKind.CONTRACTION, KernelKind.WINDOW, KernelKind.REDUCTION)


class Choice(NamedTuple):
    """What to try before plain NumPy, if the group has at least `min_work_ns` of work."""

    region: NativeRegion | None
    tuned: Tuned | None
    min_work_ns: int


_PLAIN_NUMPY = Choice(region=None, tuned=None, min_work_ns=0)


class KernelChoices:
    """Makes the `Choice` for each fusion group of a module. Equal groups share one."""

    def __init__(self, code: ModuleCode, groups: Iterable[FusionGroup], native: bool) -> None:
        self._code, self._native = code, native
        distinct = {_code_key(group) for group in groups if len(group.members) > 1}
        scale = max(1, len(distinct) // thresholds.CHEAP_FUSION_GROUPS)
        self._min_elementwise_ns = thresholds.MIN_TUNED_NS * scale
        self._choices: dict[object, Choice] = {}

    def for_group(self, group: FusionGroup, as_in_cluster: bool = False) -> Choice:
        """Return what to try for `group` before plain NumPy.

        With `as_in_cluster`, the group computes just as it would inside a larger region.
        """
        static_ns = group.work_ps // 1000 if isinstance(group.work_ps, int) else None
        if static_ns is not None and static_ns < thresholds.MIN_TUNED_NS and not as_in_cluster:
            return _PLAIN_NUMPY
        # Groups can share a region if they have the same kernels, constants and operand types.
        key = (
            as_in_cluster,
            *((m.kernel, m.operands, *m.attributes.items()) for m in group.members),
            *(id(value.constant) for value in group.inputs),
            *map(types.erase_dim_names, group.first_op.operand_types),
        )
        if key not in self._choices:
            self._choices[key] = self._choose(group, as_in_cluster)
        choice = self._choices[key]
        return _PLAIN_NUMPY if static_ns is not None and static_ns < choice.min_work_ns else choice

    def _choose(self, group: FusionGroup, as_in_cluster: bool) -> Choice:
        kernel, op, tuned = group.members[0].kernel, group.first_op, None
        if kernel.tune is not None and len(group.members) == 1:
            constants = [value.constant for value in group.inputs]
            tuned = kernel.tune(constants, **kernel.resolve(op.operand_types, op.attributes)[1])
        min_work_ns = self._min_native_ns(group) if self._native else None
        if min_work_ns is None:
            return Choice(None, tuned, thresholds.MIN_TUNED_NS)
        region = NativeRegion.of_group(self._code, group, as_in_cluster)
        return Choice(region, tuned, 0 if as_in_cluster else min_work_ns)

    def _min_native_ns(self, group: FusionGroup) -> int | None:
        """Return the least work for which the group is a single-kernel region; None for never."""
        kernel = group.members[0].kernel
        if not all(types.is_tensor(value.type) for value in group.inputs):
            return None
        if kernel.scalar_expr is None:
            computes = has_native_form(kernel) and kernel.kind in _COMPUTE_KINDS
            # NumPy finds a position or a truth value in one pass, and native code takes several.
            dtype = types.dtype_of(group.result.type)
            searches = kernel.kind is KernelKind.REDUCTION and (dtype is None or dtype.kind != "f")
            return thresholds.MIN_MICROKERNEL_NS if computes and not searches else None
        if len(group.members) == 1 and isinstance(kernel.run, np.ufunc):
            return max(self._min_elementwise_ns, thresholds.MIN_UFUNC_NS)
        return self._min_elementwise_ns


def _code_key(group: FusionGroup) -> object:
    """Return a key that is equal for groups that would compile to the same microkernel."""
    constants = (value.constant for value in group.inputs)
    scalars = [array.tobytes() for array in constants if array is not None and not array.ndim]
    return (*((member.kernel, member.operands) for member in group.members), *scalars)
