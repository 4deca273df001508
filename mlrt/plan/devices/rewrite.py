"""Rewrites a module so that each device region is one launch, with the transfers that it needs.

A tensor stays where it is while control ops pass it on: through calls, loops, promises and lists.
So where a value comes from one of those, only the run can tell whether a transfer has work to do.
Functions that have nothing to do with a device are left as they are, and get their arguments on the
host, so that they still run as native code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from mlrt.ir import control, device_ops
from mlrt.ir.builder import Builder
from mlrt.ir.device_ops import DeviceRegion
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Location, Module, Op, Value
from mlrt.passes.fuse import fuse
from mlrt.passes.nominal_costs import estimate_costs
from mlrt.passes.outline import outline
from mlrt.passes.rejoin import copy_without_origins, rejoin
from mlrt.passes.streaming_outputs import split_by_dependencies
from mlrt.passes.streams import assign_streams
from mlrt.plan.devices.assignment import Assignment, has_few_elements
from mlrt.plan.devices.clusters import form_clusters, make_region
from mlrt_ops.core import dtypes, types
from mlrt_ops.kernels import lists
from mlrt_ops.kernels.creation import CONST

_LOOPS = (control.WHILE, control.MAP_FN, control.ASYNC_WHILE)
_SELECTING = (*_LOOPS, control.COND, control.CASE)  # The host reads their first operand.
_RECEIVING = (control.AWAIT, control.AWAIT_ALL, control.MAP_FN)  # Their results come by promise.
# The host reads all the operands of these, and the results of their functions.
_READING = (control.BATCH, *control.WRITES, control.EMIT, control.ENQUEUE, control.DEQUEUE_OR)
# Kernels that only store and retrieve a list's items, and the operands that the host reads.
_LIST_KERNELS: dict[object, Sequence[int]] = {
    lists.NEW_LIST: (),
    lists.APPEND: (),
    lists.LENGTH: (),
    lists.GET: (1,),
    lists.SET: (1,),
}


@attrs.frozen(eq=False)
class SingleLaunch:
    """The one launch of a function that does nothing else.

    Attributes:
        inputs: The position of each of the region's inputs among the function's parameters.
        outputs: The position of each of the function's results among the region's outputs.
    """

    region: DeviceRegion
    inputs: Sequence[int]
    outputs: Sequence[int]


@attrs.frozen(eq=False)
class PlacedModule:
    """A module with launches.

    Attributes:
        host_reasons: Why ops that were meant for a device are not there, by location and name.
        single_launch: That of the entry point, if it is just one.
    """

    module: Module
    host_reasons: Mapping[tuple[Location, str], str]
    single_launch: SingleLaunch | None


def place(module: Module, root: str, default: str) -> PlacedModule:
    """Place the function `root` and its callees. `default` is for ops that name no device.

    Raises:
        ProgramError: The module was fitted to a memory budget.
    """
    signatures = module.signatures
    functions = {
        function.name: copy_without_origins(rejoin(module, function.name), signatures)
        for function in module.bottom_up([root])
        if not function.signature.is_stream
    }
    for function in functions.values():
        if function.signature.scheduled:
            raise function.signature.location.error(
                f"@{function.name} is fitted to a memory budget, which XLA would not keep: "
                "place the program that was given to fit_memory"
            )
    placer = _Placer(Module(functions), root, default)
    placed = Module({name: placer.rewrite(function) for name, function in functions.items()})
    fuse(placed)
    estimate_costs(placed)
    reasons = {
        (op.location, op.name): reason
        for assignment in placer.assignments.values()
        for op, reason in assignment.reasons.items()
    }
    single_launch = _single_launch(placed.functions[root], functions[root])
    return PlacedModule(_split_into_streams(placed, root), reasons, single_launch)


def _split_into_streams(module: Module, root: str) -> Module:
    effects, signatures, functions = EffectAnalysis(module), module.signatures, {}
    for name, function in module.functions.items():
        assignment = assign_streams(function, effects)
        if name == root and not function.signature.exported:  # The form for `runtime.start`.
            assignment = split_by_dependencies(function, assignment, effects)
        parts = outline(function, assignment, signatures) if assignment.streams else [function]
        functions.update({part.name: part for part in parts})
    return Module(functions)


def _single_launch(placed: Function, source: Function) -> SingleLaunch | None:
    ops = [op for op in placed.ops if op.definition not in (CONST, device_ops.TO_DEVICE)]
    ops = [op for op in ops if op.definition is not device_ops.TO_HOST]
    if [op.definition for op in ops] != [device_ops.LAUNCH]:
        return None
    region: DeviceRegion = ops[0].attributes["region"]
    if not set(region.outputs).issuperset(source.returns):
        return None
    inputs = list(map(source.params.index, region.inputs))
    return SingleLaunch(region, inputs, list(map(region.outputs.index, source.returns)))


def _casts_container(op: Op) -> bool:
    """Whether `op` casts a list or an optional. A cast of a tensor may join a native region."""
    return op.definition is control.CAST and not types.is_tensor(op.results[0].type)


class _Placer:
    """Analyses a module that has no streams, and then rewrites its functions, callees first.

    Attributes:
        mixed: The functions that may hold a tensor on a device.
        device_params: For each function that is rewritten, the device that reads each parameter.
    """

    def __init__(self, module: Module, root: str, default: str) -> None:
        self.module, self.effects = module, EffectAnalysis(module)
        functions = module.functions
        self._calls = [op for f in functions.values() for op in f.ops if any(op.callees())]
        steady = self._steady_params()
        self.assignments = {
            name: Assignment(functions, function, default, steady.get(name))
            for name, function in functions.items()
        }
        self.mixed = self._mixed_functions(root)
        self.device_params: dict[str, Sequence[str | None]] = {}

    def _callees_of(self, *definitions: object) -> set[str]:
        return {name for op in self._calls if op.definition in definitions for name in op.callees()}

    def _steady_params(self) -> dict[str, set[Value]]:
        """Return, for each function that runs in a loop, the parameters that never change."""
        bodies = sorted(self._callees_of(*_LOOPS))
        looped = self.module.bottom_up(bodies) if bodies else []
        steady: dict[str, set[Value]] = {function.name: set() for function in looped}
        for name in self._callees_of(control.WHILE):
            body = self.module.functions[name]
            steady[name] = {x for x, y in zip(body.params, body.returns, strict=False) if x is y}
        return steady

    def _mixed_functions(self, root: str) -> set[str]:
        functions = self.module.functions
        mixed = {root} | {
            name
            for name, function in functions.items()
            if self.assignments[name].devices
            or any(op.definition in _RECEIVING for op in function.ops)
        }
        # An op's callees all get the same arguments, and its function gets their results.
        groups = [
            (name, set(op.callees()))
            for name, function in functions.items()
            for op in function.ops
            if any(op.callees())
        ]
        while added := {
            other
            for name, callees in groups
            if not mixed.isdisjoint(callees)
            for other in {name, *callees} - mixed
        }:
            mixed |= added
        return mixed

    def rewrite(self, function: Function) -> Function:
        if function.name not in self.mixed:
            return function
        fetched = range(0)
        if function.name in self._callees_of(*_READING):
            fetched = range(len(function.returns))
        elif function.name in self._callees_of(control.WHILE):
            fetched = range(len(function.returns))[-1:]
        return _FunctionRewriter(self, function).run(fetched)


class _FunctionRewriter:
    """Builds the placed form of one function. Its tables are keyed by the old values."""

    def __init__(self, placer: _Placer, function: Function) -> None:
        self._placer, self._function = placer, function
        self._devices = placer.assignments[function.name].devices
        self._builder = Builder(function.signature, placer.module.signatures)
        self._values = dict(zip(function.params, self._builder.params, strict=True))
        self._on_host: dict[Value, Value] = {}
        self._on_device: dict[tuple[Value, str], Value] = {}
        self._readers: Counter[tuple[Value, str]] = Counter()  # How many launches read each.

    def run(self, fetched_results: Sequence[int]) -> Function:
        function = self._function
        clusters = form_clusters(function, self._devices, self._placer.effects)
        regions = self._regions(clusters)
        for region in regions.values():
            self._readers.update((region.inputs[i], region.device) for i in region.data_inputs)
        for op in function.ops:
            if op.definition is CONST:
                self._on_host[op.results[0]] = self._copy(op, [])[0]
        for first, *_ in clusters:
            if first in regions:
                self._launch(regions[first], first.location)
            else:
                self._host_op(first)
        read_by = {value: device for value, device in self._readers}  # noqa: C416 - a Counter.
        self._placer.device_params[function.name] = list(map(read_by.get, function.params))
        end = function.return_location
        returns = [
            self._to_host(value, end) if position in fetched_results else self._values[value]
            for position, value in enumerate(function.returns)
        ]
        placed = self._builder.finish(returns, end)
        used = {value for op in placed.ops for value in op.operands}.union(returns)
        placed.ops = [x for x in placed.ops if x.definition is not CONST or x.results[0] in used]
        return placed

    def _regions(self, clusters: Sequence[Sequence[Op]]) -> dict[Op, DeviceRegion]:
        """Return the region of each cluster that is on a device, by its first op."""
        function, functions = self._function, self._placer.module.functions
        cluster_of: dict[Op | None, Op] = {op: cluster[0] for cluster in clusters for op in cluster}
        escaping = set(function.returns)
        for cluster in clusters:
            operands = (value for op in cluster for value in op.operands)
            escaping.update(x for x in operands if cluster_of.get(x.op) is not cluster[0])
        return {
            cluster[0]: make_region(
                self._devices[cluster[0]],
                cluster,
                [value for op in cluster for value in op.results if value in escaping],
                function,
                functions,
            )
            for cluster in clusters
            if cluster[0] in self._devices
        }

    def _copy(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        results = self._builder.copy(op, operands)
        self._values.update(zip(op.results, results, strict=True))
        return results

    def _to_host(self, value: Value, location: Location) -> Value:
        new = self._values[value]
        is_text = types.dtype_of(types.innermost_type(new.type)) == dtypes.STRING
        if value not in self._on_host and types.is_data(new.type) and not is_text:
            (self._on_host[value],) = self._builder.emit(device_ops.TO_HOST, [new], {}, location)
        return self._on_host.get(value, new)

    def _to_device(
        self, values: Sequence[Value], device: str, location: Location, by_launch: bool = False
    ) -> None:
        if values := [value for value in values if (value, device) not in self._on_device]:
            operands = [self._values[value] for value in values]
            attributes = {"device": device, "by_launch": by_launch}
            results = self._builder.emit(device_ops.TO_DEVICE, operands, attributes, location)
            self._on_device.update(zip([(x, device) for x in values], results, strict=True))

    def _launch(self, region: DeviceRegion, location: Location) -> None:
        device, data = region.device, [region.inputs[position] for position in region.data_inputs]
        for value in data:
            if self._readers[value, device] > 1:  # Alone, so that it holds up no other launch.
                self._to_device([value], device, location)
        left_to_launch = {value for value in data if (value, device) not in self._on_device}
        self._to_device(data, device, location, by_launch=True)
        operands = [self._values[value] for value in region.inputs]
        for position in region.data_inputs:
            key = region.inputs[position], device
            operands[position] = self._on_device[key]
            if key[0] in left_to_launch:  # No other op may take it to be on the device.
                del self._on_device[key]
        for position in region.static_inputs:
            operands[position] = self._to_host(region.inputs[position], location)
        results = self._builder.emit(device_ops.LAUNCH, operands, {"region": region}, location)
        for old, new in zip(region.outputs, results, strict=True):
            self._values[old] = self._on_device[old, device] = new
            new.name = old.name

    def _host_op(self, op: Op) -> None:
        """Copy an op of the host, with transfers for the operands that it reads."""
        operands, callee = [self._values[value] for value in op.operands], next(op.callees(), None)
        read = self._read_if_passing_on(op, callee)
        for position in range(len(operands)) if read is None else read:
            operands[position] = self._to_host(op.operands[position], op.location)
        if read is not None and callee is not None:
            self._pass_on_device(op, callee, operands)
        if read is not None and op.definition in _LIST_KERNELS:
            op = attrs.evolve(op, fixed_cost=True)  # So that it joins no native region.
        results = self._copy(op, operands)
        if (read is None and op.definition not in _RECEIVING) or op.definition is lists.LENGTH:
            self._on_host.update(zip(op.results, results, strict=True))

    def _read_if_passing_on(self, op: Op, callee: str | None) -> Sequence[int] | None:
        """Return the operands that the host reads, or None unless `op` passes device tensors on."""
        if op.definition in _LIST_KERNELS:
            is_placed = op in self._placer.assignments[self._function.name].reasons
            return _LIST_KERNELS[op.definition] if is_placed else None
        if op.definition is control.SET_PROMISE or _casts_container(op):
            return ()
        if callee in self._placer.mixed and op.definition not in _READING:
            return (0,) if op.definition in _SELECTING else ()
        return None

    def _pass_on_device(self, op: Op, callee: str, operands: list[Value]) -> None:
        """Move what a callee reads on a device there now, if it is a constant or for a loop."""
        wanted = self._placer.device_params.get(callee, ())
        # Whatever comes before them, the last operands match the last parameters.
        for position, device in zip(range(len(operands))[::-1], wanted[::-1], strict=False):
            value = op.operands[position]
            if device is None or has_few_elements(value) or not types.is_tensor(value.type):
                continue
            self._readers[value, device] += 1
            if op.definition in _LOOPS or value.constant is not None:
                self._to_device([value], device, op.location)
                operands[position] = self._on_device[value, device]
