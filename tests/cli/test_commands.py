import csv
import io
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.hub import no_network
from support.tiny import tiny_weights, write_tiny_gguf, write_tiny_mixtral

import llathe
from llathe.cli.main import COMMANDS, main
from llathe.cli.options import number_list

SAMPLING = "-n 12 -s 4 --temp 1.1 --top-k 30 --top-p 0.9 --min-p 0.01 --ignore-eos"
OPTIONS = {"max_tokens": 12, "seed": 4, "temperature": 1.1, "ignore_eos": True}
OPTIONS |= {"top_k": 30, "top_p": 0.9, "min_p": 0.01}
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and pipes")


@pytest.fixture(autouse=True)
def no_hub():
    """A mistyped model may look like a repository's name."""
    with no_network():
        yield


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("cli") / "tiny.gguf")


@pytest.fixture(scope="module")
def model(path):
    with llathe.load(path) as model:
        yield model


@pytest.fixture
def call(path, capsys, monkeypatch):
    """Runs a command line, in which MODEL is the tiny model. Gives status, output and errors."""

    def call(line, stdin=b"", terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        sys.stdin.isatty = lambda: terminal
        status = main([word.replace("MODEL", str(path)) for word in shlex.split(line)])
        return status, *capsys.readouterr()

    return call


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(call, name):
    assert name in call("--help")[1]
    status, output, _ = call(f"{name} -h")
    assert (status, output.split()[:3]) == (0, ["Usage:", "llathe", name])


def test_the_manual_lists_every_command():
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text("utf-8")
    assert [name for name in COMMANDS if f"| [`{name}`](" not in manual] == []


@pytest.mark.parametrize(
    "arguments",
    [
        "MODEL héllo",
        "-m MODEL héllo",
        "-m MODEL -p héllo",
        "MODEL",
        "MODEL -t1 -- héllo",
        "MODEL -fa héllo -t 1 -c 64 -b 8 -ub 4 -ctk f16 -ctv F16",
        "MODEL -fa on héllo -ngl 0",
    ],
)
def test_run_streams_the_chat_answer_and_then_timings(call, model, arguments):
    piped = b"" if "héllo" in arguments else "\ufeffhéllo".encode()
    status, output, errors = call(f"run {SAMPLING} {arguments}", piped)
    assert (status, output) == (0, model.chat([user("héllo")], **OPTIONS).text + "\n")
    assert all(word in errors for word in (model.backend, "load", "prompt", "decode 11 tokens"))


def test_run_warns_of_a_context_past_the_models_own(call):
    status, _, errors = call("run MODEL Hi -n 1 -c 99999")
    assert status == 0
    assert "a context of 99999 is past the model's own" in errors


def test_run_imports_no_library_that_its_request_does_not_need(path):
    program = "import sys; from llathe.cli.main import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", program, "run", path, "hi", "--raw", "-n", "1"]
    modules = set(subprocess.check_output(command, input="", text=True, errors="replace").split())
    assert "llathe.engine.engine" in modules
    unneeded = "llguidance jinja2 gguf huggingface_hub rich fastapi pydantic prompt_toolkit"
    own = "formats.local_models formats.folder engine.infill backends.gpu cli.interactive"
    assert not modules & {*unneeded.split(), "markdown_it"}
    assert not modules & {f"llathe.{name}" for name in own.split()}


def test_run_raw_reads_a_file_as_it_is(call, model, tmp_path):
    (tmp_path / "prompt").write_bytes(b"a\r\nb\n")
    output = call(f"run MODEL --raw -f '{tmp_path / 'prompt'}' {SAMPLING}")[1]
    assert output == model.generate("a\r\nb\n", **OPTIONS).text + "\n"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--typical 0.3", {"typical_p": 0.3}),
        ("--tfs 0.3", {"tfs_z": 0.3}),
        ("--repeat-penalty 9 --repeat-last-n 30", {"repeat_penalty": 9, "repeat_last_n": 30}),
        ("--top-nsigma 0.5", {"top_n_sigma": 0.5}),
        ("--xtc-probability 1 --xtc-threshold 0.01", {"xtc_probability": 1, "xtc_threshold": 0.01}),
        ("--presence-penalty -3", {"presence_penalty": -3}),
        ("--frequency-penalty -3", {"frequency_penalty": -3}),
        (
            "--mirostat 2 --mirostat-ent 3 --mirostat-lr 0.9",
            {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.9},
        ),
        ("-l 97+3.5 --logit-bias 98-inf --no-speculate", {"logit_bias": {97: 3.5, 98: -math.inf}}),
        ("""-j '{"type": "string"}'""", {"json_schema": {"type": "string"}}),
        ("-jf MODEL.json", {"json_schema": {"type": "string"}}),
        ("--grammar 'root ::= [a-c]+'", {"grammar": "root ::= [a-c]+"}),
        ("--grammar-file MODEL.gbnf", {"grammar": "root ::= [a-c]+"}),
    ],
)
def test_each_sampling_flag_is_its_option(call, model, path, flags, options):
    path.with_suffix(".gguf.json").write_text('{"type": "string"}', "utf-8-sig")
    path.with_suffix(".gguf.gbnf").write_text("root ::= [a-c]+\r\n", "utf-16")
    expected = model.generate("hi", max_tokens=12, seed=4, **options).text
    assert expected != model.generate("hi", max_tokens=12, seed=4).text
    assert call(f"run MODEL hi --raw -n 12 -s 4 {flags}")[:2] == (0, expected + "\n")


