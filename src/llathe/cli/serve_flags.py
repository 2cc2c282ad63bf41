"""The groups of flags that only `llathe serve` has."""

from ipaddress import ip_address
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

from llathe.cli.flags import Option
from llathe.cli.sampling import Sampling
from llathe.cli.text_file import read_text_file, strip_bom
from llathe.engine.options import Options
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.server.access_control import AccessPolicy
from llathe.server.connections import ConnectionLimits
from llathe.server.loading import MODELS, Say
from llathe.server.logs import start_log
from llathe.text.grammars.limits import Limits

KEY_VARIABLES = ["LLATHE_API_KEY", "LLAMA_API_KEY"]
SECONDS: dict[str, Any] = {"min": 0.001, "max": 10**9, "metavar": "SECONDS"}


class Models(Frozen):
    sources: Annotated[
        list[str] | None,
        Option(
            "-m", "--model", "-hf", "--hf-repo", help="A model, given by name. Repeat for more."
        ),
    ] = None
    aliases: Annotated[
        list[str] | None, Option("-a", "--alias", help="The model's name; with several, in order.")
    ] = None
    chat_model: Annotated[str | None, Option(help="The model for chats that name none.")] = None
    models_dir: Annotated[
        list[Path] | None, Option(help="Serve the models in this folder and its subfolders.")
    ] = None
    models_max: Annotated[int, Option(min=0, help="Most models loaded at once; 0 is any.")] = MODELS
    models_memory: Annotated[
        int | None, Option(min=1, help="MiB for loaded models; by default 3/4 of the memory.")
    ] = None

    def config(self, argument: str | None) -> dict[str, Any]:
        """Fields of ServiceConfig. `argument` is a model that was given with no flag."""
        sources, aliases = [argument] * (argument is not None) + (self.sources or []), self.aliases
        if not all(sources):
            raise RequestError("a model's name is empty")
        if len(aliases := aliases or []) > len(sources):
            raise RequestError("each --alias names one of the models that -m gives")
        for folder in (folders := [folder.expanduser() for folder in self.models_dir or []]):
            if not folder.is_dir():
                raise RequestError(f"--models-dir: there is no folder {folder}")
        (model, alias), *others = [*zip_longest(sources, aliases)] or [(None, None)]
        return {
            "model": model,
            "alias": alias,
            "others": others,
            "chat_model": self.chat_model,
            "folders": folders,
            "most_models": self.models_max or None,
            "memory_budget": self.models_memory and self.models_memory << 20,
        }


class Defaults(Sampling):
    """Options for the requests that do not set them."""

    max_tokens: Annotated[
        int,
        Option(
            *("-n", "--n-predict", "--predict", "--max-tokens"),
            help="Most tokens; -1 is no limit. Like the sampling flags, a default for requests.",
        ),
    ] = Options.max_tokens


class Access(Frozen):
    api_key: Annotated[
        str | None,
        Option(envvar=KEY_VARIABLES, help="Keys that clients must give, with commas between."),
    ] = None
    api_key_file: Annotated[Path | None, Option(help="A file with a key on each line.")] = None
    cors_origins: Annotated[
        str, Option(help="Other sites whose pages may call, with commas between, or *.")
    ] = ""
    allow_host: Annotated[
        list[str] | None, Option(help="A name to answer to, besides localhost and addresses.")
    ] = None
    ssl_cert_file: Annotated[Path | None, Option(help="A PEM certificate chain, for TLS.")] = None
    ssl_key_file: Annotated[Path | None, Option(help="Its private key.")] = None

    def _keys(self) -> list[str]:
        given, file = self.api_key, self.api_key_file
        text = strip_bom(read_text_file(file)) if file else ""
        lines = map(str.strip, text.splitlines())
        keys = _split(given or "") + [line for line in lines if line and not line.startswith("#")]
        if not keys and (given is not None or file):
            raise RequestError("the API key is empty, which would let everyone in")
        return keys

    def policy(self, address: str, say: Say) -> AccessPolicy:
        """For a server at `address`. Host names are checked if any are given, or if being on this
        machine is all that lets a client in.
        """
        keys, hosts, local = self._keys(), self.allow_host or [], ip_address(address).is_loopback
        if not local and not keys:
            say(f"warning: anyone who can reach {address} can use this server: see --api-key")
        names = [name.lower() for name in hosts] if hosts or (local and not keys) else None
        return AccessPolicy(keys, [x.rstrip("/") for x in _split(self.cors_origins)], names)


