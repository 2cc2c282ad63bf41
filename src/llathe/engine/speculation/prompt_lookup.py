"""The prompt-lookup (n-gram) proposer, which needs no draft model."""

MAX_DRAFT_TOKENS = 5
# The starting acceptance rate for each n-gram size that is tried.
PRIORS = {2: 0.3, 4: 0.5, 8: 0.7, 16: 0.9}
LEARNING_RATE = 0.15
MIN_ACCEPTANCE = 0.4
"""A draft token must be this likely to be accepted, as it lengthens the step either way."""


class PromptLookupProposer:
    """Proposes draft tokens by finding the sequence's ending earlier in it.

    `tokens` is the sequence's own list, which grows between calls. The acceptance rate of each
    n-gram size is tracked from the first token that it predicts, whether or not that was run, so
    drafting stops and resumes at no cost.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""  # A character for each token, which makes `str.rfind` the whole index.
        self._acceptance_rates = dict(PRIORS)
        self._prediction: tuple[int, int] | None = None

    def propose(self) -> list[int]:
        """The draft: the tokens that followed the match, while they are likely to be right."""
        tokens, rates = self._tokens, self._acceptance_rates
        if self._prediction:
            size, token = self._prediction
            rates[size] += LEARNING_RATE * ((tokens[len(self._text)] == token) - rates[size])
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        size, source = self._longest_match()
        self._prediction = (size, tokens[source]) if size else None

        draft: list[int] = []
        chance = rates.get(size, 0)
        while chance >= MIN_ACCEPTANCE and len(draft) < MAX_DRAFT_TOKENS:
            # A match near the end runs on into its own draft.
            draft.append(tokens[source + len(draft) % (len(tokens) - source)])
            chance *= rates[size]
        return draft

    def _longest_match(self) -> tuple[int, int]:
        """The size of the longest final n-gram that occurred earlier, and where it last ended."""
        text, found = self._text, (0, 0)
        for size in PRIORS:
            if (start := text.rfind(text[-size:], 0, -1)) < 0:
                break
            found = size, start + size
        return found
