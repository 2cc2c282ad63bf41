"""The body of a request to the Messages API, and its translation for the conversation core."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import AliasChoices, Field

from llathe.chat import ChatRequest, NamedTool, ToolChoice
from llathe.server import request_limits
from llathe.server.bodies import Body, Json, Many, Sampling, Stop
from llathe.server.dialects.translation import (
    attachment,
    function_tool,
    leave_out_built_in,
    parts_of,
    text_part,
    tool_call,
)
from llathe.server.errors import invalid
from llathe.text import Tokenizer


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any = Field(None, description="A text, or a list of blocks.")


class Tool(Body):
    type: str = Field("custom", description="Any other is a built-in tool, and is left out.")
    name: str = ""
    description: str = ""
    input_schema: Json = Field({})
    strict: bool = False


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: str = Field(description='Any but "disabled" turns reasoning on.')
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class Conversation(Body):
    model: str = ""
    system: Any = Field(None, description="A text, or a list of text blocks.")
    messages: Many[Message]
    tools: Many[Tool] = Field([])
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = Field({})

    def chat_request(self) -> ChatRequest:
        """These fields, translated for the conversation core."""
        effort, variables = self.output_config.effort, self.chat_template_kwargs
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            variables = {"enable_thinking": True} | variables
        return ChatRequest(
            list(self._messages()),
            self._tools(),
            self.tool_choice.translated(),
            variables,
            not self.tool_choice.disable_parallel_tool_use,
            effort,
        )

    def _messages(self) -> Iterator[Json]:
        if self.system:
            yield {"role": "system", "content": _texts(self.system, "system")}
        latest = max((i for i, x in enumerate(self.messages) if x.role == "user"), default=None)
        for index, message in enumerate(self.messages):
            field = f"messages[{index}].content"
            if message.role == "assistant":
                yield _assistant(message.content, field)
            else:
                yield from _results_and_text(message, field, index == latest)

    def _tools(self) -> list[Json]:
        """The request's tools, as its system messages have added to them and taken away."""
        tools, removed = {tool.name or tool.type: tool for tool in self.tools}, set()
        changes = (x.content for x in self.messages if x.role == "system")
        for block in (block for x in changes if isinstance(x, list) for block in x):
            match block:
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    tool = Tool.parse(definition)
                    tools[tool.name or tool.type] = tool
                    removed.discard(tool.name)
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    removed.discard(name)
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    removed.add(name)
        kept = [tool for tool in tools.values() if tool.name not in removed]
        own = [tool for tool in kept if tool.type == "custom"]
        if not all(tool.name for tool in own):
            raise invalid("tools", "each tool needs a name")
        leave_out_built_in([tool.type for tool in kept if tool.type != "custom"], bool(own))
        return [function_tool(x.name, x.description, x.input_schema, x.strict) for x in own]


class MessageRequest(Conversation, Sampling):
    stop: Many[Stop] = Field(
        [],
        max_length=request_limits.STOP_STRINGS,
        validation_alias=AliasChoices("stop_sequences", "stop"),
    )
    output_format: OutputFormat | None = Field(None, description="Or output_config.format.")

    def options(self, tokenizer: Tokenizer) -> Json:
        given = super().options(tokenizer)
        if self.thinking and self.thinking.budget_tokens is not None:
            given.setdefault("reasoning_budget", self.thinking.budget_tokens)
        if format := self.output_config.format or self.output_format:
            given["json_schema"] = format.schema_
        return given


def _assistant(content: object, field: str) -> Json:
    """Blocks of other kinds, such as a built-in tool's, come from another server: they go."""
    texts, thoughts, calls = [], [], []
    for block, place in parts_of(content, field):
        match block:
            case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                texts.append(text_part(text))
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(id), "name": str(name)}:
                arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                calls.append(tool_call(id, name, arguments))
            case _:
                _other_kind(block, place)
    message: Json = {"role": "assistant", "content": texts}
    if reasoning := "\n".join(thoughts):
        message["reasoning_content"] = reasoning
    return message | {"tool_calls": calls} if calls else message


def _results_and_text(message: Message, field: str, latest: bool) -> Iterator[Json]:
    """A message for each tool's result, and then one for the rest, if there is any."""
    texts: list[Json] = []
    for block, place in parts_of(message.content, field):
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                result = _texts(block.get("content"), f"{place}.content")
                failed = [text_part("Error:")] if block.get("is_error") else []
                yield {"role": "tool", "tool_call_id": id, "content": failed + result}
            case _:
                texts += _read(block, place, latest)
    if texts or (message.role == "user" and not message.content):
        yield {"role": message.role, "content": texts}


def _texts(content: object, field: str, latest: bool = False) -> list[Json]:
    return [part for pair in parts_of(content, field) for part in _read(*pair, latest)]


def _read(block: Any, field: str, latest: bool) -> list[Json]:
    """A block as parts of text. `latest` is whether it is in the user's last message."""
    match block:
        case {"type": "text", "text": str(text)}:
            return [text_part(text)]
        case {"type": "document", "source": {"type": "text", "data": content}}:
            field += ".source.data"
        case {"type": "document", "source": {"type": "content", "content": content}}:
            field += ".source.content"
        case {"type": "search_result", "content": content}:
            field += ".content"
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [text_part(f"The tool {name} is available.")]
        case {"type": "tool_addition" | "tool_removal"}:
            return []
        case _:
            return [attachment(_other_kind(block, field), field, latest)]
    headings = (block.get(key) for key in ("title", "source", "context"))
    return [text_part(x) for x in headings if isinstance(x, str)] + _texts(content, field, latest)


def _other_kind(block: object, field: str) -> str:
    """The type of a block that no case has taken, or a 400 if one should have."""
    match block:
        case {"type": "text" | "thinking" | "tool_use" | "tool_result" as kind}:
            raise invalid(field, f"this {kind} block lacks a field, or is in the wrong role's turn")
        case {"type": str(kind)}:
            return kind
    raise invalid(field, f"{field} must be an object with a type")
