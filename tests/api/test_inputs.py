"""How a call's arguments are matched to inputs, converted and refused."""

import numpy as np
import pytest

import mlrt
from tests.helpers import floats, function_of, program

TWO = """func.func @main(%x: tensor<?x2xf32, ["n", ""]>, %ids: tensor<?xi32, ["n"]>)
  -> (tensor<?x2xf32> {mlrt.name = "y"}, tensor<?xi32>) {
  %y = np.add(%x, %x)
  return %y, %ids
}
func.func @other() -> I attributes {exported} { %c = np.const() {value = dense<7> : I} return %c }
"""
X, IDS = floats(3, 2), np.arange(3, dtype="i4")


def identity(type):
    return mlrt.parse(f"func.func @main(%x: {type}) -> {type} {{ return %x }}")


def test_by_position_by_name_or_as_a_mapping():
    loaded = program(TWO)
    for outputs in (
        loaded.run_sync(X, IDS),
        loaded.run_sync(X, ids=IDS),
        loaded.run_sync({"ids": IDS, "x": X}),
    ):
        assert tuple(outputs) == loaded.output_names == ("y", "output_1")
        np.testing.assert_array_equal(outputs["y"], 2 * X)
    assert loaded["other"].run_sync() == {"output_0": 7}
    with pytest.raises(mlrt.InputError, match="exports 'main', 'other'"):
        loaded["missing"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"missing input 'ids' \(tensor<\?xi32"),
        ((X, IDS, 1), {}, "too many inputs"),
        ((X,), {"idz": IDS}, "unknown input 'idz' .did you mean 'ids'"),
        ((X, IDS), {"x": X}, "both by position and by name"),
        ((X, IDS), {"timeout": 1}, r"with_options\(timeout"),
        ((X.astype("f8"), IDS), {}, "input 'x': .* needs dtype float32, not float64"),
        ((X.T, IDS), {}, r"input 'x': expected tensor<\?x2xf32.*got tensor<2x3xf32>"),
        ((X[0], IDS), {}, "got tensor<2xf32>"),
        ((X, IDS[:2]), {}, "input 'ids': dimension 0 .* is 2, but it is named \"n\", which is 3"),
        ((None, IDS), {}, "got None"),
        (([[1, 2], [3]], IDS), {}, "rows differ in length"),
        ((np.ma.masked_less(X, 0), IDS), {}, "lose its mask"),
    ],
)
def test_wrong_inputs_are_named(args, kwargs, message):
    loaded = program(TWO)
    loaded.run_sync(X, IDS)  # What passed before must not let anything else through.
    with pytest.raises(mlrt.InputError, match=message):
        loaded.run_sync(*args, **kwargs)


@pytest.mark.parametrize(
    ("type", "argument", "want"),
    [
        ("tensor<?xf32>", [1, 0.1, float("inf")], np.array([1, 0.1, np.inf], "f4")),
        ("tensor<?xi8>", (2.0, -128, True), np.array([2, -128, 1], "i1")),
        ("tensor<?xi64>", [2**53 + 1, 1.0], np.array([2**53 + 1, 1])),
        ("tensor<?xui64>", [2**64 - 1, 0], np.array([2**64 - 1, 0], "u8")),
        ("tensor<?xi64>", [], np.array([], "i8")),
        ("tensor<i1>", 1, np.array(True)),
        ("tensor<f32>", np.float64(2), np.array(2, "f4")),
        ("tensor<?xf32>", np.array([1, 2], ">f4"), np.array([1, 2], "f4")),
        ("tensor<?x!mlrt.string>", np.array(["a", "bc"]), np.array(["a", "bc"], object)),
        ("tensor<!mlrt.string>", "a", np.array("a", object)),
    ],
)
def test_values_that_convert_without_loss_are_accepted(type, argument, want):
    got = identity(type).run_sync(argument)["output_0"]
    assert isinstance(got, np.ndarray)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("type", "argument"),
    [
        ("tensor<i64>", 1.5),
        ("tensor<i64>", float("nan")),
        ("tensor<i64>", 2**63),
        ("tensor<?xui8>", [1, -1]),
        ("tensor<i1>", 2),
        ("tensor<f32>", 1e39),
        ("tensor<f64>", 10**400),
        ("tensor<f32>", 1j),
        ("tensor<f32>", "1"),
        ("tensor<?xf32>", [1, None]),
        ("tensor<?x!mlrt.string>", ["a", 1]),
    ],
)
def test_values_that_would_lose_meaning_are_refused(type, argument):
    with pytest.raises(mlrt.InputError, match="input 'x'"):
        identity(type).run_sync(argument)


@pytest.mark.parametrize("rows", [0, 3, 4000])
def test_transposed_read_only_and_empty_inputs(rows):
    x = floats(40, rows).T
    x.flags.writeable = False
    body = "%s = nn.softmax(%a) %t = np.transpose(%a) %r = np.matmul(%t, %s) return %r"
    got = mlrt.parse(function_of(body, types=["tensor<?x40xf32>"])).run_sync(x)["output_0"]
    np.testing.assert_allclose(got, x.T @ (np.exp(x) / np.exp(x).sum(1, keepdims=True)), atol=1e-3)


def test_results_share_memory_with_nothing():
    body = """%c = np.const() {value = dense<[1.0, 2.0]> : tensor<2xf32>}
      %view = np.reshape(%a) {shape = [-1]}
      %new = np.negative(%a)
      %alias = np.reshape(%new) {shape = [-1]}
      %wide = np.broadcast_to(%new) {shape = [2, 3, 2]}
      return %a, %view, %c, %new, %new, %alias, %wide"""
    loaded, x = mlrt.parse(function_of(body, X, results=7)), X.copy()
    first = list(loaded.run_sync(x).values())
    want = [value.copy() for value in first]
    for index, value in enumerate(first):
        value[...] = 99
        np.testing.assert_equal(first[index + 1 :], want[index + 1 :])
    np.testing.assert_equal(list(loaded.run_sync(x).values()), want)


def test_arithmetic_neither_warns_nor_follows_the_callers_settings():
    loaded = mlrt.parse(function_of("%r = np.log(%a) return %r", types=["tensor<?xf32>"]))
    with np.errstate(all="raise"):
        assert loaded.run_sync([0])["output_0"] == -np.inf


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.mlrt", None, "No such file"),
        ("model.pt", b"x", "unknown kind of file"),
        ("model.onnx", b"", "empty"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.onnx", b"<html>Not found</html>", "not an ONNX model"),
        ("model.mlrt", b"func.func", "magic number"),
        ("model.mlir", b"\n\xff", "line 2 is not UTF-8"),
    ],
)
def test_files_that_are_not_programs(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(mlrt.ProgramError, match=f"{name}: .*{message}"):
        mlrt.load(tmp_path / name)
