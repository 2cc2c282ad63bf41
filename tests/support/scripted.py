"""A tiny Llama whose weights make it say given words, so that a test knows its answers."""

import json

import gguf
import numpy as np
from support.tiny import CONTROL, EOS, TOKENS, tiny_weights, write_tiny_gguf

# There is no generation prompt, so that a chat's last character is the model's cue.
TEMPLATE = (
    "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.tool_calls | default('', true) }}"
    "{{ message.content or '' }}"
    "{% endfor %}"
)
# ChatML with Hermes's calls. Each answer opens with a cue: the character after the latest "§".
AGENT_TEMPLATE = """\
{%- set state = namespace(cue='') %}
{%- if tools %}
  {{- '<|im_start|>system\\nCall these in <tool_call> tags: ' + tools | tojson + '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
  {%- set text = message.content or '' %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.role == 'assistant' %}
    {{- state.cue }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {%- elif '§' in text %}
    {%- set state.cue = text[text.rindex('§') + 1] %}
  {%- endif %}
  {{- text }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' + state.cue }}{% endif %}"""
WIDTH = 64


def call_pieces(name, **arguments):
    """A call in Hermes's format, as two pieces that meet in the middle of its arguments."""
    text = json.dumps(arguments, ensure_ascii=False)
    start, end = text[: len(text) // 2], text[len(text) // 2 :]
    return [f'<tool_call>\n{{"name": "{name}", "arguments": {start}', f"{end}}}\n</tool_call>"]


def write_scripted_gguf(path, script, *, infill=True, context=2048, template=TEMPLATE):
    """After a cue (a byte or a control token) come its pieces, a token each, and then the end.

    The layer adds nothing, so the last token alone picks the next: a piece has one successor, and
    one that comes twice in a list makes a loop that never ends.
    """
    tokens = [*TOKENS]

    def token(text):
        spelled = text if text in CONTROL else "".join(TOKENS[byte] for byte in text.encode())
        if spelled not in tokens:
            tokens.append(spelled)
        return tokens.index(spelled)

    successors = {}
    for cue, pieces in script.items():
        for text, following in zip([cue, *pieces], pieces, strict=False):
            piece = token(text)
            assert successors.setdefault(piece, token(following)) == token(following), text
    kinds = [gguf.TokenType.CONTROL if t in CONTROL else gguf.TokenType.NORMAL for t in tokens]
    if not infill:
        tokens = [text.replace("fim_", "unused_") for text in tokens]

    embedding, output = np.zeros((2, len(tokens), WIDTH), np.float32)
    embedding[:, 0], output[EOS, 0] = 1, 8
    for lane, (last, following) in enumerate(successors.items(), 1):
        embedding[last] = np.eye(WIDTH)[lane]
        output[following, lane] = 8
    tensors = {name: 0 * values for name, values in tiny_weights(layers=1).items()}
    tensors["token_embd.weight"], tensors["output.weight"] = embedding, output
    tensors["output_norm.weight"] += 1
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.chat_template": template,
    }
    return write_tiny_gguf(path, layers=1, context=context, metadata=metadata, tensors=tensors)
