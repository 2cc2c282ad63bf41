"""Fill-in-the-middle (FIM) prompts, which ask for the code between a prefix and a suffix."""

import re
from collections.abc import Callable, Sequence

from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text.checks import check_text
from llathe.text.infill_formats import DECLARED, FORMATS, MARKER, Format
from llathe.text.tokenizer import Tokenizer
from llathe.text.trimming import encode_enough, keep_end, keep_start

_SLOTS = re.compile(rf"({MARKER}|\{{(?:files|prefix|suffix|text)\}})")


class InfillPrompt(Frozen):
    tokens: list[int]
    trimmed: bool
    healed: tuple[int, ...] = ()
    """The prefix's last tokens, which were left out for the answer to start with."""


def supports_infill(tokenizer: Tokenizer) -> bool:
    return _find_format(tokenizer) is not None


class Infill:
    """Builds a model's FIM prompts. It joins ids, so FIM markers in the code stay plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if (found := _find_format(tokenizer)) is None:
            raise RequestError(
                "the model has no infill tokens, such as <|fim_prefix|>, so it cannot fill in "
                "the middle: use a code model, or generate from the prefix alone"
            )
        self._tokenizer = tokenizer
        self._format, self._markers = found
        self.end_tokens = tokenizer.end_tokens | frozenset(self._markers.values())

    def prompt(
        self,
        prefix: str,
        suffix: str,
        *,
        files: Sequence[tuple[str, str]] = (),
        filename: str | None = None,
        repository: str | None = None,
        budget: int,
        heal: Callable[[list[int]], tuple[list[int], tuple[int, ...]]] | None = None,
    ) -> InfillPrompt:
        """At most `budget` tokens. `files` are (name, text), with the most useful last.

        If there is too much, the suffix and the files may each keep a quarter of the room and the
        prefix half, and what one of them does not need goes to the others. `heal` splits the
        prefix's ids into those that stay and those that go.
        """
        tokenizer = self._tokenizer
        check_text(prefix, "prefix")
        check_text(suffix, "suffix")
        files = _check_files(files)
        names = {
            "name": _name(filename, "filename", "untitled"),
            "repository": _name(repository, "repository", "project"),
        }
        alone = not (files or filename or repository)
        template = self._format.alone if alone else self._format.repository
        start = [tokenizer.bos] if tokenizer.wants_bos and tokenizer.bos is not None else []
        frame = len(start) + len(self._fill(template, names, files=[], prefix=[], suffix=[]))
        if (room := budget - frame) < 1:
            raise RequestError(
                f"there is no room for code: the prompt may have {max(budget, 0)} tokens, "
                f"and its markers and names take {frame}"
            )

        # SentencePiece's implicit space belongs to the start of a document, never to a suffix.
        encode = tokenizer.encode if alone else tokenizer.encode_fragment
        before = encode_enough(encode, prefix, room, end=True)
        after = encode_enough(tokenizer.encode_fragment, suffix, room, end=False)
        others, trimmed = self._files(files, room)
        wanted = len(others) + len(before) + len(after)
        if trimmed := trimmed or wanted > room:
            after = keep_start(tokenizer, after, max(room // 4, room - len(before) - len(others)))
            others, _ = self._files(files, max(room // 4, room - len(before) - len(after)))
            before = keep_end(tokenizer, before, room - len(others) - len(after))
        before, healed = heal(before) if heal else (before, ())
        tokens = self._fill(template, names, files=others, prefix=before, suffix=after)
        return InfillPrompt(start + tokens, trimmed, healed)

    def _files(self, files: Sequence[tuple[str, str]], room: int) -> tuple[list[int], bool]:
        """The ids of the last files that fit in `room`, and whether anything was left out.

        The earliest of them may lose its start.
        """
        template = self._format.file
        ids: list[int] = []
        for name, text in reversed(files):
            if template.endswith("\n"):
                text = text.removesuffix("\n") + "\n"
            form, names = template.removesuffix("\n"), {"name": name}
            left = room - len(ids) - len(self._fill(form, names, text=[]))
            if left < 1:
                return ids, True
            whole = encode_enough(self._tokenizer.encode_fragment, text, left, end=True)
            kept = keep_end(self._tokenizer, whole, left)
            if kept or not whole:
                ids = self._fill(form, names, text=kept) + ids
            if len(kept) < len(whole):
                return ids, True
        return ids, False

    def _fill(self, template: str, names: dict[str, str], **slots: list[int]) -> list[int]:
        ids = []
        for index, part in enumerate(_SLOTS.split(template)):
            if index % 2 == 0:
                ids += self._tokenizer.encode_fragment(part.format_map(names))
            else:
                ids += [self._markers[part]] if part in self._markers else slots[part[1:-1]]
        return ids


def _find_format(tokenizer: Tokenizer) -> tuple[Format, dict[str, int]] | None:
    declared = dict(zip(DECLARED, tokenizer.declared_infill, strict=False))
    for format in FORMATS:
        ids: dict[str, int] = {}
        for marker in format.markers:
            # Some converters write SentencePiece's sign for a space as a space.
            spellings = (marker, marker.replace("▁", " "))
            for index in (declared.get(marker), *map(tokenizer.marker, spellings)):
                if index is not None:
                    ids.setdefault(marker, index)
        if len(ids) == len(format.markers):
            return format, ids
    return None


def _name(given: object, argument: str, default: str) -> str:
    return default if given is None else check_text(given, argument) or default


def _check_files(files: object) -> list[tuple[str, str]]:
    if not isinstance(files, list | tuple):
        raise RequestError(f"files must be a list of (name, text), not {type(files).__name__}")
    checked = []
    for index, file in enumerate(files):
        if not isinstance(file, list | tuple) or len(file) != 2:
            raise RequestError(f"files[{index}] must be a name and a text, not {file!r:.40}")
        name = _name(file[0], f"the name of files[{index}]", "untitled")
        checked.append((name, check_text(file[1], f"the text of files[{index}]")))
    return checked
