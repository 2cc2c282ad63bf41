"""Published chat templates write calls, and llathe must read back the same values."""

import random
import re
from itertools import pairwise
from pathlib import Path

import pytest
from support.oracles import llama_cpp_source
from support.replies import Chat, Reply, assistant, call, parse, result, tokenizer_for, tool, user

from llathe.chat.formats.families import FORMATS
from llathe.chat.formats.records import tags
from llathe.chat.traits import traits_of

pytestmark = pytest.mark.oracle

# The templates in llama.cpp's models/templates of the families that llathe runs, by format.
TEMPLATES = {
    "Hermes": """Bielik-11B-v3.0-Instruct NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
        NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct MiMo-VL
        Qwen-Qwen3-0.6B Reka-Edge ibm-granite-granite-4.0 ibm-granite-granite-4.1
        google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct""",
    "Qwen3-Coder": "Qwen3-Coder Qwen3.5-4B NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 LFM3",
    "GLM": "GLM-4.6 GLM-4.7-Flash",
    "MiniCPM": "openbmb-MiniCPM5-1B",
    "Mistral-Nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral Small 3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Ministral 3": "mistralai-Ministral-3-14B-Reasoning-2512 unsloth-mistral-Devstral-Small-2507",
    "Nemotron Nano 2": "NVIDIA-Nemotron-Nano-v2",
    "Apriel": "Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5",
    "Granite 3": "ibm-granite-granite-3.3-2B-Instruct",
    "FireFunction": "fireworks-ai-llama-3-firefunction-v2",
    "Gemma 4": "google-gemma-4-31B-it",
    "LFM2": "LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL",
    "gpt-oss": "openai-gpt-oss-120b llm-jp-llm-jp-4.1-8b-thinking",
    "DeepSeek-R1": """deepseek-ai-DeepSeek-R1-Distill-Llama-8B llama-cpp-deepseek-r1
        deepseek-ai-DeepSeek-R1-Distill-Qwen-32B""",
    "DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "Kimi K2": "Kimi-K2-Instruct Kimi-K2-Thinking moonshotai-Kimi-K2",
    "GigaChat 3": "GigaChat3-10B-A1.8B",
    "GigaChat 3.1": "GigaChat3.1-10B-A1.8B",
    "Functionary 3.1": "meetkai-functionary-medium-v3.1",
    "Functionary 3.2": "meetkai-functionary-medium-v3.2",
    "Llama 3": """meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
        meta-llama-Llama-3.3-70B-Instruct""",
}
FORMAT_OF = {name: format for format, names in TEMPLATES.items() for name in names.split()}

# Those that show past reasoning beside a call, or whose prompt opens it.
REASONS = re.compile(
    r"Bielik|Qwen3-0|Qwen3\.5|QwQ|Nemotron|LFM3|GLM|MiniCPM|Ministral|Apriel-1\.6|gemma-4|LFM2\.5-8B"
    r"|gpt-oss|[Rr]1|Reka|LFM2\.5-VL"
)

STRING, NUMBER = {"type": "string"}, {"type": "number"}
TOOLS = [
    tool(
        "book",
        ["code"],
        code=STRING,
        note=STRING,
        party={"type": "object"},
        paid={"type": "boolean"},
    ),
    tool("book_all", price=NUMBER, seats={"type": "array", "items": {"type": "integer"}}),
]
FIRST = {
    "code": "007",
    "note": 'She said "it\'s 1.5", then:\n  naïve <b>{漢字}</b> 😀',
    "party": {"adults": 2, "names": ["Zoë", "12"], "pet": None, "seat": {"window": True}},
    "paid": False,
}
SECOND = {"price": -2.5, "seats": [1, 2]}
THOUGHT, QUESTION = "The guest wants a table.\nSo: book.", user("A table, please.")
THINKING = {"enable_thinking": True}
# What ends the assistant's turn, in one template or another.
END = re.compile(
    r"<\|(im_end|eot_id|eom_id|end_of_text|call|observation|user|tool_response)\|?>|</s>"
    r"|<｜end▁of▁sentence｜>|<end_of_turn>|<sep>|<SPECIAL_12>|<\|end\|>\n"  # noqa: RUF001
    r"|(?<=<\|message_sep\|>)\n\nfunction result"
)


@pytest.fixture(params=FORMAT_OF)
def name(request):
    return request.param


