"""The body of a request to the Responses API, and its translation for the conversation core."""

from functools import cached_property
from typing import Any

from pydantic import AliasChoices, Field

from llathe.chat import ChatRequest
from llathe.server.bodies import Body, Json, Many, Sampling
from llathe.server.dialects.openai_chat_fields import ResponseFormat
from llathe.server.dialects.responses.history import added_tools, read_items
from llathe.server.dialects.responses.tools import Tool, read_choice, read_tools
from llathe.server.errors import invalid
from llathe.text import Tokenizer

_REFUSED = "Refused, as nothing is stored."


class ReasoningConfig(Body):
    effort: str | None = None


class TextConfig(Body):
    format: ResponseFormat = ResponseFormat.parse({"type": "text"})


class Conversation(Body):
    model: str = ""
    instructions: str | None = None
    input: Any = Field(None, description="A text, or a list of items.")
    tools: Many[Json] = Field([])
    tool_choice: Any = Field(
        "auto", description='"auto", "none", "required", one tool, or `allowed_tools`.'
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: Json = Field({})
    previous_response_id: Any = Field(None, description=_REFUSED)
    conversation: Any = Field(None, description=_REFUSED)
    prompt: Any = Field(None, description=_REFUSED)
    background: bool = Field(False, description=_REFUSED)

    @cached_property
    def functions(self) -> dict[str, Tool]:
        return read_tools([*self.tools, *added_tools(self._items())])

    def chat_request(self) -> ChatRequest:
        """These fields, translated for the conversation core."""
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise invalid(name, "this server stores nothing: send every item in `input`")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ChatRequest(
            [*system, *read_items(self._items())],
            [tool.function for tool in self.functions.values()],
            read_choice(self.tool_choice),
            self.chat_template_kwargs,
            self.parallel_tool_calls,
            self.reasoning.effort,
        )

    def _items(self) -> list[Any]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if isinstance(self.input, list):
            return self.input
        raise invalid("input", "input must be a text or a list of items")


class ResponseRequest(Conversation, Sampling):
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    text: TextConfig = TextConfig()
    include: Many[str] = Field([], description="Only reasoning.encrypted_content has an effect.")
    metadata: Json = Field({})

    def options(self, tokenizer: Tokenizer) -> Json:
        schema = self.text.format.constraint()
        return super().options(tokenizer) | ({"json_schema": schema} if schema else {})
