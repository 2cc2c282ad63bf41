"""The on-disk kernel cache, one file an entry. A failure to read or write is a cache miss."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from io import FileIO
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
    hashed = hashlib.sha256()
    for path in [str(source)] if source.is_file() else sorted(_modules(str(source))):
        with FileIO(path) as file:
            hashed.update(file.readall() + b"\0")
    return hashed.hexdigest()


def _modules(folder: str) -> Iterator[str]:
    """The Python files under `folder`. Every start lists them, and pathlib is much slower."""
    for parent, folders, names in os.walk(folder):
        if "__pycache__" in folders:
            folders.remove("__pycache__")
        # Hidden files are not modules, and Emacs's locks among them are dangling links.
        yield from (parent + os.sep + x for x in names if x.endswith(".py") and x[0] != ".")


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
