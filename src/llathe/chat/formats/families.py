"""The formats that llathe knows, and the choice among them by what a template renders."""

# ruff: noqa: RUF001

from dataclasses import replace

from llathe.chat.formats.arguments import (
    JsonArguments,
    JsonCall,
    LiteralArguments,
    TaggedArguments,
    Values,
)
from llathe.chat.formats.records import Calls, Format, ReasoningTags
from llathe.text.tags import CALL, END_CALL

_JSON = JsonArguments()


def _json_list(trigger: str, closing: str = "") -> Calls:
    return Calls(trigger, "[", separator=", ", closing=f"]{closing}")


HERMES = Format("Hermes", Calls(CALL, "\n", closing=f"\n{END_CALL}", gap="\n"))

COMMON_VARIANTS = (
    HERMES.calls,
    _json_list(CALL, END_CALL),
    Calls("", separator="; ", leading=True, tentative=True),
    Calls("```json", closing="```", leading=True, tentative=True),
    Calls("```", closing="```", leading=True, tentative=True),
)
"""What models of any family fall back on."""

_QWEN_XML = Calls(
    CALL,
    "\n",
    "<function={name}>\n",
    TaggedArguments("<parameter=", ">", "</parameter>", "</function>", padding="\n"),
    closing=f"\n{END_CALL}",
    gap="\n",
)

_MISTRAL_REASONING = ReasoningTags("[THINK]", "[/THINK]")
_MISTRAL_LIST = _json_list("[TOOL_CALLS]")
_MISTRAL_IDS = Calls("[TOOL_CALLS]", head="{name}[CALL_ID]{id}[ARGS]", arguments=_JSON)
_MISTRAL_NAMES = replace(_MISTRAL_IDS, head="{name}[ARGS]")

_DEEPSEEK = Calls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "{name}<｜tool▁sep｜>",
    _JSON,
    "<｜tool▁call▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁calls▁end｜>",
)

# The recipient comes after the channel or before it, and the type of content in three spellings.
_HARMONY = [
    Calls(
        trigger,
        opening,
        f"{{name}}{middle}{kind}<|message|>",
        _JSON,
        gap="<|end|><|start|>assistant",
    )
    for trigger, opening, middle in (
        ("<|channel|>", "commentary to=functions.", ""),
        ("<|channel|>", "analysis to=functions.", ""),
        ("to=functions.", "", "<|channel|>commentary"),
        ("to=functions.", "", "<|channel|>analysis"),
    )
    for kind in (" <|constrain|>json", " json", "")
]

