"""The `.mlrt` file: released versions, the documented layout, and damaged files."""

import io
import mmap
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import mlrt
from mlrt.bytecode import layout, writer
from tests.helpers import I64, SQUARE, assert_same, floats, function_of, program, reference

GOLDEN = Path(__file__).with_name("golden_v1.mlrt")


def with_valid_checksum(data):
    return bytes(data[:12]) + struct.pack("<I", zlib.crc32(data[16:])) + bytes(data[16:])


@pytest.fixture
def load(tmp_path):
    def load(data):
        path = tmp_path / "program.mlrt"
        path.write_bytes(data)
        return mlrt.load(path)

    return load


def encode(module):
    writer.write(module, file := io.BytesIO())
    return file.getvalue()


def test_version_1_still_loads_with_all_of_its_contents():
    loaded, x = mlrt.load(GOLDEN), floats(3, 4)
    want = reference(GOLDEN.with_suffix(".mlir").read_text("utf-8"), x, 2)
    assert_same(list(loaded.run_sync(x, 2).values()), want, 1e-6)
    assert loaded["words"].run_sync()["words"].tolist() == ["grüß", ""]
    assert loaded["record"].run_sync([3])["output_0"].tolist() == [1, 2, 3]
    assert loaded["record"].run_sync()["output_0"].tolist() == [1, 2, 3, 1, 2, 3]
    assert loaded["forget"].run_sync(1)["output_0"] == 6
    assert loaded["record"].run_sync([4])["output_0"].tolist() == [9, 4]
    for fragment in (
        'loc("golden_v1.mlir":25:3)',
        "{cost = 7}",
        "fused 1",
        "@main_stream_1",
        '"batch"',
    ):
        assert fragment in loaded.text()


async def test_version_1_still_loads_with_every_control_op():
    loaded = mlrt.load(GOLDEN.with_name("golden_v1_control.mlrt"))
    async with mlrt.open_runtime(1) as runtime:
        assert list((await runtime.run(loaded, 3)).values()) == [144, 192, 36, False]
    constants = [array.tolist() for array in (await loaded.run(0.5)).values()]
    assert constants == [[-8, 7], [1.5, -2], [1 + 2j, 3 + 4j]]


def test_a_string_that_utf_8_cannot_hold_is_not_saved_as_another(tmp_path):
    broken = mlrt.trace(lambda: np.array(["\udcff"], object))
    for name in ("p.mlrt", "p.mlir"):
        with pytest.raises(mlrt.ProgramError, match="UTF-8"):
            broken.save(tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_saving_a_loaded_program_changes_nothing(load):
    data = encode(mlrt.load(GOLDEN.with_suffix(".mlir"))._module)
    assert encode(load(data)._module) == data


def test_the_documented_layout_is_enough_for_another_reader():
    data = GOLDEN.read_bytes()
    magic, version, checksum, size, count, start = struct.unpack_from("<8sIIQQQ", data)
    assert (magic, version, checksum, size) == (
        b"\x89MLRT\r\n\x1a",
        1,
        zlib.crc32(data[16:]),
        len(data),
    )
    words = iter(struct.unpack_from(f"<{count}q", data, 64))

    attribute_tags = set()

    def take(n):
        return [next(words) for _ in range(n)]

    def read_list(item):
        return [item() for _ in range(next(words))]

    def attribute():
        attribute_tags.add(tag := next(words))
        return read_list(attribute) if tag == 9 else next(words)

    def type_():
        tag = take(2)[0]
        if tag == 0:
            read_list(lambda: next(words))
        return tag

    def instruction():
        name = strings[take(9)[0]]
        (
            read_list(lambda: take(2)),
            read_list(lambda: take(3)),
            read_list(lambda: (next(words), attribute())),
        )
        return name

    def function():
        name = strings[take(8)[0]]
        read_list(lambda: take(2))
        results, kernels = read_list(lambda: take(2)), read_list(instruction)
        take(len(results) + 4)
        return name, kernels

    strings = [data[start + position :][:n].decode() for position, n in read_list(lambda: take(2))]
    assert set(read_list(type_)) == set(layout.TypeTag)
    assert all((start + offset) % 64 == 0 for _, offset, _ in read_list(lambda: take(3)))
    assert [strings[name] for name, _, _ in read_list(lambda: take(3))] == ["history"]
    assert dict(read_list(function))["double"] == ["np.add"]
    assert next(words, None) is None and attribute_tags == set(layout.AttributeTag)


@pytest.mark.parametrize("mapped", [False, True])
def test_constants_are_aligned_and_mapped_only_on_request(mapped):
    ops = [op for f in mlrt.load(GOLDEN, mmap=mapped)._module.functions.values() for op in f.ops]
    array = next(
        r.constant
        for op in ops
        for r in op.results
        if r.constant is not None and r.constant.dtype == "f4"
    )
    assert array.ctypes.data % 64 == 0 and not array.flags.writeable
    while isinstance(array, np.ndarray):
        array = array.base
    assert isinstance(array.obj, mmap.mmap) == mapped


def test_every_truncation_and_every_changed_byte_is_caught(load):
    data = encode(mlrt.parse(SQUARE)._module)
    for length in range(1, len(data), 7):
        with pytest.raises(mlrt.ProgramError, match="truncated"):
            load(data[:length])
    for position in range(len(data)):
        with pytest.raises(mlrt.ProgramError, match="damaged|truncated|newer"):
            load(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])


def test_a_newer_version_and_an_unknown_kernel_are_named(load):
    data = GOLDEN.read_bytes()
    with pytest.raises(mlrt.ProgramError, match="format version is 2, newer"):
        load(data[:8] + b"\2" + data[9:])
    with pytest.raises(mlrt.ProgramError, match="golden_v1.mlir:41:3: unknown kernel 'os.exec'"):
        load(with_valid_checksum(data.replace(b"nn.gelu", b"os.exec")))


def test_a_users_kernel_is_looked_up_at_load(load):
    mlrt.kernel("test.f", results=[I64])(lambda x: x + 1)
    data = encode(program(function_of("%r = test.f(%a) return %r", np.int64(0)))._module)
    mlrt.kernel("test.f", results=[I64])(lambda x: x + 2)
    assert load(data).run_sync(1)["output_0"] == 3
    mlrt.kernel("test.f", results=[mlrt.TensorSpec((), "float32")])(lambda x: 1.0)
    with pytest.raises(mlrt.ProgramError, match="test.f: expected tensor<i64>, got tensor<f32>"):
        load(data)


def test_wrong_words_under_a_right_checksum_raise_only_mlrt_errors(load):
    data = GOLDEN.read_bytes()
    count = struct.unpack_from("<Q", data, 24)[0]
    rng = np.random.default_rng(0)
    rejected = 0
    for word in range(count):
        changed = bytearray(data)
        old = struct.unpack_from("<q", data, 64 + 8 * word)[0]
        struct.pack_into("<q", changed, 64 + 8 * word, rng.choice([old + 1, old - 1, 0, 1, 2**40]))
        try:
            load(with_valid_checksum(changed)).with_options(timeout=5).run_sync(floats(3, 4), 2)
        except mlrt.Error:
            rejected += 1
    assert rejected > count // 3


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "p.mlrt"
    mlrt.parse(SQUARE).save(path)
    loaded, before = mlrt.load(path), path.read_bytes()

    def fill_the_disk(module, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(mlrt.ProgramError, match="No space left"):
        patch.setattr(writer, "write", fill_the_disk)
        loaded.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    mlrt.load(GOLDEN).save(path)  # Replacing the file does not disturb a program that maps it.
    assert loaded.run_sync([2])["y"].tolist() == [5]
