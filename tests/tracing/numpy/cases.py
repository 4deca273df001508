"""What is compared with eager NumPy. `oracle` explains the notation."""
# ruff: noqa: E501 - a case is one line.

import numpy as np

from mlrt_ops.kernels.getitem_setitem import COMBINERS
from mlrt_ops.kernels.scans import UFUNCS
from tests.tracing.numpy.oracle import NUMBERS, cases

REAL, ANY = "biufh", NUMBERS + "es"
_UFUNCS = {
    ufunc.__name__: ufunc
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and not ufunc.signature and ufunc is not np.isnat
}


def _kinds(name):
    """The dtype kinds to try. Those for which the ufunc has a loop come first."""
    return NUMBERS + "e" if any(t[0] == "d" for t in _UFUNCS[name].types) else "iub"


def _ufunc(name, ufunc):
    if ufunc.nin == 1:
        return cases("x:*", f"np.{name}(x)", _kinds(name))
    operands = "x:* y:*:in" if name == "ldexp" else "x:* y:*"
    result = cases(operands, f"np.{name}(x, y)", _kinds(name))
    result += cases(operands, f"np.{name}.outer(x, y), np.{name}(x, 3)", _kinds(name))
    if name in UFUNCS:
        code = f"np.{name}.reduce(x, 1), np.{name}.accumulate(x), np.{name}.reduceat(x, [0, 0])"
        kinds = "b" if "equal" in name else _kinds(name).strip("e").replace("h", "")
        result += cases("x:ab", code, kinds, well_behaved=True)
    return result


EACH_UFUNC = [case for name, ufunc in _UFUNCS.items() for case in _ufunc(name, ufunc)]

ELEMENTWISE = [
    *cases(
        "x:* y:*",
        """
        x + y, x - y, x * y, x / y, -x, +y, abs(x)
        x // y, x % y, divmod(x, y)
        x < y, x <= y, x == y, x != y
        x + 1, 2.5 * x, x - 1j, True * y, x / 300
        x[None] ** 2, x ** 0.5, x ** 3, 2.0 ** y, (x + 1) ** 2
        x < 300, -1 == x, x >= 2 ** 70
        x + np.float32(2), x * np.int8(3), np.ones(1, 'u2') + x
        x * x.size, x / y.size, (x.size + 0.5) * y, x > y.size
        np.add(x, y, dtype='c16'), np.multiply(x, 2, signature='DD->D')
        np.add(x, y, dtype='f4', casting='safe')
        np.divide(x, y, out=np.ones_like(x * y, 'c16'), where=y != 0)
        z = x * y; z += 1; z *= z; z
        z = np.zeros_like(x); np.copyto(z, 1); np.copyto(z, x, where=x != 1); z
        np.where(x, x, y), np.where(y, 1, x), np.where(x, 0.5, 2)
        np.select([x > 1, y < 0], [x, 2.5], 1), np.select([x > 1], [y])
        np.isclose(x, y), np.isclose(x, x * 1.001, 0.01, equal_nan=True), np.allclose(x, 1)
        np.array_equal(x, y), np.array_equal(x, x), np.array_equal(x, x, equal_nan=True)
        np.real(x), np.imag(x), x.real, x.imag, x.conj(), x.conjugate(), np.angle(x, True)
        np.iscomplex(x), np.isreal(x), np.iscomplexobj(x), np.isrealobj(x)
        np.nan_to_num(x), np.nan_to_num(y, nan=1, posinf=2, neginf=-2)
        np.round(x), np.around(x, 1), x.round(-1)
        x.astype(bool), np.astype(x, 'c16'), x.itemsize, x.nbytes
        x.astype(y.dtype, casting='safe')
        np.ones(1, np.result_type(x, y, 1.0)), np.can_cast(x, 'f4'), np.common_type(x + 1)(0)
        """,
    ),
    *cases("x:* y:*", "x & y, x | 1, x ^ y, ~x, x << 2, 9 >> y", "iub"),
    *cases("x:* y:*", "x + 1, x * 2.5, x * y, np.where(x > 1, x, 0), x.astype('f4')", "e"),
    *cases("x:* y:*", "x + y + '!', x == y, x != 'a', x < y, np.where(x == y, x, y)", "s"),
    *cases(
        "x:* y:*",
        """
        np.clip(x, y, 2), x.clip(-1, 1.5), np.clip(x, None, y), x.clip(min=0), np.clip(x, -999, 999)
        np.fix(x), np.isposinf(x), np.isneginf(x), np.sinc(x)
        np.choose(x > 0, [x, y]), (x > 0).choose([1, y], mode='clip')
        """,
        REAL,
    ),
    *cases("x:ab", "np.piecewise(x, [x < 0, x > 1], [np.square, 3, lambda v: v + 1])", "fi"),
    *cases("x:a4", "x.copy().view('u1'), x.astype('f4').view('i4'), x.view()", "fi"),
    *cases("x::f", "round(x[()], 1)"),
]

