"""The host's cache sizes: how they are read, and that no result depends on them."""

import numpy as np
import pytest

import mlrt
from mlrt_ops.cpu import caches
from mlrt_ops.cpu.caches import CacheSizes
from tests.helpers import floats


@pytest.mark.parametrize(
    ("entries", "sizes"),
    [
        (["1 Data 48K", "1 Instruction 32K", "2 Unified 1M", "3 Unified 32M"], (48, 1024)),
        (["1 Data 0K", "2 Unified 16M"], (16, 1280)),
        (["1 Data much", "2 Unified"], (32, 512)),
        ([], (32, 512)),
    ],
)
def test_sizes_are_read_from_sysfs_and_kept_plausible(tmp_path, entries, sizes):
    for index, entry in enumerate(entries):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, text in zip(["level", "type", "size"], entry.split(), strict=False):
            (folder / name).write_text(text + "\n")
    assert caches.read(tmp_path) == tuple(size << 10 for size in sizes)


def test_cache_sizes_change_the_tiles_and_no_bit(monkeypatch, native_plans):
    x, w, b = floats(1, 40, 30, 30), floats(24, 40, 5, 5), floats(24 * 26 * 26, 40)

    def run(sizes):
        monkeypatch.setattr(caches, "host", lambda: sizes)
        program = mlrt.trace(lambda x: np.tanh(mlrt.nn.conv(x, w)).reshape(1, -1) @ b, x)
        return program(x)["output_0"]

    small, large = map(run, [CacheSizes(16 << 10, 256 << 10), CacheSizes(64 << 10, 1 << 20)])
    np.testing.assert_array_equal(small, large)
    assert len(native_plans[0].encoding) > len(native_plans[-1].encoding)
