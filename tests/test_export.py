import json
import os
import random

import pytest
import torch
from random_models import VARIANTS, edit_json, llama_folder, random_model, safetensors, save_run, variant_name
from support import flags
from test_data_support import TEXT, tiny_encoding
from tiktoken_ext import openai_public

from nanocope import export, sample
from nanocope.cli.errors import UserError
from nanocope.data import tokenization
from nanocope.data.tokenization import Words, characters, from_json, named, same_tokenizer
from nanocope.hf.tokenizer_json import tokenizer_json

BYTES = named("byte")


@pytest.fixture
def run(tmp_path):
    return save_run(tmp_path / "run", random_model(BYTES), BYTES)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("options", VARIANTS, ids=variant_name)
def test_an_export_loads_back(options, tmp_path):
    model, ids = random_model(BYTES, **options), torch.randint(250, 257, (2, 20))
    export.main(flags(out_dir=save_run(tmp_path / "run", model, BYTES), to=tmp_path / "a/b"))
    again, tokenizer = sample.load(f"hf:{tmp_path / 'a/b'}")
    assert torch.equal(again(ids)[0], model(ids)[0]) and again.config == model.config and tokenizer.spec == BYTES.spec


def test_a_pretrained_model_and_its_tokenizer_go_through(tmp_path):
    llama_folder(tmp_path / "llama")
    export.main(flags(init_from=f"hf:{tmp_path / 'llama'}", to=tmp_path / "out"))
    (model, first), (again, second) = (sample.load(f"hf:{tmp_path / name}") for name in ("llama", "out"))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (second.encode(TEXT), second.start_ids(), second.eot) == (first.encode(TEXT), [0], 1)


def as_exported(tokenizer):
    return from_json("exported", tokenizer_json(tokenizer), tokenizer.eot)


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_a_tiktoken_encoding_keeps_its_ids(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: {})
    words = [*"aAsé中。1/.'-_\u0301\u00a0\t\r", "'ll", "\n", "\n\n", " ", "   ", "1234", "don't"]
    encoding = tiny_encoding(getattr(openai_public, name)()["pat_str"], "".join(words), 9999)
    monkeypatch.setattr(tokenization, "encoding", lambda _: encoding)
    text, exported = "".join(random.Random(0).choices(words, k=5000)), as_exported(named(name))
    assert exported.encode(text) == encoding.encode(text) and exported.backend.token_to_id("<|endoftext|>") == 9999


def test_bytes_characters_and_words_keep_their_ids():
    chars, words = characters("".join(sorted(set(TEXT)))), Words("w r 0 1")
    for tokenizer, text in (BYTES, TEXT + "\0\x7f"), (chars, TEXT), (words, "w 1 r 0"):
        backend = as_exported(tokenizer).backend
        assert backend.encode(text).ids == tokenizer.encode(text) and backend.decode(tokenizer.encode(text)) == text
        assert backend.get_vocab_size() == tokenizer.vocab_size
    assert same_tokenizer(BYTES.spec, as_exported(BYTES).spec) and same_tokenizer(chars.spec, as_exported(chars).spec)
    with pytest.raises(Exception, match="unknown"):
        as_exported(chars).encode("猫")


def test_it_replaces_only_an_untouched_export(run, tmp_path, monkeypatch):
    to = tmp_path / "to"
    to.mkdir()
    monkeypatch.chdir(to)
    export.main(flags(out_dir=run, to="."))
    export.main(flags(init_from=run / "best.pt", to=".", window=3))
    assert sorted(os.listdir()) == sorted(export.FILES) and sample.load("hf:.")[0].config.window == 3
    assert (to / "model.safetensors").stat().st_mode == (to / "config.json").stat().st_mode

    def refused(folder, message):
        before = contents(tmp_path)
        with pytest.raises(UserError, match=message):
            export.main(flags(out_dir=run, to=folder))
        assert contents(tmp_path) == before

    llama_folder(tmp_path / "llama")
    refused(tmp_path / "llama", "holds something else")
    refused(run, "best.pt")
    refused(run / "best.pt", "is a file")
    refused("", "--to=")
    (to / "README.md").write_text("mine")
    refused(to, "README.md")
    (to / "README.md").unlink()
    edit_json(to / "config.json", transformers_version="5")
    refused(to, "transformers saved")


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_export_changes_nothing(run, tmp_path, monkeypatch, earlier):
    to = tmp_path / "to"
    if earlier:
        export.main(flags(out_dir=run, to=to))
    before = contents(tmp_path)

    def interrupt(_, path, *__):
        path.write_text("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(safetensors, "save_file", interrupt)
        export.main(flags(out_dir=run, to=to, window=3))
    assert contents(tmp_path) == before

    stale = (to if earlier else tmp_path) / ".to.exporting-killed"
    stale.mkdir()
    export.main(flags(out_dir=run, to=to, window=3))
    assert not stale.exists() and json.loads((to / "config.json").read_text())["model_args"]["window"] == 3
