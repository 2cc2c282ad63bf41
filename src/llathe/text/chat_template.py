"""Renders messages into a prompt with a model's Jinja chat template."""

import re
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llathe.errors import LlatheError, ModelError, RequestError
from llathe.text.checks import check_text
from llathe.text.messages import Turn, mend
from llathe.text.special import TokenMatcher
from llathe.text.tags import TAG_WORDS

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]

_WORD = re.compile(r"[^\W\d_]+")

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def template_source(given: object) -> str:
    """The Jinja text that a user means. Taken as Jinja, a name or a path would be the prompt."""
    source = check_text(given, "chat_template")
    if source == "chatml":
        return _CHATML
    if "{{" not in source and "{%" not in source:
        raise RequestError(
            f'a chat template must be Jinja text or "chatml", not {source!r:.60}: '
            "--chat-template-file reads one from a file"
        )
    return source


class ChatTemplate:
    """A model's chat template, which keeps message text from being read as special tokens.

    It is compiled when first used, so that a broken template does not keep a model from loading.
    """

    def __init__(
        self, source: str, tokens: Mapping[str, str], markers: Mapping[str, int], control: Set[int]
    ) -> None:
        """`tokens` are variables such as `bos_token`.

        Only the template may write the `markers` that are `control` tokens, or that it or a parser
        may use. The others are a fine-tune's own words, which a message may spell.
        """
        self.source, self._tokens = source, tokens
        # A template may put a marker together, as in '<|' + role + '|>'.
        known = TAG_WORDS.union(_WORD.findall(source.lower()))
        reserved = {
            marker: token
            for marker, token in markers.items()
            if token in control
            or marker in tokens.values()
            or known.issuperset(_WORD.findall(marker.lower()))
        }
        self._markers = TokenMatcher(reserved)
        # Templates of reasoning models cut the thoughts out of earlier replies at these.
        self._separators = set(re.findall(r"""split\(\s*["'](.+?)["']""", source))

    def escape(self, value: Any) -> Any:
        """A copy of `value`, none of whose strings can be read as a reserved marker."""
        try:
            return self._escape(value)
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply") from None

    def escape_turns(self, turns: Sequence[Turn]) -> list[Turn]:
        def escaped(turn: Turn) -> Turn:
            keep = self._separators if turn["role"] == "assistant" else ()
            content = self._markers.escape(mend(turn["content"]), keep)
            return {**self.escape(turn | {"content": ""}), "role": turn["role"], "content": content}

        return list(map(escaped, turns))

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """The prompt's text, from turns and variables that have been escaped."""
        from jinja2.exceptions import SecurityError

        context: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        context |= {**self._tokens, **variables, "messages": turns}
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
            return environment().from_string(self.source)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the model's chat template does not compile: {error}") from None

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.escape(mend(value))
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value
