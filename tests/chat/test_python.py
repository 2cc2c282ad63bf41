"""The conversation core through `llathe.load`, with a model that has no template of its own."""

import json

import pytest
from support.replies import tool, user
from support.tiny import write_tiny_gguf

import llathe

TOOLS = [tool("ring"), tool("switch", ["on"], on={"type": "boolean"})]


def test_a_base_model_is_given_a_template_and_made_to_call_a_tool(tmp_path):
    path = write_tiny_gguf(
        tmp_path / "base.gguf", context=1024, metadata={"tokenizer.chat_template": None}
    )
    with llathe.load(path, chat_template="chatml") as model:
        for choice in ("switch", {"type": "function", "function": {"name": "switch"}}):
            reply = model.chat([user("Lights.")], tools=TOOLS, tool_choice=choice, seed=0)
            (call,) = reply.tool_calls
            assert (call.name, reply.text, reply.finish_reason) == ("switch", "", "stop")
            assert json.loads(call.arguments) in ({"on": True}, {"on": False})
        with pytest.raises(llathe.RequestError, match="tool_choice"):
            model.chat([user("Lights.")], tools=TOOLS, tool_choice="dim")
