"""The spellings of tokens that end a reply.

Files often declare only one of their end tokens, and give the others the wrong type.
"""

from collections.abc import Collection, Mapping

ENDS = frozenset(
    """<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> <EOT>
    ▁<EOT> <｜end▁of▁sentence｜> <|fim_pad|> <fim_pad> <|repo_name|> <repo_name> <|file_sep|>
    <file_sep> <|file_separator|> <|return|> <|call|> <|calls|> <|flush|> <turn|> <|tool_response>
    <|eot|> <end_of_utterance> [e~[ <|ifm|im_end|>""".split()  # noqa: RUF001, SIM905
)
# These are ordinary text in some vocabularies.
_ENDS_IF_CONTROL = frozenset({"</s>", "<eos>", "[EOS]", "[EOT]"})
# GLM ends its turn by starting the next one.
_GLM_MARKERS = frozenset({"<|user|>", "<|observation|>"})
# In gpt-oss and Solar Open, which have one of these pairs, <|end|> parts the messages of one reply.
_OWN_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def find_end_tokens(
    special: Mapping[str, int], control: Collection[int], declared: Collection[int]
) -> frozenset[int]:
    """The `declared` ids, and those of the `special` tokens that are known to end a reply."""
    ends = {*declared, *(special[token] for token in special.keys() & ENDS)}
    ends |= {special[t] for t in special.keys() & _ENDS_IF_CONTROL if special[t] in control}
    if special.keys() >= _GLM_MARKERS:
        ends |= {special[token] for token in _GLM_MARKERS}
    if "<|end|>" in special and any(special.keys() >= pair for pair in _OWN_ENDS):
        ends.remove(special["<|end|>"])
    return frozenset(ends)
