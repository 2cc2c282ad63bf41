import json

import numpy as np
import pytest
from support.tiny import EOS

import llathe

SMALL = {"$ref": "#/$defs/small"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "$defs": {"small": {"enum": values}},
                "properties": {"a": SMALL},
                "required": ["a"],
                "additionalProperties": False,
            },
        },
    }
    for name, values in (("add", [1]), ("negate", [2]))
]


def chat(server, content, **fields):
    body = {"messages": [{"role": "user", "content": content}], **fields}
    answer = server.post("/v1/chat/completions", body)
    assert answer.status == 200, answer.data
    return answer


def test_a_completion_is_the_python_api_s(server, tiny):
    options = {"max_tokens": 12, "seed": 5, "temperature": 1.1, "top_k": 9, "presence_penalty": 1}
    with llathe.load(tiny, threads=1) as model:
        expected = model.generate_many(["ab", [1, 2, 3]], n=2, **options)
    body = {"prompt": ["ab", [1, 2, 3]], "n": 2, "unheard_of": 1, "top_p": None, **options}
    reply = server.post("/v1/completions", body).json
    assert [(c["index"], c["text"]) for c in reply["choices"]] == [
        (index, completion.text) for index, completion in enumerate(expected)
    ]
    drawn = sum(len(completion.tokens) for completion in expected)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (5, 5 + drawn)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    answer = server.post("/v1/completions", body | usage)
    *chunks, last = answer.events
    texts = [""] * 4
    for (choice,) in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
    assert texts == [completion.text for completion in expected]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], drawn)
    assert answer.data.endswith(b"data: [DONE]\n\n")


def test_echo_scores_the_prompt(server, tiny):
    prompt = [104, 195, 169, 33]
    with llathe.load(tiny, threads=1) as model:
        logits = model.logits(prompt).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    body = {"prompt": [prompt], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    (choice,) = server.post("/v1/completions", body).json["choices"]
    scores = choice["logprobs"]
    assert choice["text"].startswith("hé!")
    assert scores["tokens"][:4] == ["h", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert scores["text_offset"] == [0, 1, 1, 2, 3]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    own = [*expected[range(3), prompt[1:]], expected[3].max()]
    assert scores["token_logprobs"][1:] == pytest.approx(own, abs=1e-5)
    best = [max(top.values()) for top in scores["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(axis=1), abs=1e-5)
    assert best[-1] == scores["token_logprobs"][-1]
    (choice,) = server.post("/v1/completions", body | {"max_tokens": 0}).json["choices"]
    assert choice["logprobs"]["token_logprobs"] == scores["token_logprobs"][:-1]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"prompt": "!"}, "Hello é", "stop"),
        ({"prompt": "!", "echo": True, "max_tokens": 1}, "!Hel", "length"),
        ({"prompt": "!", "stop": "llo"}, "He", "stop"),
        ({"prompt": "!", "stop": ["", *"0123456789"]}, "Hello é", "stop"),
        ({"prompt": "^"}, "updown", "stop"),
        ({"prompt": "^", "stop": ["<|im_start|>"]}, "up", "stop"),
        ({"prompt": "a<|fim_middle|>", "max_tokens": 1}, "one()", "length"),
        ({"prompt": "!", "suffix": "b", "max_tokens": 1}, "one()", "length"),
        ({"prompt": "!", "logit_bias": {str(EOS): 100}}, "", "stop"),
    ],
)
def test_text_and_reason_streamed_or_not(scripted, fields, text, reason):
    (choice,) = scripted.post("/v1/completions", fields).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    events = scripted.post("/v1/completions", fields | {"stream": True}).events
    assert "".join(event["choices"][0]["text"] for event in events) == text
    assert events[-1]["choices"][0]["finish_reason"] == reason


def test_reasoning_is_kept_apart(scripted):
    (choice,) = chat(scripted, [{"type": "text", "text": "Well?"}], model="").json["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hmm"}
    deltas = [event["choices"][0]["delta"] for event in chat(scripted, "?", stream=True).events]
    start = {"role": "assistant", "content": ""}
    assert deltas == [start, {"reasoning_content": "Hmm"}, {"content": "Yes"}, {}]


def test_a_tool_call(scripted):
    function = {"name": "add", "arguments": '{"a": 1}'}
    (choice,) = chat(scripted, "=", tools=TOOLS).json["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call == {"id": call["id"], "type": "function", "function": function}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
    (choice,) = chat(scripted, "=", tools=TOOLS, tool_choice="none").json["choices"]
    assert choice["message"]["content"].startswith("<tool_call>")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", {("add", '{"a": 1}'), ("negate", '{"a": 2}')}),
        ({"type": "function", "function": {"name": "negate"}}, {("negate", '{"a": 2}')}),
    ],
)
def test_a_call_can_be_required(scripted, choice, expected):
    reply = chat(scripted, "!", tools=TOOLS, tool_choice=choice, n=12, seed=0).json
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in reply["choices"]]
    assert {(call["name"], call["arguments"]) for call in calls} == expected


def test_response_format(server):
    schema = TOOLS[0]["function"]["parameters"] | {"type": "object"}
    format = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    (choice,) = chat(server, "Hi", response_format=format, seed=0).json["choices"]
    assert json.loads(choice["message"]["content"]) == {"a": 1}
    reply = chat(server, "Hi", response_format={"type": "json_object"}, max_tokens=1).json
    assert reply["choices"][0]["message"]["content"] == "{"


def test_chat_logprobs_streamed_or_not(server):
    fields = {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 4, "temperature": 0}
    whole = chat(server, "Hi", **fields).json["choices"][0]["logprobs"]["content"]
    events = chat(server, "Hi", stream=True, **fields).events
    scores = [event["choices"][0]["logprobs"] for event in events]
    assert [entry for score in scores if score for entry in score["content"]] == whole
    assert [len(entry["top_logprobs"]) for entry in whole] == [3] * 4
    assert all(entry["top_logprobs"][0].items() <= entry.items() for entry in whole)


def test_trimming_around_a_suffix_is_reported(scripted):
    for lines, expected in ((1, None), (2000, True)):
        reply = scripted.post("/v1/completions", {"prompt": "line\n" * lines, "suffix": "b"}).json
        assert reply.get("truncated") is expected


def test_usage_shows_the_cache(server):
    for _ in range(2):
        usage = chat(server, "again " * 20, max_tokens=1).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
