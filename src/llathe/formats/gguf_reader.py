"""Reads GGUF files, whole or split. Only the header is read when a file is opened.

The gguf package's reader makes NumPy views for every string. On SmolLM2's header it takes 5 s,
where this one takes 0.05 s.
"""

import re
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from llathe.errors import ModelError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.fields import Fields
from llathe.formats.file import ModelFile
from llathe.formats.tensor import TYPES, Tensor, TensorType

SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
MOST_HEADER_BYTES, MOST_ITEMS = 2**28, 2**22  # Gemma's header has 16 MB and 500,000 merges.
READ_AHEAD = 2**17

UINT32, FLOAT32, BOOL, STRING, ARRAY = 4, 6, 7, 8, 9
NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", UINT32: "<u4", 5: "<i4", FLOAT32: "<f4"}
NUMBERS |= {BOOL: "u1", 10: "<u8", 11: "<i8", 12: "<f8"}

TYPES_BY_ID = {type.id: type for type in TYPES}
RETIRED_TYPES = {
    4: ("Q4_2", "Q4_0"),
    5: ("Q4_3", "Q4_1"),
    31: ("Q4_0_4_4", "Q4_0"),
    32: ("Q4_0_4_8", "Q4_0"),
    33: ("Q4_0_8_8", "Q4_0"),
    36: ("IQ4_NL_4_4", "IQ4_NL"),
    37: ("IQ4_NL_4_8", "IQ4_NL"),
    38: ("IQ4_NL_8_8", "IQ4_NL"),
}


def open_gguf(path: Path) -> Checkpoint:
    """The model in `path`, which may be any of its shards."""
    checkpoint = _read_file(path)
    count = Fields(checkpoint.metadata, str(path)).integer("split.count", 1, least=0, most=99999)
    if count > 1:
        checkpoint = _join_shards(checkpoint, count)
    layout = ("split.", "general.alignment")
    metadata = {k: v for k, v in checkpoint.metadata.items() if not k.startswith(layout)}
    return Checkpoint(checkpoint.path, metadata, checkpoint.tensors)


def _join_shards(given: Checkpoint, count: int) -> Checkpoint:
    stem, matched = SHARD_SUFFIX.subn("", given.path.name)
    if not matched:
        raise ModelError(
            f"{given.path} is one of {count} shards, which must keep their names "
            f"(NAME-00001-of-{count:05}.gguf and so on) to find each other"
        )
    shards = []
    for number in range(count):
        path = given.path.with_name(f"{stem}-{number + 1:05}-of-{count:05}.gguf")
        if not path.exists():
            raise ModelError(f"shard {number + 1} of {count} is missing: {path}")
        shards.append(given if path == given.path else _read_file(path))
        split = Fields(shards[-1].metadata, str(path), "split.")
        if (split.integer("no", least=0), split.integer("count")) != (number, count):
            raise ModelError(f"{path} is not shard {number + 1} of {count}, as its name says")
    first = shards[0]
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    expected = Fields(first.metadata, str(first.path)).integer("split.tensors.count", least=0)
    if not expected == len(tensors) == sum(len(shard.tensors) for shard in shards):
        raise ModelError(
            f"the shards of {first.path} do not belong together: "
            f"they should hold {expected} tensors, once each, but hold {len(tensors)}"
        )
    return Checkpoint(first.path, first.metadata, tensors)


def _read_file(path: Path) -> Checkpoint:
    file = ModelFile(path)
    _check_signature(file)
    header = _Header(file, 8)
    tensor_count, entry_count = header.count(32), header.count(13)
    metadata: dict[str, Any] = {}
    for _ in range(entry_count):
        if (key := header.string()) in metadata:
            header.damaged(f"key {key!r} occurs twice")
        metadata[key] = header.value()
    alignment = Fields(metadata, str(path)).integer("general.alignment", 32)
    entries = {}
    for _ in range(tensor_count):
        if (name := header.string()) in entries:
            header.damaged(f"tensor {name!r} occurs twice")
        if not 1 <= (rank := header.integer(4)) <= 4:
            header.damaged(f"tensor {name!r} has {rank} dimensions")
        shape = tuple(reversed([header.integer(8) for _ in range(rank)]))
        entries[name] = (_tensor_type(path, name, header.integer(4)), shape, header.integer(8))

    start = header.position + -header.position % alignment
    tensors: dict[str, Tensor] = {}
    end = 0
    for name, (type, shape, offset) in entries.items():
        if offset != end + -end % alignment:  # This catches a damaged type or shape too.
            header.damaged(f"tensor {name!r} does not start where the one before it ends")
        tensors[name] = file.tensor(name, type, shape, start + offset)
        end = offset + tensors[name].nbytes
    return Checkpoint(path, metadata, tensors)


