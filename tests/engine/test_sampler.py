import math
from collections import Counter
from itertools import accumulate, pairwise
from statistics import pstdev

import numpy as np
import pytest

from llathe import ModelError, RequestError
from llathe.engine.options import Options
from llathe.engine.sampling.candidates import Candidates
from llathe.engine.sampling.filters import check_finite, log_probabilities, survivors, top_k
from llathe.engine.sampling.kernels import GROUP
from llathe.engine.sampling.noise import BLOCK, MULTIPLIERS, position_noise
from llathe.engine.sampling.sampler import Sampler

UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
pytestmark = pytest.mark.filterwarnings("error")


def ranking(logits):
    allowed = [token for token, logit in enumerate(logits) if logit > -math.inf]
    return sorted(allowed, key=lambda token: (-logits[token], token))


def softmax(logits, tokens, temperature=1):
    best = max(logits[token] for token in tokens)
    odds = {token: math.exp((logits[token] - best) / temperature) for token in tokens}
    total = math.fsum(odds.values())
    return {token: x / total for token, x in odds.items()}


def gumbel(seed, position, tokens):
    key, _ = position_noise(seed, position)

    def draw(counters):
        bits = (counters ^ key % 2**32) * MULTIPLIERS[0]
        bits = ((bits ^ bits >> 16) + (key >> 32)) * MULTIPLIERS[1]
        bits = (bits ^ bits >> 15) * MULTIPLIERS[2] >> 1
        return bits, -np.log1p((bits + 0.5) / -(2.0**31))

    tokens = np.uint32(tokens)
    (bits, shortest), (_, added) = draw(tokens // BLOCK + 2**31), draw(tokens)
    return -np.log(shortest / BLOCK + np.where(bits % BLOCK == tokens % BLOCK, 0, added))


def winner(p, seed, position):
    return list(p)[(np.array(list(p.values())) * np.exp(gumbel(seed, position, list(p)))).argmax()]


def first_where(values, condition, default):
    return next((index for index, x in enumerate(values) if condition(x)), default)


def by_definition(logits, options, excludes=False):
    """{token: probability}, by sorting everything and normalizing after each filter."""
    logits = logits.tolist()
    kept = ranking(logits)
    if options.top_n_sigma > 0:
        floor = logits[kept[0]] - options.top_n_sigma * pstdev(logits[token] for token in kept)
        kept = [token for token in kept if logits[token] >= floor]
    kept = kept[: options.top_k] if options.top_k > 0 else kept
    if options.tfs_z < 1:
        slopes = [a - b for a, b in pairwise(softmax(logits, kept).values())]
        bends = [abs(a - b) for a, b in pairwise(slopes)]
        if total := sum(bends):
            count = first_where(accumulate(bends), lambda x: x / total > options.tfs_z, len(kept))
            kept = kept[: max(count, 1)]
    if options.typical_p < 1:
        p = softmax(logits, kept)
        entropy = -math.fsum(x * math.log(x) for x in p.values())
        order = sorted(kept, key=lambda token: abs(-math.log(p[token]) - entropy))
        last = first_where(accumulate(map(p.get, order)), lambda x: x > options.typical_p, len(p))
        typical = set(order[: last + 1])
        kept = [token for token in kept if token in typical]
    p = softmax(logits, kept)
    if options.top_p < 1:
        kept = kept[: 1 + first_where(accumulate(p.values()), lambda x: x >= options.top_p, len(p))]
    kept = [token for token in kept if p[token] >= options.min_p * p[kept[0]]]
    if excludes and options.xtc_threshold <= 0.5:
        likely = [t for t, x in softmax(logits, kept).items() if x >= options.xtc_threshold]
        kept = [token for token in kept if token not in likely[:-1]]
    return softmax(logits, kept, options.temperature)


@pytest.mark.parametrize("size", [1, 7, GROUP - 1, GROUP, GROUP * GROUP + 1, 2500])
@pytest.mark.parametrize("ties", [False, True])
def test_a_draw_is_the_winner_among_the_tokens_that_the_definition_keeps(size, ties):
    random = np.random.default_rng(size)
    for seed in range(36):
        logits = random.normal(random.choice([-30, 0]), random.choice([0.1, 1, 4]), size)
        logits = np.float32(logits.round() if ties else logits)
        banned = 1 + (random.random(size - 1) < random.choice([0, 0, 0.5, 0.999])).nonzero()[0]
        options = Options(
            seed=seed,
            temperature=random.choice([0.3, 1, 2.5, 1000]),
            top_k=int(random.choice([0, 0, 1, 2, GROUP, 40, 1000, size])),
            top_p=random.choice([0, 0.3137, 0.9513, 1]),
            min_p=random.choice([0, 0, 0.05, 0.5, 1]),
            tfs_z=random.choice([0, 0.6137, 0.9713, *[1] * 12]),
            typical_p=random.choice([0, 0.2137, 0.9013, *[1] * 12]),
            top_n_sigma=random.choice([-1, -1, 0, 1.37]),
            xtc_probability=random.choice([0, 0, 0.5]),
            xtc_threshold=random.choice([0.0137, 0.137, 0.6]),
        )
        sampler, allowed = Sampler(options, banned.tolist()), logits.copy()
        allowed[banned] = -np.inf
        expected = [by_definition(allowed, options, excludes) for excludes in (False, True)]
        if options.top_n_sigma <= 0:
            assert survivors(allowed, options).tolist() == list(expected[0]), options
        for position in range(6):
            excludes = bool(position_noise(seed, position)[1] < options.xtc_probability)
            assert sampler.sample(logits) == winner(expected[excludes], seed, position), options


@pytest.mark.parametrize(("spacing", "filters"), [(1, {}), (1, UNFILTERED), (64, UNFILTERED)])
def test_draws_follow_the_distribution(spacing, filters):
    """Ids that differ in one bit are where weak noise would show."""
    logits, draws = np.full(8 * spacing, -99, np.float32), 10_000
    logits[::spacing] = [0, 2, -1, 1, 1.5, 2, 0.5, 1]
    options = Options(seed=1, temperature=1.3, **filters)
    sampler = Sampler(options)
    counts = Counter(sampler.sample(logits) for _ in range(draws))
    expected = {token: p for token, p in by_definition(logits, options).items() if p > 1e-9}
    assert counts.keys() == expected.keys()
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) < 4 * math.sqrt(draws * p * (1 - p))


