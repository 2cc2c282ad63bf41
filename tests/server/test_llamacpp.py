import pytest
from support.tiny import BOS

TIMINGS = [
    f"timings/{phase}_{measure}"
    for phase in ("prompt", "predicted")
    for measure in ("n", "ms", "per_token_ms", "per_second")
]
EXTRA = [{"text": "def helper():\n    pass\n" * 4, "time": [1, 2], "filename": "other.py"}]
COMMON = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()\n",
    "input_extra": EXTRA,
    "prompt": "    x = -",  # A space would be healed, and the script would lose its cue.
    "n_predict": 128,
    "n_indent": 4,
    "top_k": 40,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}
VIM_FIELDS = ["content", *TIMINGS, "truncated", "tokens_cached"]
VIM = COMMON | {"top_p": 0.90, "stop": [], "response_fields": VIM_FIELDS}
VSCODE = COMMON | {"top_p": 0.99, "n_cmpl": 3}
WARM_UP = {
    "id_slot": 0,
    "input_prefix": "",
    "input_suffix": "",
    "prompt": "",
    "n_predict": 0,
    "temperature": 0.0,
    "samplers": [],
    "cache_prompt": True,
    "t_max_prompt_ms": 1,
    "t_max_predict_ms": 1,
}


def test_llama_vim(scripted):
    reply = scripted.post("/infill", VIM).json
    assert list(reply) == VIM_FIELDS
    assert (reply["content"], reply["truncated"]) == ("one()\n    two()\n  ", False)
    assert reply["timings/predicted_n"] == 3


def test_llama_vscode(scripted):
    replies = scripted.post("/infill", VSCODE).json
    assert [(r["index"], r["stop_type"]) for r in replies] == [(i, "limit") for i in range(3)]
    for reply in replies:
        assert reply["content"] == "one()\n    two()\n  "
        assert reply["prompt"].endswith("def f():\n    x = -<|fim_suffix|>\nf()\n<|fim_middle|>")
        assert "other.py\ndef helper():" in reply["prompt"]
        timings = reply["timings"]
        assert timings["cache_n"] + timings["prompt_n"] == reply["tokens_evaluated"]
    assert scripted.get("/props").json["default_generation_settings"]["n_ctx"] == 2048


def test_a_warm_up_caches_the_other_files(scripted):
    extra = {"input_extra": [{"text": "12345678\n" * 20}]}
    assert scripted.post("/infill", WARM_UP | extra | {"response_fields": [""]}).json == {}
    assert scripted.post("/infill", COMMON | extra).json["timings"]["cache_n"] >= 180


def test_trimming_is_reported(scripted):
    assert scripted.post("/infill", VIM | {"input_prefix": "line\n" * 2000}).json["truncated"]


def test_a_time_limit_ends_at_a_line_break(scripted):
    reply = scripted.post("/completion", {"prompt": "~", "t_max_predict_ms": 1e-6}).json
    assert (reply["content"], reply["stop_type"]) == ("tick\n", "limit")


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({"prompt": "!"}, "Hello é", "eos", ""),
        ({"prompt": [BOS, "Hi", 33], "n_predict": 1}, "Hel", "limit", ""),
        ({"prompt": "!", "stop": ["o "], "seed": 2**64 - 1}, "Hell", "word", "o "),
        ({"prompt": "!", "grammar": 'root ::= "no"'}, "no", "eos", ""),
        ({"prompt": "!", "logit_bias": [["x", 99]], "n_predict": 2}, "xx", "limit", ""),
        ({"prompt": "x", "grammar": "root ::= [ab]", "logit_bias": [[97, False]]}, "b", "eos", ""),
    ],
)
def test_a_completion_streamed_or_not(scripted, fields, content, stop_type, word):
    fields = fields | {"return_tokens": True, "n_probs": 2}
    reply = scripted.post("/completion", fields).json
    answer = scripted.post("/completion", fields | {"stream": True})
    *pieces, last = answer.events
    assert reply["content"] == "".join(event["content"] for event in answer.events) == content
    assert reply["tokens"] == [token for piece in pieces for token in piece["tokens"]]
    scores = [score for piece in pieces for score in piece["completion_probabilities"]]
    assert reply["completion_probabilities"] == scores
    assert [event["stop"] for event in answer.events] == [False] * len(pieces) + [True]
    assert b"[DONE]" not in answer.data
    for result in (reply, last):
        assert (result["stop_type"], result["stopping_word"]) == (stop_type, word)


def test_samplers_that_are_left_out_are_off(server):
    def text(**fields):
        body = {"prompt": "a", "n_predict": 16, "seed": 1}
        return server.post("/completion", body | fields).json["content"]

    assert text(samplers=["top_k"]) == text(temperature=1, top_p=1, min_p=0) != text()


@pytest.mark.parametrize(
    "fields", [{"top_n_sigma": 0.1}, {"xtc_probability": 1, "xtc_threshold": 0.01}]
)
def test_the_newer_samplers_reach_the_engine(server, fields):
    body = {"prompt": "a", "n_predict": 16, "seed": 1}
    plain, changed = (server.post("/completion", x).json["content"] for x in (body, body | fields))
    assert plain != changed


def test_tokens_and_templates(server):
    text = "the é<|endoftext|>"
    tokens = server.post("/tokenize", {"content": text}).json["tokens"]
    assert tokens == [116, 257, 32, 195, 169, BOS]
    assert server.post("/tokenize", {"prompt": text}).json["tokens"] == tokens
    plain = server.post("/tokenize", {"content": text, "parse_special": False}).json
    assert BOS not in plain["tokens"]
    pieces = server.post("/tokenize", {"content": "aé", "with_pieces": True}).json["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [195], [169]]
    assert server.post("/detokenize", {"tokens": tokens}).json == {"content": text, "prompt": text}
    assert server.get("/tokenizer_info").json["eos_token"] == "<|im_end|>"
    reply = server.post("/apply-template", {"messages": [{"role": "developer", "content": "Hi"}]})
    assert reply.json == {"prompt": "<|im_start|>system\nHi<|im_end|>\n<|im_start|>assistant\n"}
