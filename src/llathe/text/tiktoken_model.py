"""Reads `tiktoken.model`, the vocabulary of Kimi and Moonlight, which lists no merges.

Each line has a token's bytes in base64 and its id. Of all adjacent symbols, the pair that makes the
token with the lowest id merges first.
"""

from base64 import b64decode
from pathlib import Path

from llathe.errors import ModelError
from llathe.formats.file import ModelFile
from llathe.text.bpe import merge, spell
from llathe.text.pre_tokenizers import PreTokenizer
from llathe.text.vocabulary import TokenType, Vocabulary, list_tokens


def read_tiktoken_model(path: Path, pre_tokenizer: PreTokenizer) -> Vocabulary:
    file = ModelFile(path)
    file.refuse_wrong_format()
    lines = map(bytes.split, filter(None, file.head(file.size).splitlines()))
    try:
        tokens, kinds = list_tokens(
            {int(index): spell(b64decode(token, validate=True)) for token, index in lines}
        )
    except ValueError:
        raise ModelError(f"{path} is cut short or is not a tiktoken vocabulary") from None
    return Vocabulary(
        tokens=tokens, kinds=kinds, scores=scores_by_id(len(tokens)), pre_tokenizer=pre_tokenizer
    )


def scores_by_id(count: int) -> range:
    """Scores that make lower ids merge first."""
    return range(0, -count, -1)


def derive_merges(vocabulary: Vocabulary) -> list[str]:
    """Merges that give the same ids: for each token, the last pair left when its text is merged.

    A token forms from that pair in any word, since nothing outside it has taken part by then.
    """
    pairs = zip(vocabulary.tokens, vocabulary.kinds, strict=True)
    ids = {token: index for index, (token, kind) in enumerate(pairs) if kind == TokenType.NORMAL}

    def parts(token: str) -> list[str]:
        return merge(token, lambda a, b: None if a + b == token else ids.get(a + b))

    return [" ".join(pair) for pair in map(parts, ids) if len(pair) == 2]