def test_a_near_draft_agrees_as_often_as_the_bound_says():
    random, sampler = (
        np.random.default_rng(0),
        Sampler(Options(seed=0, temperature=1, **UNFILTERED)),
    )
    row, error = random.normal(0, 1, (2, 500)).astype(np.float32)
    p, q = (np.exp(x) / np.exp(x).sum() for x in (row, row + 0.3 * error))
    distance = abs(p - q).sum() / 2
    agreed = [sampler.draft(row + 0.3 * error, []) == sampler.sample(row) for _ in range(1000)]
    assert (1 - distance) / (1 + distance) < np.mean(agreed) < 1 - distance


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, GROUP + 5, -1])
def test_any_logit_that_is_not_finite_is_found(value, place):
    rows = np.zeros((2, 2 * GROUP + 3), np.float32)
    check_finite(rows, 0)
    rows[1, place] = value
    with pytest.raises(ModelError, match="not finite"):
        check_finite(rows, 0)
    with pytest.raises(ModelError, match="not finite"):
        Sampler(Options(), banned=[0]).sample(rows[1])


def test_a_long_tail_is_not_rounded_away():
    logits = np.full(150_000, -18, np.float32)
    logits[0] = 0
    total, _ = Candidates(logits).weights()
    assert total == pytest.approx(1 + 149_999 * math.exp(-18), abs=2e-7)


def test_xtc_applies_to_greedy_decoding_too():
    options = Options(temperature=0, xtc_probability=1, xtc_threshold=0.2)
    assert Sampler(options).sample(np.log(np.float32([0.1, 0.35, 0.25, 0.3]))) == 2


def test_a_seed_fixes_the_draws_and_no_seed_does_not():
    def draws(seed):
        sampler = Sampler(Options(seed=seed))
        return [sampler.sample(np.zeros(100, np.float32)) for _ in range(20)]

    assert draws(5) == draws(5) != draws(6)
    assert draws(-1) != draws(-1)


def test_a_draft_from_the_same_logits_is_the_answer_and_does_not_change_it():
    rows = np.random.default_rng(0).normal(0, 1, (12, 50)).astype(np.float32)
    options = Options(seed=-7, repeat_penalty=3)
    plain, drafting, history, draft = Sampler(options), Sampler(options), [1], []
    for row in rows:
        draft.append(drafting.draft(row, history, draft))
    for row in rows:
        history.append(plain.sample(row, history))
        assert drafting.draft(row, history[:-1]) == history[-1]
        assert drafting.sample(row, history[:-1]) == history[-1]
    assert history[1:] == draft


def test_logits_that_are_not_finite_are_an_error_but_only_end_a_draft():
    logits, sampler = np.float32([1, np.nan]), Sampler(Options())
    assert sampler.draft(logits, [0]) is None
    with pytest.raises(ModelError, match="not finite, 1 or more"):
        sampler.sample(logits, [0])


@pytest.mark.parametrize("temperature", [0, -1])
def test_greedy_takes_the_first_of_the_best(temperature):
    assert Sampler(Options(temperature=temperature)).sample(np.float32([1, 3, 3, 2])) == 1


