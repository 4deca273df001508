"""The on-disk cache of object code, and its keys."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from mlrt_ops.core.dtypes import F32
from mlrt_ops.cpu import gemm, microkernels, narrow_matmul
from mlrt_ops.cpu.llvm import code_cache, driver, jit, library
from mlrt_ops.cpu.microkernels import WeightFormat

SCRIPT = """
import sys
import numpy as np, mlrt
assert not {"llvmlite", "onnx"} & set(sys.modules)
x = np.linspace(0, 1, 100_000)
assert np.allclose(mlrt.trace(lambda x: np.sin(x) + x, x)(x)["output_0"], np.sin(x) + x)
print("mlrt_ops.cpu.llvm.builder" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLRT_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


def test_a_second_process_compiles_nothing_unless_the_files_are_damaged(folder):
    def compiles():
        return subprocess.check_output([sys.executable, "-c", SCRIPT]).strip() == b"True"

    assert compiles() and not compiles()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert compiles()


def test_only_a_whole_file_of_that_key_is_read(folder):
    code_cache.write("a", b"one")
    (first,) = folder.iterdir()
    code_cache.write("b", b"two")
    assert (code_cache.read("a"), code_cache.read("b"), code_cache.read("c")) == (
        b"one",
        b"two",
        None,
    )
    (second,) = set(folder.iterdir()) - {first}
    for content in (b"", first.read_bytes()[:-1] + b"x", second.read_bytes()):
        first.write_bytes(content)
        assert code_cache.read("a") is None


@pytest.mark.skipif(os.name != "posix", reason="it needs file modes")
def test_a_file_that_others_may_write_is_not_run(folder):
    code_cache.write("a", b"one")
    next(folder.iterdir()).chmod(0o666)
    assert code_cache.read("a") is None


def test_writers_may_race(folder):
    def use(_):
        code_cache.write("a", b"code" * 10_000)
        return code_cache.read("a")

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(use, range(64))) == {b"code" * 10_000}
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("in the way")
    code_cache.write("a", b"one")
    assert code_cache.read("a") is None


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("MLRT_CODE_CACHE", "0")
    code_cache.write("a", b"one")
    assert not folder.exists()


def test_the_cache_stays_small(folder, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_FILES", 20)
    for number in range(400):
        code_cache.write(str(number), b"code")
    assert len(list(folder.iterdir())) < 100


def test_the_key_changes_with_any_source_file(tmp_path):
    assert library._source_digest(tmp_path) is None
    (source := tmp_path / "moved" / "here.py").parent.mkdir()
    source.write_text("WIDTH = 4")
    before = library._source_digest(tmp_path)
    source.write_text("WIDTH = 8")
    assert library._source_digest(tmp_path) != before


def test_the_key_names_the_cpu():
    assert (
        jit.host_features() in library._cache_key_prefix()
        and jit.target() in library._cache_key_prefix()
    )


@pytest.mark.parametrize(
    ("triple", "cpu", "unit"),
    [
        ("x86_64-linux-gnu", "icelake-server", (16, 32, "vnni", True)),
        ("x86_64-linux-gnu", "skylake-avx512", (16, 32, "pmadd", True)),
        ("x86_64-linux-gnu", "znver2", (8, 16, "pmadd", True)),
        ("x86_64-linux-gnu", "x86-64", (4, 16)),
        ("aarch64-linux-gnu", "cortex-a72", (4, 32, "portable", True)),
        ("aarch64-linux-gnu", "neoverse-n1", (4, 32, "sdot", True)),
    ],
)
def test_microkernels_compile_for_other_processors(triple, cpu, unit, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
    except RuntimeError:
        pytest.skip(f"this LLVM cannot compile for {triple}")
    monkeypatch.setattr(microkernels, "vector_unit", lambda: microkernels.VectorUnit(*unit))
    monkeypatch.setattr(driver.platform, "machine", lambda: triple.partition("-")[0])
    kernels = [gemm.choose_microkernel(mode, 64) for mode in ("gemm", "int16_gemm")]
    kernels += [
        narrow_matmul.choose_microkernel("widening_gemm", WeightFormat(16, np.dtype("f2")), 64),
        narrow_matmul.choose_microkernel("int8_gemm", WeightFormat(8), 64),
        narrow_matmul.choose_microkernel(
            "block_gemm", WeightFormat(4, None, np.dtype("f2")), 64, 32
        ),
        microkernels.RoundBlocksKernel(32),
        microkernels.StencilKernel("depthwise", F32, F32, unit[0], 8, 3, 1, 1, has_epilogue=True),
        microkernels.StencilKernel("max", F32, F32, unit[0], 1, 3, 2, 1, is_planar=True),
        microkernels.WinogradKernel("output", unit[0]),
    ]
    for module in (driver.generate(), *map(library.generate_microkernel, kernels)):
        code = jit.compile(module, machine)
        assert code.startswith(b"\x7fELF")
        assert b"__extendhfsf2" not in code  # A library call, which the process might not have.
