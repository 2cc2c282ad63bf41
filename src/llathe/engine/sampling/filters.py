"""The filters that need tokens in ranked order, Mirostat, and log-probabilities.

Each takes one row of logits [vocabulary]. Weights are unnormalized probabilities, and gaps are
logits less the highest. Among equal logits the lower id ranks first.
"""

import math

import numpy as np
from numpy.typing import NDArray

from llathe.engine.options import Options
from llathe.engine.sampling.candidates import Candidates, Indices
from llathe.errors import ModelError
from llathe.formats.tensor import Floats

Doubles = NDArray[np.float64]

# A floor is set this much too low, so that rounding in it never decides who is kept.
ROUNDING_MARGIN = 1e-3
# The likeliest tokens, to which Mirostat 1 fits Zipf's law.
ZIPF_SAMPLE = 100


def survivors(logits: Floats, options: Options) -> Indices:
    """The ids that pass top-k, tail-free, typical, top-p and min-p, the best first."""
    candidates, total = Candidates(logits, options.top_k), None
    if candidates.listed or options.tfs_z < 1 or options.typical_p < 1:
        tokens = candidates.ranked()
    else:
        total, _ = candidates.weights()
        # Tokens with weights under an equal share of 1 - p add up to less than top-p drops.
        least = max(options.min_p, (1 - options.top_p) * total / len(logits))
        tokens = candidates.ranked(least * (1 - ROUNDING_MARGIN))
    if options.tfs_z < 1:
        tokens = tokens[: _tail_free(_gaps(logits, tokens), options.tfs_z)]
    if options.typical_p < 1:
        tokens = tokens[_typical(_gaps(logits, tokens), options.typical_p)]
    weights = np.exp(_gaps(logits, tokens))
    count = len(weights) - weights[::-1].searchsorted(options.min_p)
    if options.top_p < 1:
        sums = weights.cumsum()
        count = min(count, sums.searchsorted(options.top_p * (total or sums[-1])) + 1)
    return tokens[:count]


def probabilities(logits: Floats, ranked: Indices) -> Doubles:
    """The softmax over the `ranked` tokens alone."""
    weights = np.exp(_gaps(logits, ranked))
    return weights / float(weights.sum())


def exclude_top_choices(logits: Floats, ranked: Indices, threshold: float) -> Indices:
    """XTC: of the tokens with a probability of `threshold` or more, only the last stays."""
    likely = int((probabilities(logits, ranked) >= threshold).sum())
    return ranked[max(0, likely - 1) :]


def mask_top_n_sigma(logits: Floats, n: float) -> None:
    """Set the logits that are more than `n` standard deviations under the best to -inf."""
    allowed = logits[logits > -np.inf].astype(np.float64)
    logits[logits < allowed.max() - n * allowed.std()] = -np.inf


def mirostat(logits: Floats, options: Options, mu: float, key: int) -> tuple[int, float]:
    """A token whose surprise after temperature is within `mu` bits, and its surprise among such."""
    nats, temperature, least = mu * math.log(2), options.temperature, 0.0
    if options.mirostat == 1:
        # Gaps between float32 values stay finite over this, and it is as good as zero.
        head = _gaps(logits, top_k(logits, ZIPF_SAMPLE)) / max(temperature, 1e-200)
        candidates = Candidates(logits, _zipf_top_k(head, len(logits), nats))
    else:
        candidates = Candidates(logits)
        gap = math.log(candidates.weights(temperature)[0]) - nats
        if gap > 0:
            return candidates.top, 0
        least = math.exp(gap * temperature)
    token = candidates.draw(key, temperature, min_p=least)
    _, total = candidates.weights(temperature, least)
    return token, math.log2(total) + (
        candidates.best - logits.item(token)
    ) / temperature / math.log(2)


def top_k(logits: Floats, k: int) -> Indices:
    """The ids of the `k` highest logits, the best first, leaving out any at -inf."""
    return Candidates(logits, k).ranked()


def check_finite(logits: Floats, position: int) -> None:
    """Raise ModelError unless all the logits, of one row or several, are finite. The first row
    follows `position` tokens.
    """
    if not all(Candidates(row).finite for row in np.atleast_2d(logits)):
        raise not_finite(position)


def not_finite(position: int) -> ModelError:
    return ModelError(
        f"the logits are not finite, {position} or more tokens in: "
        "the model's weights are damaged, or its activations overflow"
    )


def log_probabilities(logits: Floats, tokens: list[int]) -> list[float]:
    """The log-softmax of `logits`, at `tokens`."""
    candidates = Candidates(logits)
    log_total = math.log(candidates.weights()[0])
    return [logits.item(token) - candidates.best - log_total for token in tokens]


def _gaps(logits: Floats, ranked: Indices) -> Doubles:
    values = logits[ranked].astype(np.float64)
    return values - values.item(0)


def _tail_free(gaps: Doubles, z: float) -> int:
    """How many tokens tail-free sampling keeps: those within a share `z` of the curvature."""
    sums = np.abs(np.diff(np.exp(gaps), 2)).cumsum()
    if not len(sums) or not sums[-1]:
        return len(gaps)
    return max(1, int(sums.searchsorted(z * sums[-1], "right")))


def _typical(gaps: Doubles, p: float) -> Indices:
    """The ranks that typical sampling keeps: nearest the entropy first, until they pass `p`."""
    weights = np.exp(gaps)
    probabilities = weights / weights.sum()
    order = np.abs(gaps - (probabilities * gaps).sum()).argsort(kind="stable")
    return np.sort(order[: probabilities[order].cumsum().searchsorted(p, "right") + 1])


def _zipf_top_k(gaps: Doubles, vocabulary: int, nats: float) -> int:
    """The k at which top-k has the given surprise, if the ranked `gaps` follow Zipf's law."""
    steps = np.diff(np.log(np.arange(1, len(gaps) + 1)))
    drop = float((steps * -np.diff(gaps)).sum())
    if drop <= 0:
        return vocabulary
    exponent, log_size = drop / float((steps * steps).sum()), math.log(vocabulary)
    excess = exponent - 1
    scale = excess / -math.expm1(-excess * log_size) if excess else 1 / log_size
    log_count = (math.log(scale) + nats) / exponent
    return vocabulary if log_count >= log_size else max(1, int(math.exp(log_count)))
