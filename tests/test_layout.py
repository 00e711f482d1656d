"""The import scheme: one package, one direction, and no harm to the packages that share our folders' names."""

import ast
import graphlib
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, python

from nanocope.__main__ import SCRIPTS

# A module imports from its own layer and those before it. The other commands and experiments/ come last.
# An import inside a function is exempt: that is how the core reaches an extra, when a flag asks for it.
LAYERS = [
    ["cli"],
    ["configurator", "kernels"],
    ["cope"],
    ["model", "data"],
    ["training"],
    ["train", "sample"],
    ["tasks", "hf"],
    ["analysis"],
]
EXTRAS_IN_TRAINING = "training.demo", "training.wrapper"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for folder in (".", "analysis", "cli", "data", "experiments", "hf", "kernels", "tasks", "training")
    for path in (ROOT / folder).glob("*.py")
}


def layer(module):
    top = "hf" if module in EXTRAS_IN_TRAINING else module.partition(".")[0]
    return next((number for number, tops in enumerate(LAYERS) if top in tops), len(LAYERS))


def our_imports(path):
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "nanocope":
            for alias in node.names:
                assert not alias.name.startswith("_"), (path, alias.name)
                name = f"{node.module}.{alias.name}".removeprefix("nanocope.")
                yield name if name in SOURCES else name.rpartition(".")[0]


def test_imports_run_one_way():
    graph = {module: set(our_imports(path)) for module, path in SOURCES.items()}
    assert "cope" in graph["model"]
    assert [(module, other) for module in graph for other in graph[module] if layer(other) > layer(module)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_every_public_script_is_a_command_of_the_installed_package():
    listed = (ROOT / "docs/hacking.md").read_text("utf-8").partition("The commands and flags of")[2]
    paths = re.findall(r"`([\w/]+)\.py`", listed.partition("also as `nanocope SCRIPT`")[0])
    assert {path.rpartition("/")[2]: "nanocope." + path.replace("/", ".") for path in paths} == SCRIPTS


def test_the_package_holds_every_folder_of_source_but_the_experiments():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    folders = {path.parent.name for path in SOURCES.values() if path.parent != ROOT} - {"experiments"}
    assert set(packages) == {"nanocope", "nanocope.config", *(f"nanocope.{folder}" for folder in folders)}


def test_pypis_kernels_keeps_its_name_inside_the_clone(tmp_path):
    """transformers imports it. Our kernels/ has no __init__.py, so Python prefers any package that has one."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("WHOSE = 'theirs'")
    assert python("-c", "import kernels; print(kernels.WHOSE)", env={"PYTHONPATH": str(tmp_path)}) == "theirs\n"


def not_installed(*args, cwd=ROOT, path=()):
    """Python with the dependencies alone: -S hides an editable install."""
    return python("-S", *args, cwd=cwd, env={"PYTHONPATH": os.pathsep.join([*path, *site.getsitepackages()])})


@pytest.mark.parametrize(
    "command, expected",
    [
        ("data/prepare_text.py", "--tokenizer"),
        ("data/prepare_code.py", "--tokenizer"),
        ("-m nanocope prepare_text", "--tokenizer"),
        pytest.param("-m experiments.run", "--results", marks=pytest.mark.heavy),
    ],
)
def test_a_clone_runs_without_being_installed(command, expected):
    assert expected in not_installed(*command.split(), "--help")


@pytest.mark.heavy
def test_cope_imports_by_its_bare_name_from_a_clone_on_the_path(tmp_path):
    script = (
        "import torch; from cope import cope_attention as f; print(f(*torch.ones(3, 1, 1, 2, 4), torch.ones(2, 4)))"
    )
    assert "[1., 1., 1., 1.]" in not_installed("-c", script, cwd=tmp_path, path=[str(ROOT)])


MISTAKES = """\
from nanocope import configurator
from nanocope.cli.errors import warn

configurator.configure()
warn(1)
"""


@pytest.fixture
def clone(tmp_path):
    """A part of the source, with a file whose lines 4 and 5 are wrong. The rest would cost the time to read torch."""
    shutil.copytree(ROOT / "cli", tmp_path / "nanocope/cli")
    for name in "pyproject.toml", "Makefile", "__init__.py", "nanocope.py", "__main__.py", "configurator.py":
        shutil.copy(ROOT / name, tmp_path / "nanocope")
    (tmp_path / "nanocope/mistakes.py").write_text(MISTAKES)
    return tmp_path / "nanocope"


@pytest.mark.heavy
def test_pyright_follows_the_imports(clone):
    pytest.importorskip("pyright")
    output = python("-m", "pyright", "--outputjson", "mistakes.py", cwd=clone, code=1)
    report, _ = json.JSONDecoder().raw_decode(output[output.index("{\n") :])  # a first run says that it fetches Node.js
    assert [fault["range"]["start"]["line"] + 1 for fault in report["generalDiagnostics"]] == [4, 5]


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("name", ["nanocope", "nanocope-main"])
def test_mypy_follows_the_imports_whatever_the_clones_name(clone, name):
    clone = clone.rename(clone.with_name(name))
    make = ["make", "lint", "--assume-old=.venv/.test", f"BIN={os.path.dirname(sys.executable)}"]
    output = subprocess.run(make, cwd=clone, capture_output=True, text=True).stdout
    assert re.findall(r"(\w+\.py:\d+): error", output) == ["mistakes.py:4", "mistakes.py:5"], output
