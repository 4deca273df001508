"""Spill files hold the right bytes, leave nothing behind, and say why when they cannot be made."""

import errno
import os
import tempfile

import ml_dtypes
import numpy as np
import pytest

from mlrt_ops.host import mapped_pages, spill
from tests.helpers import floats
from tests.spill_fixtures import resident_bytes, spill_files

pytestmark = pytest.mark.usefixtures("spill_folder")
LARGE = floats(512, 512)
DATA = LARGE.tobytes()


@pytest.fixture
def source():
    with tempfile.TemporaryFile() as file:
        file.write(DATA)
        file.flush()
        yield file


def refuse(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("dtype", ["f4", "i1", "?", "c16", ml_dtypes.bfloat16, ml_dtypes.int4])
def test_an_array_keeps_its_values_after_its_pages_are_released(spill_folder, dtype):
    x = (LARGE[:, :301] * 3).astype(dtype)
    spilled = spill.array(x)
    assert resident_bytes(spill_folder) == 0 and not spilled.flags.writeable
    for _ in range(2):
        assert (spilled.dtype, spilled.shape, spilled.tobytes()) == (x.dtype, x.shape, x.tobytes())
        assert resident_bytes(spill_folder) >= x.nbytes
        mapped_pages.release(spilled.T)
        assert resident_bytes(spill_folder) == 0


def test_what_has_nothing_to_gain_is_left_as_it_is():
    strings, broadcast = np.full(20_000, "a", object), np.broadcast_to(np.float32(1), (999, 999))
    for x in (LARGE[:31], strings, broadcast, spill.array(LARGE)[100:]):
        assert spill.array(x) is x


def test_a_file_has_no_name_and_no_descriptor_and_goes_with_its_last_view(spill_folder):
    descriptors = len(os.listdir("/proc/self/fd"))
    view = spill.array(LARGE)[3]
    assert len(spill_files(spill_folder)) == 1 and not list(spill_folder.iterdir())
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    del view
    assert not spill_files(spill_folder)


@pytest.mark.parametrize("across_file_systems", [False, True])
def test_a_range_of_a_file_is_copied(source, monkeypatch, across_file_systems):
    if across_file_systems:
        monkeypatch.setattr(os, "copy_file_range", refuse(errno.EXDEV), raising=False)
    copy = spill.file_range(source, 13, 200_001)
    source.truncate(0)
    assert copy == DATA[13:200_014] and copy.readonly


def test_a_range_past_the_end_is_not_mapped(source):
    assert spill.file_range(source, 1, len(DATA)) is None


def test_only_what_is_derived_from_a_file_is_spilled(spill_folder):
    doubled = LARGE * 2
    assert spill.derived(doubled, [LARGE, None]) is doubled
    spilled = spill.array(LARGE)
    result = spill.derived(spilled * 2, [spilled, None])
    assert len(spill_files(spill_folder)) == 2 and resident_bytes(spill_folder) == 0
    np.testing.assert_array_equal(result, doubled)


def test_a_stream_holds_one_piece_at_a_time(spill_folder):
    x = np.arange(5_000_001, dtype=np.int32)
    pieces = []
    for piece in mapped_pages.stream([b"a", spill.array(x.view("u1")).data, memoryview(b"z")]):
        pieces.append(bytes(piece))
        assert resident_bytes(spill_folder) < x.nbytes / 3
    assert b"".join(pieces) == b"a" + x.tobytes() + b"z"


def test_changes_to_a_writable_mapping_are_not_released(source):
    private = np.memmap(source, np.uint8, "c")
    private[:] = 7
    mapped_pages.release(private)
    assert (private == 7).all()


def missing_folder(monkeypatch):
    monkeypatch.setenv("MLRT_SPILL_DIR", os.environ["MLRT_SPILL_DIR"] + "/missing")


def in_memory(monkeypatch):
    if not os.path.ismount("/dev/shm"):
        pytest.skip("needs a tmpfs at /dev/shm")
    monkeypatch.setenv("MLRT_SPILL_DIR", "/dev/shm")


def full_disk(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096,) * 10))


def failing_write(monkeypatch):
    monkeypatch.setattr(spill, "_write", refuse(errno.EDQUOT))


def too_many_files(monkeypatch):
    monkeypatch.setattr(spill, "_MAX_FILES", 0)


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (missing_folder, "missing: No such file"),
        (in_memory, "on tmpfs, not on a local disk"),
        (full_disk, "less than 1 GiB would be left"),
        (failing_write, "quota exceeded"),
        (too_many_files, "already has 0 spill files"),
    ],
)
def test_one_warning_gives_the_reason_once_it_matters(monkeypatch, caplog, cause, reason):
    monkeypatch.setattr(spill, "_unspilled_bytes", 0)
    cause(monkeypatch)
    assert spill.array(LARGE) is LARGE and not caplog.messages
    assert all(spill.array(LARGE) is LARGE for _ in range(40))
    (message,) = caplog.messages
    assert reason in message and "MLRT_SPILL_DIR" in message


def test_the_next_folder_is_tried(monkeypatch, spill_folder):
    monkeypatch.setattr(spill, "_folders", lambda: [str(spill_folder / "no"), str(spill_folder)])
    np.testing.assert_array_equal(spilled := spill.array(LARGE), LARGE)
    assert spilled is not LARGE


def test_it_can_be_turned_off(monkeypatch, caplog):
    monkeypatch.setattr(spill, "_unspilled_bytes", 0)
    monkeypatch.setenv("MLRT_SPILL", "0")
    assert all(spill.array(LARGE) is LARGE for _ in range(40)) and not caplog.messages
