"""Text to token ids and back: tokenizers, chat templates and streaming detokenization."""

from llathe.text.folder import vocabulary_metadata
from llathe.text.stream import TextStream
from llathe.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer", "vocabulary_metadata"]
