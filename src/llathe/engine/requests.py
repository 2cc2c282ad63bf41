"""The requests that the engine takes, and the events that it returns for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from llathe.engine.options import Options
from llathe.engine.sampling.line_limits import LineLimits
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.text.tools import ToolCall

FinishReason = Literal["stop", "length"]
Alternatives = dict[int, float]
"""The likeliest tokens at one position, the best first, and their log-probabilities."""


@dataclass(frozen=True)
class Generate:
    """A request to continue `tokens`. Its events are a Token for each token if `streamed`, and then
    a Completion.

    Streaming is optional because waking the caller takes a core away from the next step.
    """

    tokens: list[int]
    options: Options
    streamed: bool = False
    lines: LineLimits | None = None


class Score(Frozen):
    """A request for the logits of `tokens` from position `start` on. Its events are Logits."""

    tokens: list[int]
    start: int = 0
    lora: Mapping[str, float] | None = None


class Encode(Frozen):
    """A request for an embedder's vector, or a reranker's scores. Its one event is Encoded.

    The second text of a pair starts at position `second_segment`.
    """

    tokens: list[int]
    second_segment: int | None = None
    lora: Mapping[str, float] | None = None


@dataclass(frozen=True)
class Token:
    """One generated token of a streamed request.

    `text` is the new output. It is empty while part of a character, or of what may become a stop
    string, is held back.
    """

    id: int
    text: str
    logprob: float | None
    top_logprobs: Alternatives | None


class Logits(Frozen):
    """One step's share of a Score request: `rows` [n, vocabulary], from `position` on."""

    position: int
    rows: Floats


class Encoded(Frozen):
    """The result of an Encode request: the model's one row for the text."""

    vector: Floats


@dataclass(frozen=True)
class Timings:
    """Seconds spent in the queue, in prefill (up to the first token) and in decoding.

    The last two leave out `compile_seconds`, for which it waited on kernels that were first used.
    """

    queue_seconds: float
    prompt_seconds: float
    decode_seconds: float
    compile_seconds: float = 0.0


@dataclass(frozen=True)
class Completion:
    """The result of a generation request.

    `tokens` are all that were sampled, including an end token or those of a stop string. `logprobs`
    are theirs under the model's own distribution, before any sampler. Those of the prompt start
    with its second token. `guessed_tokens` counts the draft tokens that speculative decoding ran,
    and `accepted_tokens` those that were right. `chat` fills in `reasoning` and `tool_calls`, and
    `infill` sets `trimmed`. `parsed` is the answer as an object, if the schema was a type.
    """

    text: str
    tokens: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    timings: Timings
    stop_string: str | None
    top_logprobs: list[Alternatives] | None
    prompt_logprobs: list[float] | None
    prompt_top_logprobs: list[Alternatives] | None
    guessed_tokens: int
    accepted_tokens: int
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    trimmed: bool = False
    parsed: Any = None


Request = Generate | Score | Encode
Event = Token | Logits | Encoded | Completion
