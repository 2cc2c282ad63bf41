"""The models on this machine: in the Hugging Face cache, and in the folders of other programs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llathe.formats import other_programs
from llathe.formats.hub_cache import cache_folder, cached_repositories, files_in, model_path
from llathe.formats.repository import (
    HubName,
    checkpoint_files,
    choice_of,
    choose_gguf,
    gguf_models,
    parse_name,
)
from llathe.frozen import Frozen

HUB_CACHE = "Hugging Face"


class LocalModel(Frozen):
    """`name` and `path` both open it. `size` is in bytes, and `origin` says whose folder it is in.

    `repository` and `files` are its place on the hub, if that is known. `unused` names what
    `origin` adds to the weights, and llathe does not.
    """

    name: str
    path: Path
    size: int
    origin: str
    repository: str = ""
    files: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def list_models() -> list[LocalModel]:
    """Every whole model, under a name of its own. Nothing is opened, so some may not run."""
    models: dict[str, LocalModel] = {}
    for model in (*_in_cache(cache_folder(), HUB_CACHE), *_ollama(), *_lm_studio(), *_llama_cpp()):
        if (earlier := models.get(model.name.lower())) and earlier.path != model.path:
            model = replace(model, name=str(model.path))
        models.setdefault(model.name.lower(), model)
    return list(models.values())


def find_named(text: str, models: Iterable[LocalModel]) -> LocalModel | None:
    """The model that is listed as `text`, in any letter case. Ollama's :latest may be left out."""
    names = (text.lower(), f"{text.lower()}:latest")
    return next((model for model in models if model.name.lower() in names), None)


def find_gguf(name: HubName, models: Iterable[LocalModel]) -> LocalModel | None:
    """The GGUF model that `name` chooses among those here, whichever program downloaded it."""
    holders: dict[str, LocalModel] = {}
    for model in models:
        if model.repository.lower() == name.repository.lower():
            holders = dict.fromkeys(model.files, model) | holders
    chosen = choose_gguf(holders, name.choice)
    return holders[chosen[0]] if chosen else None


def _in_cache(cache: Path, origin: str) -> Iterator[LocalModel]:
    """An earlier commit's files count too: fetching one type does not bring the others along."""
    with suppress(OSError):
        for repository in cached_repositories(cache):
            yield from _in_repository(repository.name, repository.snapshots(), origin)


def _in_repository(repository: str, folders: list[Path], origin: str) -> Iterator[LocalModel]:
    """The models in copies of a repository. Of several with the same files, the first counts."""
    found: dict[str, tuple[Path, list[str]]] = {}
    for folder in folders:
        files = files_in(folder)
        if "config.json" in (checkpoint := checkpoint_files(files)):
            found.setdefault("", (folder, checkpoint))
        for shards in gguf_models(files):
            found.setdefault(shards[0], (folder, shards))
    every = [file for _, files in found.values() for file in files]
    for first, (folder, files) in found.items():
        name = f"{repository}:{choice_of(first, every)}" if first else repository
        size = _size(folder, files)
        yield LocalModel(name, model_path(folder, files), size, origin, repository, tuple(files))


def _ollama() -> Iterator[LocalModel]:
    for name, blob, unused in other_programs.ollama_models():
        model = LocalModel(name, blob, blob.stat().st_size, "Ollama", unused=unused)
        if name.startswith(("hf.co/", "huggingface.co/")) and (hub := parse_name(name)):
            file = f"{name.rpartition(':')[2].removesuffix('.gguf')}.gguf"
            model = replace(model, repository=hub.repository, files=(file,))
        yield model


def _lm_studio() -> Iterator[LocalModel]:
    """Its safetensors are in MLX's format, so only its GGUF files count."""
    with suppress(OSError):
        for folder in sorted(other_programs.lm_studio_folder().glob("*/*")):
            models = _in_repository(f"{folder.parent.name}/{folder.name}", [folder], "LM Studio")
            yield from (model for model in models if model.path != folder)


def _llama_cpp() -> Iterator[LocalModel]:
    """Today it uses the Hugging Face cache, unless LLAMA_CACHE is set. It once kept flat files."""
    folder = other_programs.llama_cpp_folder()
    if os.path.realpath(folder) != os.path.realpath(cache_folder()):
        yield from _in_cache(folder, "llama.cpp")
    with suppress(OSError):
        files = [path.name for path in folder.glob("*.gguf") if path.is_file()]
        prefixes = other_programs.llama_cpp_prefixes(folder)
        for shards in gguf_models(files):
            path, size = folder / shards[0], _size(folder, shards)
            model = LocalModel(shards[0].removesuffix(".gguf"), path, size, "llama.cpp")
            if prefix := max(filter(shards[0].startswith, prefixes), key=len, default=""):
                own = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
                inner = tuple(shard.removeprefix(prefix) for shard in shards)
                name = f"{prefixes[prefix]}:{choice_of(inner[0], own)}"
                model = replace(model, name=name, repository=prefixes[prefix], files=inner)
            yield model


def _size(folder: Path, files: Iterable[str]) -> int:
    return sum((folder / file).stat().st_size for file in files)
