"""The result of `explain`: the regions that a call runs as, and why each is or is not native."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from mlrt import formatting
from mlrt.costmodel import abstract_devices, cost_query
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.placements import Backend, PlacedOp, Placements
from mlrt.ir import device_ops
from mlrt.plan.native_mode import NativeMode
from mlrt.runtime.entry import Entry
from mlrt_ops.core.device_tensor import HOST
from mlrt_ops.cpu.availability import unavailable_reason

_MAX_LISTED_REGIONS = 30
_MAX_LISTED_REASONS = 10
_MAX_REGIONS_PER_REASON = 3
_MAX_LISTED_ASSUMPTIONS = 5


@attrs.frozen
class Region:
    """Adjacent ops of one function that run in the same way.

    Attributes:
        backend: "native" for generated machine code, "numpy" for built-in kernels that run one by
            one, "user" for one of your kernels, or "control" for a branch, a loop or a wait that
            is driven from Python. A placed program also has "xla" for a launch, and "transfer".
        cost_s: Its predicted time on one worker, over all its runs in a call, with any waiting.
            That of a branch or a loop does not include the functions that it calls.
        location: Where its first op is, in the source or the model.
        reason: Why it is not native or on its device, or None if it is. For a transfer, what moves.
        function: The function that it is in.
        ops: The name of each of its ops, or fused groups of ops.
        device: The name of the device that it runs on, or for a transfer that it moves to.
    """

    backend: str
    cost_s: float
    location: str
    reason: str | None
    function: str
    ops: tuple[str, ...] = attrs.field(repr=lambda ops: f"<{formatting.plural(len(ops), 'op')}>")
    device: str = HOST


class Explanation:
    """How a call runs. Get one from `Program.explain`, and print it for a table.

    Attributes:
        native_share: The share of the predicted compute that is in native regions, from 0 to 1.
            Time spent waiting does not count. A launch counts as native, at the host's speed.
        regions: The call's regions, function by function, each in program order.
    """

    def __init__(self, native_share: float, regions: Sequence[Region], summary: dict[str, Any]):
        self.native_share, self.regions, self._summary = native_share, tuple(regions), summary

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as the JSON object that `mlrt explain --json` prints."""
        regions = [attrs.asdict(region) | {"ops": list(region.ops)} for region in self.regions]
        return copy.deepcopy(self._summary) | {
            "native_share": self.native_share,
            "regions": regions,
        }

    def __str__(self) -> str:
        sections = _region_table(self.regions) + _reasons(self.regions)
        sections += _masks_section(self._summary["masks"])
        return "\n".join(self._headline() + sections + _assumptions(self._summary["assumptions"]))

    __repr__ = __str__

    def _headline(self) -> list[str]:
        summary = self._summary
        inputs = ", ".join(f"{name}: {type}" for name, type in summary["inputs"].items())
        native_count = sum(region.backend == Backend.NATIVE for region in self.regions)
        path = "inline, on the calling thread" if summary["inline"] else "under the scheduler"
        lines = formatting.paragraph(f"@{summary['function']}({inputs})")
        lines += formatting.paragraph(
            _device_headline(self.regions)
            or f"{self.native_share:.0%} of its compute is native, in {native_count:,} of "
            f"{formatting.plural(len(self.regions), 'region')}. A blocking call runs {path}, in "
            f"about {formatting.duration(summary['predicted_s'] * 1e9)}."
        )
        if names := ", ".join(summary["assumed_inputs"]):
            lines += formatting.paragraph(
                f"Sizes of 1 were assumed for {names}: give their shapes."
            )
        if note := cost_query.assumed_shapes_note(summary["assumed_shapes"]):
            lines += formatting.paragraph(note)
        return lines


def _device_headline(regions: Sequence[Region]) -> str:
    """Return the summary of a placed call, or "" for one that launches nothing."""
    devices = [region.device for region in regions if region.backend == Backend.XLA]
    transfers = sum(region.backend == Backend.TRANSFER for region in regions)
    on_host = len(regions) - len(devices) - transfers
    return "".join(devices) and (
        f"It has {formatting.plural(len(devices), 'region')} on "
        f"{' and '.join(dict.fromkeys(devices))}, {on_host:,} on the host, and "
        f"{formatting.plural(transfers, 'transfer')}. {abstract_devices.NOTE}"
    )


def explain(entries: Sequence[Entry], question: cost_query.Question) -> Explanation:
    """Explain a call of the first of `entries` that the question's shapes fit."""
    unavailable = None
    if entries[0].plan.mode is not NativeMode.OFF and (reason := unavailable_reason()):
        unavailable = f"this process cannot load native code: {reason}"
    answer = cost_query.predict(entries, question, unavailable)
    prediction = answer.prediction
    regions = list(prediction.interpreter.placements.regions())
    ops = [op for region in regions for op in region]
    compute_ns = sum(op.compute_ns for op in ops)
    native_ns = sum(op.compute_ns for op in ops if op.placement.backend is Backend.NATIVE)
    summary = answer.summary | {
        "predicted_s": prediction.ns / 1e9,
        "inline": prediction.is_inline,
        "assumptions": cost_query.assumptions_of(prediction),
        "masks": list(_masks(answer.subject.entry, prediction.interpreter.placements)),
    }
    device_ns = prediction.interpreter.device_work_ns
    share = (native_ns + device_ns) / (compute_ns + device_ns) if compute_ns + device_ns else 0.0
    entry = answer.subject.entry
    described = [_region(ops, entry) for ops in regions]
    if not entry.keeps_outputs:
        described += _transfer_of_outputs(entry, prediction.interpreter.outputs)
    return Explanation(share, described, summary)


