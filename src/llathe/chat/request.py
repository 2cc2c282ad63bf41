"""A chat request in no particular dialect, and its preparation for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal, get_args

from llathe.chat.choices import Choices
from llathe.chat.expectation import Expectation
from llathe.chat.formats.parameters import Tool
from llathe.chat.formats.reader import words
from llathe.chat.grammar import reply_grammar
from llathe.chat.parser import ReplyParser
from llathe.chat.parts import whole_calls, with_parts
from llathe.chat.prompt import Prompt, render
from llathe.chat.tool_choice import AllowedTools, ToolChoice, ToolError, callable_names, must_call
from llathe.engine.options import Options
from llathe.engine.requests import Completion, Generate
from llathe.engine.sampling.reasoning_budget import ReasoningMarks
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text import Tokenizer
from llathe.text.grammars.lark import Piece, json_value
from llathe.text.messages import Turn, mend, read_messages
from llathe.text.stream import ChatStops
from llathe.text.tags import END_THINK
from llathe.text.tools import Tools

Messages = Sequence[Mapping[str, Any]]
"""In OpenAI's shape: each has a role and content, and perhaps reasoning and `tool_calls`."""

ReasoningFormat = Literal["auto", "deepseek", "none"]
"""With "none" the reasoning stays in the content, tags and all. The others take it out."""


class ChatRequest(Frozen):
    """A conversation that the assistant is to answer, and the tools that it may call.

    A last message from the assistant is continued. `template_variables` go to the chat template,
    such as `enable_thinking`. Without `parallel_calls`, a reply has at most one call.
    `reasoning_effort` is "none", or a level such as "low" for the templates that know levels.
    """

    messages: Messages
    tools: Tools = None
    tool_choice: ToolChoice = "auto"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    parallel_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat = "auto"

    def prompt(self, tokenizer: Tokenizer) -> list[int]:
        """The prompt's token ids, from the model's chat template."""
        return tokenizer.encode_rendered(self._render(tokenizer, read_messages(self.messages)).text)

    def answer_prompt(self, tokenizer: Tokenizer) -> list[int]:
        """The ids up to where the answer's first word comes, with no reasoning before it."""
        direct = replace(self, reasoning_effort="none")
        prompt = direct._render(tokenizer, read_messages(self.messages))
        return tokenizer.encode_rendered(prompt.at_answer().text)

    def prepare(self, tokenizer: Tokenizer, options: Options, streamed: bool) -> "PreparedChat":
        """Render the prompt, and give `options` a grammar if the reply's calls must follow one."""
        names = callable_names(self.tools, self.tool_choice)
        functions = (tool["function"] for tool in self.tools or ())
        tools = {x["name"]: Tool.of(x) for x in functions if x["name"] in names}
        turns = read_messages(self.messages)
        prompt = self._render(tokenizer, turns)
        forced = must_call(self.tool_choice)
        if _binds_reply(options):
            if forced:
                raise ToolError("a call cannot be required together with a grammar", "tool_choice")
            prompt = prompt.at_answer()  # The caller's grammar binds from the first token.

        traits = prompt.traits
        limited = isinstance(self.tool_choice, AllowedTools) or _answer(options) is not None
        wanted = limited or traits.generic or any(tool.strict for tool in tools.values())
        calls = (call for turn in turns for call in turn.get("tool_calls", ()))
        expected = Expectation(
            format=traits.format,
            tools=tools,
            start=prompt.start,
            continues=prompt.continues,
            # A model that never learned to call would not know when to stop.
            parallel=self.parallel_calls and not traits.generic,
            constrained=forced or (bool(tools) and wanted and _takes_grammar(options)),
            inline_reasoning=self.reasoning_format == "none",
            taken_ids=frozenset(str(call.get("id")) for call in calls),
        )
        options = _constrain(tokenizer, options, expected, forced, traits.reasons)
        marks = _reasoning_marks(tokenizer, expected)
        options = replace(options, stop=_stops(options.stop, expected), reasoning_marks=marks)
        request = Generate(tokenizer.encode_rendered(prompt.text), options, streamed)
        return PreparedChat(request, expected)

    def message_text(self) -> str:
        """The text that any template puts in the prompt: a cheap lower bound on its length.

        Earlier replies' reasoning is left out, as some templates drop it.
        """
        texts = []
        for message in self.messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else [{"text": content}]:
                if isinstance(part, dict) and isinstance(text := part.get("text"), str):
                    replied = message.get("role") == "assistant"
                    texts.append(text.rpartition(END_THINK)[2] if replied else text)
        return mend("".join(texts))

    def _render(self, tokenizer: Tokenizer, turns: list[Turn]) -> Prompt:
        variables, effort = self.template_variables, self.reasoning_effort
        if not isinstance(variables, Mapping) or not all(isinstance(x, str) for x in variables):
            raise RequestError(f"template_variables must map names to values: {variables!r:.60}")
        if not isinstance(effort, str | None):
            raise RequestError(f"reasoning_effort must be a string, not {effort!r:.60}")
        if self.reasoning_format not in get_args(ReasoningFormat):
            formats = ", ".join(get_args(ReasoningFormat))
            raise RequestError(f"reasoning_format must be one of {formats}")
        # Every tool is shown even if only some may be called, so that the prompt stays cached.
        tools = self.tools if callable_names(self.tools, self.tool_choice) else None
        template = tokenizer.template(with_tools=bool(tools))
        return render(template, turns, tools, variables, effort)


