"""The on-disk kernel cache, one file an entry. A failure to read or write is a cache miss."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from llathe.atomic import replacing
from llathe.errors import RequestError

_CHECKSUM_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("LLATHE_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_path("llathe", appauthor=False) / "kernels"


def read(name: str) -> bytes | None:
    """An entry, or None if it is absent or corrupt. LLVM would load corrupt code unchecked."""
    with suppress(OSError):
        data = (folder() / name).read_bytes()
        code = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] == _checksum(name, code):
            return code
    return None


def write(name: str, code: bytes) -> None:
    """Store an entry atomically, so that concurrent processes never read half of one."""
    with suppress(OSError, RequestError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder() / name) as file:
            file.write(_checksum(name, code) + code)


@cache
def digest(source: Path) -> str:
    """A hash of one file, or of every Python file under a folder, as this process first read it."""
    # Hidden files are not modules, and Emacs's locks among them are dangling links.
    files = [source] if source.is_file() else sorted(source.rglob("[!.]*.py"), key=str)
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
