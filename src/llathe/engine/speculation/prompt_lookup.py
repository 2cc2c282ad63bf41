"""The prompt-lookup (n-gram) proposer, which needs no draft model."""

from collections.abc import Mapping

from llathe.engine.jobs import Generation
from llathe.engine.speculation.proposer import Drafts, Proposer

# The starting acceptance rate for each n-gram size that is tried.
PRIORS = {2: 0.3, 4: 0.5, 8: 0.7, 16: 0.9}
LEARNING_RATE = 0.15


class PromptLookupProposer(Proposer):
    """Proposes draft tokens by finding the sequence's ending earlier in it."""

    def __init__(self) -> None:
        super().__init__()
        self._lookups: dict[Generation, Lookup] = {}

    def chance(self, job: Generation) -> float:
        if job not in self._lookups:
            self._lookups[job] = Lookup(job.tokens)
        return self._lookups[job].match()

    def propose(self, lengths: Mapping[Generation, int]) -> Drafts:
        return {job: self._lookups[job].draft(length) for job, length in lengths.items()}

    def learn(self, job: Generation, drafted: int, accepted: int) -> None:
        """A look-up learns from every match, drafted or not."""

    def release(self, job: Generation) -> None:
        self._lookups.pop(job, None)

    def reset(self) -> None:
        self._lookups = {}


class Lookup:
    """Matches the ending of `tokens`, the sequence's own list, which grows between calls.

    The acceptance rate of each n-gram size is tracked from the first token that it predicts,
    whether or not that was run, so drafting stops and resumes at no cost.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""  # A character for each token, which makes `str.rfind` the whole index.
        self._rates = dict(PRIORS)
        self._size = self._source = 0

    def match(self) -> float:
        """Find the longest final n-gram that occurred earlier. Return its size's rate, or 0."""
        tokens, rates, seen = self._tokens, self._rates, len(self._text)
        if len(tokens) > seen:
            if size := self._size:
                rates[size] += LEARNING_RATE * (
                    (tokens[seen] == tokens[self._source]) - rates[size]
                )
            self._text = text = self._text + "".join(map(chr, tokens[seen:]))
            self._size = 0
            for size in PRIORS:
                if (start := text.rfind(text[-size:], 0, -1)) < 0:
                    break
                self._size, self._source = size, start + size
        return rates.get(self._size, 0)

    def draft(self, length: int) -> list[int]:
        """The tokens that followed the match. One near the end runs on into its own draft."""
        following = self._tokens[self._source : self._source + length]
        return (following * length)[:length]
