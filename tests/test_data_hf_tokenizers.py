"""Tokenizers that come as a tokenizer.json, and how a text is framed. None of this needs transformers."""

import json
import random
import sys

import pytest
from random_models import TEXT, build_tokenizer, random_model, save_run, tokenizer_spec
from support import flags, load

from nanocope import sample
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text, tokenization
from nanocope.data.compatibility import require_same_tokenizer, same_tokenizer
from nanocope.data.loader import open_dataset
from nanocope.data.tokenization import characters, from_spec, named

tokenizers = pytest.importorskip("tokenizers")
pytest_plugins = ["support"]
UNSEEN = "Ünseen 中文 </s> 🦀\0\r\n  <0x41> end "
KINDS = ["byte level", "metaspace", "prepend", "unigram"]
DOCUMENTS = [f"ok, Line {i}" for i in range(300)]


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_comes_back_token_by_token(kind):
    backend = build_tokenizer(kind)
    backend.enable_truncation(5)
    backend.enable_padding(length=999)
    tokenizer = from_spec(tokenizer_spec(backend))
    text = TEXT + UNSEEN
    if kind == "unigram":  # it matches these as it does any other token
        text = text.replace("<0x41>", "").replace("</s>", "")
    ids = tokenizer.encode(text)
    space = "" if kind == "byte level" else " "
    assert b"".join(tokenizer.decode([i]) for i in ids) == (space + text).encode()
    assert 0 not in ids and 1 not in ids and tokenizer.decode([1]) == b"</s>"


@pytest.mark.parametrize("kind", KINDS[:3])
def test_pieces_get_the_ids_of_the_whole(kind, monkeypatch):
    backend = build_tokenizer(kind)
    text = "".join(random.Random(0).choices([*TEXT.split(" "), *[" "] * 99, "\n\n", "中"], k=3000))
    monkeypatch.setattr(tokenization, "PIECE", 300)
    assert from_spec(tokenizer_spec(backend)).prompt(text) == backend.encode(text).ids


def test_tokenizers_are_compared_by_what_they_do():
    backend, splitters = build_tokenizer("byte level"), tokenizers.pre_tokenizers
    first = tokenizer_spec(backend)
    assert not same_tokenizer(first, first | {"eot": 0})
    backend.post_processor = None
    assert same_tokenizer(first, tokenizer_spec(backend, start=[], vocab_size=999))
    backend.pre_tokenizer = splitters.Sequence([splitters.Digits(True), backend.pre_tokenizer])
    assert not same_tokenizer(first, tokenizer_spec(backend))
    assert not same_tokenizer(characters("abc").spec, characters("abd").spec)


def test_a_refusal_names_the_flag(tmp_path):
    theirs = tokenizer_spec(build_tokenizer("byte level"))
    for spec, checkpoint, flag in [
        (named("gpt2").spec, tmp_path, "gpt2"),
        (characters("ab").spec, tmp_path, f"like:{tmp_path}"),
        (theirs, "hf:org/model", "hf:org/model"),
        (theirs, tmp_path, f"like:{tmp_path}"),
    ]:
        with pytest.raises(UserError, match="differs from that of mine .byte, 257 ids") as refusal:
            require_same_tokenizer(spec, named("byte").spec, "mine", checkpoint)
        assert f"--tokenizer={flag}" in str(refusal.value)


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    """Data in the tokens of a model's checkpoint, which is returned too."""
    monkeypatch.setitem(sys.modules, "transformers", None)

    def prepared(name, one_text=False, earlier_release=False, **keys):
        spec = tokenizer_spec(build_tokenizer("byte level"), **keys)
        if earlier_release:  # its tokenizer.json adds <s>, but its data had none
            del spec["start"]
        model = save_run(tmp_path / f"{name}-model", random_model(from_spec(spec)), from_spec(spec)) / "best.pt"
        source = tmp_path / ("text.txt" if one_text else "documents.jsonl")
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
        prepare_text.main([str(source), *flags(tokenizer=f"like:{model}", out_dir=tmp_path / name)])
        return tmp_path / name, model

    return prepared


def training_ids(folder):
    tokens = open_dataset(folder).train
    return tokens.read(0, len(tokens)).tolist()


@pytest.mark.parametrize("kind", ["prepend", "byte level"])
def test_preparing_keeps_the_ids_of_the_whole(kind, tmp_path, monkeypatch):
    backend = build_tokenizer(kind)
    backend.add_tokens([f"unused{i}" for i in range(66_000 if kind == "byte level" else 0)] + ["café"])
    tokenizer = from_spec(tokenizer_spec(backend))
    model = save_run(tmp_path / "run", random_model(tokenizer, n_embd=4), tokenizer)
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    monkeypatch.setattr(tokenization, "PIECE", 50)
    prepare_text.main([str(tmp_path / "a.txt"), *flags(tokenizer=f"like:{model}", out_dir=tmp_path / "data")])
    ids = training_ids(tmp_path / "data")
    assert ids == backend.encode(TEXT[: int(0.9 * len(TEXT))], add_special_tokens=False).ids
    assert kind == "prepend" or max(ids) > 65_535


@pytest.mark.parametrize(
    "keys, before",
    [
        ({}, [1, 0]),
        ({"start": [1]}, [1]),
        ({"start": [], "pretrained": {"bos": 0}}, [1]),
        ({"earlier_release": 1}, [1]),
    ],
    ids=["added", "the same as the end", "only declared", "earlier release"],
)
def test_a_model_is_prompted_as_its_documents_began(prepared, fit, keys, before):
    data, _ = prepared("data", **keys)
    model, tokenizer = sample.load(fit(dataset=data, max_iters=40, lr_decay_iters=40, batch_size=4, n_layer=1))
    ids, first = training_ids(data), tokenizer.encode("ok")[0]
    assert all(ids[i - len(before) : i] == before for i in range(2, len(ids)) if ids[i] == first)
    assert tokenizer.prompt("") == before[-1:]
    assert sample.complete(model, tokenizer, [""], 9, 0)[0].startswith("ok, Line")


def test_a_fine_tune_starts_a_text_as_its_data_does(prepared, fit, capsys):
    def prompt_after(name, model, data):
        spec = load(fit(name, init_from=model, dataset=data, n_head=4, npos=6, max_iters=1))["tokenizer"]
        return from_spec(spec).prompt("")

    new_data, new_model = prepared("new", pretrained={"bos": 0})
    old_data, old_model = prepared("old", earlier_release=True)
    assert prompt_after("a", new_model, new_data) == prompt_after("b", old_model, new_data) == [0]
    assert "no start token" not in capsys.readouterr().err
    assert prompt_after("c", new_model, old_data) == [1] and "no start token" in capsys.readouterr().err

    # One long text has no beginnings. A new model gets no start token from it, and a trained one keeps its own.
    book, _ = prepared("book", one_text=True)
    assert 0 not in training_ids(book) and prompt_after("d", new_model, book) == [0]
    tokenizer = from_spec(load(fit("e", dataset=book, max_iters=1))["tokenizer"])
    assert tokenizer.prompt("ok") == tokenizer.encode("ok") and tokenizer.for_corpus(one_text=False).start == [0]


def test_training_needs_no_tokenizers_and_a_pretrained_model_says_what_it_needs(prepared, fit, monkeypatch):
    data, _ = prepared("data")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    fit(dataset=data, max_iters=1)
    assert load(fit(init_from="resume", dataset=data, max_iters=2))["iter_num"] == 2
    for source in "gpt2", "hf:org/model":
        with pytest.raises(UserError, match='pip install "transformers>='):
            sample.load(source)
