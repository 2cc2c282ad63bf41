"""Removes the line that Claude Code puts at the top of its system prompt for Anthropic's billing.

It means nothing to a model, and it differs between requests, so that none would find another in the
prefix cache. Proxies carry it into every dialect, and some join it to the text that follows.
"""

import re

from llathe.chat import Messages

_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*")


def without_billing_header(messages: Messages) -> Messages:
    match messages:
        case [{"role": "system" | "developer", "content": str(text)} as first, *rest]:
            if _HEADER.match(text):
                text = _HEADER.sub("", text)
                return [{**first, "content": text}, *rest] if text else rest
        case [{"role": "system" | "developer", "content": [{"text": str(text)}, *_]}, *rest]:
            if _HEADER.match(text):
                first, text = messages[0], _HEADER.sub("", text)
                part, *parts = first["content"]
                parts = [{**part, "text": text}, *parts] if text else parts
                return [{**first, "content": parts}, *rest] if parts else rest
    return messages
