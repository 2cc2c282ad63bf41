"""The fill-in-the-middle (FIM) prompt templates of code models, recognised by their markers."""

import re

from llathe.frozen import Frozen

MARKER = r"▁?<[^<>]+>|\[[A-Z]+\]"

DECLARED = ("<prefix>", "<suffix>", "<middle>")
"""Stand for the markers that a GGUF file declares by id."""


class Format(Frozen):
    """Templates for a file on its own, for a file in a repository, and for each of its {files}."""

    alone: str
    repository: str
    file: str

    @property
    def markers(self) -> set[str]:
        return set(re.findall(MARKER, self.alone + self.repository + self.file))


def _named_in_text(alone: str, heading: str = "#") -> Format:
    """A format with no file separator: other files go before the prefix, each under a heading."""
    name = heading + " {name}\n"
    return Format(
        alone, alone.replace("{prefix}", "{files}" + name + "{prefix}"), name + "{text}\n"
    )


def _in_order(prefix: str, suffix: str, middle: str) -> str:
    return prefix + "{prefix}" + suffix + "{suffix}" + middle


_BARS = _in_order("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_NO_BARS = _in_order("<fim_prefix>", "<fim_suffix>", "<fim_middle>")

# A model's format is the first one whose markers it has.
FORMATS = (
    Format(  # Qwen2.5-Coder
        _BARS,
        "<|repo_name|>{repository}\n{files}<|file_sep|>{name}\n" + _BARS,
        "<|file_sep|>{name}\n{text}\n",
    ),
    Format(  # StarCoder2
        _NO_BARS,
        "<repo_name>{repository}{files}<file_sep>"
        + _NO_BARS.replace("{prefix}", "{name}\n{prefix}"),
        "<file_sep>{name}\n{text}",
    ),
    Format(_BARS, "{files}{name}\n" + _BARS, "{name}\n{text}<|file_separator|>"),  # CodeGemma
    _named_in_text(_in_order("▁<PRE>", "▁<SUF>", "▁<MID>")),  # CodeLlama
    _named_in_text(_in_order("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),  # noqa: RUF001
    _named_in_text("[SUFFIX]{suffix}[PREFIX]{prefix}", "+++++"),  # Codestral
    _named_in_text(_BARS),
    _named_in_text(_NO_BARS),
    _named_in_text(_in_order("<PRE>", "<SUF>", "<MID>")),
    _named_in_text(_in_order(*DECLARED)),
)
