import json
import sys
import threading
from importlib import metadata

import numpy as np
import onnx.parser
import pytest
from safetensors.numpy import save_file

from mlrt import TensorSpec, Variable, kernel, trace
from mlrt.ir import registry
from tests.helpers import FOREVER, expand, function_of


def test_compile_then_run_dis_and_info(mlrt):
    mlrt("compile square.mlir -o square.mlrt")
    assert (
        mlrt("run square.mlrt -i x=[1,2] --workers 1 -o out.npz") == "y: float32[2]\n  [2., 5.]\n"
    )
    with np.load("out.npz") as saved:
        assert saved["y"].tolist() == [2, 5]
    assert mlrt("dis square.mlrt") == mlrt("dis square.mlir")
    assert '"mlrt.await"(%f) : (!mlrt.future)' in mlrt("dis square.mlrt --generic")
    assert "input   x  float32[?]" in mlrt("info square.mlrt")
    assert json.loads(mlrt("info square.mlrt --json"))["kernels"]["mlrt.async"] == 1


EMITS = """
%b = np.square(%a)
mlrt.emit(%a)
mlrt.emit(%a, %b) {structure = "{'pair': Pair(x=_, y=_), 'stage': 'late', 'none': None}"}
%c = test.step(%b)
return %c"""


def test_run_prints_items_as_they_come_and_then_the_outputs(mlrt, tmp_path, monkeypatch):
    flushes = threading.Semaphore(0)

    @kernel("test.step", results=[TensorSpec((), "int64")])
    def after_two_flushes(x):
        assert flushes.acquire(timeout=60) and flushes.acquire(timeout=60)
        return x

    monkeypatch.setattr(sys.stdout, "flush", flushes.release)
    (tmp_path / "emits.mlir").write_text(function_of(EMITS, np.int64(0)))
    assert mlrt("run emits.mlir -i a=3") == (
        "item 0: int64[]\n  3\nitem 1.pair.x: int64[]\n  3\nitem 1.pair.y: int64[]\n  9\n"
        "item 1.stage: 'late'\nitem 1.none: None\noutput_0: int64[]\n  9\n"
    )
    mlrt("compile emits.mlir -o emits.mlrt")
    assert list(map(json.loads, mlrt("run emits.mlrt -i a=3 --json").splitlines())) == [
        {"item": 3},
        {"item": {"pair": {"x": 3, "y": 9}, "stage": "late", "none": None}},
        {"output_0": 9},
    ]


@pytest.mark.parametrize("given", ["x=X.NPY", "x=x.json", "all.npz", "all.json", "all.safetensors"])
def test_input_files(mlrt, tmp_path, given):
    x = np.array([1, 2], "f4")
    with open("X.NPY", "wb") as file:
        np.save(file, x)
    np.savez("all.npz", x=x)
    save_file({"x": x}, "all.safetensors")
    (tmp_path / "x.json").write_text("[1,\r\n 2]\r\n", "utf-8-sig")
    (tmp_path / "all.json").write_text('{"x": [1, 2]}', "utf-16")
    assert json.loads(mlrt(f"run square.mlir --json -i {given}")) == {"y": [2, 5]}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run square.mlir", 1, "missing input 'x'"),
        ("run absent.mlir", 1, "No such file"),
        ("run square.mlir -i x=[1,", 1, "neither JSON"),
        ("run square.mlir -i x=[1] -i x=[2]", 1, "given twice"),
        ("run square.mlir -i x=absent.npy", 1, "cannot read it"),
        ("run square.mlir -i x=bad.npy", 1, "not a valid .npy file"),
        ("run square.mlir -i x=objects.npy", 1, "holds Python objects"),
        ("run square.mlir -i a.npy", 1, "expected NAME=VALUE, as in -i x=a.npy"),
        ("run square.mlir -i x=all.npz", 1, "give it alone: -i all.npz"),
        ("run square.mlir -i y=1", 1, "unknown input 'y': @main takes 'x'"),
        ("run square.mlir -i x=[1] --function f", 1, "no exported function 'f'"),
        ("run square.mlir -i x=[1] -o absent/out.npz", 1, "cannot write it"),
        ("run square.mlir --kernels absent", 1, "absent: ModuleNotFoundError: No module"),
        ("run square.mlir --kernels typo.py", 1, "typo.py:2: NameError"),
        ("run forever.mlir -i x=1 --timeout 0.01", 1, "did not finish"),
        ("compile square.mlir -o square.mlir", 1, "overwrite the source"),
        ("compile square.mlir", 2, "--output"),
        ("run square.mlir --workers 0", 2, "--workers"),
    ],
)
def test_mistakes_get_one_message(mlrt, tmp_path, line, status, message):
    (tmp_path / "bad.npy").write_text("junk")
    (tmp_path / "typo.py").write_text("import mlrt\nmlrtt.kernel\n")
    np.save("objects.npy", np.array([1, 2], object))
    (tmp_path / "forever.mlir").write_text(expand(FOREVER.replace("COST", "1")))
    assert message in mlrt(line, status)


