import pytest

from llathe.engine.sampling.line_limits import LineCutter, LineLimits


def answer(pieces, limits, seconds=0):
    cutter, text = LineCutter(limits), ""
    for piece in pieces:
        if (kept := cutter.cut(piece, seconds)) is not None:
            return text + kept
        text += piece
    return text


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a\n  b\n c\n  d", "a\n  b\n "),
        ("a\n\n \n\t\tb\nc", "a\n\n \n\t\tb\n"),
        ("a\r\n\r\n  b\r\nc", "a\r\n\r\n  b\r\n"),
        ("a b\n   c ", "a b\n   c "),
    ],
)
def test_the_indent_does_not_depend_on_how_the_text_is_divided(text, kept):
    for size in range(1, len(text) + 1):
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        assert answer(pieces, LineLimits(indent=2)) == kept


def test_a_late_answer_finishes_its_line():
    pieces = ["a", "b\n", "c"]
    assert answer(pieces, LineLimits(seconds=1), seconds=2) == "ab\n"
    assert answer(pieces, LineLimits(seconds=3), seconds=2) == "ab\nc"
    assert answer(pieces, LineLimits(), seconds=2) == "ab\nc"
