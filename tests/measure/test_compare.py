"""Comparisons of files and programs whose speeds are made up, so nothing depends on a clock."""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.tiny import write_tiny_gguf

from llathe.cli.main import main
from llathe.measure import plot
from llathe.measure.compare import Comparison, interleave_runs
from llathe.measure.describe import build

posix = pytest.mark.skipif(os.name != "posix", reason="runs a script by its first line")

BENCH = """
import json, sys
def main(arguments):
    print(*arguments, file=open("calls", "a"))
    print(json.dumps({{"model_filename": "m", "n_prompt": 1, "n_gen": 0, "avg_ts": {speed}}}))
if __name__ == "__main__":
    main(sys.argv[1:])
"""


@pytest.fixture
def call(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def result(speeds, prompt=8, model="a/m.gguf", **settings):
    shape = {"n_prompt": prompt, "n_gen": 0, "n_depth": 0}
    return {"model_filename": model, **shape, **settings, "samples_ts": speeds}


def write(name, *records, encoding="utf-8"):
    Path(name).write_text("\n".join(map(json.dumps, records)), encoding)


def rows(output, *fields):
    return [[record[field] for field in fields] for record in json.loads(output)]


def git(*arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    return subprocess.check_output(["git", *who, *arguments], text=True).strip()


def program(name, text):
    Path(name).write_text(f"#!{sys.executable}\n{text}")
    Path(name).chmod(0o755)


def test_sides_take_turns_and_each_round_is_a_ratio():
    # The machine slows from round to round, and B is twice as fast in two of three.
    order, speeds = [], {"a": iter([100, 50, 10]), "b": iter([200, 150, 20])}
    a, b = (lambda test, side=side: order.append(side) or next(speeds[side]) for side in "ab")
    record = interleave_runs(a, b, {}, 3).record
    assert "".join(order) == "abbaab"
    assert [record[f"speedup{end}"] for end in ("", "_low", "_high")] == [2, 2, 3]
    assert (record["ts_a"], record["ts_b"]) == (50, 150)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_matched_by_test_and_settings(call, encoding):
    old = [result([10, 20], n_threads=1), result([40], n_threads=1), result([50], n_threads=2)]
    new = [result([25], n_threads=2), result([30, 60], n_threads=1), result([1], 9, n_threads=1)]
    write("a.jsonl", *(r | {"build_commit": "old"} for r in old), encoding=encoding)
    new = [r | {"build_commit": "new", "model_filename": "C:\\m.gguf"} for r in new]
    Path("b.json").write_text(json.dumps(new))
    _, output, errors = call("compare a.jsonl b.json -o json")
    fields = "build_commit", "n_threads", "speedup", "speedup_low", "speedup_high"
    assert rows(output, *fields) == [["old / new", 1, 2.25, 0.75, 6], ["old / new", 2, *3 * [0.5]]]
    assert errors.endswith("left out: 1\n")
    header, _, *lines = call("compare a.jsonl b.json")[1].replace(" ", "").splitlines()
    assert header == "|n_threads|test|t/sa.jsonl|t/sb.json|speed-up|range|"
    assert lines == ["|1|pp8|20.00|45.00|2.25|0.75-6.00|", "|2|pp8|50.00|25.00|0.50|unknown|"]


def test_a_setting_of_one_file_alone_keeps_its_results_apart(call):
    write("a.jsonl", result([10], repack=True), result([20], repack=False))
    write("b.jsonl", result([40]))
    output = call("compare a.jsonl b.jsonl -o json")[1]
    assert rows(output, "repack", "speedup") == [[1, 4], [0, 2]]


def test_models_of_one_name_are_kept_apart(call):
    write("a.jsonl", result([10], model="v1/m.gguf"), result([20], model="v2/m.gguf"))
    output = call("compare a.jsonl a.jsonl -o json")[1]
    assert rows(output, "model", "ts_a") == [["v1/m.gguf", 10], ["v2/m.gguf", 20]]


def test_what_bench_writes_can_be_compared_and_queried(call):
    write_tiny_gguf(Path("it's.gguf"))
    line = """bench "it's.gguf" -p 2,3 -n 0 -r 2 --device reference"""
    _, table, lines = call(f"{line} -o csv -oe jsonl")
    Path("a.csv").write_text(table)
    Path("b.jsonl").write_text(lines)
    speeds = [json.loads(line)["avg_ts"] for line in lines.splitlines()]
    output = call("compare a.csv b.jsonl -o json")[1]
    assert rows(output, "n_prompt", "ts_a") == [[2, speeds[0]], [3, speeds[1]]]

    _, script, lines = call(f"{line} -o sql -oe jsonl")
    database = sqlite3.connect(":memory:")
    database.executescript(2 * script)
    stored = database.execute("SELECT model_filename, n_prompt, avg_ts FROM llama_bench").fetchall()
    database.close()
    records = map(json.loads, lines.splitlines())
    assert stored == 2 * [("it's.gguf", r["n_prompt"], pytest.approx(r["avg_ts"])) for r in records]


def test_revisions_run_their_own_code_and_leave_the_working_tree_alone(call, monkeypatch):
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "nothing")
    folder = Path("src/llathe/cli").absolute()
    folder.mkdir(parents=True)
    for name in ("../__init__.py", "__init__.py", "bench.py"):
        (folder / name).touch()
    for speed in (10, 30):
        (folder / "main.py").write_text(BENCH.format(speed=speed))
        git("add", "src")
        git("commit", "-q", "-m", "change")
    commit = git("rev-parse", "--short", "HEAD")
    assert build(folder.parents[1]) == (commit, 3)
    (folder / "main.py").write_text("not committed")
    assert build(folder.parents[1]) == (f"{commit}-dirty", 3)

    monkeypatch.chdir("src")
    output = call("compare HEAD~1 HEAD -m m -n 0 --rounds 2 -o json")[1]
    assert rows(output, "samples_a", "samples_b", "speedup") == [[[10, 10], [30, 30], 3]]
    assert (folder / "main.py").read_text() == "not committed"
    assert git("rev-parse", "--short", "HEAD") == commit
    assert "has no `llathe bench`" in call("compare HEAD~2 HEAD -m m")[2]


@posix
def test_llathe_runs_against_a_program_that_gets_llama_benchs_flags(call):
    write_tiny_gguf(Path("m.gguf"))
    program("peer", BENCH.format(speed=7))
    flags = "-m m.gguf -p 0 -n 0 -pg 3,2 -d 4 -t 1 --rounds 1 -r 2 -o json"
    output = call(f"compare peer llathe {flags} --flags-a '-fa off' --flags-b '-dev reference'")[1]
    ((name, theirs, ours, speedup),) = rows(output, "a", "ts_a", "ts_b", "speedup")
    assert (name, theirs, speedup) == ("peer -fa off", 7, ours / 7)
    assert Path("calls").read_text() == (
        "-r 2 -fa off -m m.gguf -t 1 -b 2048 -ub 512 -d 4 -ctk f16 -ctv f16 -p 0 -n 0 -o jsonl "
        "-pg 3,2\n"
    )


@posix
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("good.jsonl llathe", "'llathe' is not one"),
        ("good.jsonl absent.jsonl", "'absent.jsonl' is not one"),
        ("good.jsonl good.jsonl -p 4", "takes no test flags"),
        ("good.jsonl other.jsonl", "no test in common"),
        ("good.jsonl empty.csv", "holds no results"),
        ("good.jsonl cut.json", "is not bench's json"),
        ("good.jsonl table.md", "no field 'model_filename'"),
        ("good.jsonl zero.jsonl", "not a positive number"),
        ("llathe llathe", "name a model"),
        ("nonesuch llathe -m m", "not a file, a program or a revision"),
        ("failing llathe -m m", "cannot load"),
        ("failing llathe -m m --flags-a '\"'", "cannot read the flags"),
        ("failing llathe -m m -p 1,2 --plot p.gif", ".png or .svg"),
        ("failing llathe -m m -p 1,2 --plot absent/p.png", "no folder absent"),
        ("failing llathe -m m -p 1,2 --plot p.png", 'pip install "matplotlib'),
    ],
)
def test_a_mistake_is_one_message(call, monkeypatch, line, cause):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write("good.jsonl", result([1]))
    write("other.jsonl", result([1], prompt=9))
    write("zero.jsonl", result([0]))
    for name, text in {"empty.csv": "", "cut.json": "[{", "table.md": "| a |\n| - |"}.items():
        Path(name).write_text(text)
    program("failing", "raise SystemExit('cannot load')")
    status, output, errors = call(f"compare {line}")
    assert (status, output) == (1, "")
    assert cause in errors