@pytest.mark.parametrize(
    ("shape", "typed", "wanted"),
    [
        ((), "bread", "bread"),
        ((), "2024", "2024"),
        ((), "true", "true"),
        ((), "[draft]a=b", "[draft]a=b"),
        ((), "", ""),
        ((), '"a.json"', "a.json"),
        ((1,), "bread", ["bread"]),
        ((1,), '["bread"]', ["bread"]),
    ],
)
def test_one_string_needs_no_quotes(mlrt, shape, typed, wanted):
    trace(lambda query: {"same": query}, TensorSpec(shape, str)).save("echo.mlrt")
    assert json.loads(mlrt(f"run echo.mlrt --json -i query={typed}")) == {"same": wanted}


def test_several_strings_need_json(mlrt):
    trace(lambda words: words, TensorSpec((None,), str)).save("echo.mlrt")
    assert """as in '["a", "b"]'""" in mlrt("run echo.mlrt -i words=[a,b]", 1)


@pytest.mark.parametrize("module", ["shouting", "shouting.py"])
def test_kernels_from_a_module(mlrt, tmp_path, module):
    (tmp_path / "shouting.py").write_text(
        "import mlrt\n"
        "@mlrt.kernel('app.shout', results=[mlrt.TensorSpec((), str)])\n"
        "async def shout(text): return text.item().upper() + '\\x1b[2J'\n"
    )
    (tmp_path / "p.mlir").write_text(
        function_of("%r = app.shout(%a) return %r", types=["tensor<!mlrt.string>"])
    )
    assert "unknown kernel 'app.shout'" in mlrt('run p.mlir -i a="hi"', 1)
    assert r"'HI\x1b[2J'" in mlrt(f'run p.mlir -i a="hi" --kernels {module}')


SKIP = """
func.func @main(%x: tensor<?x8xf32, ["rows", ""]>) -> tensor<?x8xf32> {
  %a = np.exp(%x)
  %b = np.cumsum(%a) {axis = 0}
  %c = np.cumsum(%b) {axis = 1}
  %m = np.max(%c)
  %y = np.multiply(%a, %m)
  return %y
}"""


def test_compile_within_a_memory_budget(mlrt, tmp_path):
    (tmp_path / "skip.mlir").write_text(SKIP)
    line = "compile skip.mlir -o small.mlrt --shape rows=100000 --memory-budget"
    assert "the lowest peak that was reached is 6.40 MB (6400000 bytes)" in mlrt(f"{line} 6MB", 1)
    assert not (tmp_path / "small.mlrt").exists()
    assert "peak before  9.60 MB\n  peak after   6.40 MB" in mlrt(f"{line} 7MB")
    assert json.loads(mlrt(f"{line} 7MB --json"))["recomputed_kernels"] == 1
    assert mlrt("dis small.mlrt").count("np.exp") == 2
    row = "--json -i x=[[1,2,3,4,5,6,7,8]]"
    assert mlrt(f"run small.mlrt {row}") == mlrt(f"run skip.mlir {row}")
    assert "--shape" in mlrt("compile skip.mlir -o small.mlrt --memory-budget 7MB", 1)
    assert "go with --memory-budget" in mlrt("compile skip.mlir -o small.mlrt --shape rows=1", 1)


def test_a_program_is_shown_without_its_kernels(mlrt):
    @kernel("app.lookup", results=[TensorSpec(("n", 4), "float32"), TensorSpec((), "int64")])
    def lookup(ids):
        raise AssertionError

    @kernel("app.decay", results=[TensorSpec((), "float32")], pure=True)
    def decay(x):
        raise AssertionError

    total = Variable(np.float32(1))

    def pipeline(ids):
        total.update(decay)
        return np.tanh(lookup(ids)[0]) + lookup(ids + 1)[0]

    program = trace(pipeline, TensorSpec(("rows",), "int64"))
    for file in ("p.mlrt", "p.mlir"):
        program.save(file)
    description, code = json.loads(mlrt("info p.mlrt --json")), mlrt("dis p.mlrt")
    registry.USER_KERNELS.clear()
    assert mlrt("dis p.mlrt") == code
    description["unregistered_kernels"] = ["app.decay", "app.lookup"]
    assert json.loads(mlrt("info p.mlrt --json")) == description
    assert json.loads(mlrt("info p.mlir --json"))["functions"] == description["functions"]
    assert "unknown kernel 'app." in mlrt("run p.mlrt -i ids=[1]", 1)


def test_text_need_not_give_the_types_of_a_missing_kernel(mlrt, tmp_path):
    text = function_of("%x:2 = app.split(%a) %y = np.add(%x#0, %x#1) return %y", np.ones(2))
    (tmp_path / "p.mlir").write_text(text)
    assert "app.split  1" in mlrt("info p.mlir")
    (tmp_path / "p.mlir").write_text(text.replace("np.add", "np.ad"))
    assert "unknown kernel 'np.ad'" in mlrt("info p.mlir", 1)


def test_info_shows_the_labels_of_dimensions(mlrt, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[n, 2] a, float[n, 2] b) => (float[] y) { y = Add(a, b) }""")
    onnx.save(model, "m.onnx")
    assert mlrt("info m.onnx").count("float32[n, 2]") == 3


def test_version(mlrt):
    assert mlrt("--version") == f"mlrt {metadata.version('mlrt')}\n"


def test_help_cuts_no_summary_short(mlrt):
    commands = mlrt("-h").partition("Commands:")[2]
    assert "explain" in commands and "..." not in commands
