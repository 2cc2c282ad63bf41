"""The on-disk kernel cache, one file an entry. A failure to read or write is a cache miss."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path

from platformdirs import user_cache_path

from llathe.atomic import replacing
from llathe.errors import RequestError

PATIENCE_SECONDS, POLL_SECONDS = 30.0, 0.02
"""For another process's turn. That process may have been suspended."""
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


@contextmanager
def turn(name: str, meanwhile: Callable[[], object]) -> Iterator[None]:
    """Let one process at a time work on the entry `name`. One that must wait calls `meanwhile`.

    This only saves work. So it goes ahead on Windows, in a read-only cache and after a long wait.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    def must_wait() -> bool:
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with ExitStack() as attempt:
                file = attempt.enter_context((folder() / f"lock_{name}").open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not unlock it while a forked child has a copy.
                attempt.callback(fcntl.flock, file, fcntl.LOCK_UN)
                held.push(attempt.pop_all())
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    with ExitStack() as held:
        if must_wait():
            deadline = time.monotonic() + PATIENCE_SECONDS
            meanwhile()
            while must_wait() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        yield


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
