"""Atomic file writes: a temporary file in the same folder, and then a rename."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from llathe.errors import RequestError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, and is deleted on any error."""
    target = Path(os.path.realpath(path))
    # Not tempfile, whose files keep mode 0600 whatever the umask.
    partial = target.parent / f"{target.name[:48]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise RequestError(f"cannot write {path}: it is not a regular file")
        with partial.open("xb") as file:
            yield file
        partial.replace(target)
    except BrokenPipeError:  # That is the caller's printing, not this file.
        raise
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