INDEXING = [
    *cases(
        "x:abc",
        """
        x[1], x[-1, 0], x[0, 1, -2]
        x[1:], x[:-1, ::2], x[..., ::-1], x[None, :, None, 1:3], x[-9::-1], x[:2 ** 70], x[...], x[()]
        x[: x.shape[0] // 2], x[:, x.shape[1] - 1 :], x[:: x.shape[2] + 1]
        x[[0, 1, 0]], x[:, [[1], [0]], [0, 1]], x[[1], :, [0, 1]], x[0, :, [1]], x[[1], ..., 0, [0]]
        x.flat[1], x.flat[::2], x.flat[[0, -1]]
        x[[]], x[True], x[:, False], x[np.array(0)], x[np.int8(0)]
        x[x != x[::-1]], x[(x == x[:1]).any(2)], x[..., (x == x[:1]).all((0, 1))]
        y = x.copy(); y[0] = x[-1]; y[:, 1:] = y[:, :-1]; y[..., [0, 0]] = x[..., :1]; y
        y = x.copy(); row = y[0]; y[0, 1:] = x[1, :-1]; row[0] = x[1, 1]; y.T[0] = y.T[1]; y, row
        y = x.copy(); t = y[0, 0, 0]; y[0, 0, 0] = y[1, 1, 1]; y[1, 1, 1] = t; y
        np.take(x, [1, -1], 1), x.take(1), np.take(x, [[7, -9]], -1, mode='wrap'), x.take([9], 0, mode='clip')
        np.delete(x, 1, 0), np.delete(x, [0, -1], 2), np.delete(x, slice(None, None, 2))
        np.insert(x, 1, x[0], 0), np.insert(x, [0, -1, 0], x[..., :1], 2), np.insert(x, [1], x[0, 0])
        np.compress([True, False], x, 1), x.compress([0, 1]), np.extract(x == x[:1], x)
        """,
        ANY,
    ),
    *cases(
        "x:AB i::n j:c:n m:A:b",
        """
        x[i], x[i, i:], x[j], x[:, j], x[j, j], x[j[:, None], j], x[m], x[m, i], x[:i]
        y = x.copy(); y[i] = 1; y[j, i] = 0; y[m] = x[0]; y
        y = x.copy(); y[y > 0] = 0; y[y < 0] *= y[y < 0]; y[j] += y[j]; y[1:] *= y[:1]; y[i] += y[0]; y
        y = x.copy(); row = y[0]; t = y.T; t[i] *= t[0]; y[i, 1:] += y[1, :-1]; y, row
        y = x.copy(); y.fill(1); y.put(j.astype(int), x[0]); np.put(y, [-9, 99], 0, mode='clip'); y
        y = x.copy(); np.putmask(y, x > 0, x[0]); np.place(y, x < 0, x[1]); np.fill_diagonal(y, [1, 0]); y
        np.nonzero(x), np.where(x), x.nonzero(), np.flatnonzero(x), np.argwhere(x), np.argwhere(i)
        np.unravel_index(j, x.shape), np.unravel_index(j + 2, x.shape, 'F')
        np.ravel_multi_index((j, 1 - j), x.shape), np.ravel_multi_index((j, j + 7), x.shape, 'wrap', 'F')
        x[np.ix_(m, j)], np.tril_indices_from(x), np.triu_indices_from(x, 1)
        """,
    ),
    *cases("x:aa", "np.diag_indices_from(x)"),
    *cases("x:34", "x[np.array([True, False, True])], x[:, np.arange(4) > 1]"),
    *cases(
        "x:aB j:ac:n",
        """
        np.take_along_axis(x, j, 1), np.take_along_axis(x, j[:1], -1)
        y = x.copy(); np.put_along_axis(y, j, 1, 1); y
        """,
    ),
    *(
        case
        for ufunc in COMBINERS.values()
        for case in cases(
            "x:Ab j:c:n",
            f"y = x.copy(); np.{ufunc.__name__}.at(y, j, x[1]); y",
            _kinds(ufunc.__name__),
        )
    ),
]

