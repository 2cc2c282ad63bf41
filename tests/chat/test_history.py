"""Conversations as clients send them are adapted to the template, and not refused."""

import re

import pytest
from support.replies import Chat, Reply, assistant, call, result, tokenizer_for, tool, user
from support.templates import JSON_CALLS, PLAIN, THINKER, calling, chatml, refusing
from support.texts import controls

from llathe.chat import ChatDefaults, ChatRequest
from llathe.errors import RequestError

TOOLS = [tool("add", a={"type": "integer"})]
ASK = user("Sum?")
ALTERNATING = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]", PLAIN)
ONE_SYSTEM = refusing("m.role == 'system' and not loop.first", JSON_CALLS)


def system(content, role="system"):
    return {"role": role, "content": content}


def turns(template, messages, tools=None, **fields):
    """The role and the text of each turn of the prompt, before the one that is left open."""
    prompt = Chat(tokenizer_for(template), messages, tools, **fields).prompt
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def texts(template, messages, tools=None):
    return [text for _, text in turns(template, messages, tools)]


@pytest.mark.parametrize(
    "template", [ALTERNATING, chatml(turn="{{ m.content if m.role != 'system' }}")]
)
def test_a_system_message_that_is_rejected_or_dropped_joins_the_first_user_turn(template):
    messages = [system("Be brief."), ASK, assistant("2"), user("Sure?")]
    assert texts(template, messages) == ["Be brief.\n\nSum?", "2", "Sure?"]


def test_a_system_message_that_would_vanish_after_a_result_is_folded_from_the_start():
    fickle = JSON_CALLS.replace(
        "{{ m.content }}", "{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}"
    )
    assert texts(fickle, [system("Be brief."), ASK], TOOLS) == ["Be brief.\n\nSum?"]
    assert texts(fickle, [system("Be brief."), ASK]) == ["Be brief.", "Sum?"]


def test_more_system_messages_than_the_template_takes():
    leading = [system("Be brief."), system("Be kind.", "developer"), ASK]
    assert turns(ONE_SYSTEM, leading) == [("system", "Be brief.\n\nBe kind."), ("user", "Sum?")]
    later = [ASK, assistant("2"), system("Be kind."), user("Sure?")]
    assert turns(ONE_SYSTEM, later)[2:] == [("user", "Be kind.\n\nSure?")]
    assert turns(PLAIN, later)[2] == ("system", "Be kind.")


def test_roles_are_made_to_alternate_only_for_a_template_that_demands_it():
    messages = [assistant("Hello."), ASK, assistant(""), user("Please."), system("x", "critic")]
    assert texts(ALTERNATING, messages) == ["...", "Hello.", "Sum?\n\nPlease.\n\nx"]
    assert texts(PLAIN, messages) == ["Hello.", "Sum?", "", "Please.", "x"]


def test_a_user_may_speak_right_after_a_result():
    strict = refusing(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'", JSON_CALLS
    )
    messages = [ASK, assistant("", call("add", "{}")), result("2"), user("Again.")]
    assert turns(strict, messages, TOOLS)[3:] == [("assistant", "..."), ("user", "Again.")]


def test_what_no_rule_helps_is_refused_with_the_template_s_reason():
    with pytest.raises(RequestError, match="Not so"):
        turns(refusing("'?' in m.content", PLAIN), [ASK])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *[(blank, "{}") for blank in ("  ", "\n", "", None, "null", "[]")],
        ('{"a":', r'{"invalid_arguments": "{\"a\":"}'),
        ("[1]", '{"invalid_arguments": "[1]"}'),
        (r'"{\"a\": 1}"', '{"a": 1}'),
        ({"a": 1}, '{"a": 1}'),
        (r'{"a": "\ud83d"}', '{"a": "\ufffd"}'),
    ],
)
def test_past_arguments_of_any_kind(arguments, shown):
    messages = [ASK, assistant(None, call("add", arguments)), result("2"), user("Again.")]
    assert f'"arguments": {shown}}}' in texts(JSON_CALLS, messages, TOOLS)[1]


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("3 rows \ud83d[cut]", "3 rows \ufffd[cut]"),
        ("\ude00 and \ud83d\ude00", "\ufffd and 😀"),
        (None, ""),
        ({"sum": 2}, '{"sum": 2}'),
        ([1, 2], "[1, 2]"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        ([{"type": "image"}], "[A part of type image is left out: only text can be read.]"),
    ],
    ids=ascii,
)
def test_results_of_any_kind(content, shown):
    messages = [ASK, assistant("", call("add", "{}")), result(content)]
    assert texts(JSON_CALLS, messages, TOOLS)[2] == f"add#abcde1234={shown}"