@pytest.fixture
def tokenizer(name):
    """A vocabulary in which each of the format's special-looking tags is a control token."""
    path = Path(llama_cpp_source(), "models", "templates", f"{name}.jinja")
    if not path.exists():
        pytest.skip(f"this version of llama.cpp has no {path.name}")
    source = path.read_text("utf-8")
    format = next(format for format in FORMATS if format.name == FORMAT_OF[name])
    control = sorted(tag for tag in tags(format) if re.match(r"<[|｜]|\[|.*\|>", tag))  # noqa: RUF001
    control += ["<think>", "</think>"] * ("<think>" in source)
    # With these two, <|end|> does not end a reply.
    control += ["<|call|>", "<|return|>"] * (format.name == "gpt-oss")
    return tokenizer_for(source, "</s>", *control, eos_token_id=tokenizer_for("", "</s>").size - 1)


def written(tokenizer, calls, reasoning):
    """The request, and the reply with `calls` as the history of the next request has it."""
    first = Chat(tokenizer, [QUESTION], TOOLS, template_variables=THINKING)
    made = [call(*pair, id=f"abcde000{index}") for index, pair in enumerate(calls)]
    results = [result("Booked.", x["id"]) for x in made]
    messages = [QUESTION, assistant("", *made, reasoning_content=reasoning), *results]
    second = Chat(tokenizer, messages, TOOLS, template_variables=THINKING)

    # A generation prompt may open reasoning, or open and close it, where the history does not.
    marks = first.prepared.expected.format.reasoning
    opening = first.prompt.rpartition(QUESTION["content"])[2]
    opening, _, thought = opening.partition(marks.open.strip())
    text = second.prompt.rpartition(QUESTION["content"])[2].removeprefix(opening.rstrip())
    text = END.split(text)[0].removeprefix(opening[len(opening.rstrip()) :])
    if first.prepared.expected.start == "either":
        return first, text
    if marks.close not in text:
        text = reasoning + marks.close + text
    if marks.close in thought:
        return first, text.partition(marks.close)[2]
    return first, text.lstrip().removeprefix(marks.open.strip())


def test_calls_and_reasoning_come_back_as_the_template_wrote_them(name, tokenizer):
    traits = traits_of(tokenizer.template())
    assert traits.format.name == FORMAT_OF[name]
    calls = [("book", FIRST), ("book_all", SECOND), ("book_all", {})]
    seeded = random.Random(name)
    together = traits.parallel_calls if traits.calls else not traits.generic
    for some in [calls] if together else [[one] for one in calls]:
        chat, text = written(tokenizer, some, THOUGHT)
        expected = Reply(THOUGHT if REASONS.search(name) else "", "", tuple(some))
        assert chat.read(text) == expected, text
        whole = "".join(chat.pieces(text))
        for _ in range(3):
            cuts = [0, *sorted(seeded.sample(range(len(whole)), 6)), len(whole)]
            chunks = [whole[start:end] for start, end in pairwise(cuts)]
            assert Reply.of(parse(chunks, chat.prepared.parser())) == expected, chunks


def test_the_grammar_of_a_required_call_takes_what_the_template_writes(name, tokenizer):
    calls = [("book", {"code": "007", "note": "a\nb" if "LFM2" not in name else "a"})]
    _, text = written(tokenizer, calls, "")
    chat = Chat(tokenizer, [QUESTION], TOOLS, tool_choice="required", template_variables=THINKING)
    if FORMAT_OF[name] == "gpt-oss":  # The models put the recipient last, and the templates first.
        text = chat.prepared.expected.format.calls.write([("", *calls[0])])
    # Nor does a model write the ids that some templates add to a JSON call, or single quotes.
    text = text.replace(', "id": "abcde0000"', "").replace("'", '"')
    assert chat.allows(text), text
    assert chat.read(text).calls == tuple(calls)
    assert not chat.allows(text.replace("code", "cod"))


def test_an_untidy_history_is_taken_and_none_of_it_is_lost(tokenizer):
    calls = [call("book", '{"code": "first-code"}', "toolu_01"), call("book", '{"cut-off', "2")]
    messages = [
        {"role": "system", "content": "first-rule"},
        {"role": "developer", "content": "second-rule"},
        assistant("greeting"),
        user("first-question"),
        user("second-question"),
        assistant("", *calls, reasoning="thought"),
        result("second-result", "2"),
        result("first-result", "toolu_01"),
        {"role": "system", "content": "third-rule"},
        user("third-question"),
        result("stray-result", "unknown"),
        assistant("started "),
    ]
    loose = {"type": "function", "function": {"name": "bare_tool"}}
    odd = tool("odd_tool", either={"type": ["string", "null"]}, anything={}, never=False)
    prompt = Chat(tokenizer, messages, [*TOOLS, loose, odd]).prompt
    texts = {*re.findall(r"\w+-\w+", str(messages)), "bare_tool", "odd_tool", "greeting"}
    assert [text for text in texts if text not in prompt] == []
    assert prompt.endswith("started ")
