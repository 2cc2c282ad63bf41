"""The tags that models write around their reasoning and their tool calls."""

THINK, END_THINK, CALL, END_CALL = TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""TextStream spells these out even where they are control tokens, so that a parser sees them."""
