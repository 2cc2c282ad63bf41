"""Parses and validates request bodies, and has the fields that the dialects share."""

import math
import re
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from llathe.engine.options import Options
from llathe.server import request_limits
from llathe.server.errors import HttpError, blame, invalid
from llathe.text import Tokenizer

Json = dict[str, Any]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
"""A list whose first bad item is the only one reported: there might be a million."""

Stop = Annotated[str, Field(max_length=request_limits.STOP_CHARACTERS)]
Alternatives = Annotated[int, Field(ge=0, le=request_limits.ALTERNATIVES)]

# An escaped backslash and a whole surrogate pair are matched so that they are passed over.
_HALF_CHARACTER = re.compile(
    rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


def parse_json(data: bytes) -> Json:
    """A body's JSON object, or a 400 if it is anything else or is nested too deeply."""
    try:
        body = _decode(data)
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(request_limits.NESTING):
        values = (x for node in level for x in (node.values() if type(node) is dict else node))
        if not (level := [x for x in values if type(x) is dict or type(x) is list]):
            return body
    raise HttpError(400, f"the body is nested more than {request_limits.NESTING} deep")


def _decode(data: bytes) -> Any:
    """JavaScript clients that cut a text can leave half of a character, which becomes U+FFFD."""
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        mended = _HALF_CHARACTER.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
        return from_json(mended, allow_inf_nan=False)


class Body(BaseModel):
    """The base of request bodies. Unknown fields are ignored, and a null field is absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Validate `body`, or raise a 400 that names its first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as failure:
            error = failure.errors()[0]
        path = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in error["loc"])
        raise invalid(path[1:], error["msg"])


class Streaming(Body):
    """Whether a reply is streamed, and what the stream has besides the answer."""

    stream: bool = False
    return_progress: bool = Field(False, description="Report how much of the prompt is computed.")
    sse_ping_interval: float = Field(
        10, description="Seconds of silence after which a keep-alive is sent. -1 is never."
    )


class Sampling(Streaming):
    """The sampling fields. Each dialect takes llama.cpp's besides its own."""

    model: str = Field("", description="A name from /v1/models. Any other means the default.")
    n: int = Field(1, ge=1, le=request_limits.SAMPLES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("max_tokens", "max_completion_tokens", "n_predict"),
        description="Also max_completion_tokens or n_predict. -1 is no limit.",
    )
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    tfs_z: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Many[Stop] | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    seed: int | None = None
    stop: Many[Stop] = Field(
        [], max_length=request_limits.STOP_STRINGS, description="Or one string."
    )
    logit_bias: Any = Field(None, description='{"id": bias}, or [[id or text, bias or false]].')
    ignore_eos: bool | None = None
    json_schema: Any = None
    grammar: str | None = Field(None, description="GBNF.")
    cache_prompt: bool | None = None
    speculate: bool | None = None
    token_healing: bool | None = None
    reasoning_budget: int | None = Field(
        None,
        validation_alias=AliasChoices(
            "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
        ),
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    def options(self, tokenizer: Tokenizer) -> Json:
        """Those of the engine's options that the request sets."""
        names = self.model_fields_set & Sampling.model_fields.keys() & vars(Options()).keys()
        given = {name: getattr(self, name) for name in names}
        given |= stop_options(tokenizer, self.stop) | {"grammar": self.grammar or None}
        with blame("logit_bias"):
            given["logit_bias"] = _biases(tokenizer, self.logit_bias or [])
        for name, value in given.items():
            with blame(name):
                Options.parse({name: value})
        return given


def stop_options(tokenizer: Tokenizer, stops: list[str]) -> Json:
    """The engine's `stop` and `end_tokens` options for a list of stop strings.

    Control tokens have no text to match, so a stop string that spells one ends at the token.
    """
    markers = [token for token in map(tokenizer.marker, stops) if token is not None]
    return {"stop": [stop for stop in stops if stop], "end_tokens": markers}


def split_prompts(prompt: Any) -> list[Any]:
    """A `prompt` field as a list of prompts. Each is a text, or a list of ids and perhaps texts."""
    many = isinstance(prompt, list) and prompt and not any(type(x) is int for x in prompt)
    return list(prompt) if many else [prompt]


@blame("prompt")
def encode_prompt(tokenizer: Tokenizer, prompt: object) -> list[int]:
    """The token ids of one such prompt. It gets a BOS only if it starts with a text."""
    tokens: list[int] = []
    for index, part in enumerate(prompt if isinstance(prompt, list) else [prompt]):
        if isinstance(part, str):
            tokens += tokenizer.encode(part, bos=tokenizer.wants_bos and not index, special=True)
        elif type(part) is int and isinstance(prompt, list):
            tokenizer.piece(part)
            tokens.append(part)
        else:
            raise invalid(
                "prompt", "prompt must be a text, a list of token ids, or a list of those"
            )
    return tokens


def _biases(tokenizer: Tokenizer, given: object) -> dict[int, object]:
    pairs = list(given.items()) if isinstance(given, dict) else given
    biases = {}
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        match pair:
            case (str(key), bias) if isinstance(given, dict) and key.isdecimal() and len(key) < 10:
                tokens = [int(key)]
            case (str(text), bias):
                tokens = tokenizer.encode_fragment(text)
            case (int(token), bias):
                tokens = [token]
            case _:
                raise invalid("logit_bias", "logit_bias must be an object or a list of pairs")
        for token in tokens:
            tokenizer.piece(token)
            biases[token] = -math.inf if bias is False else bias
    return biases
