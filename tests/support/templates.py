"""Small chat templates, each with one of the habits of the published ones."""


def chatml(*, before="", turn="{{ m.content }}", prompt=""):
    """`turn` renders the message `m`, and `prompt` follows the generation prompt."""
    return (
        before + "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + turn + "<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}"
        + prompt
        + "{% endif %}"
    )


def refusing(condition, template):
    """`template`, but it rejects a message `m` for which `condition` holds."""
    check = "{% if " + condition + " %}{{ raise_exception('Not so.') }}{% endif %}"
    return "{% for m in messages %}" + check + "{% endfor %}" + template


def calling(call, *, thought="", prompt=""):
    """A template that lists the tools, and renders each call `c` to the function `f` as `call`."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    result = "{% if m.role == 'tool' %}{{ m.name }}#{{ m.tool_call_id }}={% endif %}"
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}"
    return chatml(before=tools, turn=result + thought + "{{ m.content }}" + calls, prompt=prompt)


_JSON_CALL = "<tool_call>\n{{ f | tojson + '\\n' }}</tool_call>{{ '\\n' if not loop.last }}"

PLAIN = chatml()
JSON_CALLS = calling(_JSON_CALL)
THINKER = calling(
    _JSON_CALL,
    thought="{% if m.role == 'assistant' %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    "{% endif %}",
    prompt="<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}",
)
