import codecs
import gzip
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from test_data_support import DOCUMENTS, TEXT, contents, documents, everything, jsonl, parquet

from nanocope.cli.errors import UserError
from nanocope.data import documents as readers
from nanocope.data import pipeline, prepare_text, tokenization
from nanocope.data.loader import open_dataset
from nanocope.data.output import staged

pytest_plugins = ["test_data_support"]
CUT = int(len(TEXT) * 0.9)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_one_text_is_split_by_position(text, save):
    out = text(save("a.txt", TEXT), "--tokenizer=char")
    tokenizer = open_dataset(out).tokenizer
    assert contents(out) == [TEXT[:CUT], TEXT[CUT:]]
    assert (tokenizer.vocab_size, tokenizer.eot) == (len(set(TEXT)), None)
    assert contents(text(save("a.txt", "abcd"), "--val_fraction=0.25")) == ["abc", "d"]


def test_pieces_and_blocks_do_not_change_the_tokens(text, save, tiny, monkeypatch):
    for module, name, size in (readers, "BLOCK", 70), (tokenization, "PIECE", 30), (pipeline, "PIECE", 30):
        monkeypatch.setattr(module, name, size)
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
    assert f"train: {CUT:,} tokens, 1 document\n" in done.stdout and " torch\n" not in done.stderr


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("offset", [5, 1_500_000])
def test_other_encodings_are_named(text, save, mark, pack, offset):
    path = save("a.txt", pack(mark + b"x" * offset + b"\xe9t\xe9"))
    with pytest.raises(UserError, match=f"a.txt .* offset {offset + len(mark)};.*--encoding"):
        text(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_encoding_flag(text, save, encoding):
    path = save("a.txt", ("“café” " * 9).encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        text(path)
    assert "".join(contents(text(path, f"--encoding={encoding}"))) == "“café” " * 9


@pytest.mark.parametrize("name", ["a.JSONL", "a.json.GZ", "a.ndjson", "a.Parquet", "a.parquet.gz", "part-0", "*"])
def test_formats_give_the_same_files(text, save, name):
    clean = files(text(save("../clean.jsonl", jsonl(DOCUMENTS))))
    if name == "*":
        path = [save(f"{i:02}.txt", document) for i, document in enumerate(DOCUMENTS)][0].with_name("*")
    else:
        data = (jsonl if "json" in name.lower() else parquet)(DOCUMENTS, "body")
        path = save(name, gzip.compress(data) if name.lower().endswith("gz") else data)
    assert files(text(path, "--field=body")) == clean


@pytest.mark.parametrize("tokenizer", ["byte", "char", "tiny"])
def test_documents_are_whole_and_separated(text, save, tiny, tokenizer):
    out = text(save("a.jsonl", jsonl(DOCUMENTS)), f"--tokenizer={tokenizer}")
    assert everything(out) == sorted(DOCUMENTS)
    assert json.loads((out / "meta.json").read_text())["dtype"] == ("uint32" if tokenizer == "tiny" else "uint16")


def test_split_is_stable_and_keeps_copies_together(text, save):
    many = [f"text {i}" for i in range(2000)]
    train, val = documents(text(save("a.jsonl", jsonl(many)), "--val_fraction=0.2"))
    assert 340 < len(val) < 460
    more = [*many[::-1], *many, "new"]
    again = documents(text(save("b.jsonl", jsonl(more)), "--val_fraction=0.2"))
    assert [set(side) - {"new"} for side in again] == [set(train), set(val)]


@pytest.mark.parametrize("fraction", [1e-6, 0.999999])
def test_each_side_gets_a_document(text, save, fraction):
    sides = documents(text(save("a.jsonl", jsonl("abc")), f"--val_fraction={fraction}"))
    assert [len(side) for side in sides] == ([2, 1] if fraction < 0.5 else [1, 2])


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
@pytest.mark.parametrize("name, data", [("a.txt", TEXT), ("a.jsonl", jsonl(DOCUMENTS))], ids=["one", "many"])
def test_max_tokens_takes_the_start_of_each_split(text, save, tokenizer, name, data):
    def heads(*flags):
        out = open_dataset(text(save(name, data), f"--tokenizer={tokenizer}", *flags))
        head = [out.tokenizer.decode(split.read(0, n)) for split, n in ((out.train, 45), (out.val, 5))]
        return head, len(out.train), len(out.val)

    assert heads("--max_tokens=45") == (heads()[0], 45, 5)


def test_folders_and_the_summary(text, save, capsys):
    folder = save("a.txt", "one").parent
    for name, data in {"b/c.md": "two", "b/.hidden": "no", "empty.txt": "", "x.png": b"\x89PNG\0\0\0"}.items():
        save(name, data)
    for _ in range(2):  # the second time, the output lies among the input
        text(folder, folder / "**" / "*.md", f"--out_dir={folder / 'out'}")
        assert everything(folder / "out") == ["one", "two"]
    summary = capsys.readouterr().out.split("vocabulary")[-1]
    for part in "train: 4 tokens, 1 document", "1 empty", "1 binary", "2 hidden", "3 prepared data":
        assert part in summary


def test_text_is_not_normalised(text, save):
    odd = " e\u0301\u00a0\x1b[0m\0 \f\ufeff<|endoftext|>  \n\n"
    assert "".join(contents(text(save("a.txt", odd)))) == odd


def test_json_oddities(text, save):
    lines = '{"text": "a\\ud800b\\ud83d\\ude00"}\n\n\ufeff{"text": "c\u2028\td\\r\\n"}\n{"text": ""}'
    assert everything(text(save("a.jsonl", lines))) == ["a\ufffdb😀", "c\u2028\td\r\n"]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"text": "cut', "is not JSON"),
        ('{"a":' * 100_000, "is not JSON"),
        ('[{"text": "a"}]', "starts an array"),
        ('"a"', "is not a JSON object"),
        ('{"id": 1, "body": "a"}', r"'text' is missing.*--field.*\['id', 'body'\]"),
        ('{"text": null, "url": 1}', r"'text' is null.*\['text', 'url'\]"),
        ('{"text": ["a"]}', "list, not text"),
    ],
    ids=range(7),
)
def test_bad_line_is_named_and_nothing_is_written(text, save, tmp_path, line, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 61.*{message}"):
        text(save("a.jsonl", jsonl(DOCUMENTS) + line.encode()))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name, make, message",
    [
        ("a.parquet", lambda: parquet(["a"], "body"), r"'text' is missing.*\['id', 'body'\]"),
        ("a.parquet", lambda: parquet(["a", None]), "row 2: field 'text' is null"),
        ("a.parquet", lambda: parquet([1]), "int, not text"),
        ("a.parquet", lambda: parquet(["a"])[:-9], "truncated"),
        ("a.parquet", lambda: parquet(["a" * 9000]), "a row of .* over the limit"),
        ("a.parquet", lambda: parquet(["a"] * 99 + ["a" * 2001]), "row 100 is over the limit"),
        ("a.jsonl", lambda: jsonl(["a", "a" * 2001]), "line 2 is over the limit of 32 MiB"),
        ("a.txt.gz", lambda: gzip.compress(TEXT.encode() * 9)[:-9], "truncated"),
        ("a.zip", lambda: b"PK\3\4\0\0\0", "binary.*unpack"),
        ("a.txt", lambda: b"", r"no text .*1 empty"),
        ("a.txt", lambda: b"a", "too few"),
        ("a.jsonl", lambda: jsonl("aaa"), "3 documents .* the same"),
    ],
)
def test_bad_files(text, save, monkeypatch, name, make, message):
    monkeypatch.setattr(readers, "MAX_RECORD", 2000)
    with pytest.raises(UserError, match=message):
        text(save(name, make()))


@pytest.mark.parametrize(
    "flag",
    ["--val_fraction=1", "--max_tokens=0", "--encoding=hex", "--tokenizer=x", "--out_dir=", "--source=fineweb", "gone"],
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


def test_the_later_of_two_runs_wins(text, save, tmp_path):
    with pytest.raises(UserError, match="another run"), staged(tmp_path / "out", overwrite=True):
        text(save("a.txt", TEXT))
    assert "".join(contents(tmp_path / "out")) == TEXT


def test_memory_does_not_grow_with_the_file(text, save, monkeypatch):
    monkeypatch.setattr(pipeline, "cores", lambda: 2)
    peaks = []
    for megabytes in 4, 40:
        path = save("a.txt", b"one line, no end " * (megabytes * 60_000))
        tracemalloc.start()
        text(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