def test_reasoning_goes_to_standard_error(call, model, tmp_path):
    template = "{{ messages[0].content }}<think>"
    path = write_tiny_gguf(tmp_path / "t.gguf", metadata={"tokenizer.chat_template": template})
    thoughts = model.generate("hi<think>", **OPTIONS).text.strip()
    _, output, errors = call(f"run '{path}' hi {SAMPLING}")
    assert thoughts and errors.startswith(thoughts) and output == "\n"


def test_the_template_its_variables_and_the_reasoning_format_are_flags(call, model, tmp_path):
    template = "{{ mood }}{{ messages[0].content }}<think>"
    (file := tmp_path / "chat.jinja").write_text(template)
    expected = "<think>" + model.generate("calmhi<think>", **OPTIONS).text + "\n"
    flags = f"""{SAMPLING} --chat-template-kwargs '{{"mood": "calm"}}' --reasoning-format none"""
    for given in (f"--chat-template '{template}'", f"--chat-template-file '{file}'"):
        assert call(f"run MODEL hi {given} {flags}")[:2] == (0, expected)


@pytest.mark.parametrize("command", ["run absent.gguf hi", "serve absent.gguf"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--chat-template chat.jinja", "must be Jinja text"),
        ("--chat-template chatml --chat-template-file x", "not both"),
        ("--chat-template-kwargs [1]", "must be an object"),
        ("--chat-template-kwargs {", "not valid JSON"),
        ("--reasoning-format hidden", "one of auto, deepseek, none"),
    ],
)
def test_a_bad_chat_flag_is_refused_before_the_model_is_opened(call, command, flags, cause):
    status, _, errors = call(f"{command} {flags}")
    assert status == 1 and cause in errors


def test_a_conversation_keeps_its_history_and_survives_a_mistake(call, model):
    typed = b"one\n\n" + b"x" * 500 + b"\nno\ntwo\n"
    status, output, errors = call(f"run MODEL -c 200 -sys Hi {SAMPLING}", typed, terminal=True)
    history = [{"role": "system", "content": "Hi"}, user("one")]
    first = model.chat(history, **OPTIONS).text
    second = model.chat([*history, {"role": "assistant", "content": first}, user("two")], **OPTIONS)
    assert (status, output) == (0, f"{first}\n{second.text}\n")
    assert "the context holds 200" in errors


def test_only_a_full_context_is_explained_as_one(call, tmp_path):
    template = "{{ raise_exception('give me some context') }}"
    path = write_tiny_gguf(tmp_path / "t.gguf", metadata={"tokenizer.chat_template": template})
    errors = call(f"run '{path}'", b"hi\n", terminal=True)[2]
    assert "give me some context" in errors and "is full" not in errors


@pytest.mark.parametrize("terminal", [False, True])
def test_a_model_without_a_template_points_to_raw(call, tmp_path, terminal):
    path = write_tiny_gguf(tmp_path / "t.gguf", metadata={"tokenizer.chat_template": None})
    status, _, errors = call(f"run '{path}'", b"hi\n", terminal)
    assert status == 1 and "add --raw" in errors and "--chat-template" in errors


