"""The chat fields of OpenAI's request body, which llama.cpp's /apply-template takes too."""

from typing import Any, Literal, cast

from pydantic import Field

from llathe.chat import AllowedTools, ChatRequest, NamedTool, ReasoningFormat, ToolChoice
from llathe.server.bodies import Body, Json, Many
from llathe.server.errors import invalid
from llathe.text.grammars.schema import Schema


class NamedSchema(Body):
    schema_: Json = Field({}, alias="schema")
    strict: bool = Field(False, description="Refuse a keyword that cannot be enforced.")


class ResponseFormat(NamedSchema):
    """Chat has the schema in `json_schema`. Responses and llama.cpp have it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema.parse({})

    def constraint(self) -> Schema | None:
        """The JSON schema that the answer must follow, if any."""
        if self.type == "text":
            return None
        value = self.json_schema.schema_ or self.schema_ or {"type": "object"}
        return Schema(value, self.strict or self.json_schema.strict)


class Conversation(Body):
    model: str = ""
    messages: Many[Json]
    tools: Many[Json] = Field([])
    tool_choice: Any = Field(
        "auto", description='"auto", "none", "required", one tool, or `allowed_tools`.'
    )
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat = "auto"
    chat_template_kwargs: Json = Field({})

    def chat_request(self) -> ChatRequest:
        """These fields, translated for the conversation core."""
        return ChatRequest(
            self.messages,
            self.tools,
            _tool_choice(self.tool_choice),
            self.chat_template_kwargs,
            self.parallel_tool_calls,
            self.reasoning_effort,
            self.reasoning_format,
        )


def _tool_choice(given: Any) -> ToolChoice:
    match given:
        case "auto" | "none" | "required":
            return cast("ToolChoice", given)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return AllowedTools([_name(tool) for tool in tools], mode == "required")
    return NamedTool(_name(given))


def _name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise invalid("tool_choice", f'{tool!r:.60} is not "auto", "none", "required" or a function')
