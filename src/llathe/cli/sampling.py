"""The sampling flags, under llama.cpp's names."""

import re
from pathlib import Path
from typing import Annotated, Any

from llathe.cli.flags import Context, Option, given_flags
from llathe.cli.text_file import text_or_file
from llathe.engine.options import Options, only_samplers
from llathe.errors import RequestError
from llathe.frozen import Frozen


class Sampling(Frozen):
    invocation: Context
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--max-tokens", help="Most tokens; -1 is no limit.")
    ] = Options.max_tokens
    temperature: Annotated[float, Option("--temp", "--temperature", help="0 is greedy.")] = (
        Options.temperature
    )
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = Options.top_k
    top_p: Annotated[float, Option(help="Keep this much probability.")] = Options.top_p
    min_p: Annotated[float, Option(help="Drop those under this share of the best.")] = Options.min_p
    typical_p: Annotated[
        float, Option("--typical", "--typical-p", help="Locally typical sampling; 1 is off.")
    ] = Options.typical_p
    tfs_z: Annotated[float, Option("--tfs", help="Tail-free sampling; 1 is off.")] = Options.tfs_z
    repeat_penalty: Annotated[
        float, Option(help="Scales down recent tokens' logits; 1 is off.")
    ] = Options.repeat_penalty
    repeat_last_n: Annotated[
        int, Option(help="How many tokens the penalties look back; -1 is all.")
    ] = Options.repeat_last_n
    presence_penalty: Annotated[float, Option(help="Taken from a recent token's logit once.")] = (
        Options.presence_penalty
    )
    frequency_penalty: Annotated[
        float, Option(help="Taken from a recent token's logit for each use.")
    ] = Options.frequency_penalty
    dry_multiplier: Annotated[
        float, Option(help="DRY's penalty on a token that extends a repetition; 0 is off.")
    ] = Options.dry_multiplier
    dry_base: Annotated[float, Option(help="Its growth with each repeated token.")] = (
        Options.dry_base
    )
    dry_allowed_length: Annotated[
        int, Option(help="The longest repetition that DRY lets pass.")
    ] = Options.dry_allowed_length
    dry_penalty_last_n: Annotated[
        int, Option(help="How many tokens DRY looks back; -1 is all.")
    ] = Options.dry_penalty_last_n
    dry_sequence_breakers: Annotated[
        list[str] | None,
        Option("--dry-sequence-breaker", help="Ends a repetition; replaces the defaults. Or none."),
    ] = None
    top_n_sigma: Annotated[
        float,
        Option("--top-nsigma", "--top-n-sigma", help="Keep this many deviations; -1 is off."),
    ] = Options.top_n_sigma
    xtc_probability: Annotated[
        float, Option(help="How often XTC excludes the top choices; 0 is off.")
    ] = Options.xtc_probability
    xtc_threshold: Annotated[
        float, Option(help="The probability that makes a token a top choice.")
    ] = Options.xtc_threshold
    samplers: Annotated[
        str | None, Option(help="Use only these, as in top_k;min_p. Their order is fixed.")
    ] = None
    mirostat: Annotated[int, Option(help="Mirostat 1 or 2; 0 is off.")] = Options.mirostat
    mirostat_tau: Annotated[
        float, Option("--mirostat-ent", help="Mirostat's target surprise, tau.")
    ] = Options.mirostat_tau
    mirostat_eta: Annotated[
        float, Option("--mirostat-lr", help="Mirostat's learning rate, eta.")
    ] = Options.mirostat_eta
    logit_bias: Annotated[
        list[str] | None, Option("-l", "--logit-bias", help="A token's id and bias: 15043+1.")
    ] = None
    seed: Annotated[int, Option("-s", "--seed", help="-1 picks one.")] = Options.seed
    stop: Annotated[
        list[str] | None, Option("-r", "--reverse-prompt", "--stop", help="Stop at this text.")
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never draw an end token.")] = False
    json_schema: Annotated[
        str | None, Option("-j", "--json-schema", help="Answer in JSON that fits this schema.")
    ] = None
    json_schema_file: Annotated[
        Path | None, Option("-jf", "--json-schema-file", help="A file with the schema.")
    ] = None
    grammar: Annotated[str | None, Option(help="Hold the answer to this GBNF grammar.")] = None
    grammar_file: Annotated[Path | None, Option(help="A file with the grammar.")] = None
    speculate: Annotated[
        bool, Option(help="Speculative decoding, of any kind; the answer is the same.")
    ] = Options.speculate
    token_healing: Annotated[
        bool, Option("--token-healing", help="With --raw: let the prompt end inside a word.")
    ] = False
    reasoning_budget: Annotated[int, Option(help="Most tokens of reasoning; -1 is no limit.")] = (
        Options.reasoning_budget
    )

    def options(self) -> dict[str, Any]:
        """Keyword arguments for `Model.stream`, validated before a model is loaded."""
        given = given_flags(self.invocation, vars(self))
        given["logit_bias"] = _logit_bias(self.logit_bias or [])
        if breakers := self.dry_sequence_breakers:
            given["dry_sequence_breakers"] = [text for text in breakers if text != "none"]
        for name, flag in (("json_schema", "--json-schema"), ("grammar", "--grammar")):
            given[name] = text_or_file(flag, given.get(name), given.pop(f"{name}_file", None))
        if given.pop("samplers", None):
            given |= only_samplers((self.samplers or "").split(";"))
        Options.parse(given)
        return given


def _logit_bias(items: list[str]) -> dict[int, float]:
    biases = {}
    for item in items:
        if not (match := re.fullmatch(r"(\d{1,9})([+-](?:\d+\.?\d*|\.\d+|inf))", item)):
            raise RequestError(
                f"--logit-bias takes ID+BIAS or ID-BIAS, such as 7-inf, not {item!r}"
            )
        biases[int(match[1])] = float(match[2])
    return biases
