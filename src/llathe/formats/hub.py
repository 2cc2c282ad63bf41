"""Fetches a model from the Hugging Face hub into the cache that other programs share.

The repository's list of files is kept beside them. With it a cached model is known to be whole,
and opens without the network or the quarter of a second that the hub's client takes to import.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from llathe.errors import ModelError
from llathe.formats.gguf_reader import SHARD_SUFFIX
from llathe.formats.safetensors import INDEX, WHOLE

DEFAULT_TYPE = "Q4_K_M"
SAFETENSORS_SHARD = re.compile(r"model[^/]*-of-\d+\.safetensors")
NOT_A_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.model",
)
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt")


def fetch(repository: str, type: str | None, *, progress: bool) -> Path:
    """The local folder, or GGUF file of `type`, of `repository`. What is cached is not updated."""
    cache = _Cache(repository)
    with suppress(OSError, UnicodeError, ModelError):
        return cache.find(cache.listing.read_text("utf-8").splitlines(), type)

    from huggingface_hub import model_info

    try:
        names = [file.rfilename for file in model_info(repository, timeout=30).siblings or ()]
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        with suppress(OSError, UnicodeError, ModelError):
            return cache.find(cache.present(), type)  # Another program may have fetched it.
        raise _explain(repository, error) from error
    for name in _choose(repository, names, type):
        _download(repository, name, progress)
    with suppress(OSError):
        cache.listing.write_text("\n".join(names), "utf-8")
    try:
        return cache.find(names, type)
    except OSError as error:
        raise _explain(repository, error) from error


class _Cache:
    """A repository's folder in the hub's cache, where refs/main names one of snapshots/."""

    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants

        self._repository = repository
        self._root = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))

    @property
    def snapshot(self) -> Path:
        return self._root / "snapshots" / (self._root / "refs" / "main").read_text("ascii").strip()

    @property
    def listing(self) -> Path:
        return self._root / f"llathe-{self.snapshot.name}.txt"

    def present(self) -> list[str]:
        snapshot = self.snapshot
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]

    def find(self, names: list[str], type: str | None) -> Path:
        """The cached model's path. Raises OSError unless every file that it needs is there."""
        paths = [self.snapshot / name for name in _choose(self._repository, names, type)]
        for path in paths:
            path.stat()
        return paths[0] if paths[0].suffix == ".gguf" else self.snapshot


def _choose(repository: str, names: list[str], type: str | None) -> list[str]:
    """The files to fetch, out of the repository's `names`."""
    shards = [INDEX, *filter(SAFETENSORS_SHARD.fullmatch, names)] if INDEX in names else []
    weights = [WHOLE] if WHOLE in names else shards
    if weights and "config.json" in names and not type:
        wanted = SMALL_FILES if "tokenizer.json" in names else SMALL_FILES + OLDER_TOKENIZER_FILES
        return [name for name in wanted if name in names] + weights

    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not NOT_A_MODEL.search(name.rpartition("/")[2]):
            models.setdefault(SHARD_SUFFIX.sub("", name), []).append(name)
    if not models:
        if weights and type:
            raise ModelError(f"{repository} has no GGUF files: leave out :{type}")
        raise ModelError(f"{repository} has neither GGUF files nor config.json and safetensors")
    if len(models) == 1 and not type:
        return next(iter(models.values()))
    ending = re.compile(rf"(^|[-./_]){re.escape(type or DEFAULT_TYPE)}(\.gguf)?$", re.IGNORECASE)
    if matching := [stem for stem in models if ending.search(stem)]:
        return models[min(matching, key=len)]
    types = sorted({re.split(r"[-./]", stem.removesuffix(".gguf"))[-1] for stem in models})
    raise ModelError(
        f"{repository} has no {type or DEFAULT_TYPE} file: "
        f"use {repository}:TYPE with one of {', '.join(types)}"
    )


def _download(repository: str, name: str, progress: bool) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        hf_hub_download(repository, name, tqdm_class=None if progress else Silent)
    except Exception as error:
        raise _explain(repository, error) from error


def _explain(repository: str, error: Exception) -> ModelError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return ModelError(
            f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN to your token"
        )
    if isinstance(error, RepositoryNotFoundError):
        return ModelError(
            f"{repository} is not a file or folder here, nor a repository on the hub "
            "(a private one needs HF_TOKEN)"
        )
    reason = " ".join(str(error).split()) or error.__class__.__name__
    return ModelError(
        f"{repository} is not a file or folder here, and fetching it from the hub failed: {reason}"
    )
