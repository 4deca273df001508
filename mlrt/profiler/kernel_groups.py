"""Groups a profile's kernels by where they come from: a model's layer, or a line of source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from mlrt.profiler.records import Kernel, Subject, totals_of

_NODE = re.compile(r'(.*?), node "(.*)"', re.DOTALL)
_LINE = re.compile(r"(.*?:\d+)(?::\d+)?", re.DOTALL)
# A numbered scope, as exporters name repeated blocks: "layer.3", "layer1.0", "block_12_expand".
_NUMBERED = re.compile(r"(.*?[A-Za-z][._/]?\d+(?:[./]\d+)*)(?:[._/]|$)", re.DOTALL)


@attrs.frozen(eq=False)
class Group:
    """Kernels from one place, by their indices, the most time-consuming first."""

    name: str  # With the model's file or the region, where that tells groups apart.
    scope: str  # The layer or the line alone.
    kernels: list[int]
    total: float  # In an average call.


def _origin(kernel: Kernel) -> tuple[str, str]:
    """Return the model's file and the layer; or no file, and the source line."""
    if match := _NODE.fullmatch(kernel.location):
        # LiteRT's converter joins the names of the nodes that it fused.
        scope = match[2].partition(";")[0].rpartition("/")[0].strip("/")
        if not scope:  # Names such as "Conv_12" say nothing of layers.
            return match[1], f"all {kernel.name}"
        return match[1], _layer(scope)
    return "", (match[1] if (match := _LINE.fullmatch(kernel.location)) else kernel.location)


def _layer(scope: str) -> str:
    """Cut a path of scopes after the first numbered one. The first may name the model."""
    root, separator, rest = scope.partition("/")
    is_block = re.search(r"\.\d+$", root)
    match = None if is_block else _NUMBERED.match(rest)
    if match:
        return f"{root}{separator}{match[1]}"
    return root if is_block else "/".join(scope.split("/")[:2])


def group_kernels(subject: Subject) -> list[Group]:
    """Return the groups, the most time-consuming first."""
    kernels = subject.kernels
    members: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        members[_origin(kernel)].append(index)
    has_several_models = len({file for file, _ in members} - {""}) > 1
    regions = list(enumerate(totals_of(subject).regions, 1))
    region_of = {index: number for number, x in reversed(regions) for index in x.kernels}
    groups = []
    for (file, layer), indices in members.items():
        name = f"{file}: {layer}" if file and has_several_models else layer
        uses = _uses(kernels, indices, region_of) if file else {"": indices}
        for use, used in uses.items():
            groups.append(Group(name + use, layer, used, sum(kernels[x].total for x in used)))
    return sorted(groups, key=lambda group: -group.total)


def _uses(
    kernels: Sequence[Kernel], indices: list[int], region_of: Mapping[int, int]
) -> dict[str, list[int]]:
    """Divide a layer by region if its nodes repeat: exporters give two models the same names."""
    by_region: defaultdict[int, list[int]] = defaultdict(list)
    for index in indices:
        by_region[region_of.get(index, 0)].append(index)
    nodes = [{(kernels[x].name, kernels[x].location) for x in used} for used in by_region.values()]
    if sum(map(len, nodes)) == len(set().union(*nodes)):
        return {"": indices}
    return {f" (region {number})": used for number, used in by_region.items()}
