"""Files of records, and the folders that they come in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pytest
from test_data_support import DOCUMENTS, TEXT, contents, everything, files, jsonl, parquet

from nanocope.cli.errors import UserError
from nanocope.data import records, tables

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytest_plugins = ["test_data_support"]
AWKWARD = [*DOCUMENTS, '"Quoted", she said;\tand\n\n left', " , ", "text", "007", "long " * 40_000]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def table(texts, header=("id", "body", "note"), **dialect):
    rows = [[text if name == "body" else "a, b; c" for name in header] for text in texts]
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows])
    return file.getvalue().encode()


def arrow(rows, new=pa.ipc.new_stream):
    content = pa.Table.from_pylist(rows)
    with new(file := io.BytesIO(), content.schema) as writer:
        writer.write_table(content, 70)
    return file.getvalue()


def nested_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def objects(texts):
    return [{"id": 1, "body": text} for text in texts]


FORMS = {
    "a.JSONL": lambda texts: jsonl(texts, "body"),
    "a.ndjson.1": lambda texts: jsonl(texts, "body"),
    "lines.json": lambda texts: jsonl(texts, "body"),
    "array.json": lambda texts: json.dumps(objects(texts)).encode(),
    "indented.json": lambda texts: json.dumps(objects(texts), indent=2).encode("utf-16"),
    "from jq.jsonl": lambda texts: "\n".join(json.dumps(row, indent=2) for row in objects(texts)).encode(),
    "a.csv": table,
    "excel.CSV": lambda texts: "\ufeffsep=;\r\n".encode() + table(texts, delimiter=";") + b";;\r\n\r\n",
    "tabs.csv": lambda texts: table(texts, delimiter="\t", quoting=csv.QUOTE_ALL).decode().encode("utf-16"),
    "a.tsv": lambda texts: table(texts, ("body", "id"), delimiter="\t"),
    "one column.csv": lambda texts: table(texts, ["body"], delimiter=";"),
    "survey.csv": lambda texts: table(texts, ("Row\nnumber", "body", "Why?\r\nSay, briefly"), delimiter=";"),
    "titled.csv": lambda texts: b'Reviews, "all",,\n# Exported on, at, by\n\n' + table(texts),
    "titled.tsv": lambda texts: b"Body\t\t\n\t\t\n" + table(texts, delimiter="\t"),
    "titled column.csv": lambda texts: b"Exported,today\n" + table(texts, ["body"]),
    "dated.csv": lambda texts: b"Exported on Monday, March 3, 2025, at noon\n" + table(texts),
    "joined.csv": lambda texts: table(texts[:9]) + table(texts[9:]),
    "a.Parquet": lambda texts: parquet(texts, "body"),
    "part-0": lambda texts: parquet(texts, "body"),
    "a.arrow": lambda texts: arrow(objects(texts)),
    "a.feather": lambda texts: arrow(objects(texts), pa.ipc.new_file),
}


@pytest.fixture
def clean(text, save):
    return files(text(save("../clean.jsonl", jsonl(AWKWARD))))


@pytest.mark.parametrize("name", FORMS)
def test_formats_give_the_same_bytes(text, save, clean, name):
    assert files(text(save(name, FORMS[name](AWKWARD)), "--field=body")) == clean


def test_bare_strings_are_documents_unless_a_field_is_asked_for(text, save, clean):
    path = save("a.json", json.dumps(AWKWARD))
    assert files(text(path)) == clean
    with pytest.raises(UserError, match="a.json, line 1, record 1 holds no object with a field 'body'"):
        text(path, "--field=body")
    save("a.json", '["positive", "negative"]'), save("b.jsonl", jsonl(AWKWARD, "body"))
    assert files(text(path.parent, "--field=body")) == clean


def test_the_encoding_does_not_apply_to_parquet(text, save, clean):
    assert files(text(save("a.parquet", parquet(AWKWARD)), "--encoding=utf-16")) == clean


def test_text_files_give_the_same_bytes(text, save, clean):
    folder = [save(f"{i:02}.json.txt", document) for i, document in enumerate(AWKWARD)][0].parent
    assert files(text(folder)) == clean


@pytest.mark.parametrize("suffix, pack", dict(GZ=gzip.compress, bz2=bz2.compress, xz=lzma.compress, zst=zstd).items())
def test_compression(text, save, clean, suffix, pack):
    for name in "a.JSONL", "array.json", "a.csv":
        data = FORMS[name](AWKWARD)
        packed = pack(data[:999]) + pack(data[999:])  # as parallel compressors write it
        assert files(text(save(f"{name}.{suffix}", packed), "--field=body")) == clean
    assert "".join(contents(text(save(f"a.{suffix}", pack(TEXT.encode()))))) == TEXT
    for data, message in [
        (pack(TEXT.encode() * 9)[:-9], "is truncated"),
        (TEXT, "is .* misnamed"),
        (pack(b"caf\xe9 au lait"), "is not utf-8"),
        (LFS, "is only a Git LFS pointer"),
    ]:
        with pytest.raises(UserError, match=f"a.{suffix} {message}"):
            text(save(f"a.{suffix}", data))


@pytest.mark.parametrize("name, write", [("a.json", json.dumps), ("a.parquet", nested_parquet), ("a.arrow", arrow)])
def test_nulls_are_counted_and_lists_are_lines(text, save, clean, capsys, name, write):
    rows = [{"doc": {"text": value}} for value in [None, *AWKWARD, None]] + [{"doc": None}]
    assert files(text(save(name, write(rows)), "--field=doc.text")) == clean
    assert f"skipped: 3 empty ({name})" in capsys.readouterr().out
    rows = [{"lines": value} for value in [[], *([None, *document.split("\n")] for document in AWKWARD), None]]
    assert files(text(save(name, write(rows)), "--field=lines")) == clean


def test_json_is_read_in_blocks_of_any_size(text, save, monkeypatch):
    rows = [{"n": -1.5e-3, "ok": False, "text": value} for value in [*DOCUMENTS[:9], "😀" * 9, None, float("nan")]]
    for size in 1, 7:
        monkeypatch.setattr(records, "BLOCK", size)
        assert everything(text(save("a.json", json.dumps(rows, indent=1)))) == sorted([*DOCUMENTS[:9], "😀" * 9])


def test_a_large_json_file_is_not_held_whole(text, save, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", 100)
    monkeypatch.setattr(records, "MAX_RECORD", 500)
    assert everything(text(save("a.json", json.dumps({"data": objects(DOCUMENTS)})), "--field=data.body")) == sorted(
        DOCUMENTS
    )
    monkeypatch.setattr(records, "MAX_JSON", 500)
    monkeypatch.setattr(records, "MAX_MARKS", 100)
    assert everything(text(save("a.json", json.dumps(objects(DOCUMENTS))), "--field=body")) == sorted(DOCUMENTS)


@pytest.mark.parametrize("name, write", [("a.json", json.dumps), ("a.parquet", nested_parquet), ("a.arrow", arrow)])
def test_nested_fields(text, save, clean, name, write):
    for rows in [
        [{"doc": {"id": 1, "text": document}} for document in AWKWARD],
        [{"doc": [{"text": document} for document in AWKWARD]}],
        [{"doc.text": document} for document in AWKWARD],
    ]:
        assert files(text(save(name, write(rows)), "--field=doc.text")) == clean
    with pytest.raises(UserError, match=r"'text' is missing.*\['doc.id', 'doc.text'\]"):
        text(save(name, write([{"doc": {"id": 1, "text": "a"}}])))


def test_json_oddities(text, save):
    lines = '\n{"text": "a\\ud800b\\ud83d\\ude00"}\n\n\ufeff{"text": "c\u2028\td\\r\\n"}\n{"text": ""}'
    assert everything(text(save("a.jsonl", lines))) == ["a\ufffdb😀", "c\u2028\td\r\n"]


def test_a_table_typed_by_hand(text, save):
    path = save("a.csv", 'ID, "Text"\r\n1, "a, b\r\nc"\r\n  \r\n2, d,\r\n')
    assert everything(text(path)) == ["a, b\r\nc", "d"]


def test_titles_are_counted(text, save, capsys):
    folder = save("a.csv", "Reviews\n# Exported, today\n\nid,text\n1,one\n2,two\n").parent
    save("notes.txt", "three")
    assert everything(text(folder)) == ["one", "three", "two"]
    assert "skipped: 3 above a header (a.csv)" in capsys.readouterr().out


def test_a_table_is_read_in_blocks_of_any_size(text, save, monkeypatch):
    texts = [*DOCUMENTS[:9], "a\r\nb\rc"]
    monkeypatch.setattr(tables, "MAX_RECORD", 100)  # of a row, and not of the file
    for size in 1, 7:
        monkeypatch.setattr(tables, "BLOCK", size)
        assert everything(text(save("a.csv", table(texts)), "--field=body")) == sorted(texts)


def test_a_table_without_quoting(text, save):
    path = save("a.tsv", 'id\ttext\n1\t"Yes," he said\n2\t"Never\n')
    with pytest.raises(UserError, match="a.tsv, line 2 .*--quotes=False"):
        text(path)
    assert everything(text(path, "--quotes=False")) == ['"Never', '"Yes," he said']


@pytest.mark.parametrize(
    "name, data",
    [
        ("a.tsv", 'id\ttext\na\t"one\nb\ttwo\nc\tthree"\nd\tfour\n'),
        ("a.csv", 'text,label\n"one,0\ntwo,1\nthree",0\nfour,1\n'),
        ("a.tsv", 'text\n"one\ntwo\nthree"\nfour\n'),
    ],
)
def test_a_quotation_that_a_later_row_closes(text, save, name, data):
    with pytest.raises(UserError, match="lines 2 to 4 .*--quotes=True .*--quotes=False"):
        text(save(name, data))
    assert everything(text(save(name, data), "--quotes=False")) == ['"one', "four", 'three"', "two"]
    assert len(everything(text(save(name, data), "--quotes=True"))) == 2


def test_cells_of_several_lines_that_are_no_rows(text, save):
    assert everything(text(save("a.csv", 'id,text\n1,"Hello\nworld, hi"\n2,b'))) == ["Hello\nworld, hi", "b"]
    assert everything(text(save("a.tsv", 'id\ttext\n1\t"if a:\n\tpass"\n2\tb'))) == ["b", "if a:\n\tpass"]


@pytest.mark.parametrize("field", ["text", "1", "0", "2", "ham", "spam"])
def test_a_table_without_a_header(text, save, field):
    verses = [f"verse {i}, and more" for i in range(9)]
    path = save("a.tsv", "".join(f"{i}\t{verse}\t1\t{'spam' if i % 2 else 'ham'}\n" for i, verse in enumerate(verses)))
    with pytest.raises(UserError, match="has no header, name all its columns, as in --columns="):
        text(path, f"--field={field}")
    assert everything(text(path, "--columns=id,text,score,label")) == verses
    assert everything(text(save("a.csv", path.read_text().replace("\t", ";")), "--columns=a,text,b,c")) == verses
    with pytest.raises(UserError, match="4 cells for 2 columns"):
        text(path, "--columns=id,text")


def test_a_header_of_numbers_and_a_value_like_the_field(text, save):
    assert everything(text(save("a.csv", ",0,1\n0,x,one\n1,y,two\n"), "--field=1")) == ["one", "two"]
    with pytest.raises(UserError, match=r"'text' is missing.*\['id', 'type', 'body'\]"):
        text(save("a.csv", "id,type,body\na,text,Hello\nb,image,A cat\n"))


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"text": "cut', "is not JSON"),
        ('{"text": "cut\n{"text": "next"}', "is not JSON"),
        ('[{"text": "a"},', "is not JSON .*the end of the file"),
        ("7", "holds no object"),
        ('{"id": 1, "body": "a"}', r"'text' is missing.*--field.*\['id', 'body'\]"),
        ('{"text": 1}', "'text' is not text"),
        ('{"text": [{"line": "a"}]}', r"holds an object.*--field from \['text.line'\]"),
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
        ("a.parquet", lambda: parquet([1]), "row 1: field 'text' is not text"),
        ("a.parquet", lambda: parquet(["a"])[:-9], "truncated"),
        ("a.parquet", lambda: parquet(["a" * 9000]), "a row of .* over the limit"),
        ("a.parquet", lambda: parquet(["a"] * 99 + ["a" * 2001]), "row 100 is over the limit"),
        ("a.arrow", lambda: arrow([{"text": TEXT}] * 99)[:-999], "truncated"),
        ("a.jsonl", lambda: jsonl(["a", "a" * 2001]), "line 2 is over the limit of 32 MiB"),
        ("a.jsonl", lambda: json.dumps({"text": "a", "more": "a" * 9000}), "line 1 is over the limit of 32 MiB"),
        ("a.json.gz", lambda: gzip.compress(json.dumps({"a": ["a" * 900] * 9}).encode()), "limit of 0 MiB.*jq"),
        ("a.json", lambda: json.dumps({"text": "a", "more": "a" * 9000}), "line 1 is over the limit of 32 MiB"),
        ("a.json", lambda: json.dumps({"data": [{}] * 400}), "over the limit of 300 keys and values.*jq"),
        ("a.json", lambda: '[\n{"text": "a"},\n{"text": ', "line 3, record 2 is not JSON"),
        ("a.csv", lambda: "id;body\n1;a\n", r"line 1.*'text' is missing.*--field from \['id', 'body'\]"),
        ("a.csv", lambda: "text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", lambda: 'id,text\n1,"a\nb"\n2,c, and d\n', "line 4 .*3 cells for 2 columns"),
        ("a.csv", lambda: '\n"the\nid",text\n1,a,b\n', "line 4 .*3 cells for 2 columns"),
        ("a.csv", lambda: 'text,"id\na,1\n', "line 1 .*unexpected end"),
        ("a.csv", lambda: "text,id\na\nb,1\n", "line 2 .*1 cells for 2 columns"),
        ("a.csv", lambda: 'id,text\n1,a\n2,"b\n3,c\n', "line 3 .*unexpected end"),
        ("a.csv", lambda: 'id,text\n1,"' + "a\n" * 1001 + '"\n', "line 2 .*limit"),
        ("a.csv", lambda: "id,text\n1,a\n" + "1" * 1500 + "," + "a" * 1500, "line 3 is no row.*limit"),
        ("a.csv", lambda: "id,text\n1,a\n" + '"\n",' * 400, "line 3 is no row.*limit of .* 300 cells"),
        ("a.zip", lambda: b"PK\3\4\0\0\0", "not a text file; unpack"),
        ("a.pdf", lambda: "%PDF-1.4", "a.pdf is not a text file; unpack or convert it$"),
        ("a.txt", lambda: b"", r"no text .*1 empty"),
        ("a.csv", lambda: "id,text\n1,\n", r"no text .*1 empty"),
    ],
)
def test_bad_files(text, save, monkeypatch, name, make, message):
    for limit, value in dict(BLOCK=500, MAX_RECORD=2000, MAX_JSON=3000, MAX_MARKS=300).items():
        monkeypatch.setattr(records, limit, value)
    for limit, value in dict(BLOCK=10, MAX_RECORD=2000, HEAD=500, MAX_MARKS=300).items():
        monkeypatch.setattr(tables, limit, value)
    with pytest.raises(UserError, match=message):
        text(save(name, make()))


def test_252_mb_of_empty_records_are_refused_without_being_held(text, save):
    path = save("a.json.gz", gzip.compress(b"[") + gzip.compress(b"{}," * 10**6) * 84 + gzip.compress(b"{}]"))
    tracemalloc.start()
    with pytest.raises(UserError, match="record 1: field 'text' is missing"):
        text(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.skipif(os.name == "nt", reason="no named pipes in a folder")
def test_a_pipe_is_refused(text, save, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe is a pipe"):
        text(save("a.txt", TEXT), tmp_path / "pipe")


def test_deep_nesting(text, save):
    for depth in 100_000, 900:  # too deep for the parser, and for what follows it
        with pytest.raises(UserError, match="a.jsonl is nested too deeply"):
            text(save("a.jsonl", '{"text":' + "[" * depth + "]" * depth + "}"))


def test_folders_and_the_summary(text, save, capsys):
    kept = {"a.txt": "one " * 9, "b/c.md": "two " * 9, "README.md": "three"}
    other = {"b/.hidden": "no" * 99, "empty.txt": "", "x.bin": b"\0" * 9, "y.pdf": "%PDF-1.4", "z.json": '{"a": 1}'}
    folder = [save(name, data) for name, data in (kept | other).items()][0].parent
    for _ in range(2):  # the second time, the output lies among the input
        text(folder, folder / "**" / "*.md", f"--out_dir={folder / 'out'}")
        assert everything(folder / "out") == sorted(kept.values())
    summary = capsys.readouterr().out.split("vocabulary")[-1]
    assert "read: 3 text (README.md, a.txt, c.md)" in summary and "2 binary (x.bin, y.pdf)" in summary
    for part in "1 empty (empty.txt)", "2 hidden", "3 prepared data", "1 without field 'text' (z.json)":
        assert part in summary


@pytest.mark.parametrize("shard", ["data/notice-0.jsonl.zst", "data-00000-of-00001.arrow", "train.csv", "a.txt.gz"])
def test_a_data_set_gives_its_shards_alone(text, save, capsys, shard):
    writers = {
        "zst": lambda: zstd(jsonl(["one", "two"])),
        "arrow": lambda: arrow([{"text": "one"}, {"text": "two"}]),
        "csv": lambda: "text\none\ntwo\n",
        "gz": lambda: gzip.compress(b"one two"),
    }
    save(shard, writers[shard.rpartition(".")[2]]())
    cards = ["README.md", "LICENSE", "licence.txt", "state.json", "load.py", "cache-0123456789abcdef.arrow"]
    cards += ["download.sh", "explore.ipynb", "code_of_conduct.md", "contributing.md", "terms-of-use.txt"]
    folder = [save(name, json.dumps({"about": "card " * 999}, indent=2)) for name in cards][0].parent
    for path in folder, folder / "*":
        both = "".join(contents(text(path)))
        assert "one" in both and "card" not in both
        assert "skipped: 11 card, licence or metadata (LICENSE, README.md, " in capsys.readouterr().out


@pytest.mark.parametrize("name, data", [("README.md", "---\nlicense: mit\n---\n"), ("dataset_info.json", "{}")])
def test_a_data_set_of_plain_text(text, save, name, data):
    save(name, data), save("LICENSE", "Permission is granted")
    assert "".join(contents(text(save("train.txt", TEXT).parent))) == TEXT


@pytest.mark.parametrize(
    "name, data, flags, message",
    [
        ("part0.lz4", b"\x04\x22\x4d\x18" + bytes(9999), [], r"most of the bytes .*1 binary \(part0.lz4\)"),
        ("book.pdf", b"%PDF-1.4\n" + b"\xe2 " * 9999, [], r"of the bytes .*1 binary \(book.pdf\)"),
        ("t.csv", table(AWKWARD), [], r"of the bytes .*\n.*--field from \['id', 'body', 'note'\]"),
        ("train.parquet", LFS, [], "train.parquet .*git lfs pull"),
        ("train.txt", LFS, [], "train.txt .*git lfs pull"),
        ("more.txt", jsonl(DOCUMENTS), ["--field=text"], "--field=text applies to nothing"),
        ("labels.json", '["yes", "no"]', ["--field=text"], "--field=text applies to nothing"),
        ("none.json", "[]", ["--field=text"], r"--field=text applies to nothing.*1 empty \(none.json\)"),
        ("none.csv", "id,text\n", ["--field=text"], r"--field=text applies to nothing.*1 empty \(none.csv\)"),
        ("old.txt", "café".encode("cp1252"), [], "old.txt is not utf-8 .*; convert that file"),
    ],
    ids=range(10),
)
def test_folders_that_stop_the_run(text, save, name, data, flags, message):
    save(name, data)
    with pytest.raises(UserError, match=message):
        text(save("notes.txt", TEXT).parent, *flags)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_shard_that_is_a_broken_link(text, save):
    folder = save("README.md", TEXT).parent
    (folder / "part0.jsonl.gz").symlink_to(".git/annex/objects/0")
    with pytest.raises(UserError, match="part0.jsonl.gz is a broken link"):
        text(folder)


@pytest.mark.parametrize("pattern", ["my dir [v2]/*.txt", "my dir [v2]/[ab].txt", "*[v2]/*.txt", "**/?.txt"])
def test_brackets_in_a_glob(text, save, tmp_path, pattern):
    save("my dir [v2]/a.txt", "one"), save("my dir [v2]/b.txt", "two"), save("my dir [v2]/c.md", "no")
    assert everything(text(tmp_path / "in" / pattern)) == ["one", "two"]
