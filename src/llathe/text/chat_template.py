"""Renders messages into a prompt with a model's Jinja chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llathe.errors import LlatheError, ModelError, RequestError
from llathe.text.checks import check_text
from llathe.text.special import TokenMatcher
from llathe.text.tools import template_calls

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]


class ChatTemplate:
    """A model's chat template, which keeps message text from being read as special tokens.

    It is compiled when first used, so that a broken template does not keep a model from loading.
    """

    def __init__(self, source: str, tokens: Mapping[str, str], markers: TokenMatcher) -> None:
        """`tokens` are variables such as `bos_token`. Only the template may write `markers`."""
        self._source, self._tokens, self._markers = source, tokens, markers
        # Templates of reasoning models cut the thoughts out of earlier replies at these.
        self._separators = set(re.findall(r"""split\(\s*["'](.+?)["']""", source))

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt's text. Special tokens that the messages or variables spell are escaped."""
        from jinja2.exceptions import SecurityError

        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message")
        context: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        context |= self._tokens
        try:
            context |= {name: self._escape(value, name) for name, value in variables.items()}
            context["messages"] = [
                self._message(message, f"messages[{i}]") for i, message in enumerate(messages)
            ]
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply") from None
        try:
            return check_text(self._template.render(context), "the chat template's output")
        except LlatheError:
            raise
        except SecurityError as error:
            raise ModelError(f"the chat template does something unsafe: {error}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template rejects these messages: {error}") from None

    @cached_property
    def _template(self) -> "jinja2.Template":
        from jinja2 import TemplateSyntaxError

        from llathe.text.sandbox import environment

        try:
            return environment().from_string(self._source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the model's chat template does not compile: {error}") from None

    def _message(self, message: object, name: str) -> dict[str, Any]:
        if not isinstance(message, Mapping):
            raise RequestError(f"{name} must have a role and content, not be {message!r:.40}")
        role = message.get("role")
        # Some templates build a marker around the role, so it cannot be free text.
        if not isinstance(role, str) or not re.fullmatch(r"[\w-]+", role):
            raise RequestError(f"{name} needs a role such as 'user', not {role!r:.40}")
        role = "system" if role == "developer" else role
        content = message.get("content")
        if isinstance(content, list | tuple):
            content = "".join(_part_text(part, f"{name}.content") for part in content)
        elif content is None and role == "assistant":
            content = ""
        keep = self._separators if role == "assistant" else ()
        escaped = self._markers.escape(check_text(content, f"{name}.content"), keep)
        others = {key: value for key, value in message.items() if key not in ("role", "content")}
        # Templates ask whether the key is there, and clients send it empty.
        if calls := others.pop("tool_calls", None):
            others["tool_calls"] = template_calls(calls, f"{name}.tool_calls")
        return {"role": role, "content": escaped, **self._escape(others, name)}

    def _escape(self, value: Any, name: str) -> Any:
        if isinstance(value, str):
            return self._markers.escape(check_text(value, name))
        if isinstance(value, Mapping):
            return {self._escape(k, name): self._escape(v, f"{name}.{k}") for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, name) for item in value]
        return value


def _part_text(part: object, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise RequestError(f"{name} may only have parts of type 'text', not {part!r:.40}")
    return check_text(part.get("text"), f"a part of {name}")
