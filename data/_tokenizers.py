"""Text to token ids and back: by byte, by character, or with a tiktoken encoding."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

from _errors import UserError, require
from data._download import hub

if TYPE_CHECKING:
    import tiktoken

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

    def encode_piece(self, piece: str) -> np.ndarray:
        ids = self.ids.take(code_points(piece), mode="clip")
        if (ids < 0).any():
            char = piece[ids.argmin()]
            raise UserError(f"{char!r} (U+{ord(char):04X}) is not in this char vocabulary; leave it out")
        return ids

    def decode_token(self, token: int) -> bytes:
        return self.spec["chars"][token].encode()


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


def characters(chars: str, eot: bool = False) -> Tokenizer:
    return Characters(chars, eot)


def from_spec(spec: dict[str, Any]) -> Tokenizer:
    if spec["name"] == "char":
        return characters(spec["chars"], spec["eot"] is not None)
    return (Bytes if spec["name"] == "byte" else Tiktoken)(**spec)


@functools.cache
def encoding(name: str) -> "tiktoken.Encoding":
    import tiktoken

    names = tiktoken.list_encoding_names()
    require(name in names, f"unknown tokenizer {name!r}; --tokenizer takes char, byte, {', '.join(names)}")
    try:
        try:
            return tiktoken.get_encoding(name)
        except (OSError, ValueError):  # no connection, or a proxy's page in place of the file
            if name != "gpt2":
                raise
            return gpt2_from_hub()
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot download the {name} vocabulary ({type(error).__name__}); point TIKTOKEN_CACHE_DIR at "
            "a copy of that cache from a connected machine, or prepare the data with --tokenizer=byte"
        ) from error


def gpt2_from_hub() -> "tiktoken.Encoding":
    """Hugging Face holds the very files that tiktoken pins. They go into tiktoken's cache."""
    import tiktoken.load
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(
        f"{hub()}/openai-community/gpt2/resolve/main/merges.txt",
        f"{hub()}/openai-community/gpt2/resolve/main/vocab.json",
        "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
        "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    )
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={EOT: 50256})


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut a text, given in blocks of any size, into short pieces that have the tokens of the whole."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > PIECE:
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
