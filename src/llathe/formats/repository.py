"""A hub repository's name as people paste it, and which of its files make up the model."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote

from llathe.errors import ModelError
from llathe.formats.gguf_reader import SHARD_SUFFIX
from llathe.formats.safetensors import INDEX, WHOLE
from llathe.frozen import Frozen

DEFAULT_TYPES = ("Q4_K_M", "Q8_0")
"""llama.cpp's choices, the first first."""
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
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
    "sentencepiece.bpe.model",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt")

_NAME = r"""(?x)
    (?P<host> hf:// | (https?://)?(www\.)?(huggingface\.co|hf\.co)/ )?
    (?P<repository> \w[\w.-]*/\w[\w.-]* )
    ( :(?P<choice>.+)
    | (?(host) (/(tree|blob|resolve)/(?P<revision>\w[\w.%-]*)(/(?P<path>[^?\#]*))?)? /? ([?\#].*)? )
    )"""
_LOCAL_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")
_SAFETENSORS_SHARD = r"model[^/]*-of-(\d+)\.safetensors"
_MODULE_FILE = r"\d+_\w+/(config\.json|model\.safetensors)"  # Of sentence-transformers.
# A model with a head of its own may have MTP in its name, in capitals.
_COMPANION = r"(?i:mmproj|imatrix)|(mtp|dflash|eagle3|dspark)-"
_TYPE = r"(?i)(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?=[.-])"


class HubUnavailableError(ModelError):
    """The hub did not say what the repository holds, so what is on this machine has to do."""


class HubName(Frozen):
    """`choice` is a weight type, such as Q8_0, or a GGUF file's name in the repository."""

    repository: str
    choice: str | None = None
    revision: str = "main"


def parse_name(text: str) -> HubName | None:
    """Read `owner/repo[:CHOICE]`, or the address of a repository or of something in it."""
    if not (match := re.fullmatch(_NAME, text, re.ASCII)):
        return None
    repository, choice = match["repository"], match["choice"]
    if not (match["host"] or choice) and repository.lower().endswith(_LOCAL_SUFFIXES):
        return None
    path = unquote(match["path"] or "").strip("/")
    if path.endswith(".gguf") or "/tree/" in text:
        choice = path or None
    choice = None if choice == "latest" else choice  # Ollama's word for no choice.
    return HubName(repository, choice, unquote(match["revision"] or "main"))


def choose_files(name: HubName, files: Collection[str]) -> list[str]:
    """Those of a repository's `files` that the model needs."""
    repository, choice = name.repository, name.choice
    if not choice and (checkpoint := checkpoint_files(files)):
        return checkpoint
    if chosen := choose_gguf(files, choice):
        return chosen
    if models := gguf_models(files):
        choices = sorted(choice_of(shards[0], files) for shards in models)
        raise ModelError(
            f"{repository} has no {choice} file: "
            f"use {repository}:TYPE with one of {', '.join(choices)}"
        )
    if checkpoint_files(files):
        raise ModelError(f"{repository} has no GGUF files: leave out :{choice}")
    raise ModelError(f"{repository} has neither GGUF files nor config.json and safetensors")


def checkpoint_files(files: Collection[str]) -> list[str]:
    """The files of a Hugging Face checkpoint or else of a PEFT adapter, or none."""
    shards = {file: match for file in files if (match := re.fullmatch(_SAFETENSORS_SHARD, file))}
    whole = bool(shards) and len(shards) >= min(int(match[1]) for match in shards.values())
    weights = [WHOLE] if WHOLE in files else [INDEX, *shards] if INDEX in files and whole else []
    if not weights or "config.json" not in files:
        return list(ADAPTER_FILES) if all(file in files for file in ADAPTER_FILES) else []
    wanted = SMALL_FILES if "tokenizer.json" in files else SMALL_FILES + OLDER_TOKENIZER_FILES
    return [file for file in files if file in wanted or re.fullmatch(_MODULE_FILE, file)] + weights


def choose_gguf(files: Collection[str], choice: str | None) -> list[str]:
    """The shards of the GGUF model that `choice` names, or of the default one, or none."""
    if choice and choice.endswith(".gguf"):
        stem = SHARD_SUFFIX.sub("", choice).lower()
        return next((x for key, x in _group_shards(files).items() if key.lower() == stem), [])
    models = gguf_models(files)
    for type in [choice] if choice else DEFAULT_TYPES:
        if matching := [shards for shards in models if has_type(shards[0], type)]:
            return min(matching, key=lambda shards: len(SHARD_SUFFIX.sub(".gguf", shards[0])))
    return models[0] if models and not choice else []


def has_type(file: str, type: str) -> bool:
    """Whether `type` is a whole word of the name: F16 is not one of BF16, nor Q4_K of Q4_K_M."""
    return bool(re.search(rf"(^|[-./_]){re.escape(type)}[-./]", file, re.IGNORECASE))


def gguf_models(files: Iterable[str]) -> list[list[str]]:
    """Each model's shards. Projectors, prediction heads and the like are no models."""
    groups = _group_shards(files).values()
    return [shards for shards in groups if not re.search(_COMPANION, shards[0].rpartition("/")[2])]


def choice_of(file: str, files: Collection[str]) -> str:
    """What to write after `owner/repo:` for `file`: its type, unless that chooses another."""
    types = [match[0] for match in re.finditer(_TYPE, file)]
    return types[-1] if types and file in choose_gguf(files, types[-1]) else file


def _group_shards(files: Iterable[str]) -> dict[str, list[str]]:
    """The GGUF files by the name that they share, without those that lack a shard."""
    groups: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf"):
            groups.setdefault(SHARD_SUFFIX.sub("", file), []).append(file)
    return {
        stem: shards
        for stem, shards in groups.items()
        if stem == shards[0] or shards[0].endswith(f"-of-{len(shards):05}.gguf")
    }
