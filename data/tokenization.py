"""Text to token ids and back: by byte, by character, or with a tiktoken encoding."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nanocope.cli.errors import UserError, require

EOT = "<|endoftext|>"
PIECE = 1 << 17  # characters encoded at once; tiktoken panics on a run of a million spaces
# Places that no tiktoken encoding merges across, searched from the right.
BOUNDARY = r"(?r)(?<=\S)(?= )|(?<=[\p{L}\p{N}])(?=[\t\n\p{P}])(?!')|(?<=\p{L})(?=\d)|(?<=\S\n)(?=[^\s/])"


class Tokenizer(ABC):
    """Equal specs mean the same tokenizer."""

    def __init__(self, vocab_size: int, eot: int | None, **spec: str) -> None:
        self.vocab_size, self.eot = vocab_size, eot
        self.spec: dict[str, Any] = {**spec, "vocab_size": vocab_size, "eot": eot}

    def encode(self, text: str) -> list[int]:
        """A literal <|endoftext|> stays text."""
        return [i for piece in pieces([well_formed(text)]) for i in self.encode_piece(piece).tolist()]

    def decode(self, ids: Iterable[int]) -> bytes:
        """UTF-8, which may end in the middle of a character."""
        return b"".join(EOT.encode() if i == self.eot else self.decode_token(i) for i in map(int, ids))

    def load(self) -> None:  # noqa: B027
        """Fetch the vocabulary now, and not on first use."""

    @abstractmethod
    def encode_piece(self, piece: str) -> np.ndarray: ...

    @abstractmethod
    def decode_token(self, token: int) -> bytes: ...


class Bytes(Tokenizer):
    def encode_piece(self, piece: str) -> np.ndarray:
        return np.frombuffer(piece.encode(), np.uint8)

    def decode_token(self, token: int) -> bytes:
        return bytes([token])


class Characters(Tokenizer):
    def __init__(self, chars: str, eot: bool) -> None:
        super().__init__(len(chars) + eot, len(chars) if eot else None, name="char", chars=chars)
        self.ids = np.full(ord(max(chars, default="\0")) + 2, -1, np.int32)  # by code point
        self.ids[code_points(chars)] = np.arange(len(chars))

    def look_up(self, piece: str) -> np.ndarray:
        """With -1 for an unknown character."""
        return self.ids.take(code_points(piece), mode="clip")

    def encode_piece(self, piece: str) -> np.ndarray:
        ids = self.look_up(piece)
        if (ids < 0).any():
            char = piece[ids.argmin()]
            raise UserError(f"{char!r} (U+{ord(char):04X}) is not in this char vocabulary; leave it out")
        return ids

    def decode_token(self, token: int) -> bytes:
        return self.spec["chars"][token].encode()


class Words(Tokenizer):
    """A task's vocabulary: words with spaces between them."""

    def __init__(self, words: str) -> None:
        self.words = words.split()
        super().__init__(len(self.words), None, name="words", words=words)

    def encode_piece(self, piece: str) -> np.ndarray:
        for word in piece.split():
            require(word in self.words, f"{word!r} is not one of this task's words: {' '.join(self.words[:30])}")
        return np.array([self.words.index(word) for word in piece.split()], np.int64)

    def decode_token(self, token: int) -> bytes:
        return self.words[token].encode() + b" "


class Tiktoken(Tokenizer):
    def load(self) -> None:
        encoding(self.spec["name"])

    def encode_piece(self, piece: str) -> np.ndarray:
        return encoding(self.spec["name"]).encode_to_numpy(piece, disallowed_special=())

    def decode_token(self, token: int) -> bytes:
        try:
            return encoding(self.spec["name"]).decode_single_token_bytes(token)
        except KeyError:  # some encodings leave ids unused, and a model can still draw them
            return "\ufffd".encode()


def named(name: str) -> Tokenizer:
    if name == "byte":
        return Bytes(257, 256, name=name)
    if name == "gpt2":  # known by heart, so that training needs no network
        return Tiktoken(50257, 50256, name=name)
    return Tiktoken(encoding(name).n_vocab, encoding(name).eot_token, name=name)


def characters(chars: str) -> Tokenizer:
    return Characters(chars, eot=False)


def from_spec(spec: dict[str, Any]) -> Tokenizer:
    if spec["name"] == "words":
        return Words(spec["words"])
    if spec["name"] == "char":
        return Characters(spec["chars"], spec["eot"] is not None)
    return (Bytes if spec["name"] == "byte" else Tiktoken)(**spec)


@functools.cache
def encoding(name: str) -> Any:
    from nanocope.data.vocabulary import load  # tiktoken and requests load only when they are needed

    return load(name)


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut a text, given in blocks of any size, into short pieces that have the tokens of the whole."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > PIECE:
            import regex  # training does without it

            boundary = regex.search(BOUNDARY, text[start : start + PIECE])
            stop = start + (boundary.start() if boundary else PIECE)
            yield text[start:stop]
            start = stop
        text = text[start:]
    yield text


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell and UTF-8 cannot, by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
