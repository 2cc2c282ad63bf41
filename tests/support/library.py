"""A scripted librarian with three tools, and one conversation with it in each of three dialects.

Each tool's result has the cue for the next step, so a loop ends well only if every result arrives.
"""

import json

import pytest
from support.scripted import AGENT_TEMPLATE, call_pieces, write_scripted_gguf

QUESTION, ANSWER = "Renew Emma for me. §1", "Emma is yours until May."
THOUGHT = "First the catalogue."
CALLS = [
    ("find_book", {"title": 'Emma "é"'}),
    ("find_loan", {"shelf": 12}),
    ("renew_loan", {"loan": 31, "weeks": 3}),
]
RESULTS = {"find_book": "Shelf 12. §2", "find_loan": "Loan 31. §3", "renew_loan": "Done. §4"}
PATCH = '*** "Emma"\n+read'
SCRIPT = {
    "1": ["<think>First", " the catalogue.</think>", *call_pieces("find_book", **CALLS[0][1])],
    "2": ["One moment.", *call_pieces("find_loan", **CALLS[1][1])],
    "3": call_pieces("renew_loan", **CALLS[2][1]),
    "4": ["Emma is", " yours until", " May."],
    "5": [
        *call_pieces("find_book", title="Persuasion, or Anne"),
        *call_pieces("find_loan", shelf=7000),
    ],
    "6": call_pieces("desk__patch", input=PATCH),
    "7": call_pieces("find_book", day="sun"),
    "8": ["<think>", "Long", " and", " winding.</think>"],
    "9": ['<tool_call>\n{"name": "find_book", "arguments": {"title": ', "Emma ]</tool_call>"],
}
CONTEXT = 1 << 18


def _schema(arguments):
    kinds = {str: "string", int: "integer"}
    properties = {name: {"type": kinds[type(value)]} for name, value in arguments.items()}
    closed = {"required": list(arguments), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


FUNCTIONS = [{"name": name, "description": name, "parameters": _schema(x)} for name, x in CALLS]


def write_librarian_gguf(path):
    return write_scripted_gguf(path, SCRIPT, context=CONTEXT, template=AGENT_TEMPLATE)


class Chat:
    """How a dialect asks, and what its reply means. `turn` is what the history gains."""

    path = "/v1/chat/completions"
    tools = tuple({"type": "function", "function": function} for function in FUNCTIONS)

    def body(self, system, history):
        return {"messages": [{"role": "system", "content": system}, *history], "tools": self.tools}

    def turn(self, reply, result):
        message = reply["choices"][0]["message"]
        ids = [call["id"] for call in message["tool_calls"]]
        return [message, *({"role": "tool", "tool_call_id": id, "content": result} for id in ids)]

    def calls(self, reply):
        functions = [x["function"] for x in reply["choices"][0]["message"].get("tool_calls", [])]
        return [(x["name"], json.loads(x["arguments"])) for x in functions]

    def prompt_and_cached(self, reply):
        usage = reply["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


class Messages:
    path = "/v1/messages"
    tools = tuple(
        {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
        for x in FUNCTIONS
    )

    def body(self, system, history):
        return {"system": system, "messages": history, "tools": self.tools}

    def turn(self, reply, result):
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids]
        answer = {"role": "assistant", "content": reply["content"]}
        return [answer, {"role": "user", "content": results}]

    def calls(self, reply):
        return [(x["name"], x["input"]) for x in reply["content"] if x["type"] == "tool_use"]

    def prompt_and_cached(self, reply):
        cached = reply["usage"]["cache_read_input_tokens"]
        return reply["usage"]["input_tokens"] + cached, cached


class Responses:
    path = "/v1/responses"
    tools = tuple({"type": "function"} | function for function in FUNCTIONS)

    def body(self, system, history):
        return {"input": [{"role": "developer", "content": system}, *history], "tools": self.tools}

    def turn(self, reply, result):
        ids = [item["call_id"] for item in reply["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": id, "output": result} for id in ids]
        return reply["output"] + results

    def calls(self, reply):
        items = [item for item in reply["output"] if item["type"] == "function_call"]
        return [(item["name"], json.loads(item["arguments"])) for item in items]

    def prompt_and_cached(self, reply):
        usage = reply["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


CHAT, MESSAGES, RESPONSES = DIALECTS = Chat(), Messages(), Responses()
each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda x: type(x).__name__)


def user(content):
    return {"role": "user", "content": content}


def text(content, kind="text"):
    return {"type": kind, "text": content}


def ask(server, path, body):
    """The answer to a request that must succeed."""
    answer = server.post(path, body)
    assert answer.status == 200, answer.data
    return answer