LAYOUT = [
    *cases(
        "x:*",
        """
        np.shape(x), np.ndim(x), np.size(x), x.T, x.transpose(), np.flip(x), np.copy(x), x.copy()
        x.ravel(), x.flatten('F'), np.ravel(x), np.reshape(x, (1, -1)), x.reshape(x.shape[::-1], order='F')
        np.atleast_1d(x), np.atleast_2d(x, x), np.atleast_3d(x), np.expand_dims(x, (0, -1))
        np.broadcast_to(x, (2, *x.shape)), np.stack([x, x], -1), np.append(x, x), np.concatenate([x, x], None)
        np.vstack([x, x]), np.hstack([x, x]), np.dstack([x, x]), np.column_stack([x, x]), np.block([[x], [x]])
        np.tile(x, 2), np.tile(x, (2, 0, 1)), np.repeat(x, 2), np.roll(x, 4), np.roll(x, -x.size - 1)
        np.array(x, ndmin=2, like=x), np.asarray([x, x], like=x), np.asanyarray(x, like=x)
        """,
        NUMBERS + "e",
    ),
    *cases(
        "x:abc",
        """
        np.transpose(x, (1, 2, 0)), x.transpose(2, 0, 1), x.swapaxes(0, -1), np.swapaxes(x, 0, 1), x.mT
        np.moveaxis(x, (0, 1), (-1, 0)), np.rollaxis(x, 2, 1), np.matrix_transpose(x), np.linalg.matrix_transpose(x)
        x.reshape(x.shape[0] * x.shape[1], x.shape[2]), np.size(x, 1), x[:, None].squeeze(1), np.squeeze(x[None], 0)
        np.flip(x, (0, 2)), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(x, 2), np.rot90(x, -1, (2, 0))
        np.diagonal(x), x.diagonal(1, 2, 0), np.linalg.diagonal(x, offset=-1), np.ascontiguousarray(x, like=x)
        np.lib.stride_tricks.sliding_window_view(x, (2, 1), (0, -1))
        np.concatenate([x, x[:, :1]], 1), np.array_split(x, 3, 1), np.split(x, [1, 3], -1)
        np.split(x, 2)
        np.vsplit(x, [1]), np.hsplit(x, 1), np.dsplit(x, [2]), np.hsplit(x.ravel(), [1])
        x.repeat(3, 1), np.roll(x, (1, -2), (0, 2)), np.roll(x, 1, (0, 1)), x.repeat(x.shape[0], 0)
        np.pad(x, 2, 'edge'), np.pad(x, (1, 7), 'wrap'), np.pad(x, [[1], [0], [4]], 'reflect'), np.pad(x, 1, 'symmetric')
        """,
        ANY,
    ),
    *cases(
        "x:ab",
        """
        np.pad(x, 1), np.pad(x, ((0, x.shape[1]), (2, 0)), constant_values=1), np.pad(x, 0, 'empty')
        np.pad(x, (1, 2), constant_values=((1, 2), (3, 0)))
        np.tril(x), np.triu(x, 1), np.tril(x[None], -1), np.triu(x.ravel()), np.diag(x, 1), np.diagflat(x, -1), np.diag(x.ravel())
        np.zeros_like(x), np.ones_like(x, 'i2'), np.full_like(x, 2.5), np.empty_like(x, shape=(0, 2))
        np.zeros(2, like=x), np.ones(x.size, bool, like=x), np.full((2, *x.shape), x, like=x), np.empty(0, like=x)
        np.eye(*x.shape, 1, like=x), np.identity(x.shape[0], 'i1', like=x), np.tri(*x.shape, -1, like=x)
        np.arange(x.size, like=x), np.arange(1, x.size, 0.5, like=x), np.arange(x.size, -2, -2, 'f4', like=x)
        np.resize(x, (3, 4)), np.trim_zeros(x.ravel()), np.trim_zeros(x.ravel(), 'b')
        np.concatenate([x, x], dtype='f8'), np.stack([x, x > 0], casting='safe')
        """,
    ),
    *cases(
        "x:AB",
        [f"np.pad(x, (1, 2), {m!r})" for m in ("maximum", "minimum", "mean", "median")],
        "fi",
        True,
    ),
    *cases(
        "x:31b",
        "np.unstack(x), list(x), len(x), np.squeeze(x), np.repeat(x, [2, 0, 1], 0)",
        static_sizes=True,
    ),
    *cases("x:a n:a:n", "np.repeat(x, n.astype(int) + 1)"),
    *cases("x:* y:*", "np.broadcast_arrays(x, y)"),
    *cases("x:a y:b", "np.meshgrid(x, y, x), np.meshgrid(x, y, indexing='ij', sparse=True)"),
    *cases(
        "x:a y:",
        """
        np.linspace(x, y, 4), np.linspace(0, y, 3, False, True), np.linspace(y, x, 1, axis=-1), np.linspace(y, 9, x.size)
        np.logspace(x, y, 3, base=2), np.vander(x, 3), np.vander(x, increasing=True)
        np.geomspace(abs(x) + 1, 8, 4)
        """,
        "fi",
        well_behaved=True,
    ),
    *cases("x:ab", "np.packbits(x), np.packbits(x, 0, bitorder='little')", "bi"),
    *cases("x:AB:u", "y = x.astype('u1'); np.unpackbits(y), np.unpackbits(y, 0, 19, 'little')"),
]

