"""OpenAI's fields for a conversation, and the prompt and the constraint that they come to."""

from typing import Any, Literal

from pydantic import Field

from llathe.server.bodies import Body, Json, Many
from llathe.server.errors import blame, invalid
from llathe.text import Tokenizer
from llathe.text.tools import tool_names


class NamedSchema(Body):
    schema_: Json = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema.parse({})
    schema_: Json = Field({}, alias="schema", description="Where llama.cpp also takes it.")

    def constraint(self) -> Json | None:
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

    @property
    def offered(self) -> list[Json]:
        """The tools that the reply may call."""
        with blame("tools"):
            names = tool_names(self.tools)
        match self.tool_choice:
            case "none":
                return []
            case "auto":
                return self.tools
            case "required" if names:
                return self.tools
            case {"function": {"name": str(name)}} if name in names:
                return [tool for tool in self.tools if tool["function"]["name"] == name]
        raise invalid("tool_choice", 'tool_choice must be "auto" or "none", or pick from tools')

    @property
    def kept_text(self) -> str:
        """What is in the prompt whatever the template, as some drop earlier replies' reasoning."""
        texts = []
        for message in self.messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else [{"text": content}]:
                if isinstance(part, dict) and isinstance(text := part.get("text"), str):
                    replied = message.get("role") == "assistant"
                    texts.append(text.rpartition("</think>")[2] if replied else text)
        return "".join(texts)

    def prompt(self, tokenizer: Tokenizer) -> list[int]:
        # Templates know the system role only by its older name.
        messages = [
            message | {"role": "system"} if message.get("role") == "developer" else message
            for message in self.messages
        ]
        variables = self.model_dump(include={"reasoning_effort"}, exclude_none=True)
        variables |= self.chat_template_kwargs | {"tools": self.offered}
        with blame("messages"):
            return tokenizer.encode_chat(messages, **variables)

    def forced_call(self) -> Json | None:
        """If the reply must be a call, its schema."""
        if self.tool_choice in ("auto", "none"):
            return None
        return {"anyOf": [_call_schema(i, tool["function"]) for i, tool in enumerate(self.offered)]}


def _call_schema(index: int, function: Json) -> Json:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, dict):
        raise invalid("tools", "a function's parameters must be a JSON schema")
    # With an $id of their own, the parameters' references still start from the parameters.
    arguments = {"$id": f"tool:///{index}", **parameters, "type": "object"}
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
