"""Install into a new environment outside the checkout. It borrows only the dependencies from this one."""

import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from support import LOOPBACK, ROOT, TEXT, load
from test_docs import SMALL, blocks

pytestmark = pytest.mark.heavy  # pip fetches the build's requirements

WHERE_FROM = "import importlib.util; print(importlib.util.find_spec('nanocope.kernels.call').origin)"
IMPORT_ALL_AND_EXPORT = """
import importlib, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
from nanocope import export

for name in sys.argv[1:]:
    importlib.import_module(name)
assert not {"model", "cope", "data", "training"} & set(sys.modules)
export.main(["--to=exported"])
model = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
print(repr(tokenizer.decode(model.generate(**tokenizer("def", return_tensors="pt"), max_new_tokens=3)[0])))
"""


@pytest.fixture
def source(tmp_path):
    """A clone in which its user has prepared data. It is not called nanocope."""
    source = tmp_path / "source"
    listed = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in listed.decode().splitlines():
        if (ROOT / name).is_file():  # git lists a deleted file until the deletion is staged
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    (source / "data/mine").mkdir()
    (source / "data/mine/train.bin").write_bytes(b"tokens")
    return source


@pytest.fixture
def call(tmp_path):
    """Runs a command in tmp_path/work, where a user's own files lie."""
    work = tmp_path / "work"
    work.mkdir()
    (work / "a.py").write_text(TEXT, "utf-8")
    (work / "model.py").write_text("raise SystemExit('the working folder must not hide the package')")
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": ""}
    env |= {"HF_MODULES_CACHE": str(tmp_path / "modules"), "GLOO_SOCKET_IFNAME": LOOPBACK}

    def call(*command):
        done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.fixture
def install(call, tmp_path):
    def install(*target):
        venv = tmp_path / "venv"
        call(sys.executable, "-m", "venv", "--without-pip", venv)
        call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", *target)
        (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        return venv / "bin/python", venv / "bin/nanocope"

    return install


def test_a_wheel_prepares_trains_on_two_ranks_and_exports(source, call, install, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={tmp_path}", source)
    (wheel,) = tmp_path.glob("*.whl")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name]
    assert all(name.startswith("nanocope/") and name.endswith(".py") for name in names)
    python, nanocope = install(wheel)
    installed = sorted((tmp_path / "venv").rglob("*"))

    call(nanocope, "prepare_code", "a.py", "--tokenizer=byte", "--out_dir=data/a")
    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"
    call(*torchrun, "-m", "nanocope", "train", "config/demo.py", "--dataset=a", *SMALL)
    assert load(tmp_path / "work/out")["iter_num"] == 2
    modules = [name.removesuffix(".py").replace("/", ".") for name in names if "/config/" not in name]
    output = call(python, "-c", blocks("README.md", "python")[0] + IMPORT_ALL_AND_EXPORT, *modules)
    assert output.splitlines()[-1][1:].startswith("def")
    assert sorted((tmp_path / "venv").rglob("*")) == installed


@pytest.mark.parametrize("kind", ["git", "editable"])
def test_other_installs_give_the_library_and_the_command(kind, source, call, install, tmp_path):
    if kind == "git":
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"
        for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m."]:
            call(*git, *words)
        python, nanocope = install(f"git+{source.as_uri()}")
    else:
        python, nanocope = install("-e", source)

    assert call(python, "-c", WHERE_FROM).startswith(str(tmp_path / "venv" if kind == "git" else source))
    call(nanocope, "prepare_text", "a.py", "--tokenizer=byte", "--out_dir=data/a")
    assert (tmp_path / "work/data/a/train.bin").exists()
