import gzip
import itertools
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from test_data_support import DOCUMENTS, TEXT, contents, everything, files, jsonl

from nanocope.cli.errors import UserError
from nanocope.data import prepare_text
from nanocope.data.loader import open_dataset
from nanocope.data.output import staged
from nanocope.data.tokenization import from_spec, named

pytest_plugins = ["test_data_support"]
CUT = int(len(TEXT) * 0.9)


def test_one_text_is_split_by_position(text, save):
    out = text(save("a.txt", TEXT), "--tokenizer=char")
    tokenizer = open_dataset(out).tokenizer
    assert contents(out) == [TEXT[:CUT], TEXT[CUT:]]
    assert (tokenizer.vocab_size, tokenizer.eot) == (len(set(TEXT)), None)
    assert contents(text(save("a.txt", "abcd"), "--val_fraction=0.25")) == ["abc", "d"]


def test_pieces_and_blocks_do_not_change_the_tokens(text, save, tiny, monkeypatch):
    for name, size in ("files.BLOCK", 70), ("split.STRETCH", 11), ("tokenization.PIECE", 30), ("encoding.PIECE", 30):
        monkeypatch.setattr(f"nanocope.data.{name}", size)
    data = open_dataset(text(save("a.txt", TEXT.replace("\n", "\r\n")), "--tokenizer=tiny"))
    assert data.train.read(0, len(data.train)).tolist() == tiny.encode(TEXT[:CUT])
    assert data.val.read(0, len(data.val)).tolist() == tiny.encode(TEXT[CUT:])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_marks_and_line_ends(text, save, encoding, end):
    def resave(clean):
        return ("\ufeff" + clean.replace("\n", end)).encode(encoding)

    assert "".join(contents(text(save("a.txt", resave(TEXT))))) == TEXT
    assert everything(text(save("a.jsonl.gz", gzip.compress(resave(jsonl(DOCUMENTS).decode()))))) == sorted(DOCUMENTS)


