"""Folders must tokenize as in transformers, and GGUF files as in llama.cpp."""

import json
import os
import random
import subprocess
import sys
from base64 import b64encode
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import gguf
import numpy as np
import pytest
import regex
from support.oracles import llama_cpp_program, require_modules
from support.texts import AWKWARD

from llathe.errors import ModelError
from llathe.formats.checkpoint import Checkpoint
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer, vocabulary_metadata
from llathe.text.bpe import spell
from llathe.text.patterns import DEEPSEEK_LETTERS
from llathe.text.pre_tokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.oracle

_random = random.Random(0)
HARD = [
    *AWKWARD,
    "x  12345678 a+b=c's ?\n\n/d  \n\n e\u0301's می\u200cشود क्\u200dष ÉéÉ'LL ǅ (x|y).z",
    "“中文”\uff0cㄅㄆ ㄱ한…\u3007々漢a漢A 𠀀 ᲐႠა \uff21\uff41\uff11 ١٢٣٤ 1,000.5 #tag _x  ",
]
_characters = "".join(HARD)
TEXTS = HARD + ["".join(_random.choices(_characters, k=40)) for _ in range(100)]
TEXT = "".join(TEXTS)
LONG = TEXT * 20 + "a" * 5000 + " " * 3000 + "\n" * 3000 + "7" * 1000
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "\n".join(AWKWARD[:10])},
    {"role": "assistant", "content": "\n Yes: a < b <"},
    {"role": "user", "content": ""},
]


def from_folder(folder):
    return load_tokenizer(Checkpoint(Path(folder), {}, {}))


def from_metadata(metadata):
    return load_tokenizer(Checkpoint(Path("model.gguf"), metadata, {}))


def reference(folder):
    """tokenizer.json as it stands: some of transformers' classes would replace its pipeline."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_cpp_ids(path, text):
    """As raw prompts: with control tokens, and BOS if the model wants it."""
    source = path.with_suffix(".txt")
    source.write_bytes(text.encode())
    command = [
        llama_cpp_program("llama-tokenize"),
        "-m",
        path,
        "-f",
        source,
        "--ids",
        "--no-escape",
    ]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


def assert_like_llama_cpp(path, text):
    ids = load_tokenizer(open_checkpoint(path)).encode_prompt(text)
    np.testing.assert_array_equal(ids, llama_cpp_ids(path, text))
    return ids


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary trained with no splitter, so that each cut that a splitter makes shows."""
    require_modules("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(HARD * 20 + TEXTS, trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_tokens(["<think>"])
    return json.loads(tokenizer.to_str())


def write_folder(folder, pipeline, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level(*steps, use_regex=False):
    last = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "Sequence", "pretokenizers": [*steps, {"type": "ByteLevel", **last}]}


# What llama.cpp gets wrong, and its comparison leaves out. The makers' patterns check these below.
# Older builds also get marks wrong, and do not count the tilde as a symbol.
CASE_BEYOND_ASCII = r"[\p{Lu}\p{Lt}\p{Ll}--\p{ASCII}]|\p{M}"
CASE = r"[\p{Lu}\p{Lt}\p{M}]"
WIDE_SPACES = r"[\s--\p{ASCII}]"
APPROXIMATED = {
    PRE_TOKENIZERS[name].patterns: left_out
    for name, left_out in {
        "tekken": CASE_BEYOND_ASCII,
        "tekken-num3": CASE_BEYOND_ASCII,
        "gpt-4o": CASE_BEYOND_ASCII,
        "kimi-k2": rf"{CASE}|[々\u3007]",
        "youtu": rf"{CASE}|{WIDE_SPACES}",
        "flint": CASE,
        "deepseek-v3": "~",
        "deepseek-coder": WIDE_SPACES,
        "deepseek-llm": WIDE_SPACES,
    }.items()
}
# Names that conda-forge's build of llama.cpp is too old to have.
RECENT = {
    *["minicpm5", "k2-horizon", "ufakzeka", "laguna", "tekken-num3", "flint", "spark2_5"],
    *["mellum2", "domyn-edge", "talkie", "hy_v4", "glm5", "inkling2", "granite-embed-multi-97m"],
}


@pytest.fixture(scope="module")
def unsplit_metadata(tmp_path_factory, unsplit):
    folder = tmp_path_factory.mktemp("unsplit")
    pipeline = unsplit | {"pre_tokenizer": byte_level(use_regex=True)}
    write_folder(folder, pipeline, bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    metadata = vocabulary_metadata(folder, 3072)
    del metadata["tokenizer.ggml.add_bos_token"]
    # No merge reaches this token, so it shows which names take whole words.
    metadata["tokenizer.ggml.tokens"][3070], metadata["tokenizer.ggml.token_type"][3070] = "zqzq", 1
    return metadata


# One name for each set of patterns, and the aliases of the best-known families.
USUAL = {
    *{known.patterns: name for name, known in reversed(PRE_TOKENIZERS.items())}.values(),
    *["phi-2", "llama3", "dbrx", "deepseek-r1-qwen", "smollm", "refact", "lfm2", "glm4"],
    "pixtral",
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive)
        for name in PRE_TOKENIZERS
    ],
)
def test_splitters_against_llama_cpp(tmp_path, unsplit_metadata, name):
    metadata = unsplit_metadata | {"tokenizer.ggml.pre": name}
    path = write_vocabulary(tmp_path / "vocabulary.gguf", metadata)
    text = LONG if name in ("gpt-2", "llama-bpe", "qwen2", "starcoder") else TEXT
    if left_out := APPROXIMATED.get(PRE_TOKENIZERS[name].patterns):
        text = regex.sub(left_out, "", text, flags=regex.VERSION1)
    # llama.cpp does not take whole words for Kimi, nor do its older builds for GLM.
    word = "" if name in ("kimi-k2", "glm4") else "zqzq"
    if name == "pixtral":
        llama3 = metadata | {"tokenizer.ggml.pre": "llama-bpe"}
        other = write_vocabulary(tmp_path / "other.gguf", llama3)
        if llama_cpp_ids(path, text) == llama_cpp_ids(other, text):
            pytest.skip("this build of llama.cpp takes pixtral for llama-bpe")
    try:
        assert_like_llama_cpp(path, f"{text} <|endoftext|>{word}<think>\n")
    except subprocess.CalledProcessError as error:
        if name not in RECENT or b"unknown pre-tokenizer" not in error.stderr:
            raise
        pytest.skip(f"this build of llama.cpp lacks {name}")


