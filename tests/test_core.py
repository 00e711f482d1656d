"""The core stands alone, is small, and a run remembers the code that made it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, log, python

from nanocope.training import logs

pytest_plugins = ["support"]
CORE_DATA = {"__init__.py", "loader.py", "mixture.py", "tokenization.py"}
TRAIN_RESUME_SAMPLE = """
import json, sys
from nanocope import train

def imported():
    return [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "nanocope"]

train.main([*sys.argv[1:], "--max_iters=1"])
train.main([*sys.argv[1:], "--max_iters=2", "--init_from=resume"])
to_train = imported()

from nanocope import sample

sample.main(["--out_dir=out", "--num_samples=1", "--max_new_tokens=2"])
print(json.dumps([to_train, imported()]))
"""


def test_a_copy_without_the_extras_trains_resumes_and_samples(run_flags, tmp_path):
    core = tmp_path / "nanocope"
    for folder in "cli", "kernels", "training":
        shutil.copytree(ROOT / folder, core / folder, ignore=shutil.ignore_patterns("demo.py", "wrapper.py"))
    (core / "data").mkdir()
    scripts = ["configurator.py", "cope.py", "model.py", "train.py", "sample.py"]
    for name in *scripts, *(f"data/{name}" for name in CORE_DATA):
        shutil.copy(ROOT / name, core / name)
    (core / "__init__.py").touch()
    with (core / "model.py").open("a") as file:
        file.write("# my edit\n")

    output = python("-c", TRAIN_RESUME_SAMPLE, *run_flags(), cwd=tmp_path, env={"PYTHONPATH": ""})
    to_train, in_all = json.loads(output.splitlines()[-1])
    assert all(Path(path).is_relative_to(core) for path in in_all)  # and none came from an installed copy
    lines = {path.removeprefix(str(core)): Path(path).read_bytes().count(b"\n") for path in to_train}
    assert sum(lines.values()) <= 3600, lines

    # This copy has no git, so the run keeps all that it imported.
    run = log(tmp_path / "out")[0]["run"]
    assert run["commit"] is None and "\n+# my edit\n" in (tmp_path / "out" / run["diff"]).read_text("utf-8")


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
