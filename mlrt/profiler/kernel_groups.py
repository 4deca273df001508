"""Groups a profile's kernels by where they come from: a model's layer, or a line of source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import attrs

from mlrt.profiler.records import Kernel

_NODE = re.compile(r'(.*?), node "(.*)"', re.DOTALL)
_LINE = re.compile(r"(.*?:\d+)(?::\d+)?", re.DOTALL)
# A numbered scope, as exporters name repeated blocks: "layer.3", "layer1.0", "block_12_expand".
_NUMBERED = re.compile(r"(.*?[A-Za-z][._/]?\d+(?:[./]\d+)*)(?:[._/]|$)", re.DOTALL)


@attrs.frozen
class Group:
    """Kernels from one place, by their indices, the most time-consuming first."""

    name: str  # With the model's file, if the kernels come from several models.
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


def group_kernels(kernels: Sequence[Kernel]) -> list[Group]:
    """Return the groups, the most time-consuming first."""
    members: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        members[_origin(kernel)].append(index)
    has_several_models = len({file for file, _ in members} - {""}) > 1
    groups = (
        Group(
            f"{file}: {name}" if file and has_several_models else name,
            indices,
            sum(kernels[index].total for index in indices),
        )
        for (file, name), indices in members.items()
    )
    return sorted(groups, key=lambda group: -group.total)
