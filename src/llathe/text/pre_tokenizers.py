"""Pre-tokenizers: the regular expressions that cut text into words before byte-level BPE.

A GGUF file only names its pre-tokenizer, in `tokenizer.ggml.pre`, so the patterns behind the names
are kept here. They are the makers' own, where llama.cpp only approximates some. Users override the
name with the `splitter` option.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from llathe.errors import ModelError, RequestError
from llathe.frozen import Frozen
from llathe.text.patterns import (
    CHINESE_AND_JAPANESE,
    CONTRACTION,
    DEEPSEEK_ASIAN,
    DEEPSEEK_LETTERS,
    DIGIT,
    FINAL_SPACES,
    GPT2_WORDS,
    LEAD,
    PUNCTUATION,
    SPACES,
    SYMBOLS,
    THOUSANDS,
    THREE_DIGITS,
    WORD,
    cased_word,
    compile_pattern,
)


class PreTokenizer(Frozen):
    """A series of patterns. Each cuts every word into its matches and the text between them."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """A word that is itself a token is taken without merging."""
    wants_bos: bool = False
    """Whether to add a BOS token, when the file does not say."""

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in map(compile_pattern, self.patterns):
            words = [part for word in words for part in _cut(pattern, word) if part]
        return words


def _cut(pattern: "regex.Pattern[str]", text: str) -> Iterator[str]:
    end = 0
    for match in pattern.finditer(text):
        yield text[end : match.start()]
        yield match[0]
        end = match.end()
    yield text[end:]


def _llama3_like(word: str = WORD, number: str = THREE_DIGITS, after: str = r"[\r\n]*") -> str:
    """The pattern of Llama 3, which most later ones vary. `after` is what symbols take along."""
    return f"{word}|{number}|{SYMBOLS}{after}|{SPACES}"


_LLAMA3, _QWEN2 = _llama3_like(), _llama3_like(number=DIGIT)
_GPT4O_WORD, _SLASHES = cased_word(f"{CONTRACTION}?"), r"[\r\n/]*"
_KIMI_WORD = r"\p{Han}+|" + cased_word(f"{CONTRACTION}?", excluded=r"\p{Han}")
_DEEPSEEK3_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SIGNS = r" ?[\p{P}\p{S}]+"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"

# The names that llathe writes. Of two that behave alike, the earlier is chosen.
_DISTINCT = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "starcoder": PreTokenizer((DIGIT, GPT2_WORDS)),
    "falcon": PreTokenizer((f"{PUNCTUATION}+", GPT2_WORDS, "[0-9]{3}")),
    "bloom": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "llama-bpe": PreTokenizer((_LLAMA3,), ignore_merges=True, wants_bos=True),
    "dbrx": PreTokenizer((_LLAMA3,)),
    "minicpm5": PreTokenizer((THREE_DIGITS, _LLAMA3), ignore_merges=True),
    "k2-horizon": PreTokenizer(
        (_llama3_like(rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+"),)
    ),
    "qwen2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer(
        (
            rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}",
        )
    ),
    "seed-coder": PreTokenizer((_llama3_like(number=DIGIT, after=""),)),
    "ufakzeka": PreTokenizer((_llama3_like(rf"{LEAD}\p{{L}}+", DIGIT),)),
    "laguna": PreTokenizer((r"\n+", _QWEN2)),
    "exaone-moe": PreTokenizer(
        (
            _llama3_like(
                rf"{CONTRACTION}|{LEAD}\p{{L}}(?:[\p{{L}}\p{{M}}]| \p{{L}})*+", DIGIT, r"[\r\n/]?"
            ),
        )
    ),
    "tekken": PreTokenizer(
        (_llama3_like(cased_word(), DIGIT, _SLASHES),), ignore_merges=True, wants_bos=True
    ),
    "tekken-num3": PreTokenizer(
        (_llama3_like(cased_word(), THOUSANDS, _SLASHES),), ignore_merges=True, wants_bos=True
    ),
    "gpt-4o": PreTokenizer((_llama3_like(_GPT4O_WORD, after=_SLASHES),)),
    "kimi-k2": PreTokenizer((_llama3_like(_KIMI_WORD),), ignore_merges=True),
    "youtu": PreTokenizer(
        (
            r"[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+"
            r"|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
            rf"\ufe30-\ufe4f]+|{CHINESE_AND_JAPANESE}",
            _llama3_like(_GPT4O_WORD, DIGIT, _SLASHES),
        ),
        ignore_merges=True,
    ),
    "flint": PreTokenizer(
        (THREE_DIGITS, CHINESE_AND_JAPANESE, rf"{_GPT4O_WORD}|{_SIGNS}[\r\n]*|{SPACES}")
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            DEEPSEEK_LETTERS,
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            FINAL_SPACES,
            DEEPSEEK_ASIAN,
            f"{DIGIT}+",
        )
    ),
    "deepseek-v3": PreTokenizer(
        (THREE_DIGITS, CHINESE_AND_JAPANESE, rf"{_DEEPSEEK3_WORD}|{_SIGNS}[\r\n]*|{SPACES}")
    ),
    "spark2_5": PreTokenizer(
        (
            THREE_DIGITS,
            CHINESE_AND_JAPANESE,
            rf"{_DEEPSEEK3_WORD}|{_SIGNS}|[\r\n]|\s+(?!\S)|\s+",
            DIGIT,
        )
    ),
}
_ALIASES = {
    "gpt-2": "phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4 granite-docling "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    "starcoder": "smollm refact command-r codeshell exaone minerva-7b mellum2",
    "bloom": "poro-chat gpt3-finnish",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open f2llmv2 domyn-edge "
    "grok-2 bailingmoe bailingmoe2 llada-moe",
    "tekken": "pixtral",
    "gpt-4o": "llama4 kanana2 talkie minimax-m2",
    "deepseek-v3": "hunyuan-dense hy_v4 joyai-llm",
}
# These are aliases too, except that they take whole words without merging.
_WHOLE_WORD_ALIASES = {"dbrx": "glm4 glm5", "gpt-4o": "inkling2 granite-embed-multi-97m"}

PRE_TOKENIZERS = (
    _DISTINCT
    | {alias: _DISTINCT[name] for name in _ALIASES for alias in _ALIASES[name].split()}
    | {
        alias: replace(_DISTINCT[name], ignore_merges=True)
        for name, aliases in _WHOLE_WORD_ALIASES.items()
        for alias in aliases.split()
    }
)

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
_PROBE = (
    "It's THEY'RE camelCase 1234567 x86 3.14 (a_b)!\n/c;\r\n\n  \t d   é 漢字。😀  \n "
    "éÉa e\u0301e a漢字かな 한글 a+b o'sea  12 \u200cx\u200dy ?\n\n"
)
# A vocabulary that was trained on single digits has no token for several, so it gives the same ids
# however its numbers are cut.
_SAME_IDS = {(f"{PUNCTUATION}+", GPT2_WORDS, "[0-9]"): "falcon"}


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
    if pre_tokenizer.patterns in _SAME_IDS:
        return _SAME_IDS[pre_tokenizer.patterns]
    words = pre_tokenizer.split(_PROBE)
    alike = [name for name, known in _DISTINCT.items() if known.split(_PROBE) == words]
    if not alike:
        raise ModelError(
            f"no GGUF splitter is known for the patterns {list(pre_tokenizer.patterns)}"
        )
    return min(
        alike, key=lambda name: PRE_TOKENIZERS[name].ignore_merges != pre_tokenizer.ignore_merges
    )


def _names() -> str:
    return ", ".join(sorted(_DISTINCT)) + " and their other names in GGUF"
