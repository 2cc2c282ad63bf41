"""The sampler: logit bias, penalties, the constraint and the filters, in llama.cpp's order."""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from llathe.engine.options import Options
from llathe.engine.sampling.filters import LARGEST_LOGIT, Doubles, distribution, mirostat
from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.text.constraint import Constraint


class Sampler:
    """Samples one request's tokens, and never a `banned` one.

    It uses one random number a token from its own generator, so batching cannot change a seeded
    answer.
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
        self._random = random.Random(None if options.seed == -1 else options.seed)

    def sample(self, logits: Floats, history: Sequence[int] = ()) -> int:
        """The token to follow `history`, from finite logits [vocabulary], which are not changed."""
        token = self._choose(self.adjusted(logits, history) if self._adjusts else logits)
        if self._constraint:
            self._constraint.accept(token)
        return token

    def adjusted(self, logits: Floats, history: Sequence[int]) -> Floats:
        """A copy of the logits with bias and penalties applied, and -inf for forbidden tokens."""
        logits = logits.copy()
        if self._biases:
            tokens = list(self._biases)
            logits[tokens] = _finite(logits[tokens] + np.array(list(self._biases.values())))
        if self._penalizes:
            self._penalize(logits, history)
        logits[self._forbidden] = -np.inf
        if self._constraint:
            self._constraint.mask(logits)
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

    def _choose(self, logits: Floats) -> int:
        options = self._options
        if options.temperature <= 0:
            return int(logits.argmax())
        if options.mirostat:
            tokens, weights = mirostat(logits, options, self._mu)
        else:
            tokens, weights = distribution(logits, options)
        bounds = weights.cumsum()
        index = bounds.searchsorted(self._random.random() * bounds[-1], "right")
        if options.mirostat:
            bits = math.log2(bounds[-1]) - math.log2(weights[index])
            self._mu -= options.mirostat_eta * (bits - options.mirostat_tau)
        return int(tokens[index])


def _finite(values: Doubles) -> Doubles:
    return values.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
