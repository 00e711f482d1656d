import gzip
import hashlib
from unittest import mock

import pytest
from test_data_support import DOCUMENTS, TEXT, contents, documents, everything, jsonl, llmc, parquet

from nanocope.cli.errors import UserError
from nanocope.data import corpora
from nanocope.data.loader import open_dataset

pytest_plugins = ["test_data_support"]
SHARDS = {"fineweb_val_000000.bin": llmc([50256, 0]), "fineweb_train_000001.bin": llmc(range(9))}
FINEWEB = "--source=fineweb", "--tokenizer=gpt2", "--max_tokens=9", "--overwrite=False"


def test_the_hub_gets_the_token_and_the_wait_that_it_asks_for(text, server):
    server.files, server.faults = SHARDS, [429, "cut"]
    out = text(*FINEWEB)
    assert open_dataset(out).train.read(0, 9).tolist() == list(range(9))
    assert max(server.pauses) >= 60 and {token for _, token in server.log} == {"Bearer hf_made_up"}
    assert len(list(out.iterdir())) == 3  # the downloads are gone


def test_a_failed_run_keeps_its_downloads(text, server):
    server.files = dict(list(SHARDS.items())[:1])
    with pytest.raises(UserError, match="train_000001.bin"):
        text(*FINEWEB)
    server.files = SHARDS
    assert len(open_dataset(text(*FINEWEB)).train) == 9
    assert [path[-14:] for path, _ in server.log] == ["val_000000.bin", "ain_000001.bin"]


@pytest.mark.parametrize("files, faults", [({}, []), (SHARDS, ["cut"] * 99)], ids=["missing", "broken"])
def test_a_failed_download_is_a_message(text, server, files, faults):
    server.files, server.faults = files, faults
    with pytest.raises(UserError, match="cannot get fineweb_val_000000.bin of kjj0/.*HF_TOKEN"):
        text(*FINEWEB)


def test_shakespeare(text, server, monkeypatch, tmp_path):
    monkeypatch.setattr(corpora, "SHAKESPEARE", f"{server.url}/input.txt")
    monkeypatch.setattr(corpora, "SHAKESPEARE_SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
    with pytest.raises(UserError, match="input.txt: HTTP 404"):
        text("--source=shakespeare")
    server.files, server.faults = {"input.txt": TEXT.encode()}, ["garbled"]
    with pytest.raises(UserError, match="SHA-256"):
        text("--source=shakespeare")
    assert not (tmp_path / "out").exists()
    assert contents(text("--source=shakespeare")) == [TEXT[: int(0.9 * len(TEXT))], TEXT[int(0.9 * len(TEXT)) :]]


def test_wikitext_joins_lines_into_articles(text, server):
    first = ["", " = One = \n", "", " = = Part = = \n", "", " x\n", " = a formula = \n", ""]
    second = [" = Two = \n", "", " starts here\n", " and ends there\n"]
    server.files = {
        "wikitext-103-raw-v1/train-00000-of-00002.parquet": parquet(first + second[:3]),
        "wikitext-103-raw-v1/train-00001-of-00002.parquet": parquet(second[3:]),
        "wikitext-103-raw-v1/validation-00000-of-00001.parquet": parquet(["", " = Three = \n"]),
    }
    assert documents(text("--source=wikitext103")) == [["".join(first), "".join(second)], [" = Three = \n"]]
    assert all("/datasets/Salesforce/wikitext/resolve/b08601e0" in path for path, _ in server.log)


def test_fineweb_edu(text, server):
    texts = [[f"{i} {j} " * 200 for j in range(100)] for i in range(14)]
    server.files = {f"sample/10BT/{i:03}_00000.parquet": parquet(texts[i]) for i in range(14)}
    assert everything(text("--source=fineweb_edu")) == sorted(sum(texts, []))


def test_max_tokens_leaves_later_files_alone(text, server):
    server.files = {"000_00000.parquet": parquet([f"{i} " * 100 for i in range(12_000)])}
    with mock.patch("nanocope.data.encoding.cores", lambda: 2):
        assert len(open_dataset(text("--source=fineweb_edu", "--max_tokens=1e4")).train) == 10_000


def test_fineweb_is_copied(text, server):
    server.files = {f"fineweb_train_{i:06}.bin": llmc([50256, i, i]) for i in range(1, 104)}
    server.files["fineweb_val_000000.bin"] = llmc([50256, 0])
    data = open_dataset(text("--source=fineweb", "--tokenizer=gpt2", "--max_tokens=5"))
    assert data.train.read(0, len(data.train)).tolist() == [50256, 1, 1, 50256, 2]
    assert data.val.read(0, len(data.val)).tolist() == [50256, 0] and len(server.log) == 3
    assert len(open_dataset(text("--source=fineweb", "--tokenizer=gpt2")).train) == 309


def test_codeparrot(code, server):
    for i in range(1, 55):
        record = jsonl([DOCUMENTS[i].replace("\n", "\r\n")], "content")
        server.files[f"codeparrot-clean/resolve/main/file-{i:012}.json.gz"] = gzip.compress(record)
    assert documents(code("--source=codeparrot")) == [DOCUMENTS[1:54], [DOCUMENTS[54]]]


def test_flags_that_a_source_cannot_follow(text, code, server):
    for prepare, flags, message in [
        (text, ["--source=fineweb"], "gpt2"),
        (text, ["--source=wikitext103", "--val_fraction=0.5"], "drop --val_fraction"),
        (text, ["--source=shakespeare", "--field=body"], "--field applies to nothing"),
        (text, ["--source=shakespeare", "--val=a.txt"], "--val goes with paths"),
        (text, [], "paths or a --source"),
        (code, ["--source=codeparrot", "--languages=go"], "only Python"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(*flags)
    assert not server.log
