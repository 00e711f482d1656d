"""Text to token ids and back: by byte, by character, with a tiktoken encoding or with a tokenizer.json."""

import functools
import json
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nanocope.cli.errors import UserError, extra, require
from nanocope.data import hub

EOT = "<|endoftext|>"
PIECE = 1 << 17  # characters encoded at once; tiktoken panics on a run of a million spaces
# Where to cut a long text, searched from the right. Tokenizers do not merge a word with the space after it.
# For text without spaces, there are the other places that no tiktoken encoding merges across.
WORD_END = r"(?r)(?<=\S)(?= )"
BOUNDARY = r"(?r)(?<=[\p{L}\p{N}])(?=[\t\n\p{P}])(?!')|(?<=\p{L})(?=\d)|(?<=\S\n)(?=[^\s/])"
# A byte-level vocabulary spells a visible byte as itself, and numbers the others from U+0100.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(INVISIBLE)}


class Tokenizer(ABC):
    """Its `spec` is plain data, which meta.json and checkpoints hold and `from_spec` reads."""

    def __init__(self, vocab_size: int, eot: int | None, **spec: Any) -> None:
        self.vocab_size, self.eot = vocab_size, eot
        self.spec: dict[str, Any] = {**spec, "vocab_size": vocab_size, "eot": eot}

    def encode(self, text: str) -> list[int]:
        """A literal <|endoftext|> stays text."""
        ids: list[int] = []
        for before, piece in pieces([well_formed(text)]):
            ids += self.encode_after(before, piece).tolist()
        return ids

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        """A piece of a longer text, in which it follows the character `before`."""
        return self.encode_piece(piece)

    def decode(self, ids: Iterable[int]) -> bytes:
        """UTF-8, which may end in the middle of a character."""
        return b"".join(EOT.encode() if i == self.eot else self.decode_token(i) for i in map(int, ids))

    def start_ids(self) -> list[int]:
        """What a model expects before a text, such as Llama's <s>. `encode` adds nothing."""
        return []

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
    """The vocabulary of a task, with spaces between its words, or a list of words from nanoGPT's meta.pkl."""

    def __init__(self, words: str | list[str]) -> None:
        self.words = words.split() if isinstance(words, str) else words
        super().__init__(len(self.words), None, name="words", words=words)

    def encode_piece(self, piece: str) -> np.ndarray:
        for word in piece.split():
            require(word in self.words, f"{word!r} is not one of this model's words: {' '.join(self.words[:30])}")
        return np.array([self.words.index(word) for word in piece.split()], np.int64)

    def decode_token(self, token: int) -> bytes:
        return self.words[token].encode() + b" "


class Ids(Tokenizer):
    """For tokens of which only the number is known. Its text is the ids themselves, with spaces between them."""

    def encode_piece(self, piece: str) -> np.ndarray:
        for word in piece.split():
            is_id = word.isdecimal() and int(word) < self.vocab_size
            require(is_id, f"this vocabulary is unknown, so give ids below {self.vocab_size} in place of {word!r}")
        return np.array([int(word) for word in piece.split()], np.int64)

    def decode_token(self, token: int) -> bytes:
        return f"{token} ".encode()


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


class HuggingFace(Tokenizer):
    """The spec holds a whole tokenizer.json. The `tokenizers` package is imported on first use."""

    @functools.cached_property
    def backend(self) -> Any:
        return parse_tokenizer(self.spec["json"])

    @functools.cached_property
    def decoder_json(self) -> str:
        return json.dumps(json.loads(self.spec["json"]).get("decoder"))

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        return {i: token.content for i, token in self.backend.get_added_tokens_decoder().items()}

    def load(self) -> None:
        self.encode("")

    def start_ids(self) -> list[int]:
        encoded = self.backend.encode("a", add_special_tokens=True)
        return encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)]

    def encode_piece(self, piece: str) -> np.ndarray:
        (encoded,) = self.backend.encode_batch_fast([piece], add_special_tokens=False)  # releases the GIL
        return np.array(encoded.ids, np.uint32)

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        if not before:
            return self.encode_piece(piece)
        # SentencePiece puts a space before a text. Let `before` take it, and drop the ids of `before`.
        head, ids = self.encode_piece(before), self.encode_piece(before + piece)
        return ids[len(head) :] if np.array_equal(ids[: len(head)], head) else self.encode_piece(piece)

    def decode(self, ids: Iterable[int]) -> bytes:
        """A token has the same bytes wherever it stands, so SentencePiece's first word keeps its space."""
        return b"".join(map(self.decode_token, map(int, ids)))

    def decode_token(self, token: int) -> bytes:
        if token in self.added_tokens:
            return self.added_tokens[token].encode()
        spelling = self.backend.id_to_token(token)
        if spelling is None:  # an unused id
            return "\ufffd".encode()
        # The package decodes to text, which loses a token that is part of a character.
        if '"ByteLevel"' in self.decoder_json and all(char in BYTE_OF for char in spelling):
            return bytes(BYTE_OF[char] for char in spelling)
        if '"ByteFallback"' in self.decoder_json and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if self.backend.decoder is None:
            return spelling.encode()
        return self.backend.decoder.decode(["a", spelling])[1:].encode()  # decoders strip a text's first space


