"""What has been released stays: names, flags, routes, metrics and files. Additions pass."""

import csv
import json
import re

import gguf
import numpy as np
import pytest
from support import surface
from support.surface import BENCH, BENCH_FORMATS, NEEDS, PERPLEXITY, RELEASED, TEXT, run
from support.tiny import TOKENS, write_tiny_gguf

import llathe


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tiny_gguf(tmp_path / "tiny.gguf")


def broken(name, today):
    """The changes since the release that could break a program."""
    changes = []
    for subject, facts in json.loads((RELEASED / f"{name}.json").read_text()).items():
        if subject not in today:
            changes.append(f"{subject} is gone")
            continue
        lost, gained = set(facts) - set(today[subject]), set(today[subject]) - set(facts)
        changes += [f"{subject} lost {fact}" for fact in lost if not fact.startswith(NEEDS)]
        changes += [f"{subject} now {fact}" for fact in gained if fact.startswith(NEEDS)]
    return changes


def test_python_names_and_signatures(tiny):
    assert broken("python", surface.python(tiny)) == []


def test_commands_and_flags():
    assert broken("commands", surface.commands()) == []


def test_routes_and_metrics(tiny):
    assert broken("routes", surface.routes(tiny)) == []


def test_quantized_files_keep_their_types_and_keys_and_mean_the_same_to_gguf(tmp_path):
    source, files = surface.write_quantized(tmp_path)
    assert broken("quantized", surface.quantized(files)) == []
    original, written = gguf.GGUFReader(source), gguf.GGUFReader(files["Q4_K_M"])
    for key in original.fields.keys() - {"GGUF.kv_count"}:
        assert written.fields[key].contents() == original.fields[key].contents()
    weights = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in written.tensors}
    for tensor in original.tensors:
        assert np.linalg.norm(weights[tensor.name] - tensor.data) < np.linalg.norm(tensor.data) / 10

    def logits(path):
        with llathe.load(path, device="reference") as model:
            return model.logits([97, 98])

    expanded = write_tiny_gguf(tmp_path / "x.gguf", layers=1, width=256, hidden=32, tensors=weights)
    np.testing.assert_array_equal(logits(files["Q4_K_M"]), logits(expanded))


def test_a_released_perplexity_base_is_read(tiny):
    report = run(*PERPLEXITY, RELEASED / "perplexity.base", "--kl-divergence")
    assert abs(float(re.search(r"Mean +KLD: +(\S+)", report)[1])) < 1e-4
    assert "Same top p: 100.000" in report


def test_a_perplexity_base_is_written_as_released(tiny, tmp_path):
    def parse(path):
        data, start = path.read_bytes(), 20 + 4 * 6 * 2  # The header, and 2 chunks of 6 tokens.
        row = [("scale", "f4", (1,)), ("floor", "f4", (1,)), ("codes", "u2", (len(TOKENS),))]
        rows = np.frombuffer(data, row, offset=start)
        return data[:start], rows["codes"] * rows["scale"] + rows["floor"]

    (tmp_path / "text.txt").write_text(TEXT)
    run(*PERPLEXITY, "new.base", "-f", "text.txt", "-c", 6)
    old, new = parse(RELEASED / "perplexity.base"), parse(tmp_path / "new.base")
    assert new[0] == old[0]
    np.testing.assert_allclose(new[1], old[1], atol=5e-3)


@pytest.mark.parametrize("form", BENCH_FORMATS)
def test_released_bench_results_are_compared_with_todays(tiny, tmp_path, form):
    def records(path):
        text = path.read_text()
        if form == "csv":
            return list(csv.DictReader(text.splitlines()))
        return json.loads(text) if form == "json" else list(map(json.loads, text.splitlines()))

    old, new = RELEASED / f"bench.{form}", tmp_path / f"new.{form}"
    new.write_text(run(*BENCH, form))
    comparisons = json.loads(run("compare", old, new, "-o", "json"))
    for before, after, compared in zip(records(old), records(new), comparisons, strict=True):
        for field, value in before.items():
            assert type(after[field]) is type(value), field
            if field.startswith(("n_", "model_", "type_")):
                assert after[field] == value, field
        for record, side in ((before, "ts_a"), (after, "ts_b")):
            assert compared[side] == pytest.approx(float(record["avg_ts"]))
        if form != "csv":
            assert after["samples_ts"] == pytest.approx([2e9 / ns for ns in after["samples_ns"]])