_AXES = "{0}(x), {0}(x, -1), {0}(x, (0, 2), keepdims=True)"
_ONE_AXIS = "{0}(x), {0}(x, -1), {0}(x, axis=0)"
_METHODS = "linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull"
_METHODS += " closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased"


def _for_names(template, names):
    return [template.format(f"np.{name}") for name in names.split()]


REDUCTIONS = [
    *cases("x:abc", _for_names(_AXES, "sum max min amax amin any all nansum ptp count_nonzero")),
    *cases("x:abc", _for_names(_AXES, "prod nanprod mean nanmean var std nanvar nanstd"), REAL),
    *cases("x:ABC", _for_names(_AXES, "nanmax nanmin median nanmedian"), REAL),
    *cases("x:abc", _for_names(_AXES, "prod mean var nanmean nanstd"), "cf", well_behaved=True),
    *cases("x:ABC", _for_names(_AXES, "average"), "cfi", well_behaved=True),
    *cases("x:abc", _for_names(_AXES, "max min any"), "e", well_behaved=True),
    *cases("x:abc", _for_names(_ONE_AXIS, "cumsum cumprod nancumsum nancumprod argmax argmin")),
    *cases("x:ABC", _for_names(_ONE_AXIS, "nanargmax nanargmin"), REAL),
    *cases(
        "x:*",
        """
        x.sum(), x.prod(), x.any(), x.all(), x.mean(), x.var(), x.std(), x.cumsum(), x.cumprod()
        x.max(), x.min(), x.argmax(), x.argmin(keepdims=True), np.sum(x, ()), x.sum(0)
        np.median(x), np.nanmedian(x)
        """,
        REAL,
    ),
    *cases(
        "x:ab m:b:b",
        """
        x.sum(0, 'f8'), np.prod(x, dtype='c16'), np.cumsum(x, 1, 'f8'), x.mean(1, 'f8'), x.sum(dtype=x.dtype)
        x.sum(1, initial=2), x.max(0, initial=1), x.min(initial=0, where=m), np.nanmax(x, 1, initial=1, keepdims=True)
        x.sum(1, where=m), x.prod(0, where=m), x.any(where=m), x.all(1, where=m), x.mean(1, where=m), x.var(where=m)
        x.var(0, ddof=1), np.std(x, 1, correction=2), np.nanvar(x, 1, ddof=1), x.var(1, mean=x.mean(1, keepdims=True))
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(x.ravel(), include_initial=True)
        np.trace(x), x.trace(1), np.linalg.trace(x, offset=-1, dtype='f8')
        np.add.reduce(x, None), np.subtract.reduce(x, 1, initial=5), np.sum(x, 0, out=np.zeros_like(m, 'f8'))
        """,
        "iuf",
        well_behaved=True,
    ),
    *cases(
        "x:AB",
        [
            f"[np.quantile(x, q, 1, method={m!r}) for q in ([0, 0.3, 0.5, 1], 0.0, 0.6, 1.0)]"
            for m in _METHODS.split()
        ],
        "fi",
        True,
    ),
    *cases(
        "x:ABC q:2:b",
        """
        np.percentile(x, 30), np.quantile(x, q / 3, (0, 2), keepdims=True), np.percentile(x, [[10, 95]], 1)
        y = np.where(x > 1, np.nan, x); np.nanpercentile(y, [30, 80], 1), np.nanquantile(y, 0.4), np.quantile(y, 0.2, 0)
        np.average(x, weights=x * x + 1), np.average(x, 1, abs(x[0, :, 0]) + 1, True), np.average(x, 0, None, True)
        np.histogram(x, 4), np.histogram(x, 3, (-1, 2), density=True), np.histogram(x, [-1, 0, 3], weights=x)
        np.histogram2d(x[0, 0], x[1, 0], 3), np.histogram2d(x[0, 0], x[1, 0], (2, [0, 1, 9]), weights=x[0, 1])
        np.histogram2d(x[0, 0], x[1, 0], (2, 3), [(-9, 9), (-8, 8)], True)
        np.histogram_bin_edges(x[:0]), np.digitize(x, [-1, 0, 2]), np.digitize(x, [2, 0], True)
        """,
        "fi",
        well_behaved=True,
    ),
    *cases(
        "x:35 y:5",
        """
        np.cov(x), np.cov(y), np.cov(x.T, y, rowvar=False, bias=True), np.cov(x, fweights=[1, 2, 3, 1, 1], aweights=abs(y) + 1)
        np.corrcoef(x), np.corrcoef(x, y)
        """,
        "fc",
        well_behaved=True,
    ),
    *cases(
        "n:A:n w:A:f", "np.bincount(n.astype(int)), np.bincount(n * np.int8(3) > 0, w, minlength=3)"
    ),
]

