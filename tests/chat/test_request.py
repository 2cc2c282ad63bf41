"""The conversation core on its own, with no model and no dialect."""

import pickle

import pytest
from support.replies import Chat, Reply, tokenizer_for, tool, user
from support.templates import JSON_CALLS, PLAIN, THINKER
from support.texts import byte_level

from llathe.chat import AllowedTools, ChatDefaults, ChatRequest, NamedTool, ToolError
from llathe.errors import RequestError
from llathe.text.tags import TAGS

HELLO = [user("Hi")]
TOOLS = [tool("add", ["a"], a={"type": "integer"}), tool("negate")]
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
NEGATE = '<tool_call>\n{"name": "negate", "arguments": {}}\n</tool_call>'
WRONG = ADD.replace("1", '"one"')
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
TOKENIZER = tokenizer_for(JSON_CALLS)
THINKING = [tokenizer_for(THINKER), tokenizer_for(THINKER, "<think>", "</think>")]


def prepare(tools, choice):
    return Chat(TOKENIZER, HELLO, tools, tool_choice=choice)


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", [ADD, NEGATE, f"{ADD}\n{NEGATE}"]),
        (NamedTool("negate"), [NEGATE]),
        (AllowedTools(["add"], required=True), [ADD]),
        (AllowedTools(["add"]), [ADD, "No.", f"So: {ADD}"]),
    ],
)
def test_the_choice_binds_the_reply_and_leaves_the_prompt_as_it_was(choice, allowed):
    chat = prepare(TOOLS, choice)
    assert chat.tokens == prepare(TOOLS, "auto").tokens
    replies = [ADD, NEGATE, f"{ADD}\n{NEGATE}", "No.", f"So: {ADD}", WRONG]
    assert list(filter(chat.allows, replies)) == allowed


def test_with_no_choice_calls_are_free_and_with_none_there_are_none():
    assert not prepare(TOOLS, "auto").options.constrained
    chat = prepare(TOOLS, "none")
    assert "negate" not in chat.prompt and chat.read(ADD) == Reply(content=ADD)


def test_a_strict_tool_is_held_to_its_schema_and_the_text_is_free():
    chat = prepare([tool("add", ["a"], strict=True, a={"type": "integer"})], "auto")
    assert chat.allows(f"So: {ADD}") and chat.allows("a < b") and not chat.allows(WRONG)
    unchecked = '{"name": "add", "arguments": {"a": "one"}}'
    assert chat.read(unchecked) == Reply(content=unchecked)


@pytest.mark.parametrize("kind", [3, 4], ids=["control", "user-defined"])
@pytest.mark.parametrize(
    ("template", "opening"), [(THINKER, ""), (JSON_CALLS + "{# <think> #}", "<think>")]
)
def test_a_strict_tool_leaves_reasoning_free(template, opening, kind):
    tokenizer = byte_level(dict.fromkeys(TAGS, kind), template=template)
    chat = Chat(tokenizer, HELLO, [tool("add", ["a"], strict=True, a={"type": "integer"})])
    thought = f"{opening}Hm.\n</think>\n\n"
    assert [chat.allows(thought + x) for x in (ADD, "No.", WRONG)] == [True, True, False]


def test_one_call_at_a_time():
    chat = Chat(TOKENIZER, HELLO, TOOLS, tool_choice="required", parallel_calls=False)
    assert chat.allows(ADD) and not chat.allows(f"{ADD}\n{NEGATE}")
    chat = Chat(TOKENIZER, HELLO, TOOLS, parallel_calls=False)
    assert chat.read(f"{NEGATE}\n{ADD}") == Reply(calls=(("negate", {}),))


def test_a_model_with_no_place_for_tools_is_told_of_them_and_held_to_them():
    chat = Chat(tokenizer_for(PLAIN), [{"role": "system", "content": "Be brief."}, *HELLO], TOOLS)
    system = chat.prompt.partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert all(text in system for text in ("Does add.", '"integer"', "negate", "<tool_call>"))
    assert chat.allows(ADD) and chat.allows("No.")
    assert not any(map(chat.allows, [WRONG, ADD * 2, ADD.replace("1", '1, "made_up": 2')]))
    assert chat.read(ADD) == Reply(calls=(("add", {"a": 1}),))


def test_a_schema_binds_only_an_answer_that_is_not_a_call():
    chat = Chat(TOKENIZER, HELLO, TOOLS, {"json_schema": SCHEMA})
    assert list(map(chat.allows, [ADD, '{"sum": 1}', "{}", "No."])) == [True, True, False, False]
    answer = '{"name": "add"}'
    assert Chat(TOKENIZER, HELLO, TOOLS, {"json_schema": {}}).read(answer) == Reply(content=answer)


