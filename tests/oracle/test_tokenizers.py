"""Folders must tokenize as in transformers, and GGUF files as in llama.cpp."""

import json
import random
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.oracles import llama_cpp_program, require_modules
from support.texts import AWKWARD

from llathe.errors import ModelError
from llathe.formats.checkpoint import Checkpoint
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer, vocabulary_metadata
from llathe.text.pre_tokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.oracle

_random = random.Random(0)
_characters = "".join(AWKWARD)
TEXTS = AWKWARD + ["".join(_random.choices(_characters, k=40)) for _ in range(100)]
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


def assert_like_llama_cpp(path, text):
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
    output = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    ids = load_tokenizer(open_checkpoint(path)).encode_prompt(text)
    np.testing.assert_array_equal(ids, json.loads(output))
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
    tokenizer.train_from_iterator(AWKWARD * 20 + TEXTS, trainer)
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


# Older builds of llama.cpp lack some of the other aliases. Its builds also disagree with each other
# on tekken, which is checked against its tokenizer.json pipeline below.
@pytest.mark.parametrize(
    "name",
    [
        *["gpt-2", "phi-2", "llama-bpe", "llama3", "dbrx", "qwen2", "deepseek-r1-qwen", "smollm"],
        *["starcoder", "refact", "deepseek-coder"],
    ],
)
def test_splitters_against_llama_cpp(tmp_path, unsplit, name):
    pipeline = unsplit | {"pre_tokenizer": byte_level(use_regex=True)}
    write_folder(tmp_path, pipeline, bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    metadata = vocabulary_metadata(tmp_path, 3072) | {"tokenizer.ggml.pre": name}
    del metadata["tokenizer.ggml.add_bos_token"]
    path = write_vocabulary(tmp_path / "vocabulary.gguf", metadata)
    assert_like_llama_cpp(path, f"{LONG} <|endoftext|> <think>\n")


WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
DIGITS = {"type": "Digits", "individual_digits": True}
PIPELINES = {
    "gpt-2": byte_level(use_regex=True),
    "starcoder": byte_level(DIGITS, use_regex=True),
    "llama-bpe": byte_level(split(WORDS + r"|\p{N}{1,3}|" + REST)),
    "qwen2": byte_level(split(WORDS + r"|\p{N}|" + REST)),
    "tekken": byte_level(split(CASED + r"|\p{N}|" + REST.replace(r"\n]*", r"\n/]*"))),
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
    assert vocabulary_metadata(tmp_path, 3072)["tokenizer.ggml.pre"] == name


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
