import json
from contextlib import ExitStack

import pytest

from llathe.server.cluster.affinity import MAX_RUNNING_PER_KEY, Affinity

START = "x" * 300
HEADER = "x-anthropic-billing-header: cch="


def key(body):
    with Affinity().key(json.dumps(body).encode()) as name:
        return name


@pytest.mark.parametrize(
    "body",
    [
        lambda text: {"prompt": text, "seed": len(text)},
        lambda text: {"prompt": list(text.encode())},
        lambda text: {"messages": [{"role": "system", "content": text}, {"role": "user"}]},
        lambda text: {"system": text, "messages": [{"role": "user"}]},
        lambda text: {"instructions": text, "input": [{"role": "user"}]},
        lambda text: {"input": text},
        lambda text: {"system": f"{HEADER}{len(text)};\n{text}", "messages": []},
        lambda text: {"segments": {"prefix": text}},
        lambda text: {"debug_options": {"raw_prompt": text}},
        lambda text: {"input_prefix": text, "prompt": str(len(text))},
        lambda text: {"input_extra": [{"text": text}], "input_prefix": str(len(text))},
    ],
)
def test_the_start_of_the_prompt_decides(body):
    assert key(body(START + "a")) == key(body(START + "bb")) != key(body("y" + START))


def test_a_conversation_keeps_its_key_however_short_its_start():
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    assert key({"messages": turns[:2]}) == key({"messages": turns}) is not None


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"messages": []}', b'{"segments": 1}'])
def test_what_has_no_prompt_goes_anywhere(body):
    with Affinity().key(body) as name:
        assert name is None


def test_a_crowded_prefix_is_split_by_what_follows_until_the_crowd_has_gone():
    affinity = Affinity()
    bodies = [
        json.dumps({"prompt": f"{START}{n}"}).encode() for n in range(MAX_RUNNING_PER_KEY + 3)
    ]
    for _ in range(2):
        with ExitStack() as running:
            keys = [running.enter_context(affinity.key(body)) for body in bodies]
        assert keys[:MAX_RUNNING_PER_KEY] == [key({"prompt": START})] * MAX_RUNNING_PER_KEY
        assert len(set(keys)) == 4
