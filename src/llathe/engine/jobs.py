"""Jobs: requests in flight. Each turns its rows of logits into events, and decides when it ends."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from queue import SimpleQueue

from llathe.engine.options import Options
from llathe.engine.requests import (
    Alternatives,
    Completion,
    Event,
    FinishReason,
    Generate,
    Logits,
    Score,
    Timings,
    Token,
)
from llathe.engine.sampling.filters import log_probabilities, top_k
from llathe.engine.sampling.line_limits import LineCutter
from llathe.engine.sampling.sampler import Sampler
from llathe.engine.scheduling.scheduler import Sequence
from llathe.engine.speculation.prompt_lookup import PromptLookupProposer
from llathe.engine.status import Progress, State
from llathe.errors import ModelError
from llathe.formats.tensor import Floats
from llathe.text import TextStream, Tokenizer
from llathe.text.constraint import Constraint

_ids = count()


class Job(Sequence, ABC):
    """A sequence for the scheduler, with a queue of events for the caller.

    `events` ends with None, or with the exception that ended the job. The job is done when a step
    leaves it no pending tokens. `drafted` and `accepted` count speculative tokens.
    """

    def __init__(self, tokens: list[int], next_output: int, use_cache: bool = True) -> None:
        super().__init__(list(map(int, tokens)), int(next_output), use_cache)
        self.id, self.prompt_tokens = next(_ids), len(tokens)
        self.sampled: list[Token] = []
        self.drafted = self.accepted = 0
        self.events: SimpleQueue[Event | Exception | None] = SimpleQueue()
        self.wake: Callable[[], object] | None = None
        self.cancelled = self.ended = False
        self.submitted = self.started = 0.0

    @abstractmethod
    def process_logits(self, rows: Floats) -> int:
        """Take logits [n, vocabulary] from position `next_output` on. Return how many rows were
        used.
        """

    def send(self, event: Event | Exception | None) -> None:
        self.events.put(event)
        self.notify()

    def notify(self) -> None:
        """Wake an asynchronous reader, if there are events for it."""
        if self.wake and not self.events.empty():
            with suppress(RuntimeError):  # The reader's event loop has closed.
                self.wake()

    def progress(self) -> Progress:
        state: State = "waiting"
        if self.ended:
            state = "ended"
        elif self.pages:
            state = "decoding" if self.sampled else "prompt"
        tokens = self.prompt_tokens, self.cached, self.computed, len(self.sampled)
        return Progress(self.id, state, *tokens)

    def _check_finite(self, logits: Floats) -> None:
        # Either search stops at a NaN, and the two are quicker than one `np.isfinite`.
        if not math.isfinite(logits.item(logits.argmax()) - logits.item(logits.argmin())):
            raise ModelError(
                f"the logits are not finite, {self.next_output + 1} or more tokens in: "
                "the model's weights are damaged, or its activations overflow"
            )


class Scoring(Job):
    """The job of a Score request: it passes its logits on to the caller."""

    def __init__(self, request: Score) -> None:
        super().__init__(request.tokens, request.start)

    def process_logits(self, rows: Floats) -> int:
        self._check_finite(rows)
        self.send(Logits(self.next_output, rows))
        return len(rows)


class Generation(Job):
    """The job of a Generate request: it samples, detokenizes and checks the stop conditions."""

    def __init__(
        self, request: Generate, tokenizer: Tokenizer, context: int, constraint: Constraint | None
    ) -> None:
        options, prompt = request.options, len(request.tokens)
        first_row = 0 if options.prompt_logprobs else prompt - 1
        super().__init__(request.tokens, first_row, options.cache_prompt)
        self._options, self._streamed, self._size = options, request.streamed, tokenizer.size
        self._limit = (
            context if options.max_tokens < 0 else min(context, prompt + options.max_tokens)
        )
        self._ends = tokenizer.end_tokens | options.end_tokens
        self._sampler = Sampler(options, self._ends if options.ignore_eos else (), constraint)
        self._text = TextStream(tokenizer, options.stop)
        self._lines = LineCutter(request.lines) if request.lines else None
        self._proposer = PromptLookupProposer(self.tokens) if options.speculate else None
        self._prompt_scores: list[tuple[float, Alternatives]] = []
        self._first_token = 0.0

    def process_logits(self, rows: Floats) -> int:
        """Score the prompt's rows, then sample, verifying the draft on the way.

        Every token is sampled from the real logits, as if there were no draft. If it equals the
        next draft token, the following row is valid too, and a step has been saved.
        """
        known = len(self.tokens) - self.next_output  # Rows past these belong to draft tokens.
        self.drafted += max(0, len(rows) - known)
        for index, row in enumerate(rows):
            logits = row[: self._size]  # The rest is padding, which has no text.
            self._check_finite(logits)
            if index < known - 1:
                token = self.tokens[self.next_output + index + 1]
                self._prompt_scores.append(_score(logits, token, self._options))
            elif not self._sample(logits):
                break
            elif index + 1 < len(rows) and self.tokens[-1] == self.draft[index + 1 - known]:
                self.accepted += 1
            else:
                if self._proposer:
                    self.draft = self._proposer.propose()[: self._limit - len(self.tokens) - 1]
                break
        return index + 1

    def _sample(self, logits: Floats) -> bool:
        """Sample one token, and return whether the answer goes on."""
        self._first_token = self._first_token or time.perf_counter()
        if len(self.tokens) == self._limit:
            self._complete("length")
            return False
        token, options = self._sampler.sample(logits, self.tokens), self._options
        ended = token in self._ends
        last = ended or len(self.tokens) + 1 == self._limit
        text = "" if ended else self._text.push(token)
        if last and self._text.stopped is None:
            text += self._text.flush()
        if self._lines:
            kept = self._lines.cut(text, time.perf_counter() - self._first_token)
            text, last = (text, last) if kept is None else (kept, True)
        logprob, top = None, None
        if options.logprobs or options.top_logprobs:
            logprob, top = _score(logits, token, options)
        self.sampled.append(Token(token, text, logprob, top or None))
        if self._streamed:
            self.events.put(
                self.sampled[-1]
            )  # The engine notifies, once the whole step is sampled.
        stopped = ended or self._text.stopped is not None
        if stopped or last:
            self._complete("stop" if stopped else "length")
            return False
        self.tokens.append(token)
        return True

    def _complete(self, reason: FinishReason) -> None:
        options, sampled, scores = self._options, self.sampled, self._prompt_scores
        logprobs = [token.logprob for token in sampled if token.logprob is not None]
        tops = [token.top_logprobs for token in sampled if token.top_logprobs]
        prompt_tops = options.prompt_logprobs and options.top_logprobs
        completion = Completion(
            text="".join(token.text for token in sampled),
            tokens=[token.id for token in sampled],
            logprobs=logprobs if options.logprobs or options.top_logprobs else None,
            finish_reason=reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached,
            timings=Timings(
                queue_seconds=self.started - self.submitted,
                prompt_seconds=self._first_token - self.started,
                decode_seconds=time.perf_counter() - self._first_token,
            ),
            stop_string=self._text.stopped,
            top_logprobs=tops if options.top_logprobs else None,
            prompt_logprobs=[score for score, _ in scores] if options.prompt_logprobs else None,
            prompt_top_logprobs=[top for _, top in scores] if prompt_tops else None,
            guessed_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )
        self.send(completion)


def _score(logits: Floats, token: int, options: Options) -> tuple[float, Alternatives]:
    """The log-probability of `token`, and those of the likeliest alternatives."""
    best = top_k(logits, options.top_logprobs).tolist() if options.top_logprobs else []
    own, *others = log_probabilities(logits, [token, *best])
    return own, dict(zip(best, others, strict=True))