class Connections(Frozen):
    max_connections: Annotated[
        int, Option(min=1, help="At this many, a new one replaces an idle one or gets 503.")
    ] = ConnectionLimits.connections
    header_timeout: Annotated[
        float, Option(**SECONDS, help="Seconds to send a request's headers.")
    ] = ConnectionLimits.header_seconds
    body_timeout: Annotated[float, Option(**SECONDS, help="Seconds to send its body.")] = (
        ConnectionLimits.body_seconds
    )
    keep_alive_timeout: Annotated[
        float, Option(**SECONDS, help="Seconds for which a connection may be idle.")
    ] = ConnectionLimits.idle_seconds
    timeout: Annotated[
        float,
        Option(
            *("-to", "--timeout"),
            **SECONDS,
            help="Seconds for which a client may read nothing, and the most to send a request.",
        ),
    ] = ConnectionLimits.unread_seconds

    def limits(self) -> ConnectionLimits:
        return ConnectionLimits(
            connections=self.max_connections,
            header_seconds=min(self.header_timeout, self.timeout),
            body_seconds=min(self.body_timeout, self.timeout),
            idle_seconds=self.keep_alive_timeout,
            unread_seconds=self.timeout,
        )


class Schemas(Frozen):
    """The depths have ceilings, as the stack that the grammar library recurses on is fixed."""

    schema_max_characters: Annotated[
        int, Option(min=1, help="In a request's schemas or grammar.")
    ] = Limits.characters
    schema_max_parts: Annotated[
        int, Option(min=1, help="Values in them, or a grammar's literals, names and operators.")
    ] = Limits.parts
    schema_max_depth: Annotated[
        int, Option(min=1, max=Limits.schema_depth, help="Of subschemas and $refs.")
    ] = Limits.schema_depth
    schema_max_properties: Annotated[
        int, Option(min=1, max=Limits.properties, help="In one object.")
    ] = Limits.properties
    schema_max_constant: Annotated[
        int, Option(min=1, max=Limits.constant, help="Characters in a constant or a property name.")
    ] = Limits.constant
    grammar_max_depth: Annotated[
        int, Option(min=1, max=Limits.grammar_depth, help="Of a grammar's rules and groups.")
    ] = Limits.grammar_depth
    schema_timeout: Annotated[
        float, Option(**SECONDS, help="Seconds to compile a schema or a grammar.")
    ] = Limits.seconds

    def limits(self) -> Limits:
        return Limits(
            characters=self.schema_max_characters,
            parts=self.schema_max_parts,
            schema_depth=self.schema_max_depth,
            properties=self.schema_max_properties,
            constant=self.schema_max_constant,
            grammar_depth=self.grammar_max_depth,
            seconds=self.schema_timeout,
        )


class Logging(Frozen):
    verbose: Annotated[
        bool,
        Option("-v", "--verbose", "--log-verbose", help="Also log arrivals and health checks."),
    ] = False
    log_file: Annotated[Path | None, Option(help="Append the log to this file too.")] = None
    log_jsonl: Annotated[bool, Option(help="Log a JSON object on each line.")] = False
    log_disable: Annotated[bool, Option("--log-disable", help="Log nothing on standard error.")] = (
        False
    )

    def start(self) -> None:
        start_log(
            verbose=self.verbose,
            file=self.log_file,
            json_lines=self.log_jsonl,
            terminal=not self.log_disable,
        )


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
