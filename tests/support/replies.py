"""Reads and judges a reply that a test supplies, as the engine and the parser would a model's."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
from support.texts import byte_level

from llathe.chat import CallArguments, CallStart, ChatRequest, Content, Reasoning, ToolCall
from llathe.chat.parts import whole_calls
from llathe.engine.options import Options
from llathe.text import TextStream
from llathe.text.constraint import Constraints


def tool(name, required=(), strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def call(name, arguments, id="abcde1234"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def result(content, id="abcde1234"):
    return {"role": "tool", "tool_call_id": id, "content": content}


@cache
def tokenizer_for(template, *control, **metadata):
    return byte_level(dict.fromkeys(control, 3), template=template, **metadata)


@cache
def _constraints(tokenizer):
    return Constraints(tokenizer)


def parse(chunks, parser):
    """The parts with calls whole and texts joined, after a check on the pieces of each call."""
    parts = [part for chunk in chunks for part in parser.push(chunk)] + parser.flush()
    starts = [part for part in parts if isinstance(part, CallStart)]
    assert [start.index for start in starts] == list(range(len(starts)))
    for whole in (part for part in parts if isinstance(part, ToolCall)):
        (start,) = (start for start in starts if start.id == whole.id)
        pieces = [x.text for x in parts if isinstance(x, CallArguments) and x.index == start.index]
        assert (start.name, "".join(pieces)) == (whole.name, whole.arguments)
        assert isinstance(json.loads(whole.arguments), dict)
    joined = []
    for part in whole_calls(parts):
        if joined and type(joined[-1]) is type(part) is not ToolCall:
            part = type(part)(joined.pop().text + part.text)
        joined.append(part)
    return joined


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()

    @classmethod
    def of(cls, parts):
        texts = ("".join(x.text for x in parts if isinstance(x, k)) for k in (Reasoning, Content))
        calls = [(x.name, json.loads(x.arguments)) for x in parts if isinstance(x, ToolCall)]
        return cls(*texts, tuple(calls))


class Chat:
    """A prepared request. `options` are the engine's, and `fields` those of ChatRequest."""

    def __init__(self, tokenizer, messages, tools=None, options=None, **fields):
        self.tokenizer = tokenizer
        request = ChatRequest(messages, tools, **fields)
        self.prepared = request.prepare(tokenizer, Options.parse(options or {}), streamed=False)
        self.tokens, self.options = self.prepared.request.tokens, self.prepared.request.options
        self.prompt = tokenizer.decode(self.tokens)

    def pieces(self, text):
        """What the engine would stream if the model wrote `text`."""
        stream = TextStream(self.tokenizer, self.options.stop)
        return [*map(stream.push, self.tokenizer.encode(text, special=True)), stream.flush()]

    def read(self, text):
        """The reply, which must be the same by tokens and whole."""
        pieces = self.pieces(text)
        parts = parse(pieces, self.prepared.parser())
        assert parts == parse(["".join(pieces)], self.prepared.parser())
        return Reply.of(parts)

    def constraint(self):
        return _constraints(self.tokenizer).compile(self.options.json_schema, self.options.grammar)

    def allows(self, text):
        """Whether the constraint lets the model write `text` and then end."""
        constraint = self.constraint()
        for token in [*self.tokenizer.encode(text, special=True), min(self.tokenizer.end_tokens)]:
            constraint.mask(logits := np.zeros(self.tokenizer.size, np.float32))
            if logits[token]:
                return False
            constraint.accept(token)
        return True
