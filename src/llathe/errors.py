"""The errors that llathe raises on purpose. Each message names its cause."""

import re
from importlib import import_module


class LlatheError(Exception):
    """The base of every error that is the input's or the machine's fault, and not a bug."""


class ModelError(LlatheError):
    """The model cannot be found, read or run."""


class RequestError(LlatheError):
    """An argument or option is wrong."""


class ContextError(RequestError):
    """A prompt does not fit in the context, or leaves no room to answer."""


def require_extra(extra: str, module: str, feature: str) -> None:
    """Import `module`, or say how to install the `extra` that brings it, which `feature` needs.

    The command names the extra's packages, so that it works wherever llathe itself came from.
    """
    try:
        import_module(module)
    except ModuleNotFoundError:
        from importlib.metadata import requires

        pattern = re.compile(rf"(.+); extra == .{extra}.")
        packages = [f'"{m[1]}"' for m in map(pattern.fullmatch, requires("llathe") or []) if m]
        command = " ".join(["pip install", *packages])
        raise RequestError(f"{feature} needs the {extra} extra: {command}") from None
