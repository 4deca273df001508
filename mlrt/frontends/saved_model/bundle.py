"""Reads variables' values from a *tensor bundle*: `variables.index` and its data shards.

The index has an entry for each tensor, which gives its type, its bytes' place in a shard and their
checksum. A partitioned tensor's entry lists slices instead, and each slice has an entry of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from mlrt import files
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.folder import ModelFolder
from mlrt.frontends.saved_model.sorted_table import checksum, read_table, read_varints
from mlrt_ops.core import byte_strings, dims
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.kernels.tensor_proto import dtype_from_number

_PREFIX = "variables/variables"
_INDEX = f"{_PREFIX}.index"
_FORMAT_VERSION = 1


class Bundle:
    """The saved tensors of one model. Every method raises `DamagedFile` for a file that is bad.

    A tensor is read when it is asked for, so an optimiser's state takes no memory. With `mmap`, it
    is a view of its mapped shard.
    """

    def __init__(self, folder: ModelFolder, mmap: bool = False) -> None:
        self._folder, self._mmap = folder, mmap
        self._mapped: dict[str, memoryview] = {}
        self._versions: dict[str, files.Version] = {}
        with self._blaming(_INDEX):
            table = read_table(folder.read(_INDEX))
            header = protos.BundleHeader.FromString(table.pop(b"", b""))
            self._entries = {key: protos.BundleEntry.FromString(x) for key, x in table.items()}
            if header.endianness or header.version.min_consumer > _FORMAT_VERSION:
                raise RuleError("it is from a big-endian machine, or in a later format")
            self._shard_count = header.num_shards
            ends = self._shard_ends()
        self._checked: set[tuple[int, int]] = set()  # The shard and the offset of each tensor.
        for shard, end in ends.items():
            with folder.open(shard) as file:
                self._versions[shard] = files.version_of(file)
                if (size := file.seek(0, 2)) < end:
                    raise folder.error(shard, f"it is truncated: it has {size:,} of {end:,} bytes")

    def read(self, name: str) -> Array:
        """Return the tensor that was saved under `name`, after checking its checksum."""
        key = byte_strings.to_bytes(name)
        with self._blaming(_INDEX):
            if (entry := self._entries.get(key)) is None:
                raise RuleError(f"it lacks {name!r}, so it may belong to another model")
            array = self._join_slices(key, entry) if entry.slices else self._read_entry(name, entry)
        array.flags.writeable = False
        return array

    def check_unread(self) -> None:
        """Check the checksums of the tensors that were not read, of the dtypes that mlrt has."""
        for key, entry in self._entries.items():
            is_checked = (entry.shard_id, entry.offset) in self._checked
            if not (is_checked or entry.slices or dtype_from_number(entry.dtype) is None):
                with self._blaming(_INDEX):
                    self._read_entry(byte_strings.from_bytes(key), entry)

    @contextlib.contextmanager
    def _blaming(self, file: str) -> Iterator[None]:
        try:
            yield
        except DecodeError:
            raise self._folder.error(file, "it is damaged: an entry cannot be parsed") from None
        except RuleError as error:
            raise self._folder.error(file, str(error)) from None

    def _shard_name(self, entry: Any) -> str:
        return f"{_PREFIX}.data-{entry.shard_id:05}-of-{self._shard_count:05}"

    def _shard_ends(self) -> dict[str, int]:
        """The least size that each shard must have."""
        ends: dict[str, int] = {}
        stored = (entry for entry in self._entries.values() if not entry.slices)
        for entry in sorted(stored, key=lambda entry: (entry.offset, entry.size)):
            if min(entry.offset, entry.size) < 0 or not 0 <= entry.shard_id < self._shard_count:
                raise RuleError("it is damaged: a tensor has no place in any shard")
            shard = self._shard_name(entry)
            if entry.size and entry.offset < ends.get(shard, 0):
                raise RuleError("it is damaged: two tensors overlap")
            ends[shard] = max(ends.get(shard, 0), entry.offset + entry.size)
        return ends

    def _read_entry(self, name: str, entry: Any) -> Array:
        dtype, shape = _entry_type(entry)
        count, shard = math.prod(shape), self._shard_name(entry)
        if entry.size < count if dtype == STRING else entry.size != count * dtype.itemsize:
            raise RuleError(f"it is damaged: {entry.size} bytes cannot hold {name!r}")
        with self._folder.open(shard) as file:
            files.check_version(file, self._versions[shard])
            if not self._mmap:
                data = files.read_range(file, entry.offset, entry.size)
            else:
                if shard not in self._mapped:
                    self._mapped[shard] = files.map_file(file)
                data = self._mapped[shard][entry.offset : entry.offset + entry.size]
        with self._blaming(shard):
            array, crc = _decode_strings(data, count) if dtype == STRING else _decode(data, dtype)
            if crc != entry.crc32c:
                raise RuleError(f"it is damaged: the checksum of {name!r} is wrong")
        if entry.size:
            self._checked.add((entry.shard_id, entry.offset))
        return array.reshape(shape)

    def _join_slices(self, key: bytes, entry: Any) -> Array:
        name, (dtype, shape) = byte_strings.from_bytes(key), _entry_type(entry)
        problem = RuleError(f"it is damaged: the slices of {name!r} do not make up its shape")
        parts = {}
        for piece in entry.slices:
            extents = tuple((x.start, x.length[-1] if x.length else -1) for x in piece.extent)
            part = self._entries.get(slice_key(key, extents))
            if part is None or part.slices or extents in parts or len(extents) != len(shape):
                raise problem
            parts[extents] = self._read_entry(name, part)
        if sum(part.size for part in parts.values()) != math.prod(shape):
            raise problem
        whole, is_filled = np.empty(shape, dtype), np.zeros(shape, BOOL)
        for extents, array in parts.items():
            index: Any = (
                *(slice(at, None if size < 0 else at + size) for at, size in extents),
                ...,
            )
            if (whole[index].shape, dtype) != (array.shape, array.dtype) or is_filled[index].any():
                raise problem
            whole[index], is_filled[index] = array, True
        return whole


def _entry_type(entry: Any) -> tuple[DType, tuple[int, ...]]:
    shape: Any = protos.decode_shape(entry.shape)
    if shape is None or dims.static_size(shape) is None:
        raise RuleError("it is damaged: a tensor has no definite shape")
    return TensorType(protos.decode_dtype(entry.dtype), shape).dtype, shape


def _decode(data: memoryview, dtype: DType) -> tuple[Array, int]:
    """The numbers in `data`, and its checksum."""
    array = np.frombuffer(data, np.uint8) != 0 if dtype == BOOL else np.frombuffer(data, dtype)
    return np.require(array, requirements="A"), checksum(data)


def _decode_strings(data: memoryview, count: int) -> tuple[Array, int]:
    """The strings in `data`, and its checksum.

    Their lengths come first, then four bytes that check those, and then the characters. The
    checksum covers the lengths as 32-bit integers, and not as the varints that are stored.
    """
    lengths, start = read_varints(data, 0, count)
    edges = list(itertools.accumulate(lengths, initial=start + 4))
    if edges[-1] != len(data):
        raise RuleError("it is damaged: the lengths of some strings are wrong")
    strings = [byte_strings.from_bytes(bytes(data[a:b])) for a, b in itertools.pairwise(edges)]
    return np.array(strings, STRING), checksum(np.array(lengths, "<u4").tobytes(), data[start:])


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The index's key for a slice of a tensor. Each extent is a start, and a length or -1."""
    escaped = b"\xff\x00".join(part.replace(b"\x00", b"\x00\xff") for part in name.split(b"\xff"))
    rank = bytes([1, len(extents) % 256]) if extents else b"\x00"
    numbers = (_ordered_integer(number) for extent in extents for number in extent)
    return b"".join([b"\x00", escaped, b"\x00\x01", rank, *numbers])


def _ordered_integer(number: int) -> bytes:
    """Encode an integer so that bytes sort as numbers do. Each byte flips one leading bit."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    header = (2**size - 1) << 7 * size
    return int(number % 256**size ^ header).to_bytes(size, "big")