@pytest.mark.parametrize(
    ("declared", "others"),
    [
        (["<|return|>"], ["<|call|>", "<|end|>", "<|start|>", "<|channel|>"]),
        (["<|endoftext|>"], ["<|end|>", "<|user|>", "<|tool_call|>", "<|tool_response|>"]),
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>"]),
        (["<eos>"], ["<turn|>", "<|tool_response>", "<|turn>", "<tool_call|>"]),
        (["<SPECIAL_12>"], ["</s>", "<SPECIAL_11>"]),
    ],
    ids=["gpt-oss", "phi-4-mini", "glm", "gemma-4", "nemotron-h"],
)
def test_end_tokens_against_llama_cpp(tmp_path, unsplit, declared, others):
    spellings = dict.fromkeys([*declared, *others, "<|endoftext|>"])
    added = [{"id": i, "content": text, "special": True} for i, text in enumerate(spellings, 3000)]
    steps = {"added_tokens": added, "pre_tokenizer": byte_level(use_regex=True)}
    write_folder(tmp_path, unsplit | steps)
    config = {"eos_token_id": [token["id"] for token in added[: len(declared)]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    metadata = vocabulary_metadata(tmp_path, 3072)
    path = write_vocabulary(tmp_path / "copy.gguf", metadata)
    log = subprocess.run(
        [llama_cpp_program("llama-tokenize"), "-m", path, "-p", "a"],
        env=os.environ | {"LLAMA_ARG_LOG_VERBOSITY": "5"},
        capture_output=True,
        check=True,
        timeout=120,
    ).stderr
    expected = set(map(int, regex.findall(rb"EOG token += (\d+)", log)))
    assert from_folder(tmp_path).end_tokens == from_metadata(metadata).end_tokens == expected


WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
DIGITS = {"type": "Digits", "individual_digits": True}
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT4O = CASED.replace("|", f"{ENDING}|") + ENDING
KIMI = r"[\p{Han}]+|" + GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") + r"|\p{N}{1,3}|" + REST
SLASHES = REST.replace(r"\n]*", r"\n/]*")
THOUSANDS = r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|"
DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIPELINES = {
    "gpt-2": byte_level(use_regex=True),
    "starcoder": byte_level(DIGITS, use_regex=True),
    "llama-bpe": byte_level(split(WORDS + r"|\p{N}{1,3}|" + REST)),
    "qwen2": byte_level(split(WORDS + r"|\p{N}|" + REST)),
    "tekken": byte_level(split(CASED + r"|\p{N}|" + SLASHES)),
    "tekken-num3": byte_level(split(CASED + THOUSANDS + SLASHES)),
    "gpt-4o": byte_level(split(GPT4O + r"|\p{N}{1,3}|" + SLASHES)),
    "kimi-k2": byte_level(split(KIMI)),
    "qwen35": byte_level(
        split(
            WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+")
            + r"|\p{N}|"
            + REST.replace(r"\p{N}", r"\p{M}\p{N}")
        )
    ),
    "viking": byte_level(split(" ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+"), DIGITS),
    "deepseek-v3": byte_level(
        *map(split, [r"\p{N}{1,3}", "[一-龥\u3040-ゟ\u30a0-ヿ]+", DEEPSEEK3])
    ),
    "deepseek-llm": byte_level(
        *map(
            split,
            [
                "[\r\n]",
                DEEPSEEK_LETTERS.replace(r"\x", r"\u00").encode().decode("raw_unicode_escape"),
            ],
        ),
        split("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-。]+"),
        *map(split, [r"\s+$", "[一-龥\u0800-一가-\ud7ff]+"]),
        DIGITS | {"individual_digits": False},
    ),
    "deepseek-coder": byte_level(
        *map(split, ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+"]), DIGITS
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_byte_level_pipelines_against_transformers(tmp_path, unsplit, name):
    model = unsplit["model"] | {"ignore_merges": PRE_TOKENIZERS[name].ignore_merges}
    normalizer = {"type": "NFC"} if name == "qwen2" else None
    steps = {"model": model, "normalizer": normalizer, "pre_tokenizer": PIPELINES[name]}
    write_folder(tmp_path, unsplit | steps)
    ours, theirs = from_folder(tmp_path), reference(tmp_path)
    for text in [*TEXTS, "a <|endoftext|> <think>\n"]:
        assert ours.encode_prompt(text) == theirs.encode(text), text
    metadata = vocabulary_metadata(tmp_path, 3072)
    assert metadata["tokenizer.ggml.pre"] == name
    copy = from_metadata(metadata)
    for text in TEXTS if normalizer is None else ():
        assert copy.encode(text) == theirs.encode(text), text


def test_single_digits_after_byte_level(tmp_path):
    """The vocabulary is trained with the pipeline, since only then are the ids the same."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.Digits(individual_digits=True),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    theirs.train_from_iterator(TEXTS, trainer)
    write_folder(tmp_path, json.loads(theirs.to_str()))
    for ours in from_folder(tmp_path), from_metadata(vocabulary_metadata(tmp_path, 2000)):
        for text in TEXTS:
            assert ours.encode(text) == theirs.encode(text).ids, text


def test_tiktoken_model_against_its_conversion_by_transformers(tmp_path, unsplit):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    byte = {spell(bytes([value])): value for value in range(256)}
    ranks = {bytes(map(byte.get, token)): i for token, i in unsplit["model"]["vocab"].items()}
    lines = [b"%s %d\n" % (b64encode(token), rank) for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"auto_map": code}))
    # The converter wants the tiktoken package only to read the file.
    reader = SimpleNamespace(load_tiktoken_bpe=lambda _: ranks)
    with patch.dict(sys.modules, {"tiktoken": reader, "tiktoken.load": reader}):
        theirs = TikTokenConverter("tiktoken.model", pattern=KIMI).converted()
    metadata = vocabulary_metadata(tmp_path, 3072)
    assert metadata["tokenizer.ggml.pre"] == "kimi-k2"
    unmerged = {key: value for key, value in metadata.items() if not key.endswith(".merges")}
    for ours in from_folder(tmp_path), from_metadata(metadata), from_metadata(unmerged):
        for text in TEXTS:
            assert ours.encode(text) == theirs.encode(text).ids, text


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_folders_and_their_gguf_copies(tmp_path, name):
    require_modules("transformers")
    folder = open_checkpoint(name).path
    ours, theirs = from_folder(folder), reference(folder)
    for text in [*AWKWARD, LONG]:
        assert ours.encode_prompt(text) == theirs.encode(text), text[:80]
    path = write_vocabulary(tmp_path / "copy.gguf", vocabulary_metadata(folder, 50304))
    assert assert_like_llama_cpp(path, TEXT) == ours.encode_prompt(TEXT)
    for tokenizer in ours, load_tokenizer(open_checkpoint(path)):
        assert tokenizer.size == len(theirs)
        assert theirs.convert_tokens_to_ids("<|endoftext|>") in tokenizer.end_tokens
        assert tokenizer.has_chat_template == bool(theirs.chat_template)
        for messages in (CONVERSATION, CONVERSATION[1:]) if theirs.chat_template else ():
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True)
            assert tokenizer.encode_chat(messages) == expected["input_ids"]


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """Only tokenizer.model, trained with Llama's settings."""
    require_modules("sentencepiece", "transformers")
    from sentencepiece import SentencePieceTrainer

    folder = tmp_path_factory.mktemp("sentencepiece")
    SentencePieceTrainer.train(
        sentence_iterator=iter([text.replace("\0", "") for text in AWKWARD[:7] * 5 + TEXTS[-20:]]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "config.json").write_text('{"bos_token_id": 1, "eos_token_id": 2}')
    return folder


def test_tokenizer_model_against_sentencepiece_and_llama_cpp(tmp_path, sentencepiece_folder):
    from sentencepiece import SentencePieceProcessor

    theirs = SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    ours = from_folder(sentencepiece_folder)
    for text in TEXTS:
        assert ours.encode_prompt(text) == theirs.encode(text, add_bos=True), text
    path = write_vocabulary(tmp_path / "copy.gguf", vocabulary_metadata(sentencepiece_folder, 832))
    text = f"{LONG}</s> a</s>b"
    assert assert_like_llama_cpp(path, text) == ours.encode_prompt(text)


def test_a_cut_tokenizer_model_is_refused(tmp_path, sentencepiece_folder):
    data = (sentencepiece_folder / "tokenizer.model").read_bytes()
    for end in [*range(0, len(data), 499), len(data) - 1]:
        (tmp_path / "tokenizer.model").write_bytes(data[:end])
        with pytest.raises(ModelError, match="cut short" if end else "is empty"):
            from_folder(tmp_path)


ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, ESCAPE]}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
AT_SPACES = split("") | {"pattern": {"String": " "}, "behavior": "MergedWithPrevious"}


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer"),
    [
        (PREPEND, None),
        (None, METASPACE | {"prepend_scheme": "first"}),
        (None, METASPACE | {"prepend_scheme": "always"}),
        (ESCAPE, AT_SPACES),
    ],
    ids=["llama", "mistral", "always", "gemma"],
)
def test_sentencepiece_pipelines(tmp_path, sentencepiece_folder, normalizer, pre_tokenizer):
    from transformers import LlamaTokenizer

    converted = LlamaTokenizer.from_pretrained(sentencepiece_folder, add_bos_token=True)
    pipeline = json.loads(converted.backend_tokenizer.to_str())
    pipeline |= {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    )
    write_folder(tmp_path, pipeline, bos_token="<s>", eos_token="</s>", chat_template=template)
    ours, theirs = from_folder(tmp_path), reference(tmp_path)
    for text in [*TEXTS, "a</s>b </s> c"]:
        assert ours.encode_prompt(text) == theirs.encode(text), text
    assert ours.encode_chat(CONVERSATION) == theirs.apply_chat_template(CONVERSATION)["input_ids"]
    path = write_vocabulary(tmp_path / "copy.gguf", vocabulary_metadata(tmp_path, 832))
    assert assert_like_llama_cpp(path, TEXT) == theirs.encode(TEXT)


def test_gemma4_keeps_its_merges_in_gguf(tmp_path, sentencepiece_folder):
    from transformers import LlamaTokenizer

    converted = LlamaTokenizer.from_pretrained(sentencepiece_folder, add_bos_token=True)
    pipeline = json.loads(converted.backend_tokenizer.to_str())
    pipeline |= {"normalizer": ESCAPE, "pre_tokenizer": AT_SPACES}
    write_folder(tmp_path, pipeline, bos_token="<s>", eos_token="</s>")
    # llama.cpp cuts at line breaks, which no token of the real vocabulary mixes with other text.
    text = TEXT.replace("\n", "")
    expected = reference(tmp_path).encode(text)
    (tmp_path / "config.json").write_text('{"model_type": "gemma4_text"}')
    metadata = vocabulary_metadata(tmp_path, 832)
    assert metadata["tokenizer.ggml.model"] == "gemma4"
    for keys in {}, {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gemma4"}:
        keys = metadata | keys | {"tokenizer.ggml.add_bos_token": False}
        path = write_vocabulary(tmp_path / "copy.gguf", keys)
        assert assert_like_llama_cpp(path, text) == expected
    keys |= {"tokenizer.ggml.pre": "sarvam-moe"}
    assert from_metadata(keys).encode_prompt(text) == expected[1:]
