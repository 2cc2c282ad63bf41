"""DRY, the infill sampler, token healing and the reasoning budget: the parts that read text."""

import math
from itertools import takewhile

import numpy as np
import pytest
from support.scripted import write_scripted_gguf
from support.tiny import EOS

from llathe import RequestError
from llathe.engine.options import Options
from llathe.engine.sampling.dry import Dry
from llathe.engine.sampling.healing import split_tail
from llathe.engine.sampling.infill import infill_survivors
from llathe.engine.sampling.reasoning_budget import ReasoningMarks
from llathe.engine.sampling.sampler import Sampler
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer
from llathe.text.constraint import Constraints

WORDS = ["ret", "return", "returns", "x:y", "</", "r>", "é!"]
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = write_scripted_gguf(tmp_path_factory.mktemp("words") / "words.gguf", {"!": WORDS})
    return load_tokenizer(open_checkpoint(path))


@pytest.fixture(scope="module")
def ids(tokenizer):
    pieces = tokenizer.pieces()
    return lambda *texts: [pieces.index(x.encode() if type(x) is str else x) for x in texts]


def row_for(tokenizer, token):
    row = np.zeros(tokenizer.size, np.float32)
    row[token] = 50
    return row


def dry_by_definition(text, options):
    """For each earlier place, how much of the text's end, since any breaker, comes before it."""
    text = text if options.dry_penalty_last_n < 0 else text[-options.dry_penalty_last_n :]
    end = text.split(":")[-1].split("ba")[-1]
    penalties = {}
    for place in range(1, len(text)):
        pairs = zip(reversed(end), reversed(text[:place]), strict=False)
        excess = len(list(takewhile(lambda x: x[0] == x[1], pairs))) - options.dry_allowed_length
        if excess >= 0 and text[place] != ":":
            token = ord(text[place])
            penalties[token] = max(penalties.get(token, 0), 0.8 * 1.75**excess)
    return penalties


def test_dry_matches_the_definition(tokenizer):
    random, penalized = np.random.default_rng(0), 0
    for _ in range(400):
        text = "".join(random.choice([*"aabcc", ":", "aaac", "acb"], random.integers(0, 30)))
        options = Options(
            dry_multiplier=0.8,
            dry_allowed_length=int(random.integers(0, 4)),
            dry_penalty_last_n=int(random.choice([-1, 2, 9, 64])),
            dry_sequence_breakers=(":", "ba"),
        )
        expected = dry_by_definition(text, options)
        assert Dry(options, tokenizer).penalties(list(text.encode())) == pytest.approx(expected)
        penalized += bool(expected)
    assert penalized > 100


def test_dry_breaks_at_a_token_that_holds_a_breaker_and_never_overflows(tokenizer, ids):
    dry = Dry(Options(dry_multiplier=1, dry_penalty_last_n=-1), tokenizer)
    assert dry.penalties(ids("a", "ret", "b", "c", "a", "ret", "b")) == {ord("c"): 1.75}
    assert dry.penalties(ids("a", "x:y", "b", "c", "a", "x:y", "b")) == {}
    options = Options(dry_multiplier=1e6, dry_penalty_last_n=-1, temperature=0)
    assert Sampler(options, tokenizer=tokenizer).sample(row_for(tokenizer, 7), [7] * 3000) == 0


@pytest.mark.parametrize(
    ("ranked", "kept"),
    [
        ({"a": 0.6, "b": 0.25, None: 0.15}, [None]),  # 3 * 0.15 * 3 is over 0.85.
        ({"a": 0.7, "b": 0.25, None: 0.05}, ["a", None]),  # Two texts are left: a third is needed.
        ({"a": 0.45, "b": 0.4, "c": 0.15}, ["a", "b"]),
        (dict.fromkeys("abcdef", 1 / 6), []),
        ({"a": 0.19, "b": 0.18, "c": 0.17, "return": 0.16, "ret": 0.15, "r": 0.15}, ["return"]),
    ],
)
def test_the_infill_sampler_keeps_sure_text_and_else_ends(tokenizer, ids, ranked, kept):
    def token(text):
        return EOS if text is None else ids(text)[0]

    ranked = {token(text): p for text, p in ranked.items()}
    assert infill_survivors(ranked, tokenizer, {EOS}) == list(map(token, kept))


def test_an_unsure_infill_ends_unless_ends_are_forbidden(tokenizer):
    row, options = np.zeros(tokenizer.size, np.float32), Options(infill_sampler=True, seed=0)
    row[EOS] = -1
    assert Sampler(options, (), None, tokenizer).sample(row) in tokenizer.end_tokens
    assert Sampler(options, tokenizer.end_tokens, None, tokenizer).sample(row) < 40


