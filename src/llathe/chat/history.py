"""The rules that adapt a conversation to what its template can express.

Clients send the whole history again on every turn, so one refusal would end a conversation for
good. Each rule looks only backwards, so that a longer history starts as the shorter one did. The
texts here are already escaped: any tag that a rule adds is meant as a special token.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import groupby, takewhile
from operator import itemgetter

from llathe.chat.formats.literals import as_json
from llathe.chat.traits import Traits, with_reasoning
from llathe.text.messages import REASONING, Turn
from llathe.text.tools import SHORT_ID

_FILLER = "..."
"""Stands for a turn that a template demands and nobody took. Some refuse an empty one."""


def adapt(turns: list[Turn], traits: Traits, uses_tools: bool) -> list[Turn]:
    """Apply the rules for what the template would refuse, or worse, leave out."""
    turns = list(_pair_results(_gather_calls(turns), traits))
    if traits.calls is None:
        turns = [_write_calls(turn, traits) for turn in turns]
    elif not traits.parallel_calls:
        turns = list(_one_call_a_turn(turns))
    if traits.generic or not traits.results:
        turns = _recast(turns, lambda turn: turn["role"] == "tool", _result_text)
    if not traits.later_system:
        turns = _one_system_turn(turns)
    lasts = traits.system_to_the_end or not (uses_tools or turns[-1]["role"] != "user")
    if not traits.system or not lasts:
        turns = fold_system(turns)
    return turns


def for_template(turn: Turn, traits: Traits) -> Turn:
    """A turn with its reasoning and arguments under the names and types that the template reads."""
    turn = dict(turn)
    reasoning = turn.pop(REASONING, "")
    if "tool_calls" in turn and not traits.text_beside_calls:
        reasoning, turn["content"] = _paragraphs(reasoning, turn["content"]), ""
    if "tool_calls" in turn and traits.calls == "texts":
        turn["tool_calls"] = [
            call | {"function": function | {"arguments": as_json(function["arguments"])}}
            for call in turn["tool_calls"]
            for function in [call["function"]]
        ]
    return with_reasoning(turn, reasoning, traits.reasoning) if reasoning else turn


def fold_system(turns: list[Turn]) -> list[Turn]:
    """Make each system message part of a user's turn."""
    return _recast(turns, lambda turn: turn["role"] == "system")


def alternate(turns: list[Turn]) -> list[Turn]:
    """Make the user and the assistant take turns, the user first, as strict templates demand."""
    known = ("system", "user", "assistant", "tool")
    result: list[Turn] = []
    for turn in _recast(_one_system_turn(turns), lambda turn: turn["role"] not in known):
        role, last = turn["role"], result[-1] if result else {"role": "system"}
        calling = last["role"] == "tool" or "tool_calls" in last
        if role == "assistant" and not (turn["content"] or "tool_calls" in turn):
            continue
        if role == last["role"] != "system" and not calling:
            result[-1] = _merged(last, turn)
            continue
        if role == "assistant" and last["role"] == "system":
            result.append({"role": "user", "content": _FILLER})
        elif role == "user" and calling:
            result.append({"role": "assistant", "content": _FILLER})
        result.append(turn)
    if not result or result[-1]["role"] == "system":
        result.append({"role": "user", "content": _FILLER})
    return result


def _gather_calls(turns: list[Turn]) -> list[Turn]:
    """Make one turn of calls that a client has sent in several, ahead of all their results."""
    result: list[Turn] = []
    for turn in turns:
        while turn["role"] == "tool" and len(result) > 1 and result[-1]["role"] == "assistant":
            first, second = result[-2:]
            if "tool_calls" not in first:
                break
            calls = first["tool_calls"] + second.get("tool_calls", [])
            reasoning = _paragraphs(first.get(REASONING, ""), second.get(REASONING, ""))
            result[-2:] = [_merged(first, second) | {"tool_calls": calls, REASONING: reasoning}]
        result.append(turn)
    return result