def _check_signature(file: ModelFile) -> None:
    file.refuse_wrong_format()
    head = file.head(9)
    if not head.startswith(b"GGUF"):
        if head.startswith(b"{") or head[8:] == b"{":
            raise ModelError(f"{file.path} is not GGUF: for a Hugging Face model, give its folder")
        raise ModelError(f"{file.path} is not a GGUF file: it starts with {head[:4]!r}")
    file.require(24, "the header")
    if int.from_bytes(head[4:8], "big") in (2, 3):
        raise ModelError(f"{file.path} is big-endian: download the little-endian file")
    if (version := int.from_bytes(head[4:8], "little")) not in (2, 3):
        raise ModelError(f"{file.path} is GGUF version {version}; versions 2 and 3 are supported")


def _tensor_type(path: Path, name: str, id: int) -> TensorType:
    if id in TYPES_BY_ID:
        return TYPES_BY_ID[id]
    if id in RETIRED_TYPES:
        retired, replacement = RETIRED_TYPES[id]
        raise ModelError(
            f"{path}: tensor {name} has the retired type {retired}; "
            f"use the model's {replacement} file"
        )
    import gguf

    label = next((type.name for type in gguf.GGMLQuantizationType if type == id), f"number {id}")
    raise ModelError(
        f"{path}: tensor {name} has type {label}, which is not supported; "
        f"use a file of {', '.join(type.name for type in TYPES)}"
    )


class _Header:
    """A buffered reader of the header, whose length is only known once it has been read."""

    def __init__(self, file: ModelFile, position: int) -> None:
        self.position = position
        self._file = file
        self._start, self._data = 0, b""

    def damaged(self, reason: str) -> NoReturn:
        raise ModelError(f"{self._file.path} is damaged: {reason}")

    def integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def count(self, item_bytes: int) -> int:
        """Read a list's length, and check that the file can hold that many of `item_bytes` each."""
        count = self.integer(8)
        self._check(self.position + count * item_bytes)
        if count > MOST_ITEMS:
            self.damaged(f"its header claims a list of {count:,} items")
        return count

    def string(self) -> str:
        return self._take(self.integer(8)).decode("utf-8", "replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            kind = self.integer(4)
            if kind == STRING:
                return self._strings(self.count(8))
            return self._numbers(kind, self.count(1))
        number = self._numbers(kind, 1)[0]
        return number.item() if kind in (UINT32, FLOAT32, BOOL) else number

    def _numbers(self, kind: int, count: int) -> Any:
        if kind not in NUMBERS:
            self.damaged(f"a value has the unknown type {kind}")
        dtype = np.dtype(NUMBERS[kind])
        numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        return numbers != 0 if kind == BOOL else numbers

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while left := count - len(strings):
            # Going on slowly for a while bounds the cost of a list with no plain string in it.
            strings += self._plain_strings(left) or [self.string() for _ in range(min(left, 256))]
        return strings

    def _plain_strings(self, most: int) -> list[str]:
        """Read at once, with NumPy, the next strings that have 1 to 255 bytes and no zero byte.

        A vocabulary and its merges are 400,000 strings, and a loop over them takes 0.2 s. But a
        plain string's length is the only byte that comes just before a zero, so all the lengths
        can be found at once, checked against each other, and blanked to leave a separator.
        """
        size = min(READ_AHEAD, self._file.size - self.position)
        data = self._file.read(self.position, size)
        zero = data == 0
        starts = np.flatnonzero(~zero[:-9] & zero[1:-8])[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        starts, ends = starts[:-1], starts[1:]
        lengths = np.ndarray(size - 7, "<i8", data, strides=1)[starts]
        plain = (lengths == data[starts]) & (starts + 8 + lengths == ends) & ~zero[starts + 8]
        count = len(plain) if plain.all() else int(plain.argmin())
        if not count:
            return []
        end = int(ends[count - 1])
        self.position += end
        data[starts], zero[starts] = 0, False
        separated: bytes = data[8:end][~zero[8:end]].tobytes()
        return separated.decode("utf-8", "replace").split("\0")

    def _take(self, size: int) -> bytes:
        self._check(self.position + size)
        if self.position + size > self._start + len(self._data):
            wanted = min(size + READ_AHEAD, self._file.size - self.position)
            self._start, self._data = (
                self.position,
                self._file.read(self.position, wanted).tobytes(),
            )
        offset = self.position - self._start
        self.position += size
        return self._data[offset : offset + size]

    def _check(self, end: int) -> None:
        self._file.require(end, "the header")
        if end > MOST_HEADER_BYTES:
            self.damaged(f"its header claims to take {end:,} bytes")
