"""The flags of `run` and `serve` that bear on conversations."""

import json
from pathlib import Path
from typing import Annotated, Any, get_args

from llathe.chat import ChatDefaults, ReasoningFormat
from llathe.cli.flags import Option
from llathe.cli.options import on_off_or_auto
from llathe.cli.text_file import text_or_file
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text.chat_template import template_source


class Chatting(Frozen):
    """A command takes these flags as one parameter."""

    chat_template: Annotated[
        str | None,
        Option("--chat-template", help="Jinja text, or chatml, in place of the model's."),
    ] = None
    chat_template_file: Annotated[
        Path | None, Option("--chat-template-file", help="The same, from a file.")
    ] = None
    chat_template_kwargs: Annotated[
        str, Option("--chat-template-kwargs", help="The template's variables, as a JSON object.")
    ] = "{}"
    reasoning_format: Annotated[
        str, Option("--reasoning-format", help="auto or deepseek; none leaves it in the answer.")
    ] = "auto"
    reasoning: Annotated[
        str, Option("-rea", "--reasoning", help="on, off or auto: the template's enable_thinking.")
    ] = "auto"
    reasoning_effort: Annotated[
        str | None, Option(help="The template's reasoning_effort, such as low or high.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `llathe.load`."""
        source = text_or_file("--chat-template", self.chat_template, self.chat_template_file)
        return {} if source is None else {"chat_template": template_source(source)}

    def defaults(self) -> ChatDefaults:
        try:
            variables = json.loads(self.chat_template_kwargs)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"--chat-template-kwargs is not valid JSON: {error}") from None
        if not isinstance(variables, dict):
            raise RequestError(f"--chat-template-kwargs must be an object, not {variables!r:.40}")
        if (reasoning := on_off_or_auto("--reasoning", self.reasoning)) != "auto":
            variables["enable_thinking"] = variables["thinking"] = reasoning == "on"
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
        formats = get_args(ReasoningFormat)
        for format in formats:
            if format == self.reasoning_format:
                return ChatDefaults(variables, format)
        raise RequestError(f"--reasoning-format must be one of {', '.join(formats)}")