def _pair_results(turns: list[Turn], traits: Traits) -> Iterator[Turn]:
    """Give each call an id that the template takes, and each result its call's id and name."""
    waiting: list[tuple[object, Turn]] = []
    for are_results, run in groupby(enumerate(turns), lambda pair: pair[1]["role"] == "tool"):
        if are_results:
            yield from _in_order(waiting, [turn for _, turn in run])
            continue
        for position, turn in run:
            calls = turn.get("tool_calls", [])
            waiting = [
                (call.get("id"), call | {"id": _id(call.get("id"), f"{position}.{index}", traits)})
                for index, call in enumerate(calls)
            ]
            yield turn | {"tool_calls": [call for _, call in waiting]} if calls else turn


def _in_order(calls: list[tuple[object, Turn]], results: list[Turn]) -> Iterator[Turn]:
    """`results` in the order of their `calls`, which is all that most templates pair them by.

    Each call comes with the client's id. A result that is left over is told as the user's.
    """
    ids = [given for given, _ in calls]
    free = list(range(len(calls)))
    paired: dict[int, Turn] = {}
    others = []
    # Those that name a call choose first.
    for turn in sorted(results, key=lambda turn: turn.get("tool_call_id") not in ids):
        given = turn.get("tool_call_id")
        index = next((i for i in free if ids[i] == given or given not in ids), None)
        if index is None:
            others.append({"role": "user", "content": _result_text(turn)})
        else:
            free.remove(index)
            paired[index] = turn
    for index, (_, call) in enumerate(calls):
        if index in paired:
            yield paired[index] | {"tool_call_id": call["id"], "name": call["function"]["name"]}
    yield from others


def _id(given: object, place: str, traits: Traits) -> str:
    if isinstance(given, str) and given and (traits.any_id or SHORT_ID.fullmatch(given)):
        return given
    return hashlib.sha256(f"{given}{place}".encode()).hexdigest()[:9]


def _write_calls(turn: Turn, traits: Traits) -> Turn:
    """Put a turn's calls in its text, as the model wrote them."""
    if "tool_calls" not in turn:
        return turn
    turn, spelling = dict(turn), traits.format.calls
    functions = [(call["id"], call["function"]) for call in turn.pop("tool_calls")]
    written = spelling.write([(id, x["name"], x["arguments"]) for id, x in functions])
    return turn | {"content": spelling.gap.join(filter(None, [turn["content"], written]))}


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Split a turn of several calls, so that each call is followed by its own result."""
    for position, turn in enumerate(turns):
        if "tool_calls" not in turn:
            if turn["role"] != "tool":
                yield turn
            continue
        results = list(takewhile(lambda x: x["role"] == "tool", turns[position + 1 :]))
        for call in turn["tool_calls"]:
            yield turn | {"tool_calls": [call]}
            if result := next((x for x in results if x["tool_call_id"] == call["id"]), None):
                results.remove(result)
                yield result
            turn = {"role": "assistant", "content": ""}


def _one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Merge the leading system messages. A later one stays in its place, as the user's."""
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = fold_system(turns[len(leading) :])
    return [reduce(_merged, leading), *rest] if leading else rest


def _recast(
    turns: list[Turn],
    chosen: Callable[[Turn], bool],
    text: Callable[[Turn], str] = itemgetter("content"),
) -> list[Turn]:
    """Make the `chosen` turns the user's, each merged with any user's turn beside it."""
    result: list[Turn] = []
    was_recast = False
    for turn in turns:
        if recast := chosen(turn):
            turn = {"role": "user", "content": text(turn)}
        if (recast or was_recast) and result and result[-1]["role"] == turn["role"] == "user":
            turn = _merged(result.pop(), turn)
        result.append(turn)
        was_recast = recast
    return result


def _result_text(turn: Turn) -> str:
    return f"<tool_response>\n{turn['content']}\n</tool_response>"


def _merged(first: Turn, second: Turn) -> Turn:
    return first | second | {"content": _paragraphs(first["content"], second["content"])}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
