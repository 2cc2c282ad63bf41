import io
import json

import pytest
from support.tiny import BOS, EOS, write_tiny_gguf

from llathe.cli.main import main


@pytest.fixture
def tokenize(tmp_path, capsys):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.pre": "brand-new"}
    model = write_tiny_gguf(tmp_path / "tiny.gguf", layers=1, metadata=metadata)

    def run(*arguments, splitter=("--splitter", "gpt-2")):
        """The ids if they were asked for, else the output; on failure, the message."""
        words = [str(model if word == "MODEL" else word) for word in arguments]
        status = main(["tokenize", *words, *splitter])
        out, err = capsys.readouterr()
        assert bool(status) == bool(err) != bool(out)
        return err or (json.loads(out) if "--ids" in words else out)

    return run


def test_pieces(tokenize):
    assert tokenize("MODEL", " the\né", "--no-bos").splitlines() == [
        *["   258 -> ' the'", r"    10 -> '\n'", r"   195 -> b'\xc3'", r"   169 -> b'\xa9'"]
    ]


def test_ways_to_give_the_model_and_the_text(tokenize, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"x\r\n")))
    text = "x\r\n"
    for words in ["MODEL", text], ["-m", "MODEL", text], ["-m", "MODEL", "-p", text], ["MODEL"]:
        assert tokenize(*words, "--ids") == [BOS, 120, 13, 10]
    assert tokenize("MODEL", "", "--ids") == [BOS]


def test_control_tokens_are_parsed_on_request(tokenize):
    assert tokenize("MODEL", "<|im_end|>", "--ids") == [BOS, *b"<|im_end|>"]
    assert tokenize("MODEL", "<|im_end|>", "--ids", "--special") == [BOS, EOS]


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le"],
)
def test_files(tokenize, tmp_path, encoding):
    text, path = "café\\n\r\n", tmp_path / "text"
    path.write_bytes(text.encode(encoding))
    expected = text.encode(encoding if encoding == "utf-8-sig" else "utf-8")
    assert tokenize("MODEL", "-f", path, "--ids", "--no-bos") == list(expected)


def test_the_splitter_is_also_called_the_pre_tokenizer(tokenize):
    assert tokenize("MODEL", "x", "--ids", splitter=("--pre-tokenizer", "gpt-2")) == [BOS, *b"x"]


def test_mistakes(tokenize, tmp_path):
    path = tmp_path / "text"
    assert "cannot read" in tokenize("MODEL", "-f", path)
    path.write_bytes("café au lait".encode("cp1252"))
    assert "not valid UTF-8 at byte 3" in tokenize("MODEL", "-f", path)
    assert "give one text" in tokenize("MODEL", "x", "-f", path)
    assert "unknown splitter 'brand-new'" in tokenize("MODEL", "x", splitter=())
