"""Validates text arguments: each must be a string that UTF-8 can encode."""

from llathe.errors import RequestError


def check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: it has the lone surrogate "
            f"U+{ord(text[error.start]):04X} at character {error.start}"
        ) from None
    return text