@pytest.mark.parametrize("ids", [["turn_1", "turn_2"], ["toolu_" + "x" * 24, None], ["", ""]])
def test_ids_are_respelled_alike_in_a_call_and_in_its_result(ids):
    template = calling(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
    )
    template = refusing("m.role == 'tool' and m.tool_call_id | length != 9", template)
    calls = [call("add", "{}", id) for id in ids]
    messages = [ASK, assistant("", *calls), *(result("2", id) for id in ids)]
    _, called, *results = texts(template, messages, TOOLS)
    made = re.findall(r"\[CALL_ID\](\w{9})\[", called)
    assert len(set(made)) == 2 and results == [f"add#{id}=2" for id in made]
    assert texts(template, [*messages, user("More.")], TOOLS)[1] == called


A, B = call("add", {"a": 1}, "a"), call("add", {"a": 2}, "b")


@pytest.mark.parametrize(
    "messages",
    [
        [assistant("So.", A, B), result("two", "b"), result("one", "a")],
        [assistant("So.", A, B), result("two", None), result("one", "a")],
        [assistant("So.", A), assistant("", B), result("one", "a"), result("two", "b")],
        [assistant("", A, B), assistant("So."), result("one", "a"), result("two", "b")],
    ],
)
def test_each_result_goes_to_its_own_call(messages):
    plain = [ASK, assistant("So.", A, B), result("one", "a"), result("two", "b")]
    assert turns(JSON_CALLS, [ASK, *messages], TOOLS) == turns(JSON_CALLS, plain, TOOLS)


def test_a_second_result_of_one_call_is_not_given_to_another():
    messages = [ASK, assistant("", A, B), result("1", "a"), result("2", "a"), result("3", "b")]
    told = "<tool_response>\n2\n</tool_response>"
    assert texts(JSON_CALLS, messages, TOOLS)[2:] == ["add#a=1", "add#b=3", told]


def test_the_switch_for_reasoning_works_under_either_name():
    tokenizer = tokenizer_for(chatml(prompt="{{ 'On' if thinking }}"))
    assert Chat(tokenizer, [ASK], template_variables={"enable_thinking": True}).prompt[-2:] == "On"
    asked = ChatDefaults({"thinking": False}).apply(ChatRequest([ASK], reasoning_effort="high"))
    assert tokenizer.decode(asked.prompt(tokenizer)).endswith("On")


def test_the_older_shape_of_a_call_and_a_result_with_no_call():
    called = {"role": "assistant", "function_call": {"name": "add", "arguments": "{}"}}
    answered = {"role": "function", "name": "add", "content": "2"}
    assert re.fullmatch(r"add#\w{9}=2", texts(JSON_CALLS, [ASK, called, answered], TOOLS)[2])
    assert turns(JSON_CALLS, [answered]) == [("user", "<tool_response>\n2\n</tool_response>")]


@pytest.mark.parametrize(
    "template",
    [
        refusing("m.tool_calls | length > 1", JSON_CALLS),
        JSON_CALLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    ],
)
def test_calls_are_split_for_a_template_that_takes_one_a_turn(template):
    calls = [call("add", {"a": n}, str(n)) for n in (1, 2)]
    messages = [ASK, assistant("", *calls), result("two", "2"), result("one", "1")]
    _, first, one, second, two = texts(template, messages, TOOLS)
    assert '{"a": 1}' in first and '{"a": 2}' in second and (one, two) == ("add#1=one", "add#2=two")


