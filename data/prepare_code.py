"""python data/prepare_code.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data.corpora import codeparrot
from nanocope.data.gitignore import Ignored, absolute
from nanocope.data.pipeline import Config, prepare
from nanocope.data.report import Report
from nanocope.data.source_code import LANGUAGES, VENDORED, read_sources
from nanocope.data.split import Document, divide
from nanocope.data.trees import expand, named_files, walk


@dataclass
class _CodeConfig(Config):
    """Turn source trees, or a standard corpus of Python, into training data."""

    source: Literal["stdlib", "codeparrot"] | None = None  # without paths: stdlib (auto) or codeparrot
    languages: list[str] = field(default_factory=list)  # such as python,rust,.nim; all known ones if empty


def _suffixes(languages: list[str]) -> set[str]:
    names = [name.strip().lower().replace("c++", "cpp") for name in languages] or list(LANGUAGES)
    for name in names:
        known = name in LANGUAGES or name.startswith(".")
        require(known, f"unknown language {name!r}; --languages takes .SUFFIX, {', '.join(LANGUAGES)}")
    return {suffix for name in names for suffix in LANGUAGES.get(name, name).split()}


def _repository(folders: set[Path], path: Path) -> str:
    """The name of the file's checkout, or else of the one among `folders` that holds it.

    If there is just one, each folder in it counts as a repository.
    """
    below = path = absolute(path)
    for folder in path.parents:
        if (folder / ".git").exists():
            return folder.name
        if folder in folders:
            return below.name if len(folders) == 1 and below != path else folder.name
        below = folder
    return path.parent.name


def _trees(roots: list[Path], config: _CodeConfig, report: Report) -> Iterator[Document]:
    suffixes, named = _suffixes(config.languages), named_files(config.paths)
    for path in sorted(named):
        wanted = not config.languages or path.suffix.lower() in suffixes
        require(wanted, f"{path} is in none of the --languages; leave it out, or add its suffix to them")
    ignored = cache(Ignored)

    def unwanted(root: Path, path: Path) -> str:
        if path in named:
            return ""
        if path != root and path.is_dir():
            if re.fullmatch(VENDORED, path.name) or (path / "pyvenv.cfg").exists():
                return "vendored"
            if path.name.startswith("."):
                return "hidden"
        if path in ignored(root):
            return "ignored"
        return "other language" if path.is_file() and path.suffix.lower() not in suffixes else ""

    folders = {absolute(root) for root in roots if root.is_dir()}
    if not folders:  # files, as from repos/**/*.py, stand for the folder that holds them all
        folders = {Path(os.path.commonpath([absolute(root).parent for root in roots]))}
    repository = partial(_repository, folders)
    return read_sources(walk(roots, unwanted, report.skipped), report, config.encoding, named, repository)


def standard_library(report: Report) -> Iterator[Document]:
    """Without its tests, which only some installations have."""

    def unwanted(root: Path, path: Path) -> str:
        if not path.is_dir():
            return "" if path.suffix == ".py" else "other language"
        if path.name == "__pycache__":
            return "generated"
        if path.name in ("test", "tests", "idle_test"):
            return "tests"
        return "vendored" if re.fullmatch(VENDORED, path.name) else ""

    return read_sources(walk([Path(sysconfig.get_path("stdlib"))], unwanted, report.skipped), report)


def main(argv: list[str]) -> None:
    config = configure(_CodeConfig, argv)
    suffixes = _suffixes(config.languages)
    require(not (config.paths and config.source), "give either paths or a --source, not both")
    require(config.paths or ".py" in suffixes, "the sources hold only Python; give paths or drop --languages")
    if config.source == "codeparrot":
        prepare(config, partial(codeparrot, config))
    else:
        read = partial(_trees, expand(config.paths), config) if config.paths else standard_library
        prepare(config, partial(divide, read, config.val_fraction or 0.1))


if __name__ == "__main__":
    run(main)
