"""Renders a conversation: where its tools go, and where the prompt leaves the model."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from llathe.chat import history
from llathe.chat.expectation import Start
from llathe.chat.formats.literals import as_json
from llathe.chat.formats.parameters import Tool
from llathe.chat.traits import Placement, Traits, traits_of
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text.chat_template import ChatTemplate
from llathe.text.messages import REASONING, Turn
from llathe.text.tools import Tools

_END = "\ufdd1"
"""Marks where a message that is to be continued ends. Templates trim white space, but not this."""

_DESCRIPTION = """\
You are an expert in calling functions. You have these tools:
<tools>
{tools}
</tools>

If a tool can help, your reply MUST be only a call, in this format:
{example}"""


class Prompt(Frozen):
    """A prompt's escaped `text`. `start` and `continues` are those of an Expectation."""

    text: str
    traits: Traits
    start: Start
    continues: bool = False

    def without_reasoning(self) -> "Prompt":
        """This prompt, with any reasoning that it has opened closed again."""
        if self.start != "reasoning":
            return self
        tags = self.traits.format.reasoning
        return replace(self, text=self.text + tags.close + tags.resume, start="answer")

    def at_answer(self) -> "Prompt":
        """This prompt, taken on to where the answer's first word comes."""
        prompt, frame = self.without_reasoning(), self.traits.format.answer
        if not frame or (self.continues and self.start == "answer"):
            return prompt
        return replace(prompt, text=prompt.text + frame, start="answer")

    def with_reasoning(self, text: str = "") -> "Prompt":
        """This prompt, with reasoning that is open and starts with `text`."""
        opening = "" if self.start == "reasoning" else self.traits.format.reasoning.open
        return Prompt(self.text + opening + text, self.traits, "reasoning", bool(text))


def render(
    template: ChatTemplate,
    turns: list[Turn],
    tools: Tools,
    variables: Mapping[str, Any],
    effort: str | None = None,
) -> Prompt:
    """The prompt for `turns`. The last is continued if it is the assistant's and has no calls."""
    if "enable_thinking" in variables:  # DeepSeek's name for the same switch.
        variables = {"thinking": variables["enable_thinking"], **variables}
    if effort is None:
        return _prompt(template, turns, tools, variables)
    named = f"'{effort}'" in template.source.replace('"', "'")
    level = "low" if effort in ("none", "minimal") and not named else effort
    thinks = variables.get("enable_thinking", effort != "none")
    switches = {"enable_thinking": thinks, "thinking": thinks}
    variables = {"reasoning_effort": level, **switches, **variables}
    prompt = _prompt(template, turns, tools, variables)
    if thinks:
        return prompt
    # A template with no switch is given a thought that is already over.
    opens = prompt.traits.format.reasoning.open.strip() in template.source
    if prompt.start == "either" and opens and "enable_thinking" not in template.source:
        prompt = prompt.with_reasoning()
    return prompt.without_reasoning()


def _prompt(
    template: ChatTemplate, turns: list[Turn], tools: Tools, variables: Mapping[str, Any]
) -> Prompt:
    traits = traits_of(template)
    last = turns[-1]
    continues = last["role"] == "assistant" and "tool_calls" not in last
    continues &= "add_generation_prompt" not in variables
    turns = template.escape_turns([_take_out_reasoning(turn, traits) for turn in turns])
    tools, variables = template.escape(tools), {**traits.variables, **template.escape(variables)}

    tags = traits.format.reasoning
    closed = tags.close in last["content"]
    if continues and (turns[-1]["content"] or closed):
        turns[-1]["content"] += _END
        text = _render(template, turns, tools, variables | {"add_generation_prompt": False})
        if _END not in text:
            raise RequestError("the chat template leaves out the message that is to be continued")
        return Prompt(text[: text.rindex(_END)], traits, "answer", continues=True)

    thought = turns.pop().get(REASONING) if continues else None
    text = _render(template, turns or [{"role": "user", "content": ""}], tools, variables)
    ending = text.rstrip()
    start: Start = "either"
    if ending.endswith((tags.open.rstrip(), tags.close)):
        start = "answer" if ending.endswith(tags.close) else "reasoning"
    prompt = Prompt(text, traits, start)
    return prompt.with_reasoning(thought) if thought else prompt


def _take_out_reasoning(turn: Turn, traits: Traits) -> Turn:
    """Some clients send a reply back with its reasoning in the text, tags and all."""
    tags, content = traits.format.reasoning, turn["content"].lstrip()
    opening = tags.open.rstrip()
    if turn["role"] != "assistant" or not traits.reasons or not content.startswith(opening):
        return turn
    thought, closed, answer = content.removeprefix(opening).partition(tags.close)
    thought = thought.strip() if closed else thought.lstrip()
    return turn | {REASONING: thought, "content": answer.lstrip()}


def _render(
    template: ChatTemplate, turns: list[Turn], tools: Tools, variables: Mapping[str, Any]
) -> str:
    """The first rendering that the template does not reject, and that names every tool."""
    traits = traits_of(template)
    texts, errors = [], []
    for shown, placement in _ways_to_show(tools, traits):
        placed, own = _place_tools(turns, shown, placement, traits)
        for repaired in _repairs(history.adapt(placed, traits, bool(tools))):
            ready = [history.for_template(turn, traits) for turn in repaired]
            try:
                texts.append(template.render(ready, {**variables, **own}))
            except RequestError as error:
                errors.append(error)
                continue
            if all(tool["function"]["name"] in texts[-1] for tool in tools or ()):
                return texts[-1]
            break
    if texts:
        return texts[0]
    raise errors[0]


def _repairs(turns: list[Turn]) -> Iterator[list[Turn]]:
    yield turns
    if (alternating := history.alternate(turns)) != turns:
        yield alternating


def _ways_to_show(tools: Tools, traits: Traits) -> Iterator[tuple[Tools, Placement]]:
    """Templates that walk through a schema fail on a missing key, or on a keyword new to them."""
    yield tools, traits.tools
    if tools and traits.tools == "variable":
        yield [_complete(tool["function"]) for tool in tools], "variable"
        yield tools, "described"


def _complete(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **Tool.of(function).parameters}
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": {**function, **filled}}


def _place_tools(
    turns: list[Turn], tools: Tools, placement: Placement, traits: Traits
) -> tuple[list[Turn], dict[str, Any]]:
    """The turns and the template's variables, with `tools` in one of them."""
    if not tools:
        return turns, {}
    functions = [tool["function"] for tool in tools]
    if placement == "variable":
        return turns, {"tools": tools}
    if placement == "functions":
        return turns, {"functions": json.dumps(functions, ensure_ascii=False, indent=4)}
    has_system = turns[0]["role"] == "system"
    system = turns[0] if has_system else {"role": "system", "content": ""}
    if placement == "message":
        system = system | {"tools": as_json(functions)}
    else:
        example = traits.format.calls.write([("a1b2c3d4e", "tool_name", {"argument": "value"})])
        text = _DESCRIPTION.format(tools="\n".join(map(as_json, functions)), example=example)
        system = system | {"content": f"{system['content']}\n\n{text}".lstrip()}
    return [system, *turns[has_system:]], {}
