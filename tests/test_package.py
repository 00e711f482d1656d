"""Install into a new environment outside the checkout. It borrows only the dependencies from this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, TEXT, load
from test_docs import SMALL, blocks

pytestmark = pytest.mark.heavy  # pip fetches the build's requirements

EVERY_MODULE = """
import importlib, pkgutil, nanocope
for module in pkgutil.walk_packages(nanocope.__path__, "nanocope."):
    print(importlib.import_module(module.name).__name__)
"""
IN_TRANSFORMERS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
print(tokenizer.decode(model.generate(**tokenizer("def", return_tensors="pt"), max_new_tokens=3)[0]))
"""


def call(*command, cwd):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": ""}
    env["HF_MODULES_CACHE"] = str(cwd / "modules")
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_installing(kind, tmp_path):
    source, venv, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    (source / "data/mine").mkdir()
    (source / "data/mine/train.bin").write_bytes(b"tokens")
    work.mkdir()
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=work)
    python, nanocope, (site,) = venv / "bin/python", venv / "bin/nanocope", venv.glob("lib/*/site-packages")

    target = ["-e", source]
    if kind == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
        target = list(tmp_path.glob("*.whl"))
        names = zipfile.ZipFile(target[0]).namelist()
        assert all(name.endswith(".py") and name.startswith("nanocope/") for name in names if "dist-info" not in name)
    if kind == "git":
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
        ):
            call("git", *words, cwd=source)
        target = [f"git+{source.as_uri()}"]
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *target, cwd=work)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    before = sorted([*site.rglob("*"), *source.rglob("*")])

    library = blocks("README.md", "python")[0] + (
        "import sys, nanocope.model as m; m.GPT(m.GPTConfig(n_layer=1, vocab_size=9))(torch.tensor([[1]]))\n"
        "assert not {'model', 'cope', 'kernels', 'data'} & set(sys.modules); print(m.__file__)"
    )
    assert call(python, "-c", library, cwd=work).startswith(str(tmp_path))
    (work / "a.py").write_text(TEXT)
    (work / "model.py").write_text("raise SystemExit('the working folder must not hide the package')")
    call(nanocope, "prepare_code", "a.py", "--tokenizer=byte", "--out_dir=data/a", cwd=work)
    call(nanocope, "train", "config/demo.py", "--dataset=a", *SMALL, cwd=work)
    assert call(nanocope, "sample", "--start=def", "--max_new_tokens=3", cwd=work).startswith("def")
    call(nanocope, "export", "--to=exported", cwd=work)
    assert call(python, "-c", IN_TRANSFORMERS, cwd=work).startswith("def")
    if kind == "wheel":
        assert {"nanocope.train", "nanocope.kernels.report"} < set(call(python, "-c", EVERY_MODULE, cwd=work).split())
        call(nanocope, "prepare_text", "a.py", "--tokenizer=byte", "--out_dir=data/b", cwd=work)
        assert "bits/byte" in call(nanocope, "eval", "--dataset=b", cwd=work)
        call(nanocope, "plot", "--start=def", cwd=work)
        for script in "bench", "harness":
            assert "--json" in call(nanocope, script, "--help", cwd=work)
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"
        call(python, *torchrun, "-m", "nanocope", "train", "--out_dir=two", *SMALL, cwd=work)
        assert load(work / "two")["iter_num"] == 2
    assert sorted([*site.rglob("*"), *source.rglob("*")]) == before
