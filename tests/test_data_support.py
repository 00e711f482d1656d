"""What the data tests share: a small tiktoken encoding, a server on loopback, and ways to run the scripts."""

import http.server
import io
import json
import threading

import numpy as np
import pytest
import tiktoken

from nanocope.data import download, prepare_code, prepare_text, tokenization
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
    return [data.tokenizer.decode(split.read(0, len(split))).decode() for split in (data.train, data.val)]


def documents(folder):
    """The documents of both splits, each of which must end with an end-of-text token."""
    splits = [text.split(tokenization.EOT) for text in contents(folder)]
    assert [split.pop() for split in splits] == ["", ""]
    return splits


def everything(folder):
    return sorted(sum(documents(folder), []))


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
    """Serves `files` by the end of the path. Each request takes its fault from the list `faults`."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.log.append((self.path, start))
        body = next((data for name, data in server.files.items() if self.path.endswith(name)), None)
        if body is None or isinstance(fault, int) or start >= len(body):
            return self.send_error(404 if body is None else fault or 416)
        start = 0 if fault == "no ranges" else start
        body = body[start:][::-1] if fault == "garbled" else body[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "text/html" if fault == "web page" else "application/octet-stream")
        self.send_header("X-Linked-Etag", f'"{server.sha256}"')
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.log, server.sha256 = {}, [], [], ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
