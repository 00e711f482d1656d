"""transformers, which takes seconds to import and so comes as a fixture, and a stand-in for the Hub."""

import hashlib
import http.server
import json
import threading

import pytest

from nanocope import export

COMMIT = "0" * 40


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    import transformers

    with pytest.MonkeyPatch.context() as patch:
        modules = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
        yield transformers


@pytest.fixture
def load_folder(transformers):
    """As the manual says: the model and the tokenizer."""
    classes = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return lambda folder: [cls.from_pretrained(folder, trust_remote_code=True) for cls in classes]


@pytest.fixture
def exported(load_folder, tmp_path):
    def exported(source, name="to"):
        export.main([f"--init_from={source}", f"--to={tmp_path / name}"])
        return load_folder(tmp_path / name)

    return exported


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `folder` as org/model, and answers 503 where a path ends with one of `down`."""

    def do_HEAD(self):
        path, status, body = self.path.partition("?")[0], 200, b""
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/org/model" not in path or path.endswith(self.server.down):
            status = 503 if "/org/model" in path else 404
        elif "/tree/" in path:
            entries = [dict(type="file", path=name, size=len(data), oid=COMMIT) for name, data in files.items()]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps(dict(id="org/model", sha=COMMIT)).encode()
        else:
            self.server.asked.add(path.rpartition("/")[2])
            body = files[path.rpartition("/")[2]]
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.down, server.asked = tmp_path / "repository", (), set()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = dict(ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "hub"))
        for name, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True)).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits between its tries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
