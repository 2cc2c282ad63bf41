"""The chat fields of OpenAI's request body, which llama.cpp's /apply-template takes too."""

from typing import Any, Literal

from pydantic import Field

from llathe.chat import ChatRequest, NamedTool
from llathe.server.bodies import Body, Json, Many


class NamedSchema(Body):
    schema_: Json = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema.parse({})
    schema_: Json = Field({}, alias="schema", description="Where llama.cpp also takes it.")

    def constraint(self) -> Json | None:
        """The JSON schema that the answer must follow, if any."""
        if self.type == "text":
            return None
        return self.json_schema.schema_ or self.schema_ or {"type": "object"}


class Conversation(Body):
    model: str = ""
    messages: Many[Json]
    tools: Many[Json] = Field([])
    tool_choice: Any = Field("auto", description='"auto", "none", "required", or one tool.')
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})

    def chat_request(self) -> ChatRequest:
        """These fields, translated for the conversation core."""
        # Templates know the system role only by its older name.
        messages = [
            message | {"role": "system"} if message.get("role") == "developer" else message
            for message in self.messages
        ]
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                choice = NamedTool(name)
            case _:
                choice = self.tool_choice
        variables = self.model_dump(include={"reasoning_effort"}, exclude_none=True)
        return ChatRequest(messages, self.tools, choice, variables | self.chat_template_kwargs)
