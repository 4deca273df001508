"""Compares traced code with eager NumPy, on seeded random operands.

A case is a line of Python and a description of its operands, such as `x:ab y:b:i`. An operand has
a name, a shape and optionally dtype kinds (see `KINDS`). In a shape, a digit is that size, a small
letter is a random size of at least 0, and a capital letter is a random size of at least 2. `*` is
any shape that broadcasts with the other operands' shapes.

MLRT_TEST_ROUNDS sets the number of sets of small operands for each case. For every four of them,
a case that fuses also gets one set that is large enough for native code.
"""

import contextlib
import os
import warnings
import zlib

import attrs
import ml_dtypes
import numpy as np
import pytest

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt_ops.core import dims, dtypes
from tests.tracing.common import record

ROUNDS = int(os.environ.get("MLRT_TEST_ROUNDS", "4"))
KINDS = {
    "b": ["?"],
    "i": ["i1", "i2", "i4", "i8"],
    "u": ["u1", "u2", "u4", "u8"],
    "f": ["f4", "f8"],
    "h": ["f2"],
    "c": ["c8", "c16"],
    "s": [object],
    "e": [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint4],
    "n": ["i1", "i4", "i8", "u1", "u8"],  # Only 0 and 1, so that it can index or count.
}
NUMBERS = "biufhc"
_SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 2.5, -0.5])


@attrs.frozen
class Case:
    code: str
    operands: str
    kinds: str
    # No NaN, infinity or overflow: for results that depend on the order of operations.
    well_behaved: bool
    static_sizes: bool  # The code needs sizes as Python integers.

    def function(self):
        *statements, result = self.code.split("; ")
        names = ", ".join(operand.split(":")[0] for operand in self.operands.split())
        namespace = {"np": np, "nn": mlrt.nn, "ml_dtypes": ml_dtypes}
        exec(f"def f({names}): " + "; ".join([*statements, f"return {result}"]), namespace)
        return namespace["f"]


def cases(operands, lines, kinds=NUMBERS, well_behaved=False, static_sizes=False):
    lines = lines.strip().splitlines() if isinstance(lines, str) else lines
    return [Case(line.strip(), operands, kinds, well_behaved, static_sizes) for line in lines]


def parametrize(table):
    return pytest.mark.parametrize("case", table, ids=lambda case: case.code)


def _random_values(rng, shape, kind, well_behaved):
    dtype = np.dtype(KINDS[kind][rng.integers(len(KINDS[kind]))])
    if kind == "s":
        return np.array(["", "a", "b", "é"], object)[rng.integers(4, size=shape), ...]
    if kind in "bn":
        return rng.integers(2, size=shape).astype(dtype)
    if dtypes.is_integer(dtype):
        low, high = dtypes.limits(dtype)
        small = rng.integers(max(low, -4), 5, shape).astype(dtype)
        ends = np.array([low, high, high - 1], dtype)[rng.integers(3, size=shape)]
        return small if well_behaved else np.where(rng.random(shape) < 0.2, ends, small)
    parts = rng.standard_normal((2, *shape)) * 2
    if not well_behaved:
        special = rng.random(parts.shape) < rng.choice([0, 0.3])
        parts[special] = rng.choice(_SPECIAL, special.sum())
    if kind != "c":
        return parts[0, ...].astype(dtype)
    return np.moveaxis(parts, 0, -1).copy().view("c16")[..., 0].astype(dtype)


def with_random_layout(rng, x):
    """The same elements, perhaps transposed, reversed or spaced out in memory."""
    if not x.ndim:
        return x
    layout = rng.integers(4)
    if layout == 1:
        return np.asfortranarray(x)
    if layout == 2:
        return np.flip(np.flip(x).copy())
    return np.repeat(x, 2, -1)[..., ::2] if layout == 3 else x


def _broadcastable_shape(rng, full_shape, is_first):
    """The first operand has the full shape. Others drop leading axes, and set some sizes to 1."""
    suffix = full_shape[rng.integers(len(full_shape) + 1) :]
    if is_first:
        return [int(size) for size in full_shape]
    return [1 if rng.random() < 0.3 else int(size) for size in suffix]


def _lettered_shape(rng, letters, sizes, plain):
    """Look each letter up in `sizes`, which gains a random size for a new letter."""
    for letter in letters:
        least = 2 if letter.isupper() or plain else 0
        sizes.setdefault(letter, int(letter) if letter.isdigit() else rng.integers(least, 6))
    return [int(sizes[letter]) for letter in letters]


