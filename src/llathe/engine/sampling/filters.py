"""Sampling filters (top-k, top-p, min-p, typical, tail-free, Mirostat) and log-probabilities.

Each takes one row of logits [vocabulary]. Weights are unnormalized probabilities, and gaps are
logits less the highest. Among equal logits the lower id ranks first.

Only the tokens above a floor are ever sorted. A step leaves the processor's caches cold, and then
every distinct NumPy call costs about 10 microseconds however small its arrays, so there are few.
"""

import math

import numpy as np
from numpy.typing import NDArray

from llathe.engine.options import Options
from llathe.errors import ModelError
from llathe.formats.tensor import Floats

Indices = NDArray[np.intp]
Doubles = NDArray[np.float64]

LARGEST_LOGIT = float(np.finfo(np.float32).max)
# Wide enough that few of the best logits share a column, and narrow enough to stay in L1.
FOLD_WIDTH = 1024
# A floor is set this much too low, so that rounding in it never decides who is kept.
ROUNDING_MARGIN = 1e-3
# The likeliest tokens, to which Mirostat 1 fits Zipf's law.
ZIPF_SAMPLE = 100


def distribution(logits: Floats, options: Options) -> tuple[Indices, Doubles]:
    """The ids that survive top-k, tail-free, typical, top-p and min-p, and their weights after
    temperature.
    """
    total = None
    if 0 < options.top_k < len(logits):
        tokens = top_k(logits, options.top_k)
    elif options.tfs_z < 1 or options.typical_p < 1:
        tokens = _ranked(logits, -math.inf)
    elif options.top_p < 1 or options.min_p > 0:
        total = _total_weight(logits)
        # Tokens with weights under an equal share of 1 - p add up to less than top-p drops.
        least = max(options.min_p, (1 - options.top_p) * total / len(logits))
        tokens = _ranked(logits, float(logits.max()) + math.log(least) - ROUNDING_MARGIN)
    else:
        gaps = logits - np.float64(logits.max())
        return np.arange(len(logits)), np.exp(_tempered(gaps, options.temperature))

    if options.tfs_z < 1:
        tokens = tokens[: _tail_free(_gaps(logits, tokens), options.tfs_z)]
    if options.typical_p < 1:
        tokens = tokens[_typical(_gaps(logits, tokens), options.typical_p)]
    gaps = _gaps(logits, tokens)
    weights = np.exp(gaps)
    count = len(weights) - weights[::-1].searchsorted(options.min_p)
    if options.top_p < 1:
        sums = weights.cumsum()
        count = min(count, sums.searchsorted(options.top_p * (total or sums[-1])) + 1)
    return tokens[:count], np.exp(_tempered(gaps[:count], options.temperature))


def mirostat(logits: Floats, options: Options, mu: float) -> tuple[Indices, Doubles]:
    """The ids whose surprise after temperature is within `mu` bits, and their weights."""
    mu_nats = mu * math.log(2)
    if options.mirostat == 1:
        head = _tempered(_gaps(logits, top_k(logits, ZIPF_SAMPLE)), options.temperature)
        tokens = top_k(logits, _zipf_top_k(head, len(logits), mu_nats))
        return tokens, np.exp(_tempered(_gaps(logits, tokens), options.temperature))
    gaps = _tempered(logits - np.float64(logits.max()), options.temperature)
    weights = np.exp(gaps)
    tokens = (gaps >= math.log(weights.sum()) - mu_nats).nonzero()[0]
    tokens = tokens if len(tokens) else top_k(logits, 1)
    return tokens, weights[tokens]


def top_k(logits: Floats, k: int) -> Indices:
    """The ids of the `k` highest logits, the best first, leaving out any at -inf.

    The k-th highest of any subset is a floor for them. The column maxima of the folded row give a
    tight one in a single vector pass, which is several times quicker than a partition of the whole.
    """
    k, folded = min(k, len(logits)), len(logits) - len(logits) % FOLD_WIDTH
    if k <= FOLD_WIDTH <= folded:
        subset = np.maximum.reduce(logits[:folded].reshape(-1, FOLD_WIDTH))
    else:
        subset = logits.copy()
    subset.partition(-k)
    return _ranked(logits, subset.item(-k))[:k]


def check_finite(logits: Floats, position: int) -> None:
    """Raise ModelError unless all the logits, of any shape, are finite. The first row of them
    follows `position` tokens.
    """
    if not math.isfinite(logits.item(logits.argmax()) - logits.item(logits.argmin())):
        raise ModelError(
            f"the logits are not finite, {position} or more tokens in: "
            "the model's weights are damaged, or its activations overflow"
        )


def log_probabilities(logits: Floats, tokens: list[int]) -> list[float]:
    """The log-softmax of `logits`, at `tokens`."""
    best, log_total = float(logits.max()), math.log(_total_weight(logits))
    return [logit - best - log_total for logit in logits[tokens].tolist()]


def _ranked(logits: Floats, floor: float) -> Indices:
    """The ids whose logits reach `floor`, the best first."""
    tokens = (logits >= max(floor, -LARGEST_LOGIT)).nonzero()[0]
    return tokens[(-logits[tokens]).argsort(kind="stable")]


def _gaps(logits: Floats, ranked: Indices) -> Doubles:
    values = logits[ranked].astype(np.float64)
    return values - values.item(0)


def _tempered(gaps: Doubles, temperature: float) -> Doubles:
    # Gaps between float32 values stay finite over this, and it is as good as zero.
    return gaps / max(temperature, 1e-200)


def _total_weight(logits: Floats) -> float:
    with np.errstate(
        over="ignore"
    ):  # A gap that overflows to -inf has a weight of 0, as it should.
        gaps = logits - logits.max()
    return float(np.exp(gaps, out=gaps).sum(dtype=np.float64))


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
