"""The tags that models write around their reasoning and their tool calls."""

THINK, END_THINK, CALL, END_CALL = TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""TextStream spells these out even where they are control tokens, so that a parser sees them."""

TAG_WORDS = frozenset(
    """system developer user assistant think thinking tool toolcall call calls id function args arg
    argument key value parameter param response section sep start begin end channel message
    constrain role turn""".split()  # noqa: SIM905
)
"""What roles, and the tags of reasoning and calls, are spelled with."""
