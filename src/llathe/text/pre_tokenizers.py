"""Pre-tokenizers: the regular expressions that cut text into words before byte-level BPE.

A GGUF file only names its pre-tokenizer, in `tokenizer.ggml.pre`, so the patterns behind the names
are kept here. Users override the name with the `splitter` option.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from llathe.errors import ModelError, RequestError


@dataclass(frozen=True)
class PreTokenizer:
    """A series of patterns. Each cuts every word into its matches and the text between them."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """A word that is itself a token is taken without merging."""
    wants_bos: bool = False
    """Whether to add a BOS token, when the file does not say."""

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in map(regex.compile, self.patterns):
            words = [part for word in words for part in _cut(pattern, word) if part]
        return words


def _cut(pattern: "regex.Pattern[str]", text: str) -> Iterator[str]:
    end = 0
    for match in pattern.finditer(text):
        yield text[end : match.start()]
        yield match[0]
        end = match.end()
    yield text[end:]


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in llama.cpp, only ASCII letters have a case: any other letter counts as both.
_UPPER, _LOWER = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
# As in llama.cpp, the spaces in this range are left out of it.
_ASIAN = r"(?V1)[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "llama-bpe": PreTokenizer(
        (rf"{_LETTERS}|{DIGIT}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",),
        ignore_merges=True,
        wants_bos=True,
    ),
    "dbrx": PreTokenizer((rf"{_LETTERS}|{DIGIT}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",)),
    "qwen2": PreTokenizer((rf"{_LETTERS}|{DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}",)),
    "starcoder": PreTokenizer((DIGIT, GPT2_WORDS)),
    "tekken": PreTokenizer(
        (rf"(?V1){_CASED}|{DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}",),
        ignore_merges=True,
        wants_bos=True,
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, DIGIT)),
}
_ALIASES = {
    "gpt-2": "phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4 granite-docling",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "dbrx": "smaug-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open",
    "starcoder": "smollm refact command-r codeshell exaone minerva-7b mellum2",
    "tekken": "pixtral",
}
PRE_TOKENIZERS |= {
    alias: PRE_TOKENIZERS[name] for name in _ALIASES for alias in _ALIASES[name].split()
}

_FINGERPRINTS = {
    "822300499901dffb": "gpt-2",
    "134428bb7e6d7163": "llama-bpe",
    "2e91a3498e9d4d03": "qwen2",
    "ec573c1fd3b7721e": "starcoder",
    "4d5065a9896a1336": "refact",
    "fa4b5014159526a5": "deepseek-coder",
    "88328122cc0b2ef1": "smollm",
}

# Every two pre-tokenizers above cut this differently, unless their patterns are the same.
_PROBE = "It's THEY'RE camelCase 1234567 x86 3.14 (a_b)!\n/c;\r\n\n  \t d   é 漢字。😀  \n "


def fingerprint(tokens: Sequence[str]) -> str:
    """A digest of ordinary tokens only: fine-tunes rename and add tokens at either end."""
    return hashlib.sha256(ascii(list(tokens[2000:6000])).encode()).hexdigest()[:16]


def find_pre_tokenizer(declared: str | None, tokens: Sequence[str]) -> PreTokenizer:
    """The pre-tokenizer that a file declares, or else the one recognised from its tokens."""
    if declared in (None, "", "default"):
        name = _FINGERPRINTS.get(fingerprint(tokens))
        problem = "names no splitter and its vocabulary is not a known one"
    else:
        name = declared
        problem = f"names the unknown splitter {declared!r} (tokenizer.ggml.pre)"
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"the model {problem}; choose one with --splitter or splitter=: {_names()}"
        )
    return PRE_TOKENIZERS[name]


def named_pre_tokenizer(name: str) -> PreTokenizer:
    """The pre-tokenizer that the user's `splitter` option names."""
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        raise RequestError(f"unknown splitter {name!r}; the splitters are {_names()}")
    return PRE_TOKENIZERS[name]


def gguf_name(pre_tokenizer: PreTokenizer) -> str:
    """The GGUF name of the pre-tokenizer that behaves like this one, whatever its patterns."""
    words = pre_tokenizer.split(_PROBE)
    alike = [name for name, known in PRE_TOKENIZERS.items() if known.split(_PROBE) == words]
    if not alike:
        raise ModelError(
            f"no GGUF splitter is known for the patterns {list(pre_tokenizer.patterns)}"
        )
    return min(
        alike, key=lambda name: PRE_TOKENIZERS[name].ignore_merges != pre_tokenizer.ignore_merges
    )


def _names() -> str:
    return ", ".join(sorted(PRE_TOKENIZERS))
