"""From a Python function to a module."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt import passes
from mlrt.api.kernels import TensorSpec, _type_of
from mlrt.api.program import Program
from mlrt.ir.graph import ENTRY, Module, output_name
from mlrt.tracing import table, tracer  # noqa: F401
from mlrt.tracing.scope import Scope, Trace
from mlrt_ops import types


def record(fn: Callable[..., Any], *examples: Any) -> Module:
    """The module as traced, before any pass."""
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("mlrt.tracing.numpy")
    with Scope(Trace()).recording() as scope:
        params = [
            scope.builder.parameter(
                _type_of(x) if isinstance(x, TensorSpec) else types.type_of(np.asarray(x))
            )
            for x in examples
        ]
        result = fn(*(tracer.Tracer(p, tracer.Memory(scope, "an argument")) for p in params))
        items = result if isinstance(result, tuple | list) else [result]
        returns = [tracer.asarray(x).value for x in items]
    scope.finish(ENTRY, params, returns, outputs=list(map(output_name, range(len(returns)))))
    return Module(scope.trace.functions)


def trace(fn: Callable[..., Any], *examples: Any) -> Program:
    return Program(passes.optimize(record(fn, *examples)))
