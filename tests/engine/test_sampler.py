import math
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest

from llathe import ModelError, RequestError
from llathe.engine.options import Options
from llathe.engine.sampling.filters import FOLD_WIDTH, distribution, log_probabilities, top_k
from llathe.engine.sampling.noise import Noise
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


def first_where(values, condition, default):
    return next((index for index, x in enumerate(values) if condition(x)), default)


def by_definition(logits, options):
    """{token: probability}, by sorting everything and normalizing after each filter."""
    logits = logits.tolist()
    kept = ranking(logits)[: options.top_k] if options.top_k > 0 else ranking(logits)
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
    return softmax(logits, kept, options.temperature)


@pytest.mark.parametrize("size", [1, 7, FOLD_WIDTH - 1, FOLD_WIDTH, 3 * FOLD_WIDTH + 500])
@pytest.mark.parametrize("ties", [False, True])
def test_distribution_matches_the_definition(size, ties):
    random = np.random.default_rng(size)
    for _ in range(60):
        logits = random.normal(0, random.choice([0.1, 1, 4]), size).astype(np.float32)
        logits = logits.round() if ties else logits
        logits[1:][random.random(size - 1) < random.choice([0, 0, 0.5, 0.999])] = -np.inf
        options = Options(
            temperature=random.choice([0.3, 1, 2.5]),
            top_k=int(random.choice([0, 1, 2, 40, FOLD_WIDTH, FOLD_WIDTH + 1, size])),
            top_p=random.choice([0, 0.3137, 0.9513, 1]),
            min_p=random.choice([0, 0.05, 0.5, 1]),
            tfs_z=random.choice([0, 0.6137, 0.9713, 1, 1, 1]),
            typical_p=random.choice([0, 0.2137, 0.9013, 1, 1, 1]),
        )
        tokens, weights = distribution(logits, options)
        tokens, weights = tokens[weights > 0], weights[weights > 0]
        expected = by_definition(logits, options)
        assert sorted(tokens.tolist()) == sorted(expected), options
        np.testing.assert_allclose(weights / weights.sum(), [expected[t] for t in tokens], 1e-9)


def test_draws_follow_the_distribution():
    logits, draws = np.array([0, 2, -9, 1, 1.5], np.float32), 4000
    options = Options(seed=1, temperature=1.3)
    sampler = Sampler(options)
    counts = Counter(sampler.sample(logits) for _ in range(draws))
    expected = by_definition(logits, options)
    assert counts.keys() == expected.keys()
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) < 4 * math.sqrt(draws * p * (1 - p))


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


@pytest.mark.parametrize("k", [1, 5, FOLD_WIDTH + 1, 9999])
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
        token = kept[
            np.argmax(np.log(list(p.values())) + Noise.at(4, position).gumbel(np.array(kept)))
        ]
        assert sampler.sample(row) == token
        surprises.append(-math.log2(p[token]))
        mu -= eta * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.2)
