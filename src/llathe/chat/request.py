"""A chat request in no particular dialect, and its preparation for the engine."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llathe.chat.parser import ReplyParser, parser_for
from llathe.chat.parts import Part, with_parts
from llathe.chat.streaming import parse_stream
from llathe.chat.tool_choice import ToolChoice, forced_call_schema, offered_tools
from llathe.engine.options import Options
from llathe.engine.requests import Completion, Generate
from llathe.errors import RequestError
from llathe.text import Tokenizer
from llathe.text.tags import END_THINK
from llathe.text.tools import Tools

Messages = Sequence[Mapping[str, Any]]
"""In OpenAI's shape: each has a role and content, and perhaps reasoning and `tool_calls`."""

ReasoningFormat = Literal["auto", "deepseek", "none"]
"""With "none" the reasoning stays in the content, tags and all. The others take it out."""


@dataclass(frozen=True)
class ChatRequest:
    """A conversation that the assistant is to answer, and the tools that it may call.

    A last message from the assistant is continued. `template_variables` go to the chat template,
    such as `enable_thinking`. Without `parallel_calls`, a reply has at most one call.
    `reasoning_effort` is "none", or a level such as "low" for the templates that know levels.
    """

    messages: Messages
    tools: Tools = None
    tool_choice: ToolChoice = "auto"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    parallel_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat = "auto"

    def prompt(self, tokenizer: Tokenizer) -> list[int]:
        """The prompt's token ids, from the model's chat template."""
        return self._render(tokenizer, offered_tools(self.tools, self.tool_choice))

    def prepare(self, tokenizer: Tokenizer, options: Options, streamed: bool) -> "PreparedChat":
        """Render the prompt, and constrain `options` if the reply must be a tool call."""
        tools = offered_tools(self.tools, self.tool_choice)
        if schema := forced_call_schema(tools, self.tool_choice):
            options = replace(options, json_schema=schema)
        request = Generate(self._render(tokenizer, tools), options, streamed)
        return PreparedChat(request, tokenizer, tools)

    def message_text(self) -> str:
        """The text that any template puts in the prompt: a cheap lower bound on its length.

        Earlier replies' reasoning is left out, as some templates drop it.
        """
        texts = []
        for message in self.messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else [{"text": content}]:
                if isinstance(part, dict) and isinstance(text := part.get("text"), str):
                    replied = message.get("role") == "assistant"
                    texts.append(text.rpartition(END_THINK)[2] if replied else text)
        return "".join(texts)

    def _render(self, tokenizer: Tokenizer, tools: Tools) -> list[int]:
        variables = self.template_variables
        if not isinstance(variables, Mapping) or not all(isinstance(x, str) for x in variables):
            raise RequestError(f"template_variables must map names to values: {variables!r:.60}")
        variables = variables if tools is None else {**variables, "tools": tools}
        if self.reasoning_effort is not None:
            variables = {"reasoning_effort": self.reasoning_effort, **variables}
        return tokenizer.encode_chat(self.messages, **variables)


@dataclass(frozen=True)
class PreparedChat:
    """The engine's `request` for a chat, and the means to read its replies, whole or streamed."""

    request: Generate
    tokenizer: Tokenizer
    tools: Tools

    def parser(self) -> ReplyParser:
        """A new parser, for a caller that receives one reply's text piece by piece."""
        constrained = self.request.options.constrained
        return parser_for(self.tokenizer, self.request.tokens, self.tools, constrained=constrained)

    def parse(self, completion: Completion) -> Completion:
        """A whole reply, with its reasoning and calls moved from the text to their own fields."""
        parser = self.parser()
        return with_parts(completion, parser.push(completion.text) + parser.flush())

    def stream(self, pieces: Generator[str, None, Completion]) -> Generator[Part, None, Completion]:
        """The parts of a streamed reply. The generator's value is what `parse` would give."""
        return parse_stream(pieces, self.parser())