def _transfer_of_outputs(entry: Entry, outputs: Sequence[AbstractValue]) -> list[Region]:
    reason, location = abstract_devices.describe_transfer(outputs, HOST), entry.signature.location
    ops = (device_ops.TO_HOST.name,)
    return [Region("transfer", 0.0, str(location), reason, entry.name, ops)] if reason else []


def _masks(entry: Entry, placements: Placements) -> Iterator[dict[str, Any]]:
    """Yield, for each function that applies a mask, whether it skips the masked positions."""
    for region, input_types in placements.input_types.items():
        if region.may_have_mask and (found := entry.runner_of(region).masks.describe(input_types)):
            skips = isinstance(found, list)
            yield {
                "function": region.function_name,
                "skips": skips,
                "inputs": list(map(region.input_name, found)) if isinstance(found, list) else [],
                "reason": None if skips else found,
            }


def _masks_section(masks: Sequence[dict[str, Any]]) -> list[str]:
    lines = []
    for mask in masks:
        outcome = f"computes every position: {mask['reason']}."
        if mask["skips"]:
            outcome = (
                f"skips the positions that are masked by {' and '.join(mask['inputs'])}. Unless "
                "their values were given, the times above are for a call with none."
            )
        lines += formatting.paragraph(f"@{mask['function']} {outcome}", "  ")
    return formatting.section("Masks", lines, 0) if lines else []


def _region(ops: Sequence[PlacedOp], entry: Entry) -> Region:
    placement, first = ops[0].placement, ops[0].op
    names, device = tuple(op.op_id.name for op in ops), HOST
    if first.definition is device_ops.LAUNCH:
        launched = first.attributes["region"]
        names, device = tuple(op.name for op in launched.ops), launched.device
    elif first.definition is device_ops.TO_DEVICE:
        device = first.attributes["device"]
    reasons = (entry.host_reasons.get((x.op.location, x.op.name)) for x in ops)
    return Region(
        backend=placement.backend.value,
        cost_s=sum(op.compute_ns + op.wait_ns for op in ops) / 1e9,
        location=ops[0].op_id.location,
        reason="; ".join(dict.fromkeys(filter(None, reasons))) or placement.reason,
        function=placement.function,
        ops=names,
        device=device,
    )


def _has_cost(region: Region) -> bool:
    """Whether the time of `region` is known. That of a device is known only if it is given."""
    return region.backend not in (Backend.XLA, Backend.TRANSFER) or region.cost_s > 0


def _describe_ops(region: Region) -> str:
    if len(region.ops) <= 2:
        return ", ".join(region.ops)
    commonest = ", ".join(name for name, _ in Counter(region.ops).most_common(3))
    return f"{len(region.ops):,} ops: {commonest}"


def _region_table(regions: Sequence[Region]) -> list[str]:
    by_cost = sorted(range(len(regions)), key=lambda i: (_has_cost(regions[i]), -regions[i].cost_s))
    listed = sorted(by_cost[:_MAX_LISTED_REGIONS])
    total_s, are_all_known = sum(x.cost_s for x in regions), all(map(_has_cost, regions))
    rows = [
        (
            str(index + 1),
            region.device if (region := regions[index]).backend == Backend.XLA else region.backend,
            formatting.duration(region.cost_s * 1e9) if _has_cost(region) else "?",
            formatting.share(region.cost_s, total_s) if are_all_known else "?",
            _describe_ops(region),
            formatting.short_location(region.location),
        )
        for index in listed
    ]
    header = ("#", "runs in", "cost", "share", "ops", "from")
    title = "Regions" if len(listed) == len(regions) else "The costliest regions"
    table = formatting.table(header, rows, "rlrrlp")
    return formatting.section(title, table, len(regions) - len(listed)) if rows else []


def _reasons(regions: Sequence[Region]) -> list[str]:
    """Return the section that lists each reason once, costliest first, with its regions."""
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    costs_s: defaultdict[str, float] = defaultdict(float)
    for number, region in enumerate(regions, 1):
        if region.reason is not None:
            numbers[region.reason].append(number)
            costs_s[region.reason] += region.cost_s
    lines = []
    for reason in sorted(costs_s, key=lambda reason: -costs_s[reason])[:_MAX_LISTED_REASONS]:
        which = ", ".join(f"#{number}" for number in numbers[reason][:_MAX_REGIONS_PER_REASON])
        if (more := len(numbers[reason]) - _MAX_REGIONS_PER_REASON) > 0:
            which += f" and {more} more"
        cost = formatting.duration(costs_s[reason] * 1e9)
        which += f" ({cost})" if _has_cost(regions[numbers[reason][0] - 1]) else ""
        lines += formatting.paragraph(f"{which}: {reason}.", "  ")
    omitted = len(costs_s) - _MAX_LISTED_REASONS
    is_placed = any(region.backend == Backend.XLA for region in regions)
    title = "Transfers, and why ops are on the host" if is_placed else "Why they are not native"
    return formatting.section(title, lines, omitted) if lines else []


def _assumptions(assumptions: Sequence[dict[str, Any]]) -> list[str]:
    """Return the section on assumed shapes, branches and trips. Times change no region."""
    relevant = [assumption for assumption in assumptions if assumption["option"] != "time"]
    lines = []
    for assumption in relevant[:_MAX_LISTED_ASSUMPTIONS]:
        lines += formatting.paragraph("{name} at {location} {what}".format(**assumption), "  ")
    omitted = len(relevant) - _MAX_LISTED_ASSUMPTIONS
    return formatting.section("Assumed", lines, omitted) if lines else []
