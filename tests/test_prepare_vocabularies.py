"""Vocabularies that are made from a corpus, and used again for another."""

import os
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
from support import ROOT
from test_data_support import DOCUMENTS, TEXT, contents, everything, files, jsonl

from nanocope.cli.errors import UserError
from nanocope.data import bpe, prepare_text
from nanocope.data.compatibility import require_same_tokenizer
from nanocope.data.loader import open_dataset
from nanocope.data.tokenization import EOT

pytest.importorskip("tokenizers")
pytest_plugins = ["test_data_support"]


def test_bpe_learns_from_the_training_split_alone(text, save):
    corpus = TEXT * 9 + " qq" * (len(TEXT) // 3)
    out = text(save("a.txt", corpus), "--tokenizer=bpe:300")
    data = open_dataset(out)
    assert "".join(contents(out)) == corpus and data.tokenizer.vocab_size == 300
    assert len(data.tokenizer.encode(" naïve")) == 1 and len(data.tokenizer.encode(" qq")) == 3
    unseen = f" {EOT}\r\n\0" + "".join(map(chr, [*range(0x250), 0x4E2D, 0x10FFFF]))
    ids = data.tokenizer.encode(unseen)
    assert data.tokenizer.decode(ids) == unseen.encode() and data.tokenizer.eot not in ids


def test_bpe_is_repeatable_and_its_data_opens_without_the_package(text, save, tmp_path):
    path = save("a.jsonl", jsonl(DOCUMENTS))
    first = files(text(path, "--tokenizer=bpe:4096"))
    assert everything(tmp_path / "out") == sorted(DOCUMENTS)
    command = [sys.executable, prepare_text.__file__, path, f"--out_dir={tmp_path / 'again'}", "--tokenizer=bpe:4096"]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"RAYON_NUM_THREADS": "3"})
    assert files(tmp_path / "again") == first
    script = "import sys; from nanocope.data.loader import open_dataset; open_dataset(sys.argv[1]); "
    script += "sys.exit(len({'tokenizers', 'huggingface_hub', 'pyarrow'} & set(sys.modules)))"
    root = os.path.dirname(os.path.dirname(__file__))
    subprocess.run([sys.executable, "-c", script, tmp_path / "again"], check=True, cwd=root)


def test_the_sample_is_bounded_and_even(monkeypatch):
    monkeypatch.setattr(bpe, "SAMPLE", 1000)
    kept = bpe.sample(f"{i:10}" for i in range(5000))
    assert list(map(int, kept)) == list(range(0, 5000, 64))


@pytest.mark.parametrize("tokenizer", ["char", "bpe:300"])
@pytest.mark.parametrize("source", ["out", "run", "run/ckpt.pt"])
def test_more_text_with_the_same_vocabulary(text, save, tmp_path, tokenizer, source):
    import torch

    spec = open_dataset(text(save("a.txt", TEXT), f"--tokenizer={tokenizer}")).tokenizer.spec
    (tmp_path / "run").mkdir()
    torch.save({"tokenizer": spec, "model": {"weight": torch.ones(1)}}, tmp_path / "run/ckpt.pt")
    checkpoint = tmp_path / source
    more = save("b.txt", "Line 7 ok.\n" * 9), f"--out_dir={tmp_path / 'more'}"
    text(*more, f"--tokenizer={tokenizer}")
    with pytest.raises(UserError) as refusal:
        require_same_tokenizer(spec, open_dataset(tmp_path / "more").tokenizer.spec, "more", checkpoint)
    text(*more, next(word for word in str(refusal.value).split() if word.startswith("--tokenizer=")))
    assert open_dataset(tmp_path / "more").tokenizer.spec == spec
    assert "".join(contents(tmp_path / "more")) == "Line 7 ok.\n" * 9


def test_what_a_char_vocabulary_lacks(text, save, capsys):
    like = f"--tokenizer=like:{text(save('a.txt', 'abc' * 9), '--tokenizer=char')}"
    with pytest.raises(UserError, match="'d' .* not in this char vocabulary"):
        text(save("b.txt", "abcd" * 9), like)
    assert sorted(contents(text(save("b.jsonl", jsonl(["ab", "cc"])), like))) == ["ab", "cc"]
    assert "nothing separates the documents" in capsys.readouterr().err
    with pytest.raises(UserError, match="b.txt holds no tokenizer"):
        text(save("b.txt", "abc"), f"--tokenizer=like:{save('b.txt', 'abc')}")


@pytest.mark.parametrize("version", [None, "0.20.3", "1.0.1"])
def test_without_a_usable_package_the_advice_names_the_versions_that_we_declare(text, save, monkeypatch, version):
    path = save("a.txt", TEXT)
    prepared = text(path, "--tokenizer=bpe:300")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (declared,) = (name for name in extras["test"] if name.startswith("tokenizers"))
    monkeypatch.setitem(sys.modules, "tokenizers", version and SimpleNamespace(__version__=version))
    with pytest.raises(UserError, match=f'pip install "{declared}"'):
        text(path, "--tokenizer=bpe:300")
    with pytest.raises(UserError, match=f'pip install "{declared}"'):
        open_dataset(prepared).tokenizer.encode("a")