def draw(case, rng, plain=False, large=False):
    """Random operands, and the names of their sizes.

    `plain` operands are well behaved and not empty, and are floats or else of the first kind
    listed.
    """
    arrays, names = [], []
    full_shape = rng.permutation([3, 90, 131]) if large else rng.integers(plain, 4, rng.integers(4))
    sizes = dict(zip("abcABC", [*full_shape, *full_shape], strict=True)) if large else {}
    if large and "c" not in case.operands.lower().split()[0].split(":")[1]:
        sizes |= {"a": 150, "A": 150, "b": 259, "B": 259}
    for operand in case.operands.split():
        _, letters, kinds = (operand + ":" + case.kinds).split(":")[:3]
        if letters == "*":
            shape = _broadcastable_shape(rng, full_shape, is_first=not arrays)
            names.append([None] * len(shape))
        else:
            shape = _lettered_shape(rng, letters, sizes, plain)
            names.append([int(letter) if letter.isdigit() else letter for letter in letters])
        kind = ("f" if "f" in kinds else kinds[0]) if plain else rng.choice(list(kinds))
        arrays.append(
            with_random_layout(
                rng, _random_values(rng, tuple(shape), kind, case.well_behaved or plain)
            )
        )
        arrays[-1].flags.writeable = False
    return arrays, names


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def assert_close(got, want, operands=()):
    want = np.asarray(want, object if isinstance(want, str) else None)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind != "c" and not dtypes.is_float(want.dtype):
        return np.testing.assert_array_equal(got, want)
    inexact = [
        x.dtype for x in (want, *operands) if x.dtype.kind == "c" or dtypes.is_float(x.dtype)
    ]
    error = max(float(ml_dtypes.finfo(dtype).eps) for dtype in inexact)
    error *= 4 if error > 1e-4 else 100
    got, want = got.astype("c16"), want.astype("c16")
    scale = np.max(abs(want[np.isfinite(want)]), initial=1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, want, error, error * min(scale, 100))


def _trace_with(trace, function, arrays, names):
    specs = arrays if names is None else map(mlrt.TensorSpec, names, (x.dtype for x in arrays))
    with np.errstate(over="ignore"):  # As in NumPy, a Python float may not fit a float16.
        return trace(lambda *traced: leaves(function(*traced)), *specs)


def run_traced(function, arrays, names=None):
    program = _trace_with(mlrt.trace, function, arrays, names)
    results = list(program.run_sync(*arrays).values())
    interpret(program._module, "main", arrays)  # The interpreter checks every inferred type.
    return results


def check_large(case):
    """Check that the compiled program, which fuses and reuses memory, matches the interpreter."""
    function = case.function()
    for round in range(dims.ceil_div(ROUNDS, 4)):
        rng = np.random.default_rng([zlib.crc32(case.code.encode()), round, 1])
        for attempt in range(9):
            arrays, names = draw(case, rng, plain=attempt == 8, large=True)
            names = names if rng.integers(2) and not case.static_sizes else None
            with contextlib.suppress(mlrt.Error):
                expected = interpret(_trace_with(record, function, arrays, names), "main", arrays)
                break
        else:
            pytest.fail("no set of operands was accepted")
        got = _trace_with(mlrt.trace, function, arrays, names).run_sync(*arrays)
        with _note_on_failure(round, names, [(x.dtype, x.shape, x.strides) for x in arrays]):
            for left, right in zip(got.values(), expected, strict=True):
                assert_close(left, right, arrays)


@contextlib.contextmanager
def _note_on_failure(round, names, operands):
    try:
        yield
    except BaseException as error:
        error.add_note(f"round {round}, sizes {names}, operands {operands!r}")
        raise


def check(case):
    """Check that mlrt and NumPy agree, or both raise. Odd rounds trace with named sizes."""
    function, compared = case.function(), 0
    for round in range(ROUNDS):
        rng = np.random.default_rng([zlib.crc32(case.code.encode()), round])
        arrays, names = draw(case, rng, plain=round == 0)
        names = names if round % 2 and not case.static_sizes else None
        with _note_on_failure(round, names, arrays):
            try:
                with warnings.catch_warnings(action="ignore"):
                    expected = leaves(function(*arrays))
            except (TypeError, ValueError, IndexError, ArithmeticError, mlrt.InputError):
                with pytest.raises(mlrt.Error):
                    run_traced(function, arrays, names)
                continue
            for got, want in zip(run_traced(function, arrays, names), expected, strict=True):
                assert_close(got, want, arrays)
            compared += 1
    assert compared, "NumPy refused every set of operands"
