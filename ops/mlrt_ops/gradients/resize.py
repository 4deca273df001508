"""Gradient rules: resize."""

from __future__ import annotations

from typing import Any, NoReturn

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import (
    Term,
)
from mlrt_ops.core.types import RuleError


def _resize(name: str, g: Term, y: Term, x: Term, *scaling: Term, **given: Any) -> Term:
    size = [x.shape[axis] for axis in given["axes"] or range(x.rank)]
    if not scaling:
        scaling = (g.like([], dtypes.F32),) * 2
    return g.emitter.emit(name, [g, *scaling], given | {"size": size, "fill": 0.0})


def resize(at: int, g: Term, y: Term, x: Term, *scaling: Term, **given: Any) -> Term | None:
    return _settings(at) if at else _resize("nn.rescale_transpose", g, y, x, *scaling, **given)


def resize_transpose(at: int, g: Term, y: Term, x: Term, *rest: Term, **given: Any) -> Term | None:
    return _settings(at) if at else _resize("nn.rescale", g, y, x, *rest, **given)


def _settings(at: int) -> NoReturn:
    raise RuleError(f"it has no gradient by its {'scales' if at == 1 else 'region'}")