@pytest.mark.parametrize("command", ["run", "tokenize"])
def test_closed_standard_input_is_one_message(path, capsys, monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", None)
    assert main([command, str(path)]) == 1
    assert "standard input is closed" in capsys.readouterr().err


@posix
def test_a_pipe_that_closes_before_a_short_output_is_no_complaint(path):
    reader, writer = os.pipe()
    os.close(reader)
    program = "import sys; from llathe.cli.main import main; sys.exit(main())"
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-c", program, "tokenize", path, "hi"],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize(("terminal", "shown"), [(True, "?"), (False, "語")])
def test_what_the_locale_cannot_spell_is_lost_only_on_a_terminal(
    path, monkeypatch, terminal, shown
):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    sys.stdout.isatty = lambda: terminal
    assert main(["run", str(path), "Hi", "--grammar", 'root ::= "語"']) == 0
    assert sys.stdout.buffer.getvalue().decode().strip() == shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "no command 'frobnicate'"),
        ("run", "name a model"),
        ("run MODEL.missing hi", "tiny.gguf.missing"),
        ("run MODEL ''", "empty"),
        ("run MODEL", "not valid UTF-8"),
        ("run MODEL hi", "not valid UTF-8"),
        ("run MODEL hi -ngl many", "-ngl takes"),
        ("run MODEL hi -ot exps", "PATTERN=DEVICE"),
        ("run MODEL hi -ot '(exps=CPU'", "not a regular expression"),
        ("run MODEL hi --color=red", "on, off or auto"),
        ("run MODEL hi --lora-scaled a.gguf", "FILE:SCALE"),
        ("run MODEL hi --image cat.png", "only text"),
        ("run -hff a.gguf", "which -hf names"),
        ("pull llama3.2", "not a name on the Hugging Face hub"),
        ("run MODEL -f MODEL.missing", "No such file"),
        ("run MODEL hi -p ho", "one prompt"),
        ("run MODEL hi -c 4", "context holds 4"),
        ("run MODEL hi --temp nan", "temperature"),
        ("run MODEL hi -t 0", "threads"),
        ("run MODEL hi -ctk f16 -ctv q8_0", "one cache type"),
        ("run MODEL hi --device tpu", "device"),
        ("run MODEL hi --raw -sys x", "--raw"),
        ("run MODEL hi -l 7", "ID+BIAS"),
        ("run MODEL hi -l 9999+1", "9999"),
        ("run MODEL hi -j '{'", "json_schema must be a JSON object"),
        ("run MODEL hi --grammar 'root ::= x'", "no rule named x"),
        ("run MODEL hi --grammar x --grammar-file MODEL", "not both"),
        ("bench", "name a model"),
        ("bench MODEL -p 0 -n 0", "nothing to measure"),
        ("bench MODEL -p many", "-p takes numbers"),
        ("bench MODEL -p 8-4", "empty"),
        ("bench MODEL -p 0-4*2", "over 10000 values"),
        ("bench MODEL -ub 0", "at least 1"),
        ("bench MODEL -pg 4", "two numbers"),
        ("bench MODEL -ctk f8 -o json", "kv must be"),
        ("batched-bench MODEL -c 10 -npp 8 -ntg 8 -npl 1", "16 tokens, but -c is 10"),
        ("info --asm out", "name a model"),
        ("info MODEL --isa avx2", "--asm"),
        ("info MODEL --asm MODEL.out --isa z80", "z80"),
    ],
)
def test_a_mistake_is_one_message(call, line, message):
    status, output, errors = call(line, b"caf\xe9" * ("UTF-8" in message))
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


@pytest.mark.parametrize(
    "line",
    [
        "run MODEL hi --bogus",
        "run MODEL -hx",
        "run MODEL hi -n",
        "run MODEL hi -n x",
        "bench -o xml",
    ],
)
def test_a_bad_flag_shows_the_usage(call, line):
    status, output, errors = call(line)
    assert (status, output, errors[:6]) == (2, "", "Usage:")


def test_number_lists():
    expected = [1, 4, 5, 6, 8, 16, 32, 100, 250, 7]
    assert number_list("-p", ["1,4-6,8-40*2,100-300+150", "7"]) == expected


@pytest.mark.parametrize(
    ("form", "parse"),
    [
        ("json", json.loads),
        ("jsonl", lambda text: [json.loads(line) for line in text.splitlines()]),
        ("csv", lambda text: list(csv.DictReader(io.StringIO(text)))),
    ],
)
def test_bench_crosses_its_lists(call, form, parse):
    line = f"bench -m MODEL -t 1,2 -p 4 -n 0,2 -pg 3,1 -d 0,5 -r 2 -fa 0,1 -o {form} -oe {form}"
    status, output, errors = call(line)
    fields = ("n_threads", "n_depth", "n_prompt", "n_gen")
    tests = [(t, d, *shape) for t in (1, 2) for d in (0, 5) for shape in ((4, 0), (0, 2), (3, 1))]
    assert [tuple(int(record[name]) for name in fields) for record in parse(output)] == tests
    assert all(float(record["avg_ts"]) > 0 for record in parse(output))
    assert (status, errors) == (0, output)


