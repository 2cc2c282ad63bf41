"""`llathe serve`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from llathe.cli import options
from llathe.cli.chatting import Chatting
from llathe.cli.sampling import given_flags
from llathe.cli.text_file import read_text_file, strip_bom
from llathe.engine.options import Options
from llathe.errors import RequestError
from llathe.server import request_limits
from llathe.server.access_control import AccessPolicy
from llathe.server.app import create_app
from llathe.server.loading import ServiceConfig, open_service
from llathe.server.process import listen, serve, tune_interpreter

KEY_VARIABLES = ["LLATHE_API_KEY", "LLAMA_API_KEY"]


def command(
    *,
    invocation: Context,
    model: options.ModelArgument = None,
    model_option: Annotated[
        str | None, Option("-m", "--model", "-hf", "--hf-repo", help="The model, given by name.")
    ] = None,
    chat_model: Annotated[str | None, Option(help="A second model, for chat.")] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[
        str | None,
        Option(envvar=KEY_VARIABLES, help="Keys that clients must give, with commas between."),
    ] = None,
    api_key_file: Annotated[Path | None, Option(help="A file with a key on each line.")] = None,
    cors_origins: Annotated[
        str, Option(help="Other sites whose pages may call, with commas between, or *.")
    ] = "",
    allow_host: Annotated[
        list[str] | None, Option(help="A name to answer to, besides localhost and addresses.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, help="Most answers that run or wait; then requests get 429.")
    ] = request_limits.QUEUE,
    replicas: Annotated[
        int | None, Option(min=1, help="Run this many copies of the model on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(help="The cluster's HOST:PORT, or auto. By default, this machine alone.")
    ] = None,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", "--predict", help="Default most tokens; -1 is no limit.")
    ] = Options.max_tokens,
    temperature: Annotated[
        float, Option("--temp", "--temperature", help="A default, like the five below.")
    ] = Options.temperature,
    top_k: int = Options.top_k,
    top_p: float = Options.top_p,
    min_p: float = Options.min_p,
    repeat_penalty: float = Options.repeat_penalty,
    seed: Annotated[int, Option("-s", "--seed")] = Options.seed,
    reasoning_budget: Annotated[
        int, Option(help="Default most tokens of reasoning; -1 is no limit.")
    ] = Options.reasoning_budget,
    chatting: Chatting,
    loading: options.Loading,
    drafting: options.Drafting,
    context: options.Context = 0,
    cache_mib: Annotated[
        int | None, Option("-cram", "--cache-ram", min=0, help="MiB for earlier prompts.")
    ] = None,
    splitter: options.Splitter = None,
    warm_up: Annotated[
        bool, Option("--warmup/--no-warmup", help="Compile kernels before the first request.")
    ] = True,
    unused_number: Annotated[
        list[int] | None,
        Option(
            *("-np", "--parallel", "--cache-reuse", "-tb", "--threads-batch", "--threads-http"),
            help="Accepted, to no effect.",
        ),
    ] = None,
    unused_flag: Annotated[
        bool,
        Option(
            *("--jinja", "--metrics", "--slots", "-cb", "--cont-batching", "-kvu", "--kv-unified"),
            *("--no-context-shift", "--no-mmap"),
            help="Accepted; this is how the server always works.",
        ),
    ] = False,
) -> None:
    """Serve a model to Tabby's, OpenAI's and llama.cpp's clients, and as a web page."""
    source = options.model_source(model, model_option)
    defaults = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repeat_penalty": repeat_penalty,
        "seed": seed,
        "reasoning_budget": reasoning_budget,
    }
    defaults = given_flags(invocation, defaults)
    Options.parse(defaults)  # Like a port that is taken, this should not wait for the model.
    keys = _keys(api_key, api_key_file)
    if ray_address and not replicas:
        raise RequestError("--ray-address needs --replicas")
    settings = {"context": context or None, "cache_mib": cache_mib, "progress": True}
    settings |= loading.arguments() | drafting.arguments() | chatting.arguments()
    config = ServiceConfig(
        source,
        chat_model,
        alias,
        splitter,
        settings,
        defaults,
        max_queue,
        warm_up,
        chatting.defaults(),
    )

    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        access = choose_access(address, keys, _split(cors_origins), allow_host or [])
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        banner = f"llathe: listening on {url}"
        if replicas:
            from llathe.server.cluster.connection import connect

            with connect(ray_address, replicas * (loading.threads or 1)) as nodes:
                from llathe.server.cluster.deployment import deploy  # This imports Ray.

                with deploy(config, replicas, nodes, port, options.say) as front:
                    serve(front.app(access), lambda: front.load, listener, banner)
        else:
            with open_service(config, options.say) as service:
                app = create_app(service, access)
                tune_interpreter()
                serve(app, lambda: service.load, listener, banner)


def choose_access(
    address: str, keys: list[str], origins: list[str], hosts: list[str]
) -> AccessPolicy:
    """The access policy for a server at `address`.

    Host names are checked if any are given, or if being on this machine is all that lets a client
    in.
    """
    local = ip_address(address).is_loopback
    if not local and not keys:
        options.say(f"warning: anyone who can reach {address} can use this server: see --api-key")
    names = [name.lower() for name in hosts] if hosts or (local and not keys) else None
    return AccessPolicy(keys, [origin.rstrip("/") for origin in origins], names)


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _keys(given: str | None, file: Path | None) -> list[str]:
    text = strip_bom(read_text_file(file)) if file else ""
    lines = map(str.strip, text.splitlines())
    keys = _split(given or "") + [line for line in lines if line and not line.startswith("#")]
    if not keys and (given is not None or file):
        raise RequestError("the API key is empty, which would let everyone in")
    return keys
