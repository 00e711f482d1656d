"""Vocabularies that other packages apply: tiktoken's encodings, and a tokenizer.json. Imported on first use."""

import contextlib
import functools
import json
import re
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import requests
import tiktoken
from tiktoken.load import read_file

from nanocope.cli.errors import UserError, extra, require
from nanocope.data import hub
from nanocope.data.tokenization import UNUSED, Tokenizer

TIMEOUT = (10, 60)  # seconds to connect, and between bytes
GPT2_ON_HUB = {"vocab.bpe": "merges.txt", "encoder.json": "vocab.json"}  # the same bytes by other names
# A byte-level vocabulary spells a visible byte as itself, and numbers the others from U+0100.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(INVISIBLE)}


def load(name: str) -> tiktoken.Encoding:
    names = tiktoken.list_encoding_names()
    choices = ", ".join(["char", "byte", "bpe:SIZE", "hf:NAME", "like:PATH", *names])
    require(name in names, f"unknown tokenizer {name!r}; --tokenizer takes {choices}")
    # tiktoken has no setting for a mirror or a timeout, so we lend it a reader. It still checks the
    # hashes and keeps its cache, which serves later runs with no network at all.
    for reader in (fetch, fetch_from_hub) if name == "gpt2" else (fetch,):
        with mock.patch("tiktoken.load.read_file", reader), contextlib.suppress(OSError, ValueError):
            return tiktoken.get_encoding(name)
    raise UserError(
        f"cannot download or store the {name} vocabulary; point TIKTOKEN_CACHE_DIR at a writable copy of "
        "that cache from a connected machine, or prepare the data with --tokenizer=byte"
    )


def fetch(url: str) -> bytes:
    if not url.startswith(("http://", "https://")):  # a plugin's own file
        return read_file(url)
    response = requests.get(url, timeout=TIMEOUT)
    response.raise_for_status()
    return response.content


def fetch_from_hub(url: str) -> bytes:
    return hub.download("openai-community/gpt2", GPT2_ON_HUB[url.rpartition("/")[2]]).read_bytes()


def tokenizers_package() -> ModuleType:
    """Version 1.0 has another API and no trainer."""
    wanted = '"tokenizers>=0.21,<1"'
    tokenizers = extra("tokenizers", wanted)
    version = tuple(map(int, tokenizers.__version__.split(".")[:2]))
    require((0, 21) <= version < (1, 0), f"tokenizers {tokenizers.__version__} is not supported: pip install {wanted}")
    return tokenizers


class HuggingFace(Tokenizer):
    """The spec holds a whole tokenizer.json. It is parsed on first use, so that training needs no `tokenizers`."""

    @functools.cached_property
    def backend(self) -> Any:
        """Set up to give all of a text's ids, the same each time, and to read a special token's name as text."""
        content = json.loads(self.spec["json"]) | {"truncation": None, "padding": None}
        content["model"].pop("dropout", None)
        self.decoder = json.dumps(content.get("decoder"))
        self.added = {token["id"]: token["content"] for token in content["added_tokens"]}
        backend = tokenizers_package().Tokenizer.from_str(json.dumps(content))
        backend.encode_special_tokens = True
        return backend

    def encode_after(self, before: str, piece: str) -> np.ndarray:
        if before:  # SentencePiece puts a space before a text. Let `before` take it, and drop the ids of `before`.
            head, ids = self.encode_after("", before), self.encode_after("", before + piece)
            if np.array_equal(ids[: len(head)], head):
                return ids[len(head) :]
        (encoded,) = self.backend.encode_batch_fast([piece], add_special_tokens=False)  # releases the GIL
        return np.array(encoded.ids, np.uint32)

    def decode_token(self, token: int) -> bytes:
        """The package itself decodes to text, which loses a token that is part of a character."""
        spelling = self.backend.id_to_token(token)
        if spelling is None:
            return UNUSED
        if token in self.added or self.backend.decoder is None:
            return self.added.get(token, spelling).encode()
        if '"ByteLevel"' in self.decoder and all(char in BYTE_OF for char in spelling):
            return bytes(BYTE_OF[char] for char in spelling)
        if '"ByteFallback"' in self.decoder and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return self.backend.decoder.decode(["a", spelling])[1:].encode()  # decoders strip a text's first space
