"""The SDKs and agent libraries, each through a loop of three calls with a scripted model."""

import asyncio
import json

import pytest
from support import library
from support.library import ANSWER, CALLS, QUESTION, RESULTS, THOUGHT, user
from support.oracles import require_modules
from support.server import serve

pytestmark = pytest.mark.oracle
streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
each_api = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
CLIENT = {"api_key": "sesame", "max_retries": 0}
CHECKED = CLIENT | {"_strict_response_validation": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_modules("anthropic", "openai")
    model = library.write_librarian_gguf(tmp_path_factory.mktemp("agents") / "librarian.gguf")
    with serve(model, "--api-key", "sesame", "--no-warmup") as server:
        yield server


@pytest.fixture
def tools(monkeypatch):
    """The librarian's tools by name. The test fails unless they get the script's three calls."""
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    calls = []

    def run(name, **arguments):
        calls.append((name, arguments))
        return RESULTS[name]

    def find_book(title: str) -> str:
        """Find a book's shelf."""
        return run("find_book", title=title)

    def find_loan(shelf: int) -> str:
        """Find the loan from a shelf."""
        return run("find_loan", shelf=shelf)

    def renew_loan(loan: int, weeks: int) -> str:
        """Renew a loan."""
        return run("renew_loan", loan=loan, weeks=weeks)

    yield {tool.__name__: tool for tool in (find_book, find_loan, renew_loan)}
    assert calls == CALLS


@streamed_or_not
def test_anthropic(server, tools, streamed):
    import anthropic

    history = [user(QUESTION)]
    request = {"model": "any", "messages": history, "tools": library.Messages.tools}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with anthropic.Anthropic(base_url=server.url, **CHECKED) as client:
        for _ in range(4):
            if streamed:
                with client.messages.stream(**request, max_tokens=2048) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**request, max_tokens=2048)
            counted = client.messages.count_tokens(**request).input_tokens
            assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
            results = [
                {"type": "tool_result", "tool_use_id": x.id, "content": tools[x.name](**x.input)}
                for x in reply.content
                if x.type == "tool_use"
            ]
            history += [{"role": "assistant", "content": reply.content}, user(results)]
    assert history[1]["content"][0].thinking == THOUGHT
    assert (reply.content[0].text, reply.stop_reason) == (ANSWER, "end_turn")


@streamed_or_not
def test_openai_responses(server, tools, streamed):
    import openai

    history = [user(QUESTION)]
    request = {"model": "any", "input": history, "tools": library.Responses.tools, "store": False}
    with openai.OpenAI(base_url=f"{server.url}/v1", **CHECKED) as client:
        for _ in range(4):
            if streamed:
                with client.responses.stream(**request) as stream:
                    reply = stream.get_final_response()
            else:
                reply = client.responses.create(**request)
            history += reply.output
            for call in (item for item in reply.output if item.type == "function_call"):
                result = {"output": tools[call.name](**json.loads(call.arguments))}
                history.append({"type": "function_call_output", "call_id": call.call_id} | result)
    assert history[1].content[0].text == THOUGHT
    assert (reply.output_text, reply.status) == (ANSWER, "completed")


@streamed_or_not
def test_openai_chat(server, tools, streamed):
    import openai

    history = [user(QUESTION)]
    request = {"model": "any", "messages": history, "tools": library.Chat.tools}
    with openai.OpenAI(base_url=f"{server.url}/v1", **CHECKED) as client:
        for _ in range(4):
            if streamed:
                with client.chat.completions.stream(**request) as stream:
                    (choice,) = stream.get_final_completion().choices
            else:
                (choice,) = client.chat.completions.create(**request).choices
            history.append(choice.message)
            for call in choice.message.tool_calls or []:
                result = tools[call.function.name](**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert history[1].reasoning_content == THOUGHT
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")


@each_api
@streamed_or_not
def test_pydantic_ai(server, tools, api, streamed):
    require_modules("pydantic_ai")
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        provider = AnthropicProvider(base_url=server.url, api_key="sesame")
    else:
        provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="sesame")
    kinds = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel, "messages": AnthropicModel}
    model, events = kinds[api]("any", provider=provider), []
    agent = Agent(model, instructions="Be kind.", tools=list(tools.values()))

    async def watch(context, stream):
        events.extend([event.event_kind async for event in stream])

    settings = {"max_tokens": 2048}  # Above some limit, Anthropic's SDK insists on a stream.
    handler = watch if streamed else None
    run = agent.run(QUESTION, model_settings=settings, event_stream_handler=handler)
    assert asyncio.run(run).output == ANSWER
    assert ("part_delta" in events) is streamed


@each_api
@streamed_or_not
def test_langchain(server, tools, api, streamed):
    require_modules("langchain_anthropic", "langchain_openai")
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    if api == "messages":
        model = ChatAnthropic(model="any", base_url=server.url, **CLIENT)
    else:
        responses = {"use_responses_api": api == "responses"}
        model = ChatOpenAI(model="any", base_url=f"{server.url}/v1", **CLIENT, **responses)
    wrapped = {name: tool(function) for name, function in tools.items()}
    model, history = model.bind_tools(list(wrapped.values())), [user(QUESTION)]
    for _ in range(4):
        first, *rest = model.stream(history) if streamed else [model.invoke(history)]
        reply = sum(rest, first)
        history += [reply, *(wrapped[call["name"]].invoke(call) for call in reply.tool_calls)]
    assert reply.text == ANSWER


def test_models_and_errors(server):
    import anthropic
    import openai

    for sdk, url in ((anthropic, server.url), (openai, f"{server.url}/v1")):
        with sdk.Client(base_url=url, **CHECKED) as client:
            assert list(client.models.list()) == [client.models.retrieve("librarian")]
            with pytest.raises(sdk.NotFoundError):
                client.models.retrieve("another")
    request = {"model": "any", "messages": [user("Hi")], "max_tokens": 9}
    stuck = {"grammar": 'root ::= "ab"', "logit_bias": [[98, False]]}
    with anthropic.Anthropic(base_url=server.url, **CHECKED) as client:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client.with_options(api_key="barley").messages.create(**request)
        assert caught.value.body["type"] == "error"
        with pytest.raises(anthropic.APIStatusError, match="no token"):
            list(client.messages.create(**request, stream=True, extra_body=stuck))
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", **CHECKED) as client,
        pytest.raises(openai.APIError, match="no token"),
    ):
        list(client.responses.create(model="any", input="Hi", stream=True, extra_body=stuck))