def test_bench_prints_a_table_and_needs_no_tokenizer(call, tmp_path):
    absent = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("model", "tokens", "merges"))
    bare = write_tiny_gguf(tmp_path / "bare.gguf", metadata=absent)
    lines = call(f"bench '{bare}' -p 4 -n 2 -ub 2 -r 1")[1].splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert titles == ["model", "size", "params", "backend", "threads", "n_ubatch", "test", "t/s"]
    assert [(row[0], row[-2]) for row in rows] == [("llama F32", "pp4"), ("llama F32", "tg2")]


def test_batched_bench_skips_what_does_not_fit(call):
    line = "batched-bench -m MODEL -t 2 -c 30 -npp 4 -ntg 2 -npl 1,4,16 --output-format jsonl"
    status, output, errors = call(line)
    records = [json.loads(line) for line in output.splitlines()]
    assert [(record["pl"], record["n_kv"]) for record in records] == [(1, 6), (4, 24)]
    assert (status, "skipping 1" in errors) == (0, True)
    assert "S_TG t/s" in call("batched-bench MODEL -npp 4 -ntg 2 -npl 2 -pps")[1]


def test_info_describes_the_machine_and_the_model(call, model):
    facts = json.loads(call("info MODEL --json")[1])
    assert (f"cpu {facts['tier']}", facts["threads"]) == (model.backend, model.threads)
    expected = {"layers": 2, "width": 64, "mlp_width": 96, "heads": 4, "kv_heads": 2}
    expected |= {"kv_bytes_per_token": 256}
    expected |= {"weight_bytes": sum(x.nbytes for x in tiny_weights().values())}
    assert {name: facts["model"][name] for name in expected} == expected
    assert facts["threads_reason"] in call("info")[1]
    assert "4 of size 16" in call("info -m MODEL")[1]


def test_info_counts_only_the_chosen_experts_as_active(call, tmp_path):
    path = write_tiny_mixtral(tmp_path / "mixture.gguf", experts=5)
    facts = json.loads(call(f"info '{path}' --json")[1])["model"]
    idle = 2 * (5 - 2) * 3 * 96 * 64  # Layers, experts, matrices, and a matrix's weights.
    assert facts["parameters"] - facts["active_parameters"] == idle
    assert facts["weight_bytes"] - facts["active_weight_bytes"] == 4 * idle
    assert "5 of width 96, 2 for each token" in call(f"info '{path}'")[1]
    assert "for each token" not in call("info MODEL")[1]


def test_info_says_which_longrope_factors_the_context_chooses(call, tmp_path):
    factors = tiny_weights()["output_norm.weight"][:8]
    tensors = {f"rope_factors_{length}.weight": factors for length in ("long", "short")}
    path = write_tiny_gguf(tmp_path / "phi.gguf", tensors=tensors)
    assert "LongRoPE uses its short factors" in call(f"info '{path}'")[1]
    assert "LongRoPE uses its long factors" in call(f"info '{path}' -c 2049")[1]


def test_info_writes_assembly(call, tmp_path):
    assert call(f"info MODEL --asm '{tmp_path / 'asm'}' --isa avx2")[0] == 0
    assert any("vfmadd" in file.read_text() for file in (tmp_path / "asm").glob("*.s"))


def test_ctrl_c_is_recognized_behind_the_error_of_an_interrupted_wait(monkeypatch):
    def wait(*_):
        with (condition := threading.Condition()):
            condition.release()  # As `Condition.wait` does before it guards against exceptions.
            raise cause

    monkeypatch.setattr("llathe.cli.main._dispatch", wait)
    cause = KeyboardInterrupt
    assert main(["bench"]) == 130
    cause = ValueError
    with pytest.raises(RuntimeError, match="un-acquired lock"):
        main(["bench"])


@posix
@pytest.mark.parametrize(
    ("line", "end", "status"),
    [
        ("run hi --ignore-eos -c 1000000", lambda process: process.stdout.close(), 1),
        ("run hi --ignore-eos -c 1000000", lambda process: process.send_signal(signal.SIGINT), 130),
        ("bench -p 1,1000000 -n 0", lambda process: process.send_signal(signal.SIGINT), 130),
    ],
)
def test_ctrl_c_and_a_closed_pipe_end_an_endless_command_quietly(path, line, end, status):
    # A background job inherits an ignored SIGINT.
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
    code += "from llathe.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *line.split(), "-m", str(path)]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.read(1)
            end(process)
            note = b"llathe: a context of 1000000 is past the model's own 2048\n"
            assert (process.wait(60), process.stderr.read().removeprefix(note)) == (status, b"")
        finally:
            process.kill()
