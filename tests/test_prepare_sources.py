import gzip
import hashlib
import random
from unittest import mock

import pytest
from test_data_support import DOCUMENTS, TEXT, contents, documents, everything, jsonl, llmc, parquet

from nanocope.cli.errors import UserError
from nanocope.data import corpora
from nanocope.data.download import download
from nanocope.data.loader import open_dataset

pytest_plugins = ["test_data_support"]
BODY = random.Random(0).randbytes(1 << 21)
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.mark.parametrize(
    "faults, starts",
    [
        (["cut"] * 4, [0, 1024, 1536, 1792, 1920]),  # more tries than a download that stalls gets
        ([503, 429], [0, 0, 0]),
        (["cut", "no ranges"], [0, 1024]),
        (["cut", 416], [0, 1024, 0]),
        (["cut", "garbled"], [0, 1024, 0]),
        (["web page"], [0, 0]),
    ],
)
def test_download_retries_and_continues(server, tmp_path, faults, starts):
    server.files, server.faults = {"f": BODY}, list(faults)
    for _ in range(2):  # the second call asks for nothing
        assert download(f"{server.url}/f", tmp_path, SHA256).read_bytes() == BODY
    assert [start >> 10 for _, start in server.log] == starts


@pytest.mark.parametrize("given, announced", [("0" * 64, ""), ("", "0" * 64)])
def test_wrong_hash(server, tmp_path, given, announced):
    server.files, server.sha256 = {"f": BODY}, announced
    with pytest.raises(UserError, match="SHA-256"):
        download(f"{server.url}/f", tmp_path, given)
    assert not list(tmp_path.iterdir())


def test_shakespeare_after_a_404_and_a_cut(text, server, monkeypatch, tmp_path):
    body = TEXT.encode() * 100
    monkeypatch.setattr(corpora, "SHAKESPEARE", f"{server.url}/input.txt")
    monkeypatch.setattr(corpora, "SHAKESPEARE_SHA256", hashlib.sha256(body).hexdigest())
    with pytest.raises(UserError, match="input.txt: HTTP 404"):
        text("--source=shakespeare")
    assert len(server.log) == 1 and not (tmp_path / "out").exists()
    server.files, server.faults = {"input.txt": body}, ["cut", 500, 500, 500]
    with pytest.raises(UserError, match="HTTP 500"):
        text("--source=shakespeare")
    with pytest.raises(UserError, match="no train.bin"):
        open_dataset(tmp_path / "out")
    out = text("--source=shakespeare", "--overwrite=False")
    assert "".join(contents(out)) == TEXT * 100 and server.log[-1][1] > 0
    assert len(list(out.iterdir())) == 3  # the download is gone


def test_wikitext_joins_lines_into_articles(text, server):
    first = ["", " = One = \n", "", " = = Part = = \n", "", " x\n", " = a formula = \n", ""]
    second = [" = Two = \n", "", " starts here\n", " and ends there\n"]
    server.files = {
        "wikitext-103-raw-v1/train-00000-of-00002.parquet": parquet(first + second[:3]),
        "wikitext-103-raw-v1/train-00001-of-00002.parquet": parquet(second[3:]),
        "wikitext-103-raw-v1/validation-00000-of-00001.parquet": parquet(["", " = Three = \n"]),
    }
    assert documents(text("--source=wikitext103")) == [["".join(first), "".join(second)], [" = Three = \n"]]


def test_fineweb_edu(text, server):
    texts = [[f"{i} {j} " * 200 for j in range(100)] for i in range(14)]
    server.files = {f"sample/10BT/{i:03}_00000.parquet": parquet(texts[i]) for i in range(14)}
    assert everything(text("--source=fineweb_edu")) == sorted(sum(texts, []))


def test_max_tokens_leaves_later_files_alone(text, server):
    server.files = {"000_00000.parquet": parquet([f"{i} " * 500 for i in range(2000)])}
    with mock.patch("nanocope.data.pipeline.cores", lambda: 2):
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
        (text, [], "paths or a --source"),
        (code, ["--source=codeparrot", "--languages=go"], "only Python"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(*flags)
    assert not server.log
