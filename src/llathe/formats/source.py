"""Resolves a model's source, a local path or a hub repository, and opens it as a checkpoint."""

import os
import re
from pathlib import Path

from llathe.errors import ModelError, RequestError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.folder import open_folder
from llathe.formats.gguf_reader import open_gguf
from llathe.formats.hub import fetch
from llathe.formats.model_type import ModelTypes

REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


def open_source(
    source: str | os.PathLike[str], model_types: ModelTypes, *, progress: bool
) -> Checkpoint:
    """Open a GGUF file or shard, a Hugging Face folder, `owner/repo` or `owner/repo:TYPE`.

    A local path takes precedence over the hub, and a path object never means the hub. A folder must
    be of one of `model_types`. With `progress`, downloads draw a bar on standard error.
    """
    if not isinstance(source, str | os.PathLike) or not source:
        raise RequestError(f"a model is a path or owner/repo, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        if not path.exists():
            match = REPOSITORY.fullmatch(source) if isinstance(source, str) else None
            if not match or (not match[2] and match[1].lower().endswith(FILE_SUFFIXES)):
                raise ModelError(f"there is no file or folder {path}")
            path = fetch(match[1], match[2], progress=progress)
        return open_folder(path, model_types) if path.is_dir() else open_gguf(path)
    except OSError as error:
        raise ModelError(f"cannot open {error.filename or path}: {error.strerror}") from None