ORDERING = [
    *cases(
        "x:ab",
        """
        np.sort(x), np.sort(x, 0, stable=True), np.sort(x, None), np.argsort(x, 0, 'stable'), x.argsort(stable=True)
        y = x.copy(); y.sort(0); y
        np.lexsort((x[0], x[-1])), np.searchsorted(np.sort(x[0]), x), np.sort(x[0]).searchsorted(x, 'right')
        np.unique(x), np.unique(x, True, True, True), np.unique(x, return_counts=True), np.isin(x, x[:1], invert=True)
        """,
        REAL + "s",
    ),
    *cases(
        "x:AB y:c",
        """
        np.partition(x, 1)[:, 1], np.take_along_axis(x, np.argpartition(x, [0, 1], 0), 0)[:2]
        z = x.copy(); z.partition(0); z[:, 0], x.ravel()[x.argpartition(1, None)[1]]
        np.searchsorted(y, x, sorter=np.argsort(y)), np.sort_complex(x)
        np.sort(np.unique_values(x)), np.unique_all(y), np.unique_counts(y), np.unique_inverse(x)
        np.intersect1d(x, y), np.intersect1d(x, y, return_indices=True), np.union1d(x, y), np.setdiff1d(x, y), np.setxor1d(x, y)
        """,
        "fi",
    ),
    *cases("x:A2", "np.unique(x, True, True, True, axis=0), np.unique(x, axis=1)", "n"),
]

