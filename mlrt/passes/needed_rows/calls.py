"""Carries a caller's needs into the functions that it calls, or that it branches to.

The callee gets a *variant* that returns only the results and the rows that the call needs. Other
calls keep the original, with which the variant shares its constants.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op, Port, Value
from mlrt.passes.needed_rows.analysis import Demand, NarrowedCall, find_narrowed_ops
from mlrt.passes.needed_rows.rewrite import narrowed_copy
from mlrt.passes.needed_rows.sizes import Sizes
from mlrt.passes.needed_rows.windows import Windows
from mlrt.passes.simplify import live_ops
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import TensorType

_CALLS = (control.CALL, control.COND, control.CASE)
# These bound the module's growth, and the recursion through calls that nest or form a cycle.
_MAX_VARIANTS = 4  # Of one function.
_MAX_DEPTH = 8


@attrs.frozen
class _Variant:
    demand: Demand
    name: str
    saves_work: bool


class CalleeVariants:
    """Adds variants to a module. The caller removes those that nothing comes to call."""

    def __init__(self, module: Module) -> None:
        self._module, self.signatures = module, module.signatures
        self._variants: defaultdict[str, list[_Variant]] = defaultdict(list)
        self._active: list[str] = []  # The functions whose variants are being made.

    def narrow_call(self, op: Op, wanted: Demand) -> NarrowedCall | None:
        """Return `op` with variants of its callees, if it is a call and that saves work."""
        if op.definition not in _CALLS or op.fixed_cost or all(x == {} for x in wanted):
            return None
        callees = [self._module.functions[name] for name in op.callees()]
        demand = [_allowed(windows, callees, index) for index, windows in enumerate(wanted)]
        if all(windows == {} for windows in demand):
            return None
        variants = {}
        for callee in callees:
            if (variant := self._variant(callee, demand)) is None:
                return None
            variants[callee.name] = variant
        if not any(variant.saves_work for variant in variants.values()):
            return None

        def renamed(setting: Any) -> Any:
            if isinstance(setting, tuple):
                return tuple(map(renamed, setting))
            return FunctionRef(variants[setting.name].name)

        return NarrowedCall(demand, {key: renamed(x) for key, x in op.attributes.items()})

    def _variant(self, callee: Function, demand: Demand) -> _Variant | None:
        variants = self._variants[callee.name]
        for variant in variants:
            if variant.demand == demand and _places(variant.demand) == _places(demand):
                return variant
        is_too_deep = callee.name in self._active or len(self._active) >= _MAX_DEPTH
        if is_too_deep or len(variants) >= _MAX_VARIANTS or callee.signature.scheduled:
            return None
        self._active.append(callee.name)
        variants.append(self._new_variant(callee, demand))
        self._active.pop()
        return variants[-1]

    def _new_variant(self, callee: Function, demand: Demand) -> _Variant:
        used = {index: windows for index, windows in enumerate(demand) if windows is not None}
        returns, returned = [callee.returns[index] for index in used], list(used.values())
        ports = tuple(_cut_port(callee.signature.results[index], used[index]) for index in used)
        function = attrs.evolve(callee, ops=live_ops(callee.ops, returns), returns=returns)
        sizes = Sizes(function)
        narrowed = find_narrowed_ops(function, sizes, self.narrow_call, returned)
        names = (f"{callee.name}_rows{number or ''}" for number in itertools.count())
        name = next(name for name in names if name not in self.signatures)
        function.signature = self.signatures[name] = attrs.evolve(
            callee.signature, name=name, results=ports, exported=False
        )
        self._module.functions[name] = narrowed_copy(
            function, returned, narrowed, sizes, self.signatures
        )
        return _Variant(demand, name, saves_work=bool(narrowed))


def _allowed(wanted: Windows | None, callees: list[Function], index: int) -> Windows | None:
    """The part of what is `wanted` of result `index` that all the callees can return."""
    results = [(callee.returns[index], callee.signature.results[index]) for callee in callees]
    if not all(_needs_no_check(value, port) for value, port in results):
        return {}
    if wanted is None:
        return None
    shapes = [types.shape_of(value.type) for value, _ in results]
    return {
        axis: window
        for axis, window in wanted.items()
        if not window.merged and all(shape and window.fits(shape[axis]) for shape in shapes)
    }


def _needs_no_check(value: Value, port: Port) -> bool:
    return types.is_data(port.type) and types.implies(value.type, port.type)


def _places(demand: Demand) -> list[object]:
    """The places that the errors of a variant for `demand` would name."""
    return [window.required_by for windows in demand for window in (windows or {}).values()]


def _cut_port(port: Port, windows: Windows) -> Port:
    if not windows or not isinstance(port.type, TensorType):
        return port
    shape = tuple(
        (windows[axis].count(size) or UNKNOWN) if axis in windows else size
        for axis, size in enumerate(port.type.shape)
    )
    return Port(port.name, TensorType(port.type.dtype, shape))
