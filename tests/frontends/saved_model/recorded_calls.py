"""Replays the calls that `oracle` recorded, and compares mlrt's results with TensorFlow's."""

import attrs
import numpy as np
import pytest

import mlrt

TOLERANCE = 1e-3  # As a share of the range of TensorFlow's output.


@attrs.frozen
class Call:
    signature: str
    inputs: dict = attrs.Factory(dict)
    outputs: dict = attrs.Factory(dict)  # It is empty if TensorFlow failed.


def read_calls(folder):
    """The calls in a model's folder, in order. Strings are `bytes`."""
    calls = {}
    with np.load(folder / "calls.npz") as arrays:
        for key, array in arrays.items():
            number, signature, role, name = key.split("|")
            call = calls.setdefault(int(number), Call(signature))
            if array.dtype.kind == "U":
                array = np.array([*map(bytes.fromhex, array.flat)], object).reshape(array.shape)
            if role != "error":
                (call.inputs if role == "in" else call.outputs)[name] = array
    return [call for _, call in sorted(calls.items())]


def assert_matches(got, want, name="", tolerance=TOLERANCE):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    if want.dtype == object:
        got = [text.encode("utf-8", "surrogateescape") for text in got.flat]
        assert got == list(want.flat), name
    elif want.dtype.kind in "fc":
        finite = want[np.isfinite(want)]
        spread = np.ptp(finite.real) if finite.size else 0
        np.testing.assert_allclose(got, want, tolerance / 50, tolerance * spread, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def replay(program, call):
    function = program[call.signature]
    if not call.outputs:
        with pytest.raises(mlrt.KernelError):
            function.run_sync(**call.inputs)
        return
    results = function.run_sync(**call.inputs)
    assert results.keys() == call.outputs.keys()
    for name, want in call.outputs.items():
        assert_matches(results[name], want, f"{call.signature}: {name}")
