"""The import scheme: one package, one direction, and no harm to the packages that share our folders' names."""

import ast
import graphlib
import re

from support import ROOT, python

from nanocope.__main__ import SCRIPTS

LAYERS = [
    ["cli"],
    ["configurator"],
    ["kernels"],
    ["cope"],
    ["model", "data"],
    ["tasks"],
    ["training", "analysis", "hf"],
]
SOURCES = [
    path
    for folder in (".", "analysis", "cli", "data", "experiments", "hf", "kernels", "tasks", "training")
    for path in (ROOT / folder).glob("*.py")
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "nanocope":
            for alias in node.names:
                yield node.module.removeprefix("nanocope").lstrip("."), alias.name


def test_imports_run_one_way_and_share_no_underscored_name():
    names = {module_name(path) for path in SOURCES}
    level = {top: number for number, tops in enumerate(LAYERS) for top in tops}
    scripts = {module_name(path) for path in SOURCES if '__name__ == "__main__"' in path.read_text("utf-8")}
    graph = {name: set() for name in names}
    for path in SOURCES:
        for module, name in imports_of(path):
            assert not name.startswith("_"), (path, name)
            inner = f"{module}.{name}".lstrip(".")
            graph[module_name(path)].add(inner if inner in names else module)
    for module in names - scripts:
        for other in graph[module]:
            assert other not in scripts, (module, other)
            assert level.get(other.partition(".")[0], 9) <= level.get(module.partition(".")[0], 9), (module, other)
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_pypis_kernels_keeps_its_name_inside_the_clone(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("from .inner import WHOSE")
    (tmp_path / "kernels/inner.py").write_text("WHOSE = 'theirs'")
    script = "import importlib.util as u; from kernels import WHOSE; print(WHOSE, u.find_spec('kernels.report').origin)"
    assert python("-c", script, env={"PYTHONPATH": str(tmp_path)}) == f"theirs {ROOT / 'kernels/report.py'}\n"


def test_every_public_script_is_a_command_of_the_installed_package():
    listed = (ROOT / "docs/hacking.md").read_text("utf-8").partition("The commands and flags of")[2]
    paths = re.findall(r"`([\w/]+)\.py`", listed.partition("also as `nanocope SCRIPT`")[0])
    assert {path.rpartition("/")[2]: "nanocope." + path.replace("/", ".") for path in paths} == SCRIPTS
