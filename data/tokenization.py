"""Text to token ids and back: by byte, by character, with a tiktoken encoding or with a tokenizer.json."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nanocope.cli.errors import UserError, require

EOT = "<|endoftext|>"
UNUSED = "\ufffd".encode()  # the text of an id that the vocabulary skips, and that a model can still draw
PIECE = 1 << 17  # characters encoded at once; tiktoken panics on a run of a million spaces
# Where to cut a long text, searched from the right. Tokenizers do not merge a word with the space after it.
# For text without spaces, there are the other places that no tiktoken encoding merges across.
WORD_END = r"(?r)(?<=\S)(?= )"
BOUNDARY = r"(?r)(?<=[\p{L}\p{N}])(?=[\t\n\p{P}])(?!')|(?<=\p{L})(?=\d)|(?<=\S\n)(?=[^\s/])"


class Tokenizer(ABC):
    """Its `spec` is plain data, which meta.json and checkpoints hold and `from_spec` reads.

    Training reads a document as `start + encode(text) + end`, and a prompt is the same without `end`.
    """

    def __init__(self, vocab_size: int, eot: int | None, **spec: Any) -> None:
        self.vocab_size, self.eot = vocab_size, eot
        self.spec: dict[str, Any] = {**spec, "vocab_size": vocab_size, "eot": eot}
        self.start: list[int] = [] if spec.get("one_text") else spec.get("start", [])  # such as Llama's <s>
        self.end = [] if eot is None or eot in self.start else [eot]
        self.pretrained: dict[str, Any] = spec.get("pretrained", {})  # the settings of the model that it came with
        self.stops = {i for i in (eot, *self.pretrained.get("ends", [])) if i is not None}  # they end a continuation

    def prompt(self, text: str) -> list[int]:
        """A text as a model reads it. An empty one is the token that stands before a document."""
        ids = self.start + self.encode(text)
        if not ids:
            ids = [self.pretrained.get("bos", self.eot or 0)]
        return ids

    def for_corpus(self, one_text: bool) -> "Tokenizer":
        """A corpus that is one long text has no beginnings from which to learn a start token."""
        return from_spec(self.spec | {"one_text": one_text}) if self.spec.get("start") else self

    def encode(self, text: str) -> list[int]:
        """A literal <|endoftext|> stays text."""
        ids: list[int] = []
        for before, piece in pieces([well_formed(text)]):
            ids += self.encode_after(before, piece).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> bytes:
        """UTF-8, which may end in the middle of a character. A token has the same bytes wherever it stands."""
        return b"".join(self.decode_token(int(token)) for token in ids)

    def load(self) -> None:
        """Fetch the vocabulary now, and not on first use."""
        self.encode("")

    @abstractmethod
    def encode_after(self, before: str, piece: str) -> np.ndarray:
        """A piece of a longer text, in which it follows the character `before`."""

    @abstractmethod
    def decode_token(self, token: int) -> bytes: ...


class Bytes(Tokenizer):
    def encode_after(self, before: str, piece: str) -> np.ndarray:
        return np.frombuffer(piece.encode(), np.uint8)

    def decode_token(self, token: int) -> bytes:
        return EOT.encode() if token == self.eot else bytes([token])


class Characters(Tokenizer):
    def __init__(self, chars: str, eot: bool, **spec: Any) -> None:
        super().__init__(len(chars) + eot, len(chars) if eot else None, name="char", chars=chars, **spec)
        self.ids = np.full(ord(max(chars, default="\0")) + 2, -1, np.int32)  # by code point
        self.ids[code_points(chars)] = np.arange(len(chars))

    def look_up(self, piece: str) -> np.ndarray:
        """With -1 for an unknown character."""
        return self.ids.take(code_points(piece), mode="clip")

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        ids = self.look_up(piece)
        if (ids < 0).any():
            char = piece[ids.argmin()]
            raise UserError(f"{char!r} (U+{ord(char):04X}) is not in this char vocabulary; leave it out")
        return ids

    def decode_token(self, token: int) -> bytes:
        return (EOT if token == self.eot else self.spec["chars"][token]).encode()


class Words(Tokenizer):
    """The vocabulary of a task, with spaces between its words, or a list of words from nanoGPT's meta.pkl."""

    def __init__(self, words: str | list[str], **spec: Any) -> None:
        self.words = words.split() if isinstance(words, str) else words
        super().__init__(len(self.words), None, name="words", words=words, **spec)

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        for word in piece.split():
            require(word in self.words, f"{word!r} is not one of this model's words: {' '.join(self.words[:30])}")
        return np.array([self.words.index(word) for word in piece.split()], np.int64)

    def decode_token(self, token: int) -> bytes:
        return self.words[token].encode() + b" "


class Ids(Tokenizer):
    """For tokens of which only the number is known. Its text is the ids themselves, with spaces between them."""

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        for word in piece.split():
            is_id = word.isdecimal() and int(word) < self.vocab_size
            require(is_id, f"this vocabulary is unknown, so give ids below {self.vocab_size} in place of {word!r}")
        return np.array([int(word) for word in piece.split()], np.int64)

    def decode_token(self, token: int) -> bytes:
        return f"{token} ".encode()


class Tiktoken(Tokenizer):
    def encode_after(self, before: str, piece: str) -> np.ndarray:
        return encoding(self.spec["name"]).encode_to_numpy(piece, disallowed_special=())

    def decode_token(self, token: int) -> bytes:
        try:
            return encoding(self.spec["name"]).decode_single_token_bytes(token)
        except KeyError:
            return UNUSED


def named(name: str) -> Tokenizer:
    if name.startswith("hf:"):
        from nanocope.hf.files import read_tokenizer

        return from_spec(read_tokenizer(name.removeprefix("hf:")))
    if name == "byte":
        return Bytes(257, 256, name=name)
    if name == "gpt2":  # known by heart, so that training needs no network
        return Tiktoken(50257, 50256, name=name)
    return Tiktoken(encoding(name).n_vocab, encoding(name).eot_token, name=name)


def characters(chars: str) -> Tokenizer:
    return Characters(chars, eot=False)


def from_spec(spec: dict[str, Any]) -> Tokenizer:
    if "json" in spec:
        from nanocope.data.vocabulary import HuggingFace

        return HuggingFace(**spec)
    settings = {key: spec[key] for key in ("settings", "pretrained") if key in spec}  # from an export
    if spec["name"] == "words":
        return Words(spec["words"], **settings)
    if spec["name"] == "char":
        return Characters(spec["chars"], spec["eot"] is not None, **settings)
    return {"byte": Bytes, "ids": Ids}.get(spec["name"], Tiktoken)(**spec)


@functools.cache
def encoding(name: str) -> Any:
    from nanocope.data.vocabulary import load  # tiktoken and requests load only when they are needed

    return load(name)


def pieces(blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Cut a text, given in blocks of any size, into short pieces that have the tokens of the whole.

    Each piece comes after the character that precedes it, which is "" for the first.
    """
    before = text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > PIECE:
            import regex  # training does without it

            window = text[start : start + PIECE]
            boundary = regex.search(WORD_END, window) or regex.search(BOUNDARY, window)
            piece = window[: boundary.start()] if boundary else window
            yield before, piece
            before = piece[-1]
            start += len(piece)
        text = text[start:]
    yield before, text


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell and UTF-8 cannot, by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