@pytest.mark.parametrize("tokenizer", THINKING)
def test_a_schema_or_a_required_call_binds_from_the_end_of_the_thought(tokenizer):
    chat = Chat(tokenizer, HELLO, options={"json_schema": SCHEMA})
    text = 'One and {one}.\n</think>\n\n{"sum": 2}'
    assert chat.allows(text) and chat.read(text) == Reply("One and {one}.", '{"sum": 2}')
    assert not chat.allows("Hm.</think>Two.") and not chat.allows('{"sum": 2}')

    chat = Chat(tokenizer, HELLO, TOOLS, tool_choice="required")
    assert chat.allows(f"Hm.\n</think>\n\n{ADD}") and not chat.allows("Hm.</think>No.")


def test_a_model_that_opens_its_own_thought_may_do_so_before_a_schema():
    template = JSON_CALLS + "{# It knows <think>. #}"
    thinker, other = tokenizer_for(template, "<think>", "</think>"), tokenizer_for(template)
    text, options = '<think>Hm.</think>\n{"sum": 2}', {"json_schema": SCHEMA}
    chat = Chat(thinker, HELLO, options=options)
    assert chat.allows(text) and chat.allows('{"sum": 2}')
    assert not Chat(other, HELLO, options=options).allows(text)


def test_a_caller_s_grammar_starts_after_an_empty_thought():
    chat = Chat(THINKING[0], HELLO, options={"grammar": 'root ::= "yes"'})
    assert chat.prompt.endswith("</think>") and chat.allows("yes")
    assert chat.read("yes") == Reply(content="yes")


@pytest.mark.parametrize("tokenizer", THINKING)
def test_stop_strings_end_only_the_answer(tokenizer):
    text = "Guest: asks.\n</think>\n\nRoom 4.\nGuest: thanks"
    stopped = Reply("Guest: asks.", "Room 4.\n")
    assert Chat(tokenizer, HELLO, options={"stop": ["Guest:"]}).read(text) == stopped
    chat = Chat(TOKENIZER, HELLO, options={"stop": ["Guest:", "<"]})
    assert chat.read(f"\n<think>{text}") == stopped
    assert chat.read("Hi. Guest: no") == Reply(content="Hi. ")
    assert chat.read(" <thin") == Reply(content=" ")


def test_the_prompt_says_whether_the_reply_starts_in_reasoning():
    assert Chat(THINKING[0], HELLO).read("a</think>b") == Reply("a", "b")
    assert Chat(TOKENIZER, HELLO).read("a</think>b") == Reply(content="a</think>b")
    inline = Chat(THINKING[1], HELLO, reasoning_format="none")
    assert inline.read("a</think>b") == Reply(content="<think>a</think>b")


def test_reasoning_effort():
    def prompt(template, effort, **variables):
        fields = {"reasoning_effort": effort, "template_variables": variables}
        return Chat(tokenizer_for(template), HELLO, **fields).prompt

    assert prompt(THINKER, "none") == prompt(THINKER, None, enable_thinking=False)
    assert prompt(THINKER, "none").endswith("<think>\n\n</think>\n\n")
    assert prompt(THINKER, "none", enable_thinking=True).endswith("<think>\n")
    assert prompt("{{ reasoning_effort }} {{ enable_thinking }}", "high") == "high True"
    assert prompt("{{ reasoning_effort }}", "minimal") == "low"
    assert prompt("{{ reasoning_effort == 'none' }}", "none") == "True"
    assert prompt("Always <think>", "none") == "Always <think></think>"
    assert prompt(PLAIN, "none") == prompt(PLAIN, None)


def test_a_request_overrides_the_defaults():
    defaults = ChatDefaults({"enable_thinking": False, "a": 1, "b": 1}, "none")
    plain = defaults.apply(ChatRequest(HELLO))
    assert (plain.template_variables, plain.reasoning_format) == (
        defaults.template_variables,
        "none",
    )
    own = defaults.apply(ChatRequest(HELLO, None, "auto", {"b": 2}, True, "high", "deepseek"))
    assert (own.template_variables, own.reasoning_format) == ({"a": 1, "b": 2}, "deepseek")


@pytest.mark.parametrize("field", ["reasoning_effort", "reasoning_format", "template_variables"])
def test_a_bad_control_is_named(field):
    with pytest.raises(RequestError, match=field):
        Chat(TOKENIZER, HELLO, **{field: 3})


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        ([{}], "none", "tools"),
        ([{"function": {"name": "add", "parameters": 1}}], "required", "tools"),
        (None, "required", "tool_choice"),
        (TOOLS, NamedTool("subtract"), "tool_choice"),
        (TOOLS, "add", "tool_choice"),
        (TOOLS, AllowedTools(["subtract"]), "tool_choice"),
        (TOOLS, AllowedTools([], required=True), "tool_choice"),
    ],
)
def test_a_mistake_says_which_field_has_it(tools, choice, field):
    with pytest.raises(ToolError) as caught:
        prepare(tools, choice)
    assert pickle.loads(pickle.dumps(caught.value)).field == field  # As from a worker process.


def test_the_lower_bound_on_the_prompt_leaves_out_only_the_assistant_s_reasoning():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a</think>b"}]},
        {"role": "assistant", "content": "<think>c</think>d"},
        {"role": "assistant", "content": None},
    ]
    assert ChatRequest(messages).message_text() == "a</think>bd"
