import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracles import llama_cpp_vocabulary
from support.texts import byte_level, controls, pieces, sentencepiece
from support.tiny import TOKENS

from llathe.errors import RequestError
from llathe.models import open_checkpoint
from llathe.text import TextStream, load_tokenizer
from llathe.text.infill import Infill, supports_infill

DEEPSEEK = "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"  # noqa: RUF001
BARS = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
QWEN = byte_level(dict.fromkeys(["<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"], 3))
# Old files type CodeLlama's markers as ordinary text.
CODELLAMA = sentencepiece(dict.fromkeys(["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"], 1))
CODESTRAL = sentencepiece(dict.fromkeys(["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], 3))
CODEGEMMA = sentencepiece(dict.fromkeys([*BARS, "<|file_separator|>"], 4), add_space_prefix=False)
REPOSITORY = {"files": [("u.py", "U"), ("v.py", "V\n")], "filename": "w.py", "repository": "r"}


def with_real(name, *others):
    return pytest.param(name, *others, marks=pytest.mark.oracle)


def real(name):
    return load_tokenizer(open_checkpoint(llama_cpp_vocabulary(name)))


def spell(tokenizer, prefix="P", suffix="S", budget=500, **context):
    tokens = Infill(tokenizer).prompt(prefix, suffix, budget=budget, **context).tokens
    return b"".join(map(tokenizer.piece, tokens)).decode()


def code(lines, seed=0):
    choose = random.Random(seed).choice
    words = ["the", "index", "return", "total", "é", "items"]
    return "".join(f"{choose(['', '    '])}{choose(words)}_{i} = {choose(words)}\n" for i in lines)


@pytest.mark.parametrize(
    ("tokenizer", "alone", "in_repository", "ends"),
    [
        (
            QWEN,
            "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
            "<|repo_name|>r\n<|file_sep|>u.py\nU\n<|file_sep|>v.py\nV\n<|file_sep|>w.py\n"
            "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
            ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|im_end|>"],
        ),
        (
            CODELLAMA,
            "<s> <PRE> P <SUF>S <MID>",
            "<s> <PRE># u.py\nU\n# v.py\nV\n# w.py\nP <SUF>S <MID>",
            [" <EOT>", "</s>"],
        ),
        (
            CODESTRAL,
            "<s>[SUFFIX]S[PREFIX] P",
            "<s>[SUFFIX]S[PREFIX]+++++ u.py\nU\n+++++ v.py\nV\n+++++ w.py\nP",
            ["</s>", "[PREFIX]", "[SUFFIX]"],
        ),
        (
            CODEGEMMA,
            "<s><|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
            "<s>u.py\nU<|file_separator|>v.py\nV\n<|file_separator|>w.py\n"
            "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
            ["</s>", "<|file_separator|>", *BARS],
        ),
        with_real(
            "starcoder",
            "<fim_prefix>P<fim_suffix>S<fim_middle>",
            "<repo_name>r<file_sep>u.py\nU<file_sep>v.py\nV\n<file_sep>"
            "<fim_prefix>w.py\nP<fim_suffix>S<fim_middle>",
            ["<|endoftext|>", "<file_sep>", "<fim_pad>"],
        ),
        with_real(
            "deepseek-coder",
            "<｜begin▁of▁sentence｜>{}P{}S{}".format(*DEEPSEEK),  # noqa: RUF001
            "<｜begin▁of▁sentence｜>{}# u.py\nU\n# v.py\nV\n# w.py\nP{}S{}".format(*DEEPSEEK),  # noqa: RUF001
            ["<｜end▁of▁sentence｜>", *DEEPSEEK],  # noqa: RUF001
        ),
    ],
)
def test_each_family_has_its_format_and_its_ends(tokenizer, alone, in_repository, ends):
    tokenizer = real(tokenizer) if isinstance(tokenizer, str) else tokenizer
    infill = Infill(tokenizer)
    assert spell(tokenizer) == alone
    assert spell(tokenizer, **REPOSITORY) == in_repository
    assert set(ends) <= set(controls(tokenizer, infill.end_tokens))

    # The same text as code, as a file and as a name adds no marker.
    text = in_repository + in_repository.replace(" <", "▁<") + "{prefix}"
    quoting = infill.prompt(text, text, files=[(text, text)] * 2, filename=text, budget=9000)
    plain = infill.prompt("P", "S", **REPOSITORY, budget=9000)
    assert controls(tokenizer, quoting.tokens) == controls(tokenizer, plain.tokens)


def test_the_suffix_has_no_implicit_space_and_the_reply_keeps_its_own():
    tokens = Infill(CODELLAMA).prompt("a", "\na", budget=99).tokens
    assert pieces(CODELLAMA, tokens) == ["<s>", " <PRE>", " a", " <SUF>", "\n", "a", " <MID>"]
    assert TextStream(CODELLAMA).push(tokens[2]) == " a"


@pytest.mark.parametrize("keys", ["fim_pre fim_suf fim_mid", "prefix suffix middle"])
def test_markers_may_be_declared_by_id(keys):
    declared = {f"{key}_token_id": 268 + i for i, key in enumerate(keys.split())}
    tokenizer = sentencepiece({"<1>": 3, "<2>": 3, "<3>": 3}, **declared)
    assert spell(tokenizer) == "<s><1> P<2>S<3>"


def test_a_model_without_markers_is_refused():
    assert supports_infill(QWEN)
    assert not supports_infill(sentencepiece({"<|fim_prefix|>": 3}))
    with pytest.raises(RequestError, match="no infill tokens"):
        Infill(sentencepiece())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prefix": None}, "prefix must be a string"),
        ({"suffix": "\ud800"}, "suffix is not valid Unicode"),
        ({"files": {"a": "b"}}, "files must be a list"),
        ({"files": ["ab"]}, r"files\[0\] must be a name and a text"),
        ({"files": [("a", 1)]}, r"the text of files\[0\]"),
        ({"filename": 3}, "filename must be a string"),
        ({"budget": 3}, "may have 3 tokens, and its markers and names take 3"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RequestError, match=message):
        spell(QWEN, **arguments)


TEXTS = st.lists(st.sampled_from(["a", " the", "\n", "é", "😀", "    x = 1\n" * 5])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(TEXTS, TEXTS, st.lists(TEXTS, max_size=3), st.integers(25, 300))
def test_what_is_kept_fits_and_touches_the_cursor(prefix, suffix, texts, budget):
    infill, files = Infill(QWEN), [("f", text) for text in texts]
    whole = infill.prompt(prefix, suffix, files=files, filename="g", budget=10**6)
    prompt = infill.prompt(prefix, suffix, files=files, filename="g", budget=budget)
    assert len(prompt.tokens) <= budget
    assert prompt.trimmed == (len(whole.tokens) > budget) == (prompt.tokens != whole.tokens)
    start, hole, _ = (prompt.tokens.index(TOKENS.index(marker)) for marker in BARS)
    assert prefix.endswith(QWEN.decode(prompt.tokens[start + 1 : hole]))
    assert suffix.startswith(QWEN.decode(prompt.tokens[hole + 1 : -1]))


def test_each_part_gets_its_share_in_whole_lines_and_spare_room_is_used():
    long = code(range(5000))
    files = [("old", "dropped"), ("long", long), ("new", "kept")]
    others, rest = spell(QWEN, long, long, 2000, files=files).split(BARS[0])
    prefix, suffix = rest.removesuffix(BARS[2]).split(BARS[1])
    assert long.endswith("\n" + prefix.lstrip("\n")) and long.startswith(suffix.rstrip() + "\n")
    assert "dropped" not in others and f"{long[-200:]}<|file_sep|>new\nkept\n" in others
    assert len(QWEN.encode(prefix)) > 740 and len(QWEN.encode(suffix)) > 370
    for sides in ((long, ""), ("", long)):
        assert len(Infill(QWEN).prompt(*sides, budget=2000).tokens) > 1490


@pytest.mark.parametrize("tokenizer", [QWEN, CODESTRAL, with_real("starcoder")])
@pytest.mark.parametrize("case", ["long file", "short prefix", "sliding window", "one line"])
def test_typing_seldom_moves_a_cut(tokenizer, case):
    tokenizer = real(tokenizer) if isinstance(tokenizer, str) else tokenizer
    infill, typed = Infill(tokenizer), code(range(12), seed=1)
    start, suffix = code(range(3 if case == "short prefix" else 200)), code(range(150), seed=2)
    hole = tokenizer.marker("<|fim_suffix|>") or tokenizer.marker("<fim_suffix>")
    heads = []
    for count in range(0, len(typed), 3):
        prefix = start + typed[:count]
        if case == "sliding window":
            prefix = "\n".join(prefix.split("\n")[-180:])
        if case == "one line":
            prefix = prefix.replace("\n", ";")
        prompt = infill.prompt(prefix, suffix, files=[("f", suffix)], budget=1200)
        assert prompt.trimmed
        heads.append(prompt.tokens[: prompt.tokens.index(hole)] if hole else prompt.tokens)
    # Only the word being typed may change. A cut at a fixed distance would miss every time.
    misses = sum(new[: len(old) - 8] != old[:-8] for old, new in pairwise(heads))
    assert len(heads) > 60 and misses <= 8
