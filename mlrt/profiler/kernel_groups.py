"""Groups a profile's kernels by where they come from: a model's layer, or a line of source."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs

from mlrt.profiler.records import Kernel, Subject, totals_of

_NODE = re.compile(r'(.*?), node "(.*)"', re.DOTALL)
_PRODUCT = re.compile(r"\.(?:\w*matmul|conv(?!ert)|einsum|dot)")
_LINE = re.compile(r"(.*?:\d+)(?::\d+)?", re.DOTALL)
_NUMBERED = re.compile(r"(?:.*[._])?\d+")  # A repeated block's scope, such as "layer.3".
_MAX_DEPTH = 16  # Of the scopes that are told apart.
_MAX_SEPARATE_NODES = 24  # So few, as in a classical model, are a group each.
_MAX_LAYER_SHARE = 1 / 3  # A scope with more of a model's kernels is divided, unless numbered.


@attrs.frozen(eq=False)
class Group:
    """Kernels from one place, by their indices, the most time-consuming first."""

    name: str  # With the model's file or the region, where that tells groups apart.
    scope: str  # The layer or the line alone.
    kernels: list[int]
    total: float  # In an average call.


def is_product(name: str) -> bool:
    """Whether the kernel of this name is a matrix product or a convolution."""
    return _PRODUCT.search(name) is not None


def _origins(kernels: Sequence[Kernel]) -> Iterator[tuple[int, tuple[str, str]]]:
    """Yield each kernel's index, with its model's file and its layer; or no file, and its line."""
    unscoped: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)  # By function too.
    scopes: defaultdict[str, dict[int, tuple[str, ...]]] = defaultdict(dict)  # By file and index.
    for index in sorted(range(len(kernels)), key=lambda index: kernels[index].index):
        kernel = kernels[index]
        if not (match := _NODE.fullmatch(kernel.location)):
            line = _LINE.fullmatch(kernel.location)
            yield index, ("", line[1] if line else kernel.location)
            continue
        # A TFLite node is "OPERATOR -> result", and a result has the names of all that it fused.
        file, node = match[1], match[2].rpartition(" -> ")[2].partition(";")[0]
        if scope := node.rpartition("/")[0].strip("/"):
            scopes[file][index] = tuple(scope.split("/", _MAX_DEPTH))
        else:
            unscoped[file, kernel.function][index] = node
    for (file, _), nodes in unscoped.items():
        yield from ((index, (file, layer)) for index, layer in _unscoped_layers(nodes, kernels))
    for file, paths in scopes.items():
        yield from ((index, (file, layer)) for index, layer in _layers(paths))


def _unscoped_layers(
    nodes: Mapping[int, str], kernels: Sequence[Kernel]
) -> Iterator[tuple[int, str]]:
    """Group nodes with names such as "Conv_12". Among many, each product starts a layer."""
    are_few = len(set(nodes.values())) <= _MAX_SEPARATE_NODES
    layers: list[list[int]] = []
    for index in nodes:
        if are_few or not layers or is_product(kernels[index].name):
            layers.append([])
        layers[-1].append(index)
    for layer in layers:
        ends = dict.fromkeys([nodes[layer[0]], nodes[layer[-1]]])
        yield from ((index, " to ".join(ends)) for index in layer)


def _layers(paths: Mapping[int, tuple[str, ...]]) -> Iterator[tuple[int, str]]:
    """Cut each kernel's path of scopes at the first that is numbered, or that is small enough."""
    sizes = Counter(path[:end] for path in paths.values() for end in range(1, len(path) + 1))
    for index, path in paths.items():
        ends = (
            end
            for end, scope in enumerate(path, 1)
            if _NUMBERED.fullmatch(scope) or sizes[path[:end]] <= _MAX_LAYER_SHARE * len(paths)
        )
        yield index, "/".join(path[: next(ends, None)])


def group_kernels(subject: Subject) -> list[Group]:
    """Return the groups, the most time-consuming first."""
    kernels = subject.kernels
    members: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, origin in sorted(_origins(kernels)):
        members[origin].append(index)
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
