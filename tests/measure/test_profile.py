"""What a profile counts. Nothing here depends on a speed."""

import json

import pytest
from support.tiny import tiny_weights, write_tiny_gguf

from llathe.backends.program import Limits, Timing
from llathe.cli import profile as cli
from llathe.cli.main import main
from llathe.measure.profile import operators

LIMITS = Limits(10e9, {"f32": 1e9, "int16": 2e9, "int8": 4e9})
UNREACHABLE = Limits(1e15, {"f32": 1e15, "int16": 2e15, "int8": 4e15})


@pytest.fixture
def call(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "measure_limits", lambda backend: UNREACHABLE)
    model = write_tiny_gguf(tmp_path / "tiny.gguf", type="Q8_0")
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["profile", str(model), *line.split()]), *capsys.readouterr())


def test_operators_are_ranked_and_each_product_meets_its_own_limit():
    first = [Timing("norm", 0, 1, 0, 0, "f32"), Timing("up", 1, 2, 5e9, 4e9, "int8")]
    second = [Timing("up", 0, 1, 10e9, 2e9, "int16"), Timing("rope", 1, 0, 0, 0, "f32")]
    fields = "operator seconds count share cumulative_share gb_per_second bandwidth_share"
    fields += " gmac_per_second arithmetic_share"
    records = operators([first, second], LIMITS)
    assert [[record[field] for field in fields.split()] for record in records] == [
        pytest.approx(["up", 3, 2, 0.75, 0.75, 5, 0.5, 2, 2 / 3]),
        pytest.approx(["norm", 1, 1, 0.25, 1, 0, 0, 0, 0]),
        pytest.approx(["rope", 0, 1, 0, 1, 0, 0, 0, 0]),
        pytest.approx(["total", 4, 4, 1, 1, 3.75, 0.375, 1.5, 0.5]),
    ]
    assert records[-1]["operands"] == ["int16", "int8"]


def test_a_limit_is_raised_to_what_an_operator_achieved(call, monkeypatch):
    monkeypatch.setattr(
        cli, "measure_limits", lambda _: Limits(1, dict.fromkeys(LIMITS.multiply_adds, 1))
    )
    tests = json.loads(call("-p 3 -n 2 -r 1 --json")[1])["tests"]
    for share in ("bandwidth_share", "arithmetic_share"):
        highest = max(record[share] for test in tests for record in test["operators"])
        assert highest == pytest.approx(1)


def test_the_work_of_a_test_follows_from_the_model(call):
    status, output, _ = call("-p 0 -n 2 -d 5 -npl 3 -r 1 --json")
    (test,) = json.loads(output)["tests"]
    rows = {record["operator"]: record for record in test["operators"]}
    weights = 2 * tiny_weights()["blk.0.ffn_down.weight"].size
    assert (status, test["n_steps"], rows["ffn_down"]["count"]) == (0, 2, 4)
    assert rows["ffn_down"]["multiply_adds"] == 2 * 3 * weights
    assert rows["ffn_down"]["bytes"] == 2 * weights * 34 // 32
    # Layers, sequences, the keys that the two steps see, scores and values, and the width.
    assert rows["attention"]["multiply_adds"] == 2 * 3 * (6 + 7) * 2 * 64


def test_the_trace_has_the_operators_of_the_tables_within_their_steps(call, tmp_path):
    _, output, _ = call("-p 3 -n 2 -ub 2 -r 1 --trace trace.json")
    assert "limits: 1000000.0 GB/s; GMAC/s 1000000 in f32, 2000000 in int16, 4000000 in" in output
    totals = [line.split("|") for line in output.splitlines() if line.startswith("| total")]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == ["pp3", "tg2"]
    for track, total in enumerate(totals, 1):
        spans = [event for event in events if event["tid"] == track and event["ph"] == "X"]
        steps = [span for span in spans if span["name"].startswith("step")]
        inner = [span for span in spans if span not in steps]
        assert (len(steps), len(inner)) == (2, int(total[5]))
        ends = [span["ts"] + span["dur"] for span in inner]
        assert all(end <= span["ts"] + 1e-6 for end, span in zip(ends, inner[1:], strict=False))
        assert ends[-1] == pytest.approx(steps[1]["ts"] + steps[1]["dur"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-p 0 -n 0", "nothing to measure"),
        ("-npl 0", "at least 1"),
        ("-t 0", "threads must be"),
        ("--trace absent/trace.json", "no folder absent"),
    ],
)
def test_a_mistake_is_one_message(call, line, cause):
    status, output, errors = call(line)
    assert (status, output) == (1, "")
    assert cause in errors
