"""The parallel tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from mlrt.errors import Error, InputError, printable
from mlrt.tracing.errors import trace_error
from mlrt.tracing.tracer import dim_of
from mlrt.values import pytrees
from mlrt.values.active_trace import RECORDER


def mistake(problem: str) -> Error:
    return trace_error(problem) if RECORDER.get() else InputError(printable(problem))


@dataclasses.dataclass(frozen=True, eq=False)
class ParallelTensor:
    """A tensor with one component for each replica. `Replicas` makes them, and computes on them.

    Being a dataclass, it can be an argument, a result, or part of the state of a loop.
    """

    components: tuple[Any, ...]

    @property
    def dtype(self) -> Any:
        return self._common("dtype", [np.result_type(x) for x in self.components])

    @property
    def shape(self) -> Any:
        """It is an error to ask if the components differ, as they do after an uneven split."""
        shapes = [np.shape(x) for x in self.components]
        self._common("shape", [tuple(map(dim_of, shape)) for shape in shapes])
        return shapes[0]

    @staticmethod
    def _common(what: str, found: list[Any]) -> Any:
        for index, each in enumerate(found):
            if each != found[0]:
                raise mistake(f"replica 0 has {what} {found[0]}, but replica {index} has {each}")
        return found[0]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise mistake("a parallel tensor is not one array: unpack it, or use it in Replicas.run")


def mapped(change: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """`tree` with each leaf changed. A parallel tensor counts as one leaf."""
    if isinstance(tree, ParallelTensor) or (found := pytrees.parts(tree)) is None:
        return change(tree)
    pytrees.check_depth(depth)
    kind, keys, items = found
    changed = [mapped(change, item, depth + 1) for item in items]
    return pytrees.build((kind, keys, (None,) * len(keys)), iter(changed))
