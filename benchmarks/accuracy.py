"""How far llathe and llama.cpp each stray from a float model, on the same files.

    python benchmarks/accuracy.py openai-community/gpt2 gpt2-*.gguf -f text.txt --chunks 4

transformers runs the float model in float32, and its predictions become the base file that both
programs compare with. This needs the oracle extra, and llama-perplexity on PATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from llathe.cli.text_file import read_text_file
from llathe.measure.perplexity import cut_text
from llathe.measure.perplexity_base import write_base
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer

LLATHE = [sys.executable, "-c", "from llathe.cli.main import main; raise SystemExit(main())"]
COLUMNS = ("file", "KL, llathe", "KL, llama.cpp", "ratio", "PPL, llathe", "PPL, llama.cpp", "apart")


def save_float_predictions(source, text, context, most_chunks, path):
    import torch
    import transformers

    checkpoint = open_checkpoint(source)
    tokenizer = load_tokenizer(checkpoint)
    chunks = cut_text(tokenizer, text, context)[:most_chunks]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32)
    with torch.no_grad(), write_base(path, chunks, model.config.vocab_size) as save:
        for tokens in chunks.tolist():
            first = tokenizer.bos if tokenizer.wants_bos else tokens[0]
            logits = model(torch.tensor([[first, *tokens[1:-1]]])).logits[0, context // 2 :]
            save(logits.log_softmax(-1).numpy())


def measure(program, file, base, options):
    """The mean KL divergence and the perplexity."""
    command = [*program, "-m", file, "--kl-divergence", "--kl-divergence-base", base, *options]
    # llama.cpp can exit before its logging thread has printed everything.
    for _ in range(5):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if figures := re.search(
            r"PPL\(Q\) +: +(\S+).*Mean +KLD: +(\S+) ", result.stdout, re.DOTALL
        ):
            return float(figures[2]), float(figures[1])
        if result.returncode:
            break
    sys.exit(f"{program[-1]} gave no figures for {file}:\n{result.stderr[-2000:]}")


def row(file, base, options):
    divergence, perplexity = measure([*LLATHE, "perplexity"], file, base, options)
    if not Path(file).is_file():
        return file, f"{divergence:.6f}", "", "", f"{perplexity:.3f}", "", ""
    their_divergence, their_perplexity = measure(["llama-perplexity"], file, base, options)
    return (
        Path(file).stem,
        f"{divergence:.6f}",
        f"{their_divergence:.6f}",
        # The base file's own rounding is about 1e-6.
        f"{divergence / their_divergence:.3f}" if their_divergence > 1e-5 else "",
        f"{perplexity:.3f}",
        f"{their_perplexity:.3f}",
        f"{perplexity / their_perplexity - 1:+.2%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the float model: a Hugging Face folder or owner/repo")
    parser.add_argument("files", nargs="+", help="its GGUF files; only llathe runs other sources")
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("-t", "--threads", help="for both programs")
    given = parser.parse_args()
    options = ["-c", str(given.ctx_size), *(["-t", given.threads] if given.threads else [])]

    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "float.base")
        text = read_text_file(given.file)
        save_float_predictions(given.model, text, given.ctx_size, given.chunks, base)
        print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
        for file in given.files:
            print(f"| {' | '.join(row(file, base, options))} |", flush=True)


if __name__ == "__main__":
    main()