def test_a_plot_has_a_panel_for_each_sweep(tmp_path):
    pytest.importorskip("matplotlib")
    comparisons = [
        Comparison(
            {"model": "m", "n_prompt": prompt, "n_gen": 4 - prompt, "n_depth": depth},
            [depth, depth + 1, depth + 9],
            [prompt + 1],
            paired=False,
        )
        for depth in (512, 0, 64)
        for prompt in (4, 0)
    ]
    drawing = plot.Plot(tmp_path / "p.png", [comparison.test for comparison in comparisons])
    first, second = drawing.draw(comparisons, ["old", "new"]).axes
    assert (first.get_title(), second.get_title()) == ("m, pp4", "m, tg4")
    assert {line.get_label(): line.get_xydata().tolist() for line in first.lines} == {
        "old": [[0, 1], [64, 65], [512, 513]],
        "new": [[0, 5], [64, 5], [512, 5]],
    }


def test_a_plots_suffix_is_its_format(call):
    pytest.importorskip("matplotlib")
    write("one.jsonl", result([1]))
    assert "several values" in call("compare one.jsonl one.jsonl --plot p.png")[2]
    write("a.jsonl", result([1], 1), result([2], 2))
    for name in ("p.png", "p.svg"):
        assert call(f"compare a.jsonl a.jsonl --plot {name}")[0] == 0
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
