"""The Array API standard's namespace for traced arrays.

It mirrors NumPy, but does not rely on NumPy's dispatch. So `xp.zeros(n)` and `xp.asarray(x)` return
traced arrays without `like=`.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy import creation, shapes, sorting
from mlrt.tracing.numpy.support.arrays import iota
from mlrt.tracing.numpy.support.casts import as_tracer, cast
from mlrt.tracing.numpy.support.checks import check_order_and_device
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer

# Functions that return tracers even when no argument is traced.
_CREATION_FUNCTIONS = (
    *(np.asarray, np.array, np.arange, np.empty, np.eye, np.full, np.identity, np.linspace),
    *(np.ones, np.tri, np.zeros),
)


class _Namespace(types.ModuleType):
    """A NumPy module whose functions call the traced implementations, with some `overrides`."""

    def __init__(self, module: types.ModuleType, **overrides: Any) -> None:
        super().__init__(f"mlrt.{module.__name__}")
        self._module = module
        for name, override in overrides.items():
            is_submodule = isinstance(override, _Namespace)
            setattr(self, name, override if is_submodule else _with_dispatch(name, override))

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._module, name)
        if not callable(original) or original not in dispatch.FUNCTIONS:
            return original
        traced = _with_dispatch(name, dispatch.FUNCTIONS[original])

        def call(*args: Any, **kwargs: Any) -> Any:
            if original in _CREATION_FUNCTIONS:
                return traced(*args, **kwargs)
            # NumPy's dispatch looks at only some arguments, and misses the indices of `take`.
            if not tracer.holds_tracers([*args, *kwargs.values()]):
                return original(*args, **kwargs)
            if args and isinstance(args[0], np.ndarray):  # Implementations expect it to be traced.
                args = (as_tracer(args[0]), *args[1:])
            return traced(*args, **kwargs)

        return call


def _with_dispatch(name: str, implementation: Any) -> Any:
    """Wrap an implementation in the argument checks and the error reporting of `dispatch`."""
    return lambda *args, **kwargs: dispatch.call(f"xp.{name}", implementation, args, kwargs)


def _frequencies(
    real: bool, n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None
) -> Any:
    """`rfftfreq` if `real`, and otherwise `fftfreq`."""
    check_order_and_device(device=device)
    n = as_integer(n)
    index = iota(n // 2 + 1 if real else n)
    index = index if real else np.where(index < (n + 1) // 2, index, index - n)
    return cast(index * (1.0 / (n * d)), dtype)


def _from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    source = x if isinstance(x, tracer.Tracer) else np.from_dlpack(x)
    return creation.asarray(source, device=device, copy=copy)


def _standard_sort(function: Any) -> Any:
    """Give `sort` or `argsort` the standard's signature, which is stable by default."""

    def standard(
        x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True
    ) -> Any:
        return tracer.copy(function(x, axis, descending=descending, stable=stable))

    return standard


NAMESPACE = _Namespace(
    np,
    sort=_standard_sort(sorting.sort),
    argsort=_standard_sort(sorting.argsort),
    from_dlpack=_from_dlpack,
    broadcast_shapes=shapes.broadcast_shapes,
    finfo=lambda type, /: np.finfo(type.dtype if isinstance(type, tracer.Tracer) else type),
    iinfo=lambda type, /: np.iinfo(type.dtype if isinstance(type, tracer.Tracer) else type),
    linalg=_Namespace(np.linalg),
    fft=_Namespace(
        np.fft,
        fftfreq=functools.partial(_frequencies, False),
        rfftfreq=functools.partial(_frequencies, True),
    ),
)


@implements(method="__array_namespace__")
def _namespace(x: Any, /, *, api_version: str | None = None) -> Any:
    # NumPy checks the version.
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    return NAMESPACE


@implements(method="to_device", may_alias=True)
def _to_device(x: Any, device: Any, /, *, stream: None = None) -> Any:
    np.empty(0).to_device(device, stream=stream)  # NumPy checks the arguments.
    return x


dispatch.attribute("device")(lambda x: "cpu")
