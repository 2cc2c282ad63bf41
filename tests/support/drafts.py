"""Makes a draft model or a head draft at every chance, and shows what it drew from."""

from llathe.engine.jobs import Generation
from llathe.engine.speculation import estimates
from llathe.engine.speculation.draft_model import DraftModelProposer
from llathe.engine.speculation.prompt_lookup import PromptLookupProposer


def always_draft(monkeypatch):
    """Only the model drafts, and it always seems cheap and right.

    Returns a list that gets (tokens, draft so far, logits) for each draft token that is drawn.
    """
    seen, guess = [], Generation.guess

    def record(job, logits, draft):
        seen.append((list(job.tokens), list(draft), logits.copy()))
        return guess(job, logits, draft)

    monkeypatch.setattr(Generation, "guess", record)
    monkeypatch.setattr(estimates.Acceptance, "rate", lambda *_: 0.7)
    monkeypatch.setattr(PromptLookupProposer, "chance", lambda *_: 0)
    monkeypatch.setattr(DraftModelProposer, "cost", property(lambda _: 0.01, lambda *_: None))
    return seen
