"""Reading a user's text, from a file or from standard input."""

import json
import sys
from pathlib import Path

from llathe.errors import RequestError


def read_text_file(path: Path) -> str:
    try:
        return _decode(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None


def is_terminal_input() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_standard_input() -> str:
    if sys.stdin is None:
        raise RequestError("no text was given, and standard input is closed")
    return _decode(sys.stdin.buffer.read(), "standard input")


def without_mark(text: str) -> str:
    """Without the byte order mark that some editors put first."""
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _decode(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32. UTF-8 is taken byte for byte, with its line ends and any BOM, so
    that it has the same tokens as in llama.cpp.
    """
    try:
        return data.decode(json.detect_encoding(data).removesuffix("-sig"))
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{name} is not valid {error.encoding.upper()} at byte {error.start}: "
            "if it is text in another encoding, such as Windows-1252, save it as UTF-8"
        ) from None
