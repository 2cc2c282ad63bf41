"""Reads Hugging Face's tokenizer.json: its normalizer, pre-tokenizer, BPE model and BOS."""

import json
from collections.abc import Iterator
from typing import Any

from llathe.errors import ModelError
from llathe.text.patterns import DIGIT, GPT2_WORDS, PUNCTUATION, compile_pattern, linear_form
from llathe.text.pre_tokenizers import PreTokenizer
from llathe.text.vocabulary import Prefix, Vocabulary, list_tokens, type_bytes

Json = dict[str, Any]

_PREFIXES = {"always": Prefix.UNLESS_SPACED, "first": Prefix.FIRST, "never": Prefix.NEVER}


def read_tokenizer_json(pipeline: Json, pre_tokenizer: PreTokenizer | None) -> Vocabulary:
    """The vocabulary, or a ModelError for an unknown step. `pre_tokenizer` overrides the file's."""
    model = pipeline["model"]
    if "merges" not in model or model.get("end_of_word_suffix"):
        raise ModelError(f"tokenizer.json has an unsupported {model.get('type', 'BPE')} model")
    options: Json = {}
    patterns: list[str] = []
    byte_level, spelled, escapes_spaces = model.get("byte_level", False), False, False
    stages = ("normalizer", "piece_normalizer", "pre_tokenizer")
    for step in _steps([pipeline.get(stage) for stage in stages]):
        match step:
            case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
                options["normal_form"] = form
            case {"type": "Prepend", "prepend": "▁"}:
                options["prefix"] = Prefix.ALWAYS
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                escapes_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if escapes_spaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": "▁"} if not step.get("split"):
                escapes_spaces = True
                usual = "always" if step.get("add_prefix_space", True) else "never"
                options["prefix"] = _PREFIXES[
                    step.get("prepend_scheme") or step.get("prepend") or usual
                ]
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_matches(step):
                patterns.append(compile_pattern(linear_form(pattern)).pattern)
            case {"type": "Digits"}:
                # After ByteLevel, the digits of other scripts are no longer characters.
                digit = "[0-9]" if spelled else DIGIT
                patterns.append(digit if step.get("individual_digits") else f"{digit}+")
            case {"type": "Punctuation", "behavior": "Isolated" | "Contiguous" as behavior}:
                patterns.append(PUNCTUATION if behavior == "Isolated" else f"{PUNCTUATION}+")
            case {"type": "ByteLevel"}:
                byte_level = spelled = True
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
                if step.get("add_prefix_space"):
                    options["prefix"] = Prefix.UNLESS_SPACED
            case _:
                raise ModelError(f"tokenizer.json has an unsupported step: {json.dumps(step):.200}")
    if byte_level:
        options["pre_tokenizer"] = pre_tokenizer or PreTokenizer(
            tuple(patterns), bool(model.get("ignore_merges"))
        )
    elif patterns or not escapes_spaces:
        raise ModelError("tokenizer.json is neither byte-level BPE nor SentencePiece")

    tokens, kinds = list_tokens({index: token for token, index in model["vocab"].items()})
    if not byte_level:
        kinds = type_bytes(tokens, kinds)
    for step in _steps([pipeline.get("post_processor")]):
        if first := step.get("single", [{}])[0].get("SpecialToken"):
            options["roles"] = {"bos": step["special_tokens"][first["id"]]["ids"][0]}
            options["wants_bos"] = True
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return Vocabulary(tokens=tokens, kinds=kinds, merges=merges, **options)


def _steps(stages: list[Json | None]) -> Iterator[Json]:
    for stage in filter(None, stages):
        if stage["type"] == "Sequence":
            yield from _steps(next(value for key, value in stage.items() if key != "type"))
        else:
            yield stage


def _keeps_matches(split: Json) -> bool:
    """Whether a Split step keeps its matches as words. Inverted ones match all of a text."""
    return (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]
