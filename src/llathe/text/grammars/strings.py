"""Rewrites a schema's keywords for strings: lengths, `pattern` and `format`."""

from collections.abc import Callable, Mapping
from typing import Any

from llathe.text.grammars.patterns import LONGEST_RUN, translate
from llathe.text.grammars.probe import forced_text

# llguidance's own dates and times allow the year 0, February 29 in any year and second 60.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
)
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "([{0}]{{4}})*([{0}]{{2}}==|[{0}]{{3}}=)?"

PATTERN_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    **dict.fromkeys(["byte", "base64"], _BASE64.format("A-Za-z0-9+/")),
    "base64url": _BASE64.format("A-Za-z0-9_-"),
    "json-pointer": "(/([^/~]|~[01])*)*",
    **dict.fromkeys(["int32", "int64"], "0|-?[1-9][0-9]*"),
    **dict.fromkeys(["uint32", "uint64"], "0|[1-9][0-9]*"),
}
_LLGUIDANCE_FORMATS = {
    **{name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
    "url": "uri",
}
_ANY_STRING = frozenset(
    ["", "password", "binary", "path", "file-path", "directory-path", "text", "textarea", "unknown"]
)


def string_keywords(schema: Mapping[str, Any], unenforced: Callable[[str], None]) -> dict[str, Any]:
    """What to give llguidance: each keyword that it can compile together with those before it."""
    wanted: list[tuple[str, dict[str, str]]] = []
    if "pattern" in schema:
        patterns, exact = translate(schema["pattern"])
        wanted += [("pattern", {"pattern": pattern}) for pattern in patterns]
        if not exact:
            unenforced("pattern")
    name = schema.get("format", "")
    label = f"format {name!r:.40}"
    if name in PATTERN_FORMATS:
        wanted.append((label, {"pattern": f"^(?:{PATTERN_FORMATS[name]})$"}))
    elif name in _LLGUIDANCE_FORMATS:
        wanted.append((label, {"format": _LLGUIDANCE_FORMATS[name]}))
    elif name not in _ANY_STRING:
        unenforced(label)

    lengths = {key: schema[key] for key in ("minLength", "maxLength") if key in schema}

    def joined(parts: list[dict[str, str]]) -> dict[str, Any]:
        return lengths | ({"allOf": parts} if len(parts) > 1 else parts[0] if parts else {})

    def compiles(parts: list[dict[str, str]]) -> bool:
        short = lengths.get("minLength", 0) <= LONGEST_RUN
        return short and forced_text({"type": "string", **joined(parts)}) is not None

    kept = [part for _, part in wanted]
    if kept and not compiles(kept):
        kept = []
        for keyword, part in wanted:
            if compiles([*kept, part]):
                kept.append(part)
            else:
                unenforced(keyword)
    return joined(kept)


def single_pattern(schema: Mapping[str, Any]) -> str | None:
    """One pattern for all that the string keywords of `schema` say, if there is such a one."""
    dropped: list[str] = []
    keywords = string_keywords(schema, dropped.append)
    if dropped:
        return None
    if keywords.keys() == {"pattern"}:
        return str(keywords["pattern"])
    if keywords.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
    return None