@pytest.mark.parametrize("temperature", [0, 5e-324, 1, 1e308])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 2},
        UNFILTERED,
        {"tfs_z": 0.5, "typical_p": 0.5},
        {"mirostat": 1},
        {"mirostat": 1, "mirostat_tau": 1e6, "mirostat_eta": 1e6},
        {"mirostat": 2, "mirostat_tau": 0},
        {"logit_bias": {0: 1e308, 1: -1e308, 2: 1e308}},
        {"repeat_penalty": 1e-6, "frequency_penalty": -1e6},
        {"repeat_penalty": 1e6},
        {"top_n_sigma": 1e6, "xtc_probability": 1, "xtc_threshold": 0},
    ],
)
def test_extreme_values_never_yield_a_banned_token(temperature, filters):
    logits = np.float32([3e38, -3e38, 3e38, 0])
    sampler = Sampler(Options(temperature=temperature, seed=0, **filters), banned={0})
    assert {sampler.sample(logits, [0, 1, 2, 99]) for _ in range(50)} <= {1, 2, 3}
    assert logits[0] == np.float32(3e38)


def test_log_probability_matches_the_definition():
    logits = np.random.default_rng(0).normal(500, 3, 5000).astype(np.float32)
    expected = logits[17] - np.logaddexp.reduce(logits.astype(np.float64))
    assert log_probabilities(logits, [17]) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("k", [1, 5, 1025, 9999])
def test_the_likeliest_are_the_head_of_the_ranking(k):
    logits = np.random.default_rng(k).normal(0, 9, 3000).astype(np.float32).round()
    assert top_k(logits, k).tolist() == ranking(logits)[:k]


@pytest.mark.parametrize("last_n", [-1, 0, 1, 10, 500])
def test_bias_and_penalties_match_the_definition(last_n):
    random = np.random.default_rng(1)
    logits, history = (
        random.normal(0, 2, 20).astype(np.float32),
        random.integers(0, 20, 40).tolist(),
    )
    bias = {3: 2.5, 4: -math.inf, history[-1]: -7.0}
    penalties = {"repeat_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.25}
    sampler = Sampler(Options(logit_bias=bias, repeat_last_n=last_n, **penalties))
    expected = []
    for token, logit in enumerate(logits.tolist()):
        logit += bias.get(token, 0)
        if count := (history if last_n < 0 else history[::-1][:last_n]).count(token):
            logit = (logit / 1.3 if logit > 0 else logit * 1.3) - 0.4 + 0.25 * count
        expected.append(logit)
    np.testing.assert_allclose(sampler.adjusted(logits, history), expected, atol=1e-6)


@pytest.mark.parametrize(
    "option",
    [
        {"repeat_penalty": 2},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"logit_bias": {1: 1}},
    ],
)
def test_each_adjustment_alone_changes_the_greedy_choice(option):
    assert Sampler(Options(temperature=0, **option)).sample(np.float32([2, 1.5]), [0]) == 1


def test_forbidding_every_token_is_an_error():
    with pytest.raises(RequestError, match="no token"):
        Sampler(Options(logit_bias={1: -math.inf}), banned={0}).sample(np.float32([1, 2]))


def zipf_rows(count, size=2000):
    random = np.random.default_rng(2)
    for _ in range(count):
        law = -random.uniform(0.7, 1.4) * np.log(np.arange(1, size + 1))
        yield random.permutation(law + random.normal(0, 0.1, size)).astype(np.float32)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [0.5, 4])
def test_mirostat_matches_the_definition_and_holds_its_target(version, tau):
    """Basu and others' algorithms 1 and 2, with surprise taken after truncation."""
    eta, temperature = 0.2, 0.9
    settings = {"mirostat_tau": tau, "mirostat_eta": eta, "temperature": temperature}
    sampler = Sampler(Options(seed=4, mirostat=version, **settings))
    mu, surprises = 2 * tau, []
    for position, row in enumerate(zipf_rows(150)):
        logits = row.tolist()
        order = ranking(logits)
        p = softmax(logits, order, temperature)
        if version == 1:
            t = [math.log((i + 2) / (i + 1)) for i in range(99)]
            b = [math.log(p[x] / p[y]) for x, y in pairwise(order[:100])]
            s = np.dot(t, b) / np.dot(t, t)
            kept = order[: max(1, int(((s - 1) * 2**mu / (1 - len(row) ** (1 - s))) ** (1 / s)))]
        else:
            kept = sorted(token for token in order if -math.log2(p[token]) <= mu) or order[:1]
        p = softmax(logits, kept, temperature)
        token = winner(p, 4, position)
        assert sampler.sample(row) == token
        surprises.append(-math.log2(p[token]))
        mu -= eta * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.2)
