"""The Array API standard's namespace for traced arrays.

It is NumPy's, except that functions go to our implementations whatever their arguments: so
`xp.zeros(n)` and `xp.asarray(x)` give traced arrays, with no `like=`.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy import creation, ordering, shapes
from mlrt.tracing.numpy.common import any_layout, array, cast, count_up, implements, integer

_MAKERS = (
    *(np.asarray, np.array, np.arange, np.empty, np.eye, np.full, np.identity, np.linspace),
    *(np.ones, np.tri, np.zeros),
)


class _Namespace(types.ModuleType):
    def __init__(self, module: types.ModuleType, **own: Any) -> None:
        super().__init__(f"mlrt.{module.__name__}")
        self._module = module
        for name, function in own.items():
            setattr(
                self,
                name,
                function if isinstance(function, _Namespace) else _routed(name, function),
            )

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if not callable(found) or found not in dispatch.FUNCTIONS:
            return found
        traced = _routed(name, dispatch.FUNCTIONS[found])

        def either(*args: Any, **named: Any) -> Any:
            given = [*args, *named.values()]
            if found in _MAKERS or not tracer.holds_tracers(given):
                return (traced if found in _MAKERS else found)(*args, **named)
            # NumPy looks at only some arguments, and misses the indices of `take`, for one.
            first = array(args[0]) if args and isinstance(args[0], np.ndarray) else None
            return traced(*(args if first is None else (first, *args[1:])), **named)

        return either


def _routed(name: str, function: Any) -> Any:
    return lambda *args, **named: dispatch.call(f"xp.{name}", function, args, named)


def _frequencies(
    real: bool, n: Any, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None
) -> Any:
    any_layout(device=device)
    n = integer(n)
    index = count_up(n // 2 + 1 if real else n)
    index = index if real else np.where(index < (n + 1) // 2, index, index - n)
    return cast(index * (1.0 / (n * d)), dtype)


def _from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    given = x if isinstance(x, tracer.Tracer) else np.from_dlpack(x)
    return creation.asarray(given, device=device, copy=copy)


def _sorter(function: Any) -> Any:
    def standard(
        x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True
    ) -> Any:
        return tracer.copy(function(x, axis, descending=descending, stable=stable))

    return standard


NAMESPACE = _Namespace(
    np,
    sort=_sorter(ordering.sort),
    argsort=_sorter(ordering.argsort),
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
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    return NAMESPACE


@implements(method="to_device", shares=True)
def _to_device(x: Any, device: Any, /, *, stream: None = None) -> Any:
    np.empty(0).to_device(device, stream=stream)
    return x


dispatch.attribute("device")(lambda x: "cpu")
