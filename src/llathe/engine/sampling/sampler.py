"""The sampler: logit bias, penalties, the constraint and the filters, in llama.cpp's order."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from llathe.engine.options import SEEDS, Options
from llathe.engine.sampling.filters import (
    LARGEST_LOGIT,
    Doubles,
    check_finite,
    distribution,
    mirostat,
)
from llathe.engine.sampling.noise import Noise
from llathe.errors import ModelError, RequestError
from llathe.formats.tensor import Floats
from llathe.text.constraint import Constraint


class Sampler:
    """Samples one request's tokens, and never a `banned` one.

    A draw depends on the row, the options, the history, the seed and the number of tokens drawn
    before it, and on nothing else. Rows are taken one at a time: the cost of one is reading it.
    """

    def __init__(
        self, options: Options, banned: Collection[int] = (), constraint: Constraint | None = None
    ) -> None:
        self._options, self._constraint = options, constraint
        biases = {**options.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._forbidden = [token for token, bias in biases.items() if bias == -math.inf]
        self._biases = {token: bias for token, bias in biases.items() if bias > -math.inf}
        penalties = options.repeat_penalty, options.presence_penalty, options.frequency_penalty
        self._penalizes = options.repeat_last_n != 0 and penalties != (1, 0, 0)
        self._adjusts = bool(biases or self._penalizes or constraint)
        self._mu = 2 * options.mirostat_tau
        self._seed = secrets.randbits(64) if options.seed == -1 else options.seed % SEEDS
        self._drawn = 0

    def sample(self, logits: Floats, history: Sequence[int] = ()) -> int:
        """The token to follow `history`, from logits [vocabulary], which are not changed.

        It raises ModelError unless they are finite, so the caller need not check them.
        """
        token, self._mu = self._draw(logits, history, self._constraint, self._drawn)
        self._drawn += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

    def draft(
        self, logits: Floats, history: Sequence[int], draft: Sequence[int] = ()
    ) -> int | None:
        """The token that `sample` would give after `history` and then `draft`, were these the
        model's logits there. None if they allow no token or are not finite.

        `history` ends with the last token that was sampled, and `logits` [vocabulary] are a draft
        model's. It uses the real draw's random numbers, and changes nothing.
        """
        constraint = self._constraint
        try:
            if constraint and draft:
                constraint = constraint.copy()
                for token in draft:
                    constraint.accept(token)
            history = [*history, *draft] if self._penalizes else history
            return self._draw(logits, history, constraint, self._drawn + len(draft))[0]
        except (ModelError, RequestError):
            return None

    def adjusted(
        self, logits: Floats, history: Sequence[int], constraint: Constraint | None = None
    ) -> Floats:
        """A copy of the logits with bias and penalties applied, and -inf for forbidden tokens."""
        logits = logits.copy()
        if self._biases:
            tokens = list(self._biases)
            logits[tokens] = _finite(logits[tokens] + np.array(list(self._biases.values())))
        if self._penalizes:
            self._penalize(logits, history)
        logits[self._forbidden] = -np.inf
        if constraint:
            constraint.mask(logits)
        if logits.max() == -np.inf:
            raise RequestError("logit_bias, ignore_eos and the constraint leave no token to draw")
        return logits

    def _penalize(self, logits: Floats, history: Sequence[int]) -> None:
        options = self._options
        recent = history if options.repeat_last_n < 0 else history[-options.repeat_last_n :]
        counts = Counter(recent)
        tokens = [token for token in counts if token < len(logits)]  # A prompt may hold padding.
        values = logits[tokens].astype(np.float64)
        values *= np.where(values > 0, 1 / options.repeat_penalty, options.repeat_penalty)
        values -= [counts[t] * options.frequency_penalty + options.presence_penalty for t in tokens]
        logits[tokens] = _finite(values)

    def _draw(
        self, logits: Floats, history: Sequence[int], constraint: Constraint | None, position: int
    ) -> tuple[int, float]:
        """A token, and Mirostat's threshold after it."""
        options, mu = self._options, self._mu
        check_finite(logits, len(history))
        if self._adjusts:
            logits = self.adjusted(logits, history, constraint)
        if options.temperature <= 0:
            return int(logits.argmax()), mu
        if options.mirostat:
            tokens, weights = mirostat(logits, options, mu)
        else:
            tokens, weights = distribution(logits, options)
        index = (weights * np.exp(Noise.at(self._seed, position).gumbel(tokens))).argmax()
        if options.mirostat:
            bits = math.log2(weights.sum()) - math.log2(weights[index])
            mu -= options.mirostat_eta * (bits - options.mirostat_tau)
        return int(tokens[index]), mu


def _finite(values: Doubles) -> Doubles:
    return values.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