@pytest.mark.parametrize(
    ("prompt", "tail"),
    [
        (["a", "r", "e", "t", "u"], 4),
        (["a", "return"], 1),
        (["a", "returns"], 0),
        (["a", b"\xc3", b"\xa9"], 2),
        (["r", "<|im_end|>"], 0),
        (["r", "<|im_end|>", "e"], 1),
        (["<", "|"], 0),  # Text is never healed into a marker.
        ([], 0),
    ],
)
def test_the_tail_is_the_longest_end_that_a_longer_token_starts_with(tokenizer, ids, prompt, tail):
    tokens = ids(*prompt)
    cut = len(tokens) - tail
    assert split_tail(tokenizer, tokens) == (tokens[:cut], tuple(tokens[cut:]))


def test_a_healed_answer_starts_with_the_tail_and_is_then_free(tokenizer, ids):
    row, starts = np.zeros(tokenizer.size, np.float32), set()
    for seed in range(40):
        options = Options(healed=tuple(ids("r", "e", "t")), seed=seed, **UNFILTERED)
        sampler, draft = Sampler(options, tokenizer=tokenizer), []
        for _ in range(4):
            draft.append(sampler.draft(row, [], draft))
        answer = [sampler.sample(row) for _ in range(4)]
        assert answer == draft
        assert b"".join(map(tokenizer.piece, answer)).startswith(b"ret")
        starts.add(answer[0])
    assert starts == set(ids("r", "ret", "return", "returns"))


@pytest.mark.parametrize("clash", [{"grammar": 'root ::= "a"'}, {"prompt_logprobs": True}])
def test_healing_gives_way_by_default_and_is_refused_if_asked_for(clash):
    assert (Options().heals(True), Options().heals(False)) == (True, False)
    assert not Options(**clash).heals(by_default=True)
    with pytest.raises(RequestError, match="token_healing cannot go with"):
        Options(token_healing=True, **clash).heals(by_default=False)


@pytest.mark.parametrize(
    ("budget", "marks", "wished", "written"),
    [
        (2, {}, "<r>abcdef", "<r>ab</r>cdef"),
        (0, {}, " <r>ab", " <r></r>ab"),
        (0, {"opened": True}, "ab", "</r>ab"),
        (-1, {"opened": True}, "abcdef", "abcdef"),
        (9, {}, "<r>a</r>bcdefghijk", "<r>a</r>bcdefghijk"),  # It closed in other tokens.
        (3, {}, "<r>a</b", "<r>a</r>b"),
        (1, {}, "<r>€a", "<r>€</r>a"),
        (1, {}, "a<r>bc", "a<r>bc"),
        (1, {"interleaved": True}, "a<r>bc<r>de", "a<r>b</r>c<r>d</r>e"),
        (3, {"opened": True, "exits": [b"{"]}, "a{bcd", "a{bcd"),
        (2, {"opened": True, "exits": [b""]}, "abc", "ab</r>c"),
    ],
)
def test_reasoning_is_closed_at_its_budget(tokenizer, ids, budget, marks, wished, written):
    marks = ReasoningMarks(b"<r>", ids("</", "r>"), **{"opened": False} | marks)
    options = Options(reasoning_budget=budget, reasoning_marks=marks)
    sampler, wishes, answer = Sampler(options, tokenizer=tokenizer), list(wished.encode()), []
    unused = Sampler(options, tokenizer=tokenizer)
    while wishes:
        row = row_for(tokenizer, wishes[0])
        drafted = unused.draft(row, [], answer)
        answer.append(sampler.sample(row))
        assert drafted == answer[-1]
        wishes = wishes[answer[-1] == wishes[0] :]
    assert tokenizer.decode(answer) == written


def test_a_grammar_or_a_bias_that_forbids_closing_wins(tokenizer, ids):
    given = {"reasoning_budget": 0, "reasoning_marks": ReasoningMarks([], ids("</"), True)}
    constraint = Constraints(tokenizer).compile(grammar='root ::= "ab"')
    row = row_for(tokenizer, ord("b"))
    sampler = Sampler(Options(**given), (), constraint, tokenizer)
    assert sampler.draft(row, [], b"a") == ord("b")
    assert [sampler.sample(row) for _ in "ab"] == list(b"ab")
    biased = Options(logit_bias={ids("</")[0]: -math.inf}, **given)
    assert Sampler(biased, tokenizer=tokenizer).sample(row) == ord("b")
