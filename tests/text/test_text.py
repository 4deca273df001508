"""The parser and the printer: round trips, MLIR compatibility and error messages."""

import subprocess
import sys

import numpy as np
import pytest

import mlrt
from mlrt.text import parser
from mlrt.text.printer import print_module
from mlrt_ops.core import dtypes
from tests.helpers import SQUARE, assert_same, expand, function_of
from tests.random_programs import generate, register_kernels


def constant_program(literal):
    return mlrt.parse(function_of(f"%c = np.const() {{value = {literal}}} return %c"))


def through_xdsl(text):
    command = [sys.executable, "-m", "xdsl.tools.xdsl_opt", "--allow-unregistered-dialect"]
    process = subprocess.run(command, input=text, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


LITERALS = [
    ("dense<1.5> : tensor<2x2xf32>", np.full((2, 2), 1.5, "f4")),
    ("dense<[[1, 2], [3, -4]]> : tensor<2x2xi8>", np.array([[1, 2], [3, -4]], "i1")),
    ("dense<[1.0e-7, 3, -0.0]> : tensor<3xf64>", np.array([1e-7, 3, -0.0])),
    ("dense<[inf, nan, 0xFF800000]> : tensor<3xf32>", np.array([np.inf, np.nan, -np.inf], "f4")),
    ('dense<"0x0000803F00000040"> : tensor<2xf32>', np.array([1, 2], "f4")),
    ("dense<[true, false]> : tensor<2xi1>", np.array([True, False])),
    ("dense<18446744073709551615> : tensor<ui64>", np.array(2**64 - 1, "u8")),
    ("dense<> : tensor<0x3xf16>", np.empty((0, 3), "f2")),
    ("dense<0.5> : tensor<bf16>", np.array(0.5, dtypes.BY_NAME["bf16"])),
    ("dense<[(1.0, -2.0)]> : tensor<1xcomplex<f32>>", np.array([1 - 2j], "c8")),
    (r'dense<["é\"", "\0A"]> : tensor<2x!mlrt.string>', np.array(['é"', "\n"], object)),
    (f"dense<{list(range(100))}> : tensor<100xi32>", np.arange(100, dtype="i4")),
]


@pytest.mark.parametrize(("literal", "want"), LITERALS)
def test_constants_survive_printing_and_saving(literal, want, tmp_path):
    first = constant_program(literal)
    first.save(tmp_path / "c.mlrt")
    generic = print_module(first._module, generic=True)
    for program in (
        first,
        mlrt.parse(first.text()),
        mlrt.parse(generic),
        mlrt.load(tmp_path / "c.mlrt"),
    ):
        assert_same(list(program.run_sync().values()), [want])


def test_printing_is_stable():
    text = mlrt.parse(SQUARE).text()
    assert mlrt.parse(text).text() == text


def test_generic_form_goes_through_xdsl_and_back():
    text = through_xdsl(print_module(mlrt.parse(SQUARE)._module, generic=True))
    assert mlrt.parse(text).run_sync([2, 3])["y"].tolist() == [5, 10]


def test_xdsl_takes_every_kind_of_op_and_constant():
    register_kernels()
    modules = [mlrt.parse(generate(seed))._module for seed in range(12)]
    modules += [constant_program(literal)._module for literal, _ in LITERALS]
    named = 'func.func @main(%x: tensor<?x4xf32, ["a b", ""]>) -> tensor<*xf32> { return %x }'
    modules.append(mlrt.parse(named)._module)
    nested = "".join(f"module {{\n{print_module(module, generic=True)}}}\n" for module in modules)
    assert through_xdsl(nested).count("func.func @main(") == len(modules)


@pytest.mark.parametrize("encode", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings(tmp_path, encode):
    path = tmp_path / "SQUARE.MLIR"
    path.write_bytes(SQUARE.replace("\n", "\r\n").encode(encode))
    assert mlrt.load(path).run_sync([3])["y"].tolist() == [10]


def test_a_syntax_error_shows_its_position():
    with pytest.raises(mlrt.ProgramError) as caught:
        mlrt.parse("func.func @main(%x: tensor<f32>) {\n\t%y = np.add(%x %x)\n  return\n}")
    assert str(caught.value).splitlines() == [
        "<text>:2:17: expected ',' or ')', found '%x'",
        "   %y = np.add(%x %x)",
        "                  ^",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%r = np.addd(%a, %a) return %r", "unknown kernel 'np.addd': did you mean np.add"),
        ("%r = app.lookup(%a) return %r", "register it with @mlrt.kernel"),
        ("%r = np.exp(%z) return %r", "%z is not defined"),
        ("%a = np.exp(%a) return %a", "%a is defined twice"),
        ("%r, %s = np.exp(%a) return %r", "gives 1 results, but 2 are named"),
        ("%r = np.exp(%a) {axis = 1} return %r", "unknown attribute 'axis'"),
        ("%r = np.exp(%a) {cost = -1} return %r", "whole number of nanoseconds"),
        ("%r = np.astype(%a) return %r", "attribute 'dtype' is missing"),
        ("%r = np.add(%a, %a) : tensor<f32> return %r", "expected tensor<f32>, got tensor<i64>"),
        ("%r = np.exp(%a)", "the function's 'return'"),
        ("return", "declares 1 results, but returns 0"),
        ("%r = mlrt.call(%a) {callee = @f} return %r", "there is no function @f"),
        ("%r = np.const() {value = dense<1.5> : I} return %r", "1.5 is not a value of type i64"),
        ("%r = np.const() {value = dense<300> : tensor<i8>} return %r", "300 is not a value"),
        ("%r = np.const() {value = dense<1e99> : tensor<f32>} return %r", "is not a value"),
        ("%r = np.const() {value = dense<[1, 2]> : tensor<3xi8>} return %r", "do not match"),
        ("%r = np.const() {value = dense<1> : tensor<?xi8>} return %r", "fixed shape"),
        ("%r = np.const() {value = dense<1> : tensor<999999999x999999999xi8>}", "limit is 2"),
        ("%r = np.exp(%a) {x = " + "[" * 5000, "nest more than 64"),
        ('%r = np.exp(%a) {x = "open', "a string that ends on its line"),
    ],
    ids=lambda value: value[:40],
)
def test_error_messages(body, message):
    with pytest.raises(mlrt.ProgramError, match=r"<text>:\d+:\d+: .*" + message):
        mlrt.parse(expand(function_of(body, types=["I"])))


def test_special_characters_in_names_are_escaped():
    name = r"\1B[2J\22); __import__('os').abort(); (\22"
    type = f'tensor<?xf32, ["{name}"]>'
    text = f'func.func @main(%x: {type} {{mlrt.name = "{name}"}}) -> {type} {{'
    loaded = mlrt.parse(
        text
        + f'%y = np.add(%x, %x) loc("{name}":1:1) %z = mlrt.cast(%y) : tensor<2xf32> return %z }}'
    )
    assert loaded.run_sync([1, 2])["output_0"].tolist() == [2, 4]
    with pytest.raises(mlrt.InputError) as caught:
        loaded.run_sync()
    assert "\x1b" not in str(caught.value) + loaded.text()
    assert mlrt.parse(loaded.text()).input_names == loaded.input_names


def test_damaged_text_raises_only_program_errors():
    register_kernels()
    rng = np.random.default_rng(0)
    rejected = 0
    for seed in range(600):
        text = list(generate(seed % 20, size=4))
        for _ in range(rng.integers(1, 4)):
            text[rng.integers(len(text))] = rng.choice(["", *'%@"{}<>[](),:=x0-?!#\0'])
        try:
            parser.parse("".join(text))
        except mlrt.ProgramError:
            rejected += 1
    assert rejected > 400