def tokenizers_package() -> ModuleType:
    """Version 1.0 has another API and no trainer."""
    wanted = '"tokenizers>=0.21,<1"'
    tokenizers = extra("tokenizers", wanted)
    version = tuple(map(int, tokenizers.__version__.split(".")[:2]))
    require((0, 21) <= version < (1, 0), f"tokenizers {tokenizers.__version__} is not supported: pip install {wanted}")
    return tokenizers


def parse_tokenizer(text: str) -> Any:
    """A tokenizer.json, set up to give all of a text's ids, the same each time, and no special ones."""
    tokenizers = tokenizers_package()
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the package raises nothing narrower
        advice = 'get it again, or: pip install --upgrade "tokenizers<1"'
        raise UserError(f"cannot read this tokenizer.json ({error}); {advice}") from error
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # as text
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    if isinstance(backend.model, tokenizers.models.Unigram):
        # It would pick a special token like any other. No text matches one behind a space, since spaces become ▁.
        model = json.loads(text)["model"]
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        vocab = [(f" {token}" if token in special else token, score) for token, score in model["vocab"]]
        backend.model = tokenizers.models.Unigram(vocab, model["unk_id"], model.get("byte_fallback", False))
    return backend


def from_json(name: str, text: str, eot: str | int | None) -> HuggingFace:
    """From the text of a tokenizer.json, and its end-of-text token or that token's id."""
    ids = parse_tokenizer(text).get_vocab()
    eot_id = ids.get(eot) if isinstance(eot, str) else eot
    require(eot is None or eot_id in ids.values(), f"{name} ends texts with {eot!r}, which its tokenizer.json lacks")
    return HuggingFace(max(ids.values()) + 1, eot_id, name=name, json=text)


def named(name: str) -> Tokenizer:
    if name.startswith("hf:"):
        source = name.removeprefix("hf:")
        content = hub.read_json(hub.model_file(source, "tokenizer.json"))
        return from_json(name, json.dumps(content, separators=(",", ":")), hub.end_of_text(source))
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
    if spec["name"] == "byte":
        return Bytes(**spec)
    if spec["name"] == "ids":
        return Ids(**spec)
    return HuggingFace(**spec) if "json" in spec else Tiktoken(**spec)


def same_tokenizer(first_spec: dict[str, Any], second_spec: dict[str, Any]) -> bool:
    """Whether ids mean the same to both, and text gets the same ids, whatever the two are called."""
    if first_spec == second_spec:
        return True
    first, second = from_spec(first_spec), from_spec(second_spec)
    if (first.vocab_size, first.eot) != (second.vocab_size, second.eot):
        return False
    ordinary = [i for i in range(first.vocab_size) if i != first.eot]
    if any(first.decode_token(i) != second.decode_token(i) for i in ordinary):
        return False

    # The same tokens may still be merged by other rules. Try them all, with numbers and runs of white space.
    text = first.decode(ordinary).decode(errors="ignore")
    known = set(text)
    text += "".join(char for char in "It's 1234567.89,  I'LL\n\n\t\tsay:\r\n    (x)  \n" if char in known)
    return first.encode(text) == second.encode(text)


def require_same_tokenizer(
    checkpoint_spec: dict[str, Any], data_spec: dict[str, Any], data_name: str, checkpoint: str | Path = "CHECKPOINT"
) -> None:
    """`checkpoint` is where the model came from: a file, a run's folder, or a name such as gpt2."""
    if same_tokenizer(checkpoint_spec, data_spec):
        return
    name = checkpoint_spec["name"]
    if name in ("words", "ids"):
        remedy = "choose the task or data that the model was trained on"
    else:
        # A vocabulary that was made from a corpus, or read from a folder, is surest to be found in the checkpoint.
        stored = name.startswith(("char", "bpe:")) or (name.startswith("hf:") and Path(checkpoint).exists())
        flag = shlex.quote(f"--tokenizer=like:{checkpoint}" if stored else f"--tokenizer={name}")
        remedy = f"prepare the text again: python data/prepare_text.py PATH {flag} --out_dir=data/NEW"
    raise UserError(
        f"the checkpoint's tokenizer ({name}, {checkpoint_spec['vocab_size']:,} ids) differs from that of "
        f"{data_name} ({data_spec['name']}, {data_spec['vocab_size']:,} ids); {remedy}"
    )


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
