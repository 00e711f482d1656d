"""What the data tests share: a small tiktoken encoding, a server on loopback, and ways to run the scripts."""

import functools
import hashlib
import http.server
import io
import json
import threading
from unittest import mock

import numpy as np
import pytest
import tiktoken

from nanocope.data import prepare_code, prepare_text, tokenization
from nanocope.data.loader import open_dataset

TEXT = "".join(f"Line {i}: it's naïve,  café\t☕ 😀 ok.\n" for i in range(40))
DOCUMENTS = [f"Document {i} — “über”\n  second line " for i in range(60)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def parquet(texts, field="text"):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    writer.write_table(arrow.table({"id": range(len(texts)), field: texts}), file := io.BytesIO())
    return file.getvalue()


def llmc(ids):
    return np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, "<u2").tobytes()


def contents(folder):
    """The text of both splits."""
    data = open_dataset(folder)
    decode = functools.cache(lambda token: data.tokenizer.decode([token]))
    return [b"".join(map(decode, split.read(0, len(split)).tolist())).decode() for split in (data.train, data.val)]


def documents(folder):
    """The documents of both splits, each of which must end with an end-of-text token."""
    splits = [text.split(tokenization.EOT) for text in contents(folder)]
    assert [split.pop() for split in splits] == ["", ""]
    return splits


def everything(folder):
    return sorted(sum(documents(folder), []))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def runner(script, out):
    def prepare(*args):
        script.main([f"--out_dir={out}", "--tokenizer=byte", "--overwrite", *map(str, args)])
        return out

    return prepare


@pytest.fixture
def text(tmp_path):
    return runner(prepare_text, tmp_path / "out")


@pytest.fixture
def code(tmp_path):
    return runner(prepare_code, tmp_path / "out")


@pytest.fixture
def save(tmp_path):
    def write(name, data):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


def tiny_encoding(pattern, alphabet, eot):
    """Every pair of the alphabet's bytes merges, so that a cut in the wrong place shows."""
    used = sorted(set(alphabet.encode()))
    tokens = [bytes([i]) for i in range(256)] + [bytes([a, b]) for a in used for b in used]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": eot})


@pytest.fixture
def tiny(monkeypatch):
    """Make --tokenizer=tiny an encoding with GPT-2's pattern and more than 65,536 ids."""
    from tiktoken_ext.openai_public import r50k_pat_str

    encoding = tiny_encoding(r50k_pat_str, TEXT, 70_000)
    monkeypatch.setattr(tokenization, "encoding", {"tiny": encoding}.__getitem__)
    return encoding


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does, with `files` by the end of the path. Each GET takes its fault from `faults`."""

    def do_HEAD(self):
        self.answer(None)

    def do_GET(self):
        if self.path.startswith("/api/"):  # the client's own questions
            return self.send_error(404)
        self.server.log.append((self.path, self.headers.get("Authorization")))
        self.wfile.write(self.answer(self.server.faults.pop(0) if self.server.faults else None))

    def answer(self, fault):
        whole = next((data for name, data in self.server.files.items() if self.path.endswith(name)), None)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if whole is None or fault == 429:
            status, body, headers = fault or 404, b"", {"Retry-After": 60, "X-Error-Code": fault or "EntryNotFound"}
        else:
            status, body, headers = 206 if start else 200, whole[start:], {"ETag": hashlib.sha256(whole).hexdigest()}
        revision = self.path.partition("/resolve/")[2].partition("/")[0]
        headers |= {"Content-Length": len(body), "X-Repo-Commit": revision if len(revision) == 40 else "0" * 40}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return {"cut": body[: len(body) // 2], "garbled": body[::-1]}.get(fault, body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It stands in for the Hub. `pauses` records the client's waits, which take no time."""
    from huggingface_hub import constants

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.log, server.pauses = {}, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = dict(ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "hub"))
        for name, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True)).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with mock.patch("time.sleep", server.pauses.append):
            yield server
        server.shutdown()
