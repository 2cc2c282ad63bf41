"""`llathe perplexity`, against its definitions worked out in float64."""

import re
import struct

import numpy as np
import pytest
from support.forward import exact_logits
from support.tiny import BOS, write_tiny_gguf

from llathe.cli.main import main
from llathe.measure.perplexity_base import Base, write_base
from llathe.models import open_checkpoint

# No two of these letters merge, so each is its own token. Three chunks of 21 leave some over.
TEXT = "".join(np.random.default_rng(0).choice(list("bcdfgklmps"), 70))
CHUNKS = np.frombuffer(TEXT[:63].encode(), np.uint8).reshape(3, 21).astype(int)


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with `model.gguf` and `text`. Gives status, output, errors."""
    monkeypatch.chdir(tmp_path)
    write_tiny_gguf(tmp_path / "model.gguf", padding=1)
    (tmp_path / "text").write_text(TEXT)

    def call(line):
        status = main(["perplexity", "--device=reference", "--kv=f32", "-c", "21", *line.split()])
        return status, *capsys.readouterr()

    return call


def expected(path, chunks=CHUNKS):
    """Log-probabilities at the scored positions, and the next tokens' among them."""
    logits = [exact_logits(open_checkpoint(path), chunk.tolist())[10:20] for chunk in chunks]
    rows = np.concatenate(logits, dtype=float)
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    return rows, rows[np.arange(len(rows)), chunks[:, 11:].ravel()]


def figures(output, label):
    line = next(line for line in output.splitlines() if line.startswith(label))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line.removeprefix(label))]


def with_error(samples):
    return np.array([samples.mean(), samples.std(ddof=1) / len(samples) ** 0.5])


@pytest.mark.parametrize(("flags", "count"), [("", 3), ("--chunks 2", 2), ("--chunks 9", 3)])
def test_perplexity_of_the_second_halves(call, flags, count):
    status, output, _ = call(f"-m model.gguf -f text {flags}")
    loss, error = with_error(-expected("model.gguf", CHUNKS[:count])[1])
    assert (status, output.count("[")) == (0, count)
    assert figures(output, "Final") == pytest.approx(np.exp(loss) * np.array([1, error]), 1e-5)


def test_a_bos_starts_the_text_and_replaces_each_later_first_token(call, tmp_path):
    write_tiny_gguf(tmp_path / "bos.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    chunks = np.array([BOS, *TEXT[:62].encode()]).reshape(3, 21)
    _, output, _ = call("bos.gguf -f text --kl-divergence-base base")
    np.testing.assert_array_equal(Base(tmp_path / "base").chunks, chunks)
    chunks[:, 0] = BOS
    perplexity = np.exp(-expected("bos.gguf", chunks)[1].mean())
    assert figures(output, "Final")[0] == pytest.approx(perplexity, 1e-5)


def test_utf_16_text_scores_the_same(call, tmp_path):
    (tmp_path / "wide").write_text(TEXT, "utf-16")
    assert call("model.gguf -f wide") == call("model.gguf -f text")


def test_divergence_from_a_base(call, tmp_path):
    write_tiny_gguf(tmp_path / "small.gguf", type="Q4_0", padding=1)
    assert call("model.gguf -f text --kl-divergence-base base")[0] == 0
    status, output, _ = call("small.gguf --kl-divergence-base base --kl-divergence -c 512")
    (base, base_next), (rows, rows_next) = expected("model.gguf"), expected("small.gguf")
    divergences = (np.exp(base) * (base - rows)).sum(1)
    shifts = 100 * (np.exp(rows_next) - np.exp(base_next))
    assert status == 0
    for label, values, tolerance in [
        ("Mean    KLD", with_error(divergences), 1e-5),
        ("Maximum KLD", [divergences.max()], 3e-5),
        ("95.0%   KLD", [np.percentile(divergences, 95)], 3e-5),
        ("Mean ln(PPL(Q)/PPL(base))", with_error(base_next - rows_next), 1e-4),
        ("Mean    Δp", with_error(shifts), 1e-3),
        ("Same top p", with_error(100.0 * (base.argmax(1) == rows.argmax(1))), 1e-3),
    ]:
        assert figures(output, label) == pytest.approx(values, abs=tolerance), label
    assert figures(output, "RMS Δp")[0] == pytest.approx(np.mean(shifts**2) ** 0.5, abs=1e-3)


def test_a_base_keeps_log_probabilities_down_to_sixteen_below_the_best(tmp_path):
    rows = np.array([[-1e-3, -7, -40], np.log([1 / 3] * 3)], np.float32)
    with write_base(tmp_path / "base", np.zeros((1, 5), np.int32), 3) as save:
        save(rows)
    rows[0, 2] = -16.001
    np.testing.assert_allclose(list(Base(tmp_path / "base").rows(0)), rows, atol=8 / 65535 + 1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a text file"),
        ("-f absent", "cannot read absent"),
        ("-f text -c 36", "has 70 tokens, but chunks of 36 need at least 72"),
        ("-f text --chunks 0", "--chunks must be"),
        ("--kl-divergence", "needs the file"),
        ("--kl-divergence --kl-divergence-base text", "not a base file"),
        ("-f text --kl-divergence-base text", "exists and is not a base file"),
        ("-f text --kl-divergence-base absent/base", "cannot write"),
    ],
)
def test_mistakes(call, tmp_path, line, message):
    status, output, errors = call(f"model.gguf {line}")
    assert (status, output) == (1, "")
    assert message in errors
    assert (tmp_path / "text").read_text() == TEXT


def test_a_base_that_is_damaged_or_for_another_model_is_refused(call, tmp_path):
    call("model.gguf -f text --kl-divergence-base base")
    whole = (tmp_path / "base").read_bytes()

    def patched(offset, form, value):
        return whole[:offset] + struct.pack(form, value) + whole[offset + 4 :]

    write_tiny_gguf(tmp_path / "other.gguf")
    cases = [("model", whole[:size], "cut short") for size in (8, 19, 20, 271, len(whole) - 1)]
    cases += [
        ("model", patched(at, "i", size), "damaged")
        for at in (8, 12, 16, 20)
        for size in (-1, 2**31 - 1)
    ]
    cases += [("model", patched(at, "f", np.nan), "damaged in chunk 1") for at in (272, 276)]
    for name, data, message in [*cases, ("other", whole, "vocabulary of 273 tokens")]:
        (tmp_path / "base").write_bytes(data)
        status, _, errors = call(f"{name}.gguf --kl-divergence --kl-divergence-base base")
        assert status == 1
        assert message in errors
