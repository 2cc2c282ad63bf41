"""Object code on disk, one file a kernel. Any trouble here only means compiling again."""

import hashlib
import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

_CHECKSUM_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("LLATHE_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_path("llathe", appauthor=False) / "kernels"


def read(name: str) -> bytes | None:
    """LLVM trusts what it is given, so it gets nothing that fails its checksum."""
    with suppress(OSError):
        data = (folder() / name).read_bytes()
        code = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] == _checksum(name, code):
            return code
    return None


def write(name: str, code: bytes) -> None:
    """Through a rename, so that processes that race each see a whole file."""
    partial = folder() / f"{name}.{secrets.token_hex(8)}.partial"
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(_checksum(name, code) + code)
        partial.replace(folder() / name)
    except OSError:
        with suppress(OSError):
            partial.unlink()


@cache
def digest(source: Path) -> str:
    """For an entry's name: a hash of the Python in a folder or a file, as it was first read."""
    files = [source] if source.is_file() else sorted(source.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
