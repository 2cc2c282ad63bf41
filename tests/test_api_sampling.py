"""Healing, the reasoning budget, DRY and a model's own defaults, as a caller sees them."""

import json

import pytest
from support.scripted import write_scripted_gguf
from support.server import serve
from support.tiny import write_tiny_gguf

import llathe
from llathe import RequestError
from llathe.cli.main import main

SCRIPT = {
    "=": ["return", " value"],
    "<|fim_middle|>": ["return"],
    "?": ["<think>", "One", " two", " three", "</think>", "Yes"],
    ">": ["Yes"],  # The forced tag is spelled in bytes, as this vocabulary has no merges for it.
    "~": ["tick", "tock", "tick"],
}
QUESTION = [{"role": "user", "content": "?"}]
SEEDED = {"max_tokens": 12, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write_scripted_gguf(tmp_path_factory.mktemp("sampling") / "scripted.gguf", SCRIPT)


@pytest.fixture(scope="module")
def model(script):
    with llathe.load(script, threads=1) as model:
        yield model


def test_a_healed_prompt_is_continued_exactly(model):
    assert model.generate("x=ret").text == ""
    done = model.generate("x=ret", token_healing=True, logprobs=True)
    assert (done.text, done.prompt_tokens) == ("urn value", model.generate("x=").prompt_tokens)
    assert done.logprobs == model.generate("x=", logprobs=True).logprobs
    assert "".join(model.stream("x=ret", token_healing=True, stop=["ret", " v"])) == "urn"


def test_infill_is_healed_unless_told_not_to_or_constrained(model):
    assert model.infill("ret", "\n").text == "urn value"
    assert model.infill("ret", "\n", token_healing=False).text == "return value"
    assert model.infill("ret", "\n", grammar='root ::= "ry"').text == "ry"
    with pytest.raises(RequestError, match="token_healing cannot go with a constraint"):
        model.infill("ret", "\n", grammar='root ::= "ry"', token_healing=True)


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (2, "One two"), (9, "One two three")])
def test_reasoning_ends_at_its_budget_and_the_answer_follows(model, budget, reasoning):
    done = model.chat(QUESTION, reasoning_budget=budget)
    assert (done.reasoning, done.text) == (reasoning, "Yes")


def test_dry_breaks_a_loop(model):
    options = {"max_tokens": 40, "speculate": False, "seed": 0}
    assert model.generate("~", **options).text == "ticktock" * 20
    done = model.generate("~", dry_multiplier=0.8, **options)
    assert done.text.startswith("ticktock" * 3)
    assert done.text != "ticktock" * 20


def test_the_server_takes_the_options(script):
    with serve(script, "--reasoning-budget", 1, "--no-warmup") as server:

        def reasoning(path, **fields):
            return json.dumps(
                server.post(path, {"messages": QUESTION, "max_tokens": 20} | fields).json
            )

        assert '"One"' in reasoning("/v1/chat/completions")
        assert '"One two"' in reasoning("/v1/chat/completions", reasoning_budget=2)
        assert '"One two"' in reasoning(
            "/v1/messages", thinking={"type": "enabled", "budget_tokens": 2}
        )
        body = {"input_prefix": "ret", "input_suffix": "", "samplers": ["top_k", "top_p", "infill"]}
        assert server.post("/infill", body).json["content"] == "urn value"
        body = {
            "prompt": "~",
            "n_predict": 40,
            "dry_multiplier": 0.8,
            "seed": -5,
            "speculate": False,
        }
        assert server.post("/completion", body).json["content"] != "ticktock" * 20


def test_a_models_defaults_apply_unless_a_call_or_a_flag_gives_its_own(tmp_path, capsys):
    path = write_tiny_gguf(tmp_path / "advised.gguf", metadata={"general.sampling.top_k": 1})
    with llathe.load(path, threads=1) as model:
        assert model.sampling == {"top_k": 1}
        greedy, sampled = (model.generate("a", **SEEDED, **x).text for x in ({}, {"top_k": 40}))
        assert greedy == model.generate("a", temperature=0, **SEEDED).text != sampled
    run = ["run", str(path), "a", "--raw", "-t", "1", "-n", "12", "-s", "1", "--ignore-eos"]
    for flags, expected in (([], greedy), (["--top-k", "40"], sampled)):
        assert main(run + flags) == 0
        assert capsys.readouterr().out == expected + "\n"
    assert main(["info", str(path)]) == 0
    assert "sampling    top_k 1" in capsys.readouterr().out