def _binds_reply(options: Options) -> bool:
    """Whether the caller's own grammar says what the whole reply is."""
    return options.grammar is not None and not isinstance(options.grammar, Choices)


def _takes_grammar(options: Options) -> bool:
    return not _binds_reply(options) and not options.ignore_eos


def _answer(options: Options) -> Piece | None:
    """What an answer that is not a call must be, if anything."""
    if isinstance(options.grammar, Choices):
        return options.grammar.answer
    return None if options.json_schema is None else json_value(options.json_schema)


def _constrain(
    tokenizer: Tokenizer, options: Options, expected: Expectation, forced: bool, reasons: bool
) -> Options:
    """`options` with the reply's grammar, unless its own constraint, or none, says all there is."""
    # A model that starts to reason unprompted has a token for it, and a template that knows it.
    opening = tokenizer.marker(words(expected.format.reasoning.open)[0])
    if expected.start == "either" and (opening is None or not reasons):
        expected = replace(expected, start="answer")
    framed = expected.start != "answer" or expected.format.answer
    answer = _answer(options)
    if not expected.constrained and not (answer and framed and _takes_grammar(options)):
        return options
    grammar = reply_grammar(tokenizer, expected, forced, answer)
    return replace(options, json_schema=None, grammar=grammar)


def _stops(given: Sequence[str], expected: Expectation) -> ChatStops:
    stops, tags = ChatStops(given), expected.format.reasoning
    stops.tags, stops.closing = expected.tags, tags.close
    stops.opening = {"reasoning": "", "either": tags.open.rstrip()}.get(expected.start)
    return stops


def _reasoning_marks(tokenizer: Tokenizer, expected: Expectation) -> ReasoningMarks | None:
    """What the sampler needs to hold the reasoning to a budget."""
    format, tags = expected.format, expected.format.reasoning
    if expected.start == "answer" and not tags.interleaved:
        return None
    calling = [format.calls.trigger + format.calls.opening] if tags.interleaved else []
    opening, closing, *exits = (
        tokenizer.encode(text, special=True) for text in (tags.open, tags.close, *calling)
    )
    return ReasoningMarks(opening, closing, expected.start == "reasoning", tags.interleaved, exits)


class PreparedChat(Frozen):
    """The engine's `request` for a chat, and the means to read its replies, whole or streamed."""

    request: Generate
    expected: Expectation

    def parser(self) -> ReplyParser:
        """A new parser, for a caller that receives one reply's text piece by piece."""
        return ReplyParser(self.expected)

    def parse(self, completion: Completion) -> Completion:
        """A whole reply, with its reasoning and calls moved from the text to their own fields."""
        parser = self.parser()
        return with_parts(completion, whole_calls(parser.push(completion.text) + parser.flush()))