SERIES = [
    *cases(
        "x:ab",
        """
        np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=0, append=x), np.diff(x, 0)
        np.ediff1d(x), np.ediff1d(x, x[0], x[:, 0])
        """,
    ),
    *cases(
        "x:AB y:B",
        """
        np.gradient(x), np.gradient(x, 0.5, axis=0), np.gradient(x, np.cumsum(abs(y) + 1), axis=1)
        np.gradient(x, 2, 3, edge_order=2), np.gradient(y, np.cumsum(abs(y) + 1), edge_order=2)
        np.trapezoid(x), np.trapezoid(x, y), np.trapezoid(x, dx=0.5, axis=0), np.trapezoid(x, x, axis=0)
        np.unwrap(x * 2), np.unwrap(x, 1, 0, period=1.5), np.polyval([1, -2, 0.5], x)
        np.polyadd(y, x[:, 0]), np.polysub(y, [1, 2, 3]), np.polyder(y), np.polyder(y, 2)
        np.apply_along_axis(np.sort, 0, x), np.apply_along_axis(np.outer, 1, x, y), np.apply_along_axis(np.ptp, 0, x)
        np.apply_over_axes(np.sum, x, (0, 1)), np.fromfunction(np.subtract, x.shape, dtype='f4', like=x)
        t = np.cumsum(abs(y) + 0.5); np.interp(x, t, y), np.interp(x * 3, t, y, -1, 7), np.interp(x, t, y, period=97.0)
        """,
        "fi",
        well_behaved=True,
    ),
    *cases(
        "x:a y:b",
        """
        np.convolve(x, y), np.convolve(x, y, 'same'), np.convolve(x, [1, 2], 'valid')
        np.correlate(x, y), np.correlate(x, y, 'full'), np.correlate(x, y, 'same')
        """,
        well_behaved=True,
    ),
    *cases(
        "x:aBC",
        _for_names("{0}(x), {0}(x, 5, 1, 'ortho')", "fft.fft fft.ifft fft.irfft fft.hfft"),
        "fci",
        True,
    ),
    *cases(
        "x:aBC", _for_names("{0}(x), {0}(x, 5, 1, 'forward')", "fft.rfft fft.ihfft"), "fi", True
    ),
    *cases(
        "x:ABC",
        [
            f"np.fft.{name}{rank}(x), np.fft.{name}{rank}(x, (3, 4), (2, 0), 'ortho')"
            for name in ("fft", "ifft", "rfft", "irfft")
            for rank in "2n"
        ],
        "fi",
        well_behaved=True,
    ),
    *cases("x:abc", "np.fft.fftshift(x), np.fft.ifftshift(x), np.fft.ifftshift(x, 1)"),
]

