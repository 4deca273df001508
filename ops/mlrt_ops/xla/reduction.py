"""Rules for the kernels that work along an axis: reductions, normalizations, scans and sorts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core import dtypes, types
from mlrt_ops.xla.rules import Traced, Use, convert, divide, extreme, rule, wide_dtype, widen

_FOLDS: dict[str, Callable[..., Traced]] = {
    "add": jnp.sum,
    "multiply": jnp.prod,
    "maximum": functools.partial(extreme, jnp.max),
    "minimum": functools.partial(extreme, jnp.min),
    "logical_and": jnp.all,
    "logical_or": jnp.any,
}
_SCANS: dict[str, Callable[..., Traced]] = {
    "add": lax.cumsum,
    "multiply": lax.cumprod,
    "maximum": lax.cummax,
    "minimum": lax.cummin,
}


def _in_result_dtype(use: Use, x: Traced) -> Traced:
    return convert(x, wide_dtype(use.dtype))


def _fold(use: Use, x: Traced, axis: Any, ufunc: str, **_: Any) -> Traced:
    x = _in_result_dtype(use, x)
    return _FOLDS[ufunc](x, axis if x.ndim else None).reshape(use.shape)


def _define_fold(ufunc: str, *names: str) -> None:
    @rule(*names, takes_complex=ufunc in ("add", "multiply"))
    def fold(use: Use, x: Traced, axis: Any, **_: Any) -> Traced:
        return _fold(use, x, axis, ufunc)


_define_fold("add", "np.sum")
_define_fold("multiply", "np.prod")
_define_fold("maximum", "np.max", "nn.reduce_max")
_define_fold("minimum", "np.min", "nn.reduce_min")
_define_fold("logical_and", "np.all")
_define_fold("logical_or", "np.any")
rule("np.reduce", declines=lambda x, ufunc, **_: None if ufunc in _FOLDS else f"for {ufunc}")(_fold)


@rule("np.mean", takes_complex=True)
def _mean(use: Use, x: Traced, axis: Any, keepdims: bool) -> Traced:
    total = _fold(use, x, axis, "add")
    return divide(total, x.size // total.size)


@rule("np.argmax")
def _argmax(use: Use, x: Traced, axis: int | None, keepdims: bool) -> Traced:
    return jnp.argmax(widen(x), axis if x.ndim else None).reshape(use.shape)


@rule("np.argmin")
def _argmin(use: Use, x: Traced, axis: int | None, keepdims: bool) -> Traced:
    return jnp.argmin(widen(x), axis if x.ndim else None).reshape(use.shape)


@rule("mlrt.sum_to", takes_complex=True)
def _sum_to(use: Use, x: Traced, shape: object) -> Traced:
    aligned = (1,) * (x.ndim - len(use.shape)) + use.shape
    return _fold(use, x, [axis for axis, size in enumerate(aligned) if size == 1], "add")


@rule("nn.extent")
def _extent(use: Use, x: Traced, axis: Any) -> Traced:
    ends = (jnp.min, jnp.max)
    return jnp.stack([extreme(end, x, axis, keepdims=axis is not None, initial=0) for end in ends])


@rule("nn.softmax")
def _softmax(use: Use, x: Traced, axis: int) -> Traced:
    x = widen(x)
    powers = jnp.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@rule("nn.layer_norm")
def _layer_norm(
    use: Use, x: Traced, scale: Traced, bias: Traced, axis: int, epsilon: float
) -> Traced:
    x, axes = widen(x), tuple(range(axis % x.ndim, x.ndim))
    count = x.size // x.sum(axes).size
    centred = x - divide(x.sum(axes, keepdims=True), count)
    variance = (centred * centred).mean(axes, keepdims=True)
    return centred / jnp.sqrt(variance + epsilon) * widen(scale) + widen(bias)


def _scan(use: Use, x: Traced, axis: tuple[int], ufunc: str) -> Traced:
    x = _in_result_dtype(use, x)
    return _SCANS[ufunc](x.astype(np.uint8) if x.dtype == dtypes.BOOL else x, axis[0] % x.ndim)


rule("np.accumulate", declines=lambda x, ufunc, **_: None if ufunc in _SCANS else f"for {ufunc}")(
    _scan
)
rule("np.cumsum", takes_complex=True)(lambda use, x, axis: _scan(use, x, axis, "add"))
rule("np.cumprod", takes_complex=True)(lambda use, x, axis: _scan(use, x, axis, "multiply"))


@rule("mlrt.recur", takes_complex=True)
def _recur(use: Use, factors: Traced, addends: Traced, axis: int) -> Traced:
    def compose(first: tuple[Traced, Traced], then: tuple[Traced, Traced]) -> Any:
        return first[0] * then[0], then[0] * first[1] + then[1]

    steps = (_in_result_dtype(use, factors), _in_result_dtype(use, addends))
    return lax.associative_scan(compose, steps, axis=axis % addends.ndim)[1]


# JAX sorts as NumPy's stable sort does: NaN comes last, and the two zeros are equal.
@rule("np.sort")
def _sort(use: Use, x: Traced, stable: bool, axis: int) -> Traced:
    return jnp.sort(widen(x), axis, stable=True)


@rule("np.argsort")
def _argsort(use: Use, x: Traced, stable: bool, axis: int) -> Traced:
    return jnp.argsort(widen(x), axis, stable=True)


@rule("nn.top_k")
def _top_k(use: Use, x: Traced, k: object, axis: int, largest: bool) -> Traced:
    keys = widen(x)
    if largest:  # `lax.top_k` would put NaN first.
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return lax.slice_in_dim(jnp.argsort(keys, axis, stable=True), 0, use.shape[axis], axis=axis)


@rule(
    "np.searchsorted",
    declines=lambda *operands, side: (
        "for two dtypes" if len(set(map(types.dtype_of, operands))) > 1 else None
    ),
)
def _searchsorted(use: Use, table: Traced, values: Traced, side: str) -> Traced:
    return jnp.searchsorted(widen(table), widen(values), side)


def _define_transform(name: str) -> None:
    @rule(f"np.fft.{name}", takes_complex=True)
    def transform(use: Use, x: Traced, n: tuple[int] | None, axis: int, norm: str) -> Traced:
        is_real = name == "rfft"
        dtype = dtypes.real_part(use.dtype) if is_real else np.result_type(use.dtype, np.complex64)
        return getattr(jnp.fft, name)(convert(x, dtype), n[0] if n else None, axis, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _define_transform(_name)
