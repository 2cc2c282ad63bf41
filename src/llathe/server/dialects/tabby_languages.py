"""Tabby's stop words and line comments for each language, by VS Code's identifiers."""

_COMMENTS = {
    "#": "python ruby elixir r perl shellscript gdscript julia powershell yaml toml makefile "
    "dockerfile",
    "//": "c cpp csharp dart go java javascript typescript kotlin php rust scala solidity swift",
    "--": "lua haskell sql",
}
_SCRIPTS = "abstract async class const enum export function import interface let type var"
_C = "const enum extern inline static struct typedef union"

# Words that begin a new definition when they are at the left margin.
_DEFINITIONS = {
    "c": _C,
    "cpp": f"{_C} auto class concept namespace template using",
    "csharp": "abstract class enum interface internal namespace public static struct using",
    "dart": "abstract class const enum export extension final import mixin typedef var",
    "elixir": "alias def import require use",
    "gdscript": "class const enum extends func signal var",
    "go": "const func import interface package struct type var",
    "java": "abstract class enum final import interface package private public record",
    "javascript": _SCRIPTS,
    "kotlin": "abstract class data enum fun import interface object package private sealed val var",
    "lua": "function local return",
    "ocaml": "class exception external include let module open type val",
    "perl": "package sub use",
    "php": "abstract class const final function interface namespace require trait use",
    "python": "class def from import",
    "r": "function library",
    "ruby": "class def module require",
    "rust": "enum extern fn impl mod pub static struct trait unsafe use",
    "scala": "case class def enum given import object package sealed trait val var",
    "solidity": "contract enum error function interface library struct type",
    "swift": "class enum extension func import protocol struct",
    "typescript": _SCRIPTS,
}
_SAME_AS = {
    "javascriptreact": "javascript",
    "typescriptreact": "typescript",
    "javascript-typescript": "typescript",
}


def line_comment(language: str) -> str | None:
    language = _SAME_AS.get(language, language)
    return next((mark for mark, names in _COMMENTS.items() if language in names.split()), None)


def stop_words(language: str) -> list[str]:
    """Where a completion ends: at a blank line, or a comment or definition at the left margin."""
    words = _DEFINITIONS.get(_SAME_AS.get(language, language), "").split()
    return [f"\n{word}" for word in ("\n", "\r\n", line_comment(language), *words) if word]
