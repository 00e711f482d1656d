"""Load a tiktoken encoding, even where tiktoken's own host is out of reach."""

import contextlib
from unittest import mock

import requests
import tiktoken
from tiktoken.load import read_file

from nanocope.cli.errors import UserError, require
from nanocope.data import hub

TIMEOUT = (10, 60)  # seconds to connect, and between bytes
GPT2_ON_HUB = {"vocab.bpe": "merges.txt", "encoder.json": "vocab.json"}  # the same bytes by other names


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
