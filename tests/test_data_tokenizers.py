import hashlib
import json
import random

import pytest
import tiktoken
import tiktoken.load
import tiktoken.registry
from test_data_support import TEXT, tiny_encoding
from tiktoken_ext import openai_public

from nanocope.cli.errors import UserError
from nanocope.data import tokenization, vocabulary
from nanocope.data.tokenization import EOT, characters, from_spec, named, pieces

pytest_plugins = ["test_data_support"]


@pytest.fixture(params=["byte", "char", "tiny"])
def tokenizer(request, tiny):
    if request.param == "char":
        return characters("".join(sorted(set(TEXT + EOT + "\ufffdx"))))
    return named(request.param)


def test_round_trip_through_a_json_spec(tokenizer):
    again = from_spec(json.loads(json.dumps(tokenizer.spec)))
    assert (again.spec, again.vocab_size, again.eot) == (tokenizer.spec, tokenizer.vocab_size, tokenizer.eot)
    assert again.decode(tokenizer.encode(TEXT)) == TEXT.encode()
    assert tokenizer.encode("") == []


def test_literal_end_of_text_stays_text(tokenizer):
    ids = tokenizer.encode(f"a{EOT}x")
    assert tokenizer.eot not in ids and tokenizer.decode(ids) == f"a{EOT}x".encode()


def test_lone_surrogates_are_replaced(tokenizer):
    assert tokenizer.decode(tokenizer.encode("\ud800a\udc00")).decode() == "\ufffda\ufffd"


def test_special_and_unused_ids_decode(tiny):
    assert named("byte").decode([256]) == named("tiny").decode([70_000]) == EOT.encode()
    assert named("tiny").decode([69_999]).decode() == "\ufffd"


@pytest.mark.parametrize("char", ["!", "😀"])
def test_unknown_character_is_named(char):
    with pytest.raises(UserError, match=f"'{char}'"):
        characters("ab").encode(f"a{char}b")


def test_two_million_spaces(tiny):
    text = " " * 2_000_000 + "x"
    assert tiny.decode(named("tiny").encode(text)) == text


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_cutting_keeps_the_tokens(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: {})
    words = [*"aAsé中。1/.'-_\u0301\u00a0\t\r", "'ll", "\n", "\n\n", " ", "   ", "1234", "don't"]
    encoding = tiny_encoding(getattr(openai_public, name)()["pat_str"], "".join(words), 9999)
    text = "".join(random.Random(0).choices(words, k=60_000))
    monkeypatch.setattr(tokenization, "PIECE", 150)
    cut = [piece for _, piece in pieces(text[i : i + 999] for i in range(0, len(text), 999))]
    assert max(map(len, cut)) <= 150
    assert [i for piece in cut for i in encoding.encode(piece)] == encoding.encode(text)


@pytest.fixture
def gpt2_host(server, monkeypatch, tmp_path):
    """Make gpt2 a one-file encoding whose own host answers 404, and whose cache is empty."""

    def construct():
        digest = hashlib.sha256(b"merges").hexdigest()
        tiktoken.load.read_file_cached(f"{server.url}/own/vocab.bpe", digest)
        ranks = {bytes([i]): i for i in range(256)}
        return {"name": "gpt2", "pat_str": ".", "mergeable_ranks": ranks, "special_tokens": {}}

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    monkeypatch.setattr(tiktoken.registry, "ENCODING_CONSTRUCTORS", {"gpt2": construct})
    monkeypatch.setattr(tokenization, "encoding", vocabulary.load)
    return server


@pytest.mark.parametrize("own", [{}, {"vocab.bpe": b"a proxy's page"}])
def test_gpt2_comes_from_the_hub_and_then_from_the_cache(gpt2_host, own):
    gpt2_host.files = own | {"/openai-community/gpt2/resolve/main/merges.txt": b"merges"}
    assert named("gpt2").encode("a") == [97]
    tiktoken.registry.ENCODINGS.clear()
    assert named("gpt2").encode("a") == [97] and len(gpt2_host.log) == 2


def test_gpt2_with_no_host(gpt2_host):
    gpt2 = from_spec(named("gpt2").spec)
    assert (gpt2.vocab_size, gpt2.eot, gpt2_host.log) == (50257, 50256, [])
    with pytest.raises(UserError, match="TIKTOKEN_CACHE_DIR.*--tokenizer=byte"):
        gpt2.encode("a")


def test_unknown_name():
    with pytest.raises(UserError, match="'gpt3'.*byte.*cl100k_base"):
        named("gpt3")


@pytest.mark.heavy
def test_real_gpt2():
    gpt2 = named("gpt2")
    assert gpt2.encode("Hello world") == [15496, 995]
    assert gpt2.encode(TEXT * 300) == tiktoken.get_encoding("gpt2").encode(TEXT * 300)
    assert gpt2.decode(gpt2.encode(" " * 2_000_000 + "x")) == b" " * 2_000_000 + b"x"
