"""The core stands alone, is small, and a run remembers the code that made it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, TINY, flags, log, python

from nanocope import train
from nanocope.training import logs

pytest_plugins = ["support"]
CORE_DATA = {"__init__.py", "loader.py", "mixture.py", "tokenization.py", "compatibility.py", "moved.py"}
TRAIN_RESUME_SAMPLE = """
import json, sys
from nanocope import train

def imported():
    ours = [module for name, module in sys.modules.items() if name.partition(".")[0] == "nanocope"]
    return [module.__file__ for module in ours if module.__file__]

train.main([*sys.argv[1:], "--max_iters=1"])
to_train = imported()
train.main([*sys.argv[1:], "--max_iters=2", "--init_from=resume"])

from nanocope import sample

sample.main(["--out_dir=out", "--num_samples=1", "--max_new_tokens=2"])
print(json.dumps([to_train, imported()]))
"""


@pytest.fixture(scope="module")
def copy(dataset, tmp_path_factory):
    """A copy of the core that has trained, resumed and sampled. With it, what training imported, and what all did."""
    core = tmp_path_factory.mktemp("core") / "nanocope"
    for folder in "cli", "kernels", "training":
        shutil.copytree(ROOT / folder, core / folder, ignore=shutil.ignore_patterns("demo.py", "wrapper.py"))
    (core / "data").mkdir()
    scripts = ["configurator.py", "cope.py", "model.py", "train.py", "sample.py"]
    for name in *scripts, *(f"data/{name}" for name in CORE_DATA):
        shutil.copy(ROOT / name, core / name)
    (core / "__init__.py").touch()
    with (core / "model.py").open("a") as file:
        file.write("# my edit\n")
    output = python("-c", TRAIN_RESUME_SAMPLE, *flags(**TINY, dataset=dataset), cwd=core.parent, env={"PYTHONPATH": ""})
    return core, *json.loads(output.splitlines()[-1])


def test_training_resuming_and_sampling_need_none_of_the_extras(copy):
    core, _, imported = copy
    assert [path for path in imported if not Path(path).is_relative_to(core)] == []  # from an installed nanocope


def test_a_plain_run_imports_few_lines(copy):
    core, imported, _ = copy
    lines = {path.removeprefix(str(core)): Path(path).read_bytes().count(b"\n") for path in imported}
    assert sum(lines.values()) <= 4000, str(lines)


def test_without_git_a_run_keeps_all_that_it_imported(copy):
    out = copy[0].with_name("out")
    run = log(out)[0]["run"]
    assert run["commit"] is None and "\n+# my edit\n" in (out / run["diff"]).read_text("utf-8")


def test_the_gpt2_recipe_needs_no_network_no_vocabulary_and_no_other_program(tmp_path, monkeypatch):
    for split in "train", "val":
        np.arange(50000, 50200, dtype=np.uint16).tofile(tmp_path / f"{split}.bin")
    (tmp_path / "meta.json").write_text('{"version": 1, "dtype": "uint16", "tokenizer": "gpt2"}')
    monkeypatch.setattr("socket.socket", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("nanocope.data.tokenization.encoding", None)
    smaller = flags(**TINY | dict(n_embd=8, dataset=tmp_path, out_dir=tmp_path / "out", init_from="auto"))
    for steps in 1, 2:
        train.main(["config/train_gpt2.py", *smaller, f"--max_iters={steps}"])
    assert [line["step"] for line in log(tmp_path / "out")] == [0, 1, 2]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_runs_diff_turns_its_commit_into_the_code_that_ran(fit, tmp_path, monkeypatch):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], cwd=clone, check=True)

    (clone := tmp_path / "clone").mkdir()
    (clone / "edited.py").write_text("a = 1\n")
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "clean"]:
        git(*command)
    monkeypatch.setattr(logs, "ROOT", clone)
    assert "diff" not in log(fit(max_iters=0))[0]["run"]

    edits = {"edited.py": "a = 2\n", "my_new_layer.py": "b = 'é'\n"}
    for name, text in edits.items():
        (clone / name).write_text(text, "utf-8")
    monkeypatch.syspath_prepend(clone)
    __import__("my_new_layer")
    out = fit(init_from="resume", max_iters=1)
    git("reset", "--hard")
    git("clean", "-fd")
    git("apply", out / log(out)[1]["run"]["diff"])
    assert {name: (clone / name).read_text("utf-8") for name in edits} == edits
