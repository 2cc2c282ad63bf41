"""What a server or a terminal applies to every conversation, unless a request says otherwise."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

from llathe.chat.request import ChatRequest, ReasoningFormat
from llathe.frozen import Frozen


class ChatDefaults(Frozen):
    """The command line's `--chat-template-kwargs` and `--reasoning-format`."""

    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_format: ReasoningFormat = "auto"

    def apply(self, request: ChatRequest) -> ChatRequest:
        """`request`, with these wherever it has no choice of its own."""
        variables = dict(self.template_variables)
        if request.reasoning_effort is not None:
            for name in ("reasoning_effort", "enable_thinking", "thinking"):
                variables.pop(name, None)
        chosen = request.reasoning_format
        return replace(
            request,
            template_variables=variables | dict(request.template_variables),
            reasoning_format=self.reasoning_format if chosen == "auto" else chosen,
        )
