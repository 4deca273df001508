"""Rules of the kernels that are linear in each operand: products, sliding sums and transforms."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.common import (
    each,
    eye,
    fitted,
    holomorphic,
    indices,
    least,
    sum_to,
    sum_to_shape,
)
from mlrt_ops.gradients.terms import Rule, Term, call, nn, xp


def _rows(x: Term) -> Term:
    height = dims.product(x.shape[:-1]) if x.is_ranked else xp.prod(xp.shape(x)[:-1])
    return x.reshape([height, x.shape[-1] if x.is_ranked else x.length(-1)])


def _matmul(at: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    a, b = y.like(a), y.like(b)
    if b.rank == 1:
        return g[..., None] * b if at == 0 else g.flat() @ _rows(a)
    if b.rank == 2:  # One product over the whole stack, and not a stack of products to add up.
        return _rows(a).T @ _rows(g) if at else g @ b.T
    if a.rank == 1:
        return a[:, None] * g[..., None, :] if at else sum_to((b @ g[..., None])[..., 0], a)
    if at == 0:
        return sum_to(g @ b.T, a, (*y.shape[:-1], a.shape[-1]))
    return sum_to(a.T @ g, b, (*y.shape[:-2], *b.shape[-2:]))


MATMUL = holomorphic(_matmul)


def einsum(labels: Callable[[str, Sequence[int]], tuple[list[list[Any]], list[Any]]]) -> Rule:
    """`labels` parses subscripts."""

    def rule(at: int, g: Term, y: Term, *operands: Term, subscripts: str) -> Term:
        inputs, output = labels(subscripts, [x.rank for x in operands])
        used = dict.fromkeys(label for term in inputs for label in term)
        if len(used) + len(inputs[at]) > len(string.ascii_letters):
            raise RuleError("its gradient needs more subscripts than there are letters")
        spare = iter(string.ascii_letters)
        letters = dict(zip(used, spare, strict=False))
        others = ["".join(letters[label] for label in term) for term in (*inputs, output)]
        own, x = others.pop(at), operands[at]
        sizes = dict(zip(own, x.shape, strict=True))
        met = "".join(letter for letter in sizes if any(letter in term for term in others))
        factors = [y.like(other) for index, other in enumerate(operands) if index != at]
        found = xp.einsum(*factors, g, subscripts=f"{','.join(others)}->{met}")
        found = found[tuple(slice(None) if letter in met else None for letter in sizes)]
        shape = tuple(sizes.values())
        if found.shape != shape:
            found = nn.expand(found, shape=shape)
            found = sum_to_shape(found, shape, found.shape)
        if len(sizes) == len(own):
            return found
        # A repeated subscript reads a diagonal.
        fresh = [c if c not in own[:index] else next(spare) for index, c in enumerate(own)]
        pairs = [c + new for c, new in zip(own, fresh, strict=True) if c != new]
        eyes = [y.like(eye(y, sizes[pair[0]])) for pair in pairs]
        terms = ",".join(["".join(sizes), *pairs])
        return xp.einsum(found, *eyes, subscripts=f"{terms}->{''.join(fresh)}")

    return holomorphic(rule)


def sliding(correlates: bool) -> Rule:
    def rule(at: int, g: Term, y: Term, a: Term, v: Term, mode: str) -> Term:
        first, second = a.length(0), v.length(0)
        shorter = least(first, second)
        # NumPy swaps the operands of a correlation if the second is longer, and reverses it.
        swapped = least(second - shorter, 1) if correlates else 0
        before = {"full": 0, "same": (shorter - 1 + swapped) // 2, "valid": shorter - 1}[mode]
        whole = g.padded(0, before, first + second - 1 - y.length(0) - before)
        if at == 0:
            return xp.correlate(whole, y.like(v[::-1].conj() if correlates else v), mode="valid")
        found = xp.correlate(whole, y.like(a), mode="valid")
        return found[::-1].conj() if correlates else found

    return rule


def fourier(name: str) -> Rule:
    def rule(g: Term, y: Term, x: Term, n: Any, axis: int, norm: str) -> Term:
        norm = {"backward": "forward", "forward": "backward"}.get(norm, norm)
        if name != "irfft":
            points = [x.shape[axis]] if n is None else n
            back = call(
                f"np.fft.{'fft' if name == 'ifft' else 'ifft'}", g, n=points, axis=axis, norm=norm
            )
            return fitted(back, axis, x.shape[axis])
        back = xp.fft.rfft(g, axis=axis, norm=norm)
        # All but the first and the middle frequency stand for two.
        twice = indices(x, back.shape[axis]) * 2
        mirrored = (twice > 0) & (twice < y.length(axis))
        after = x.rank - 1 - type_rules.normalize_axis(axis, x.rank)
        back = xp.where(mirrored.reshape([-1, *[1] * after]), back * 2, back)
        return fitted(back, axis, x.shape[axis])

    return each(rule)


def interp(at: int, g: Term, y: Term, *operands: Term) -> Any:
    def interpolated(own: Term) -> Term:
        x, points, values = (own if n == at else other for n, other in enumerate(operands))
        x, points = x.astype(dtypes.F64), points.astype(dtypes.F64)
        found = xp.searchsorted(points, x, side="right")
        low, high = xp.maximum(found - 1, 0), xp.minimum(found, points.length(0) - 1)
        start, between = xp.take(points, low), high > low
        width = xp.where(between, xp.take(points, high) - start, 1)
        part = xp.where(between, x - start, 0) / width
        return xp.take(values, low) * (1 - part) + xp.take(values, high) * part

    return g.emitter.pull(interpolated, operands[at], g)


def _histogram(g: Term, y: Term, x: Term, edges: Term, weights: Term) -> Term:
    on_last_edge = xp.equal(x, edges[-1]).astype(dtypes.I64)
    return xp.take(g.padded(0, 1, 1), xp.searchsorted(edges, x, side="right") - on_last_edge)


HISTOGRAM = each(None, None, _histogram)