_POSITIVE = "p = x @ x.mT.conj() + np.eye(x.shape[-2], dtype=x.dtype, like=x); "
ALGEBRA = [
    *cases(
        "x:abc y:cd v:c",
        """
        x @ y, x @ v, v @ y, v @ v, np.matmul(x, y, dtype='c16'), np.linalg.matmul(y.T, x.mT)
        z = x * 1j; z @= y @ y.T; z
        np.dot(x, y), x.dot(v), np.dot(v, x.mT), np.dot(x, 2.0), np.inner(x, y.T), np.inner(v, v), np.vdot(x, x)
        np.tensordot(x, y, 1), np.tensordot(x, x, ([0, 2], [0, 2])), np.linalg.tensordot(v, y, axes=0)
        np.outer(x, v), np.linalg.outer(v, v), np.kron(x, y), np.linalg.multi_dot([v, y, y.T, y])
        np.vecdot(x, v), np.vecdot(y, y, axis=0, keepdims=True), np.linalg.vecdot(v, x)
        np.einsum('abc,cd->dab', x, y), np.einsum('...c,c', x, v), np.einsum('abc,cd,c->', x, y, v, optimize=True)
        np.einsum('abc->ca', x), np.einsum(x, [0, ..., 1], y, [1, 2], [2, ...]), np.einsum('c,c', v, v, dtype='c16')
        """,
        "fciu",
        well_behaved=True,
    ),
    *cases(
        "x:abc v:c",
        ["np.matvec(x, v), np.vecmat(v, x.mT)"] * hasattr(np, "matvec"),
        well_behaved=True,
    ),
    *cases("x:a3 y:3", "np.cross(x, y), np.cross(x.T, x.T, axis=0), np.linalg.cross(y, x)", "fi"),
    *cases(
        "x:aBC",
        """
        np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(x, keepdims=True)
        [np.linalg.norm(x, o, 1) for o in (0, 1, 2, 3, -1, np.inf, -np.inf)], np.linalg.norm(x.ravel(), 1)
        [np.linalg.norm(x, o, (2, 1)) for o in ('fro', 'nuc', 1, -1, 2, np.inf, -np.inf)]
        np.linalg.vector_norm(x), np.linalg.vector_norm(x, axis=(0, 2), ord=1, keepdims=True), np.linalg.matrix_norm(x)
        np.linalg.svd(x), np.linalg.svd(x, False).Vh, np.linalg.svd(x, compute_uv=False), np.linalg.svdvals(x)
        np.linalg.qr(x), np.linalg.qr(x, 'complete').Q, np.linalg.qr(x, 'r')
        np.linalg.pinv(x, 1e-3), np.linalg.pinv(x, rtol=0.5), np.linalg.matrix_rank(x), np.linalg.matrix_rank(x, 1.5)
        """,
        "fci",
        well_behaved=True,
    ),
    *cases(
        "x:aBB",
        [
            _POSITIVE + line
            for line in (
                "np.linalg.det(p), np.linalg.slogdet(p), np.linalg.inv(p), np.linalg.cond(p)",
                "np.linalg.cholesky(p), np.linalg.cholesky(p, upper=True), np.linalg.solve(p, x)",
                "np.linalg.eigh(p), np.linalg.eigvalsh(p, 'U'), np.linalg.svd(p, hermitian=True).S",
                "[np.linalg.matrix_power(p, n) for n in (0, 1, 3, -2)]",
                "np.linalg.eigvals(p) + np.complex64(0), [y + np.complex64(0) for y in np.linalg.eig(p)]",
            )
        ],
        "fc",
        well_behaved=True,
    ),
    *cases(
        "x:BB y:B z:5",
        [
            _POSITIVE
            + "np.linalg.solve(p, y), np.linalg.tensorsolve(p, y), np.linalg.tensorinv(p, 1)",
            "np.linalg.lstsq(x[:, :1], y), np.linalg.lstsq(x[1:], x[1:]), np.polyfit(z, z**3, 2)",
        ],
        "f",
        well_behaved=True,
    ),
]

STANDARD = cases(
    "x:aB i:c:i",
    [
        "xp = x.__array_namespace__(); " + line
        for line in (
            "xp.zeros(x.shape) + xp.asarray(x), xp.arange(x.size), xp.linspace(0, 1, x.size)",
            "xp.take(xp.asarray([5, 6]), i % 2), xp.take(np.ones(2), i % 2), xp.sort(x, axis=0)",
            "xp.fft.fftfreq(x.shape[1], d=2), xp.fft.rfftfreq(x.shape[1]), xp.fft.fft(x)",
            "xp.linalg.vector_norm(x), xp.pi, xp.iinfo(i.dtype).max, xp.add(x.to_device(x.device), 1)",
        )
    ],
    "fi",
    well_behaved=True,
)

MIXED = cases(
    "x:ab y:b",
    """
    np.sin(x) * np.cos(y) + np.tan(x / 9), np.log1p(abs(x)) - np.expm1(np.minimum(y, 2))
    x.T * 2 + 1, x[::-1, ::-2] - y[::2], x[:, :3] * y[:3] + 1, x.T[:, :, None] * x.T[:, None, :1]
    (x * y).sum(1), abs(x - y).max(-1), (x * x).mean(1), (x.T + 1).min(1), abs(x).ravel().mean()
    (np.clip(x * 9, -99, 99).astype('i2') // 7 << 1) % 5, (x * y).astype('f2') * 3 + 1
    z = x * y; z[1:] += z[:-1]; z[:, 0] = z[:, 1]; z[z < 0] = 0; z, np.cbrt(z)
    b = x.astype(ml_dtypes.bfloat16); b * b + b, np.maximum(b, 0).max(1), nn.gelu(b), nn.softmax(b)
    """,
    "fh",
    well_behaved=True,
)

ALL = [
    *(*EACH_UFUNC, *ELEMENTWISE, *INDEXING, *LAYOUT, *REDUCTIONS),
    *(*ORDERING, *SERIES, *ALGEBRA, *STANDARD, *MIXED),
]
# The scalar expression of each ufunc alone is checked in tests/ops.
FUSING = [*ELEMENTWISE, *REDUCTIONS, *MIXED]