def test_script_in_an_ascii_locale_from_another_folder(save, tmp_path):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-X", "importtime", prepare_text.__file__, save("a.txt", TEXT)]
    command += ["--out_dir=out", "--tokenizer=char"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert "".join(contents(tmp_path / "out")) == TEXT
    assert f"train: {CUT:,} tokens, 1 document\n" in done.stdout
    assert not any(f" {name}\n" in done.stderr for name in ("torch", "pyarrow", "tokenizers", "huggingface_hub"))


def test_a_byte_that_does_not_decode_is_shown(text, save):
    with pytest.raises(UserError, match=r"a.txt is not utf-8 at b'x+ un \\xe9t\\xe9 chaud'; convert that file"):
        text(save("a.txt", b"x" * 100_000 + b" un \xe9t\xe9 chaud"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_encoding_flag(text, save, encoding):
    path = save("a.txt", ("“café” " * 9).encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        text(path)
    assert "".join(contents(text(path, f"--encoding={encoding}"))) == "“café” " * 9


@pytest.mark.parametrize("tokenizer", ["byte", "char", "tiny"])
def test_documents_are_whole_and_separated(text, save, tiny, tokenizer):
    out = text(save("a.jsonl", jsonl(DOCUMENTS)), f"--tokenizer={tokenizer}")
    assert everything(out) == sorted(DOCUMENTS)
    assert json.loads((out / "meta.json").read_text())["dtype"] == ("uint32" if tokenizer == "tiny" else "uint16")


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
@pytest.mark.parametrize("name, data", [("a.txt", TEXT), ("a.jsonl", jsonl(DOCUMENTS))], ids=["one", "many"])
def test_max_tokens_takes_the_start_of_each_split(text, save, tokenizer, name, data):
    def heads(*flags):
        out = open_dataset(text(save(name, data), f"--tokenizer={tokenizer}", *flags))
        head = [out.tokenizer.decode(split.read(0, n)) for split, n in ((out.train, 45), (out.val, 5))]
        return head, len(out.train), len(out.val)

    assert heads("--max_tokens=45") == (heads()[0], 45, 5)


@pytest.mark.parametrize("start, end", [(255, [256]), (256, [])], ids=["its own", "end-of-text"])
def test_a_start_token_stands_before_each_document(text, save, monkeypatch, capsys, start, end):
    tokenizer = from_spec(named("byte").spec | {"start": [start]})
    monkeypatch.setattr("nanocope.data.tokenizer_choice.named", lambda _: tokenizer)
    val = save("b.jsonl", jsonl(["c"]))
    data = open_dataset(text(save("a.jsonl", jsonl(["a", "b"])), f"--val={val}"))
    assert data.train.read(0, len(data.train)).tolist() == [start, 97, *end, start, 98, *end]
    assert data.tokenizer.prompt("a") == [start, 97] and "2 documents" in capsys.readouterr().out

    data = open_dataset(text(save("a.txt", TEXT)))  # one text has no beginnings to learn from
    assert data.train.read(0, 4).tolist() == data.tokenizer.prompt("Line") == list(b"Line")


def test_text_is_not_normalised(text, save):
    odd = " e\u0301\u00a0\x1b[0m\0 \f\ufeff<|endoftext|>  \n\n"
    assert "".join(contents(text(save("a.txt", odd)))) == odd


@pytest.mark.parametrize(
    "flag",
    [
        "--val_fraction=1",
        "--max_tokens=0",
        "--encoding=hex",
        "--tokenizer=x",
        "--tokenizer=bpe:256",
        "--tokenizer=bpe:4k",
        "--tokenizer=like:gone",
        "--out_dir=",
        "--source=fineweb",
        "gone",
        "~gone",
        "--tokenizer=like:~gone",
    ],
)
def test_bad_flags(text, save, flag):
    with pytest.raises(UserError, match=flag.strip("-").partition("=")[0]):
        text(save("a.txt", TEXT), flag)


def test_overwrite_replaces_prepared_data_and_nothing_else(text, save):
    path = save("input.txt", TEXT)
    here = f"--out_dir={path.parent}"
    text(path, here, "--overwrite=False")
    before = files(path.parent)
    with pytest.raises(UserError, match="--overwrite"):
        text(path, here, "--overwrite=False")
    with pytest.raises(UserError, match="line 61"):
        text(save("../bad.jsonl", jsonl(DOCUMENTS) + b"{"), here)
    assert files(path.parent) == before
    text(path, here, "--tokenizer=char")
    assert open_dataset(path.parent).tokenizer.spec["name"] == "char" and path.read_bytes() == TEXT.encode()
    mine = save("meta.json", '{"author": "me"}')
    with pytest.raises(UserError, match="meta.json is not from prepared data"):
        text(path, here)
    assert mine.read_text() == '{"author": "me"}'


def test_killed_while_writing(text, save, tmp_path):
    path, out = save("a.txt", TEXT), tmp_path / "out"
    script = "import os, sys; from nanocope.data.prepare_text import main; "
    script += "os.fsync = lambda _: os._exit(9); main(sys.argv[1:])"
    command = [sys.executable, "-c", script, path, f"--out_dir={out}", "--tokenizer=byte"]
    assert subprocess.run(command, cwd=os.path.dirname(os.path.dirname(__file__))).returncode == 9
    with pytest.raises(UserError, match="no train.bin"):
        open_dataset(out)
    assert sorted(files(text(path, "--overwrite=False"))) == ["meta.json", "train.bin", "val.bin"]


@pytest.mark.parametrize("moves", range(6))
def test_interrupted_while_replacing(text, save, monkeypatch, moves):
    out = text(save("a.txt", TEXT))
    before, replace, calls = files(out), os.replace, itertools.count()

    def interrupted(source, target):
        replace(source, target)
        if next(calls) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        text(save("a.txt", TEXT * 2))
    assert files(out) == before


def test_the_later_of_two_runs_wins(text, save, tmp_path):
    with pytest.raises(UserError, match="another run"), staged(tmp_path / "out", overwrite=True):
        text(save("a.txt", TEXT))
    assert "".join(contents(tmp_path / "out")) == TEXT


@pytest.mark.parametrize(
    "name, header, row",
    [
        ("a.txt", "", "{}"),
        ("a.json", "[", '"{}",'),
        ("a.jsonl", "", '{{"text": "{}"}}\n'),
        ("a.csv", "id,text\n", "1,{}\n"),
    ],
)
def test_memory_does_not_grow_with_the_file(text, save, monkeypatch, name, header, row):
    monkeypatch.setattr("nanocope.data.encoding.cores", lambda: 2)
    peaks = []
    for megabytes in 3, 12:
        path = save(
            name, header + "".join(row.format(f"{i:9} " * 5000) for i in range(20 * megabytes)) + "]" * (header == "[")
        )
        tracemalloc.start()
        text(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