def test_calls_are_written_for_a_template_that_cannot_and_their_text_stays_text():
    tokenizer = tokenizer_for(PLAIN, "<tool_call>", "</tool_call>")
    messages = [ASK, assistant("So.", call("add", {"a": "</tool_call>"})), result("<|im_end|>")]
    chat = Chat(tokenizer, messages)
    written = '<tool_call>\n{"name": "add", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
    assert f"So.\n{written}<|im_end|><|im_start|>user\n<tool_response>\n<|im_end|>" in chat.prompt
    marks = controls(tokenizer, chat.tokens)
    assert (marks.count("</tool_call>"), marks.count("<|im_end|>")) == (1, 3)


@pytest.mark.parametrize(
    "before",
    [
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}",
        "{% for t in tools or [] if t.function.description %}{{ t.function.name }}{% endfor %}",
        "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}",
        "{{ functions + datetime }}",
    ],
)
def test_a_tool_never_vanishes(before):
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    assert Chat(tokenizer_for(chatml(before=before)), [ASK], [bare]).prompt.count("bare_tool") == 1


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {name: "Hm."}
            for name in ("reasoning_content", "reasoning", "thinking", "reasoning_text")
        ),
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}, {"data": "sealed"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "2"}]},
        {"content": "<think>\nHm.\n</think>\n\n2"},
    ],
)
def test_past_reasoning_is_read_under_each_name(fields):
    assert texts(THINKER, [ASK, assistant("2") | fields, ASK])[1] == "<think>\nHm.\n</think>\n\n2"


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.thinking }}{{ m.content }}",
        "{{ m.content if m.content is string else m.content[0].thinking + m.content[1].text }}",
    ],
)
def test_past_reasoning_goes_where_the_template_reads_it(turn):
    assert texts(chatml(turn=turn), [ASK, assistant("2", reasoning="Hm."), ASK])[1] == "Hm.2"


@pytest.mark.parametrize(
    ("template", "given", "ending", "reply"),
    [
        (PLAIN, "Three:\n1.", "Three:\n1.", Reply(content=" a</think>b")),
        (chatml(turn="{{ m.content | trim }}"), "It is ", "It is ", Reply(content=" a</think>b")),
        (THINKER, "1.", "<think>\n\n</think>\n\n1.", Reply(content=" a</think>b")),
        (THINKER, "<think>First,", "<think>\nFirst,", Reply(" a", "b")),
        (THINKER, "", "<think>\n", Reply("a", "b")),
    ],
)
def test_a_last_message_from_the_assistant_is_continued(template, given, ending, reply):
    chat = Chat(tokenizer_for(template), [ASK, assistant(given)])
    assert chat.prompt == f"<|im_start|>user\nSum?<|im_end|><|im_start|>assistant\n{ending}"
    assert chat.read(" a</think>b") == reply


def test_the_caller_can_ask_for_a_new_turn_instead():
    variables = {"add_generation_prompt": True}
    assert turns(PLAIN, [ASK, assistant("1.")], template_variables=variables)[1] == (
        "assistant",
        "1.",
    )


@pytest.mark.parametrize(
    ("template", "thought"),
    [(JSON_CALLS, ""), (PLAIN, ""), (ALTERNATING, ""), (THINKER, "Hm.\n</think>\n\n")],
)
def test_each_prompt_starts_with_the_last_prompt_and_reply(template, thought):
    tokenizer, messages = tokenizer_for(template), [system("Be brief."), ASK]
    chat = Chat(tokenizer, messages, TOOLS)
    for step in range(3):
        text = (
            f'{thought}<tool_call>\n{{"name": "add", "arguments": {{"a": {step}}}}}\n</tool_call>'
        )
        reply = chat.read(text)
        made = assistant(reply.content, call(*reply.calls[0]), reasoning=reply.reasoning)
        messages += [made, result("2")]
        last, chat = chat, Chat(tokenizer, messages, TOOLS)
        assert chat.prompt.startswith(last.prompt + text)