FORMATS = (
    HERMES,
    Format(
        "Qwen3-Coder",
        _QWEN_XML,
        (replace(_QWEN_XML, trigger="<function=", opening="", head="{name}>\n"),),
    ),
    Format(
        "GLM",
        Calls(
            CALL,
            head="{name}\n",
            arguments=TaggedArguments(
                "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", END_CALL
            ),
            gap="\n",
        ),
    ),
    Format(
        "MiniCPM",
        Calls(
            '<function name="',
            head='{name}">',
            arguments=TaggedArguments('<param name="', '">', "</param>", "</function>", cdata=True),
            gap="\n",
        ),
    ),
    Format("Mistral-Nemo", _MISTRAL_LIST, (_MISTRAL_NAMES,), _MISTRAL_REASONING),
    Format("Mistral Small 3.2", _MISTRAL_IDS, (_MISTRAL_NAMES,), _MISTRAL_REASONING),
    Format("Ministral 3", _MISTRAL_NAMES, (_MISTRAL_IDS, _MISTRAL_LIST), _MISTRAL_REASONING),
    Format("Nemotron Nano 2", _json_list("<TOOLCALL>", "</TOOLCALL>")),
    Format(
        "Apriel",
        _json_list("<tool_calls>", "</tool_calls>"),
        reasoning=ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        ignored=("[END FINAL RESPONSE]",),
    ),
    Format(
        "Phi-4-mini",
        _json_list("<|tool_call|>", "<|/tool_call|>"),
        (_json_list("functools"),),
        clues=("<|tool|>", "<|/tool|>"),
    ),
    Format("Granite 3", _json_list("<|tool_call|>"), clues=("<|start_of_role|>", "tools")),
    Format("FireFunction", _json_list("functools")),
    Format(
        "Gemma 4",
        Calls(
            "<|tool_call>",
            "call:",
            "{name}",
            LiteralArguments("{", ":", ",", "}", quote='<|"|>', sorts=True),
            closing="<tool_call|>",
        ),
        reasoning=ReasoningTags("<|channel>thought\n", "<channel|>", interleaved=True),
        ignored=("<channel|>",),
    ),
    Format(
        "LFM2",
        Calls(
            "<|tool_call_start|>",
            "[",
            "{name}",
            LiteralArguments("(", "=", ", ", ")"),
            separator=", ",
            closing="]<|tool_call_end|>",
        ),
        (_json_list("<|tool_call_start|>", "<|tool_call_end|>"),),
        clues=("List of tools: ",),
    ),
    Format(
        "gpt-oss",
        _HARMONY[0],
        tuple(_HARMONY[1:]),
        ReasoningTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", True),
        answer="<|channel|>final<|message|>",
        ignored=(
            "<|end|>",
            "<|start|>assistant",
            "<|channel|>commentary<|message|>",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
        clues=("<|channel|>", "<|message|>"),
    ),
    Format(
        "DeepSeek-R1",
        replace(
            _DEEPSEEK,
            head="function<｜tool▁sep｜>{name}\n```json\n",
            tail=f"\n```{_DEEPSEEK.tail}",
            separator=f"\n{_DEEPSEEK.separator}",
        ),
        clues=("<｜tool▁sep｜>", "```json"),
    ),
    Format("DeepSeek-V3.1", _DEEPSEEK, clues=("<｜tool▁sep｜>",)),
    Format(
        "Kimi K2",
        Calls(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "functions.{name}:{index}<|tool_call_argument_begin|>",
            _JSON,
            "<|tool_call_end|>",
            "<|tool_call_begin|>",
            "<|tool_calls_section_end|>",
        ),
        clues=("<|tool_call_argument_begin|>",),
    ),
    Format(
        "GigaChat 3",
        Calls("<|message_sep|>", "\n\nfunction call<|role_sep|>\n"),
        ignored=("<|message_sep|>",),
    ),
    Format("GigaChat 3.1", Calls("<|function_call|>"), ignored=("<|message_sep|>",)),
    Format("Functionary 3.1", Calls("<function=", "", "{name}>", _JSON, closing="</function>")),
    Format(
        "Functionary 3.2",
        Calls("", "", "{name}\n", _JSON, separator=">>>", leading=True),
        (Calls(">>>", "", "{name}\n", _JSON),),
        answer="all\n",
        clues=(">>>all",),
    ),
    Format("Llama 3", Calls("", arguments=JsonCall("parameters"), separator="; ", leading=True)),
)


def format_writing(call: tuple[str, str, Values], rendered: str) -> Format | None:
    """The format in which a template has `rendered` this call. The longest match wins."""
    text = "".join(rendered.split())
    matches = []
    for format in FORMATS:
        written = "".join(format.calls.write([call]).split())
        # Some templates put an id after the arguments.
        written = written[: written.rindex("}}") + 1] if "}}" in written else written
        # A name and an object, with no tag, would match many a format.
        if written in text and (format.calls.trigger or not format.calls.head):
            matches.append((len(written), format))
    return max(matches, key=lambda match: match[0])[1] if matches else None


def format_suggested(text: str) -> Format | None:
    """The first format whose clues are all in `text`."""
    return next((x for x in FORMATS if x.clues and all(clue in text for clue in x.clues)), None)
