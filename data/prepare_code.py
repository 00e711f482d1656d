"""python data/prepare_code.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import os
import sys
import sysconfig
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data.corpora import codeparrot
from nanocope.data.gitignore import Ignored, is_checkout
from nanocope.data.pipeline import Config, prepare
from nanocope.data.report import Report
from nanocope.data.source_code import LANGUAGES, Sources, foreign_folder
from nanocope.data.split import Plan, divide, given, unit_hash
from nanocope.data.trees import expand, find, named_files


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


def _plan_trees(config: _CodeConfig, report: Report) -> Plan:
    patterns = config.paths or [sysconfig.get_path("stdlib")]
    suffixes = _suffixes(config.languages) if config.paths else {".py"}
    named = named_files(patterns + config.val)
    for path in sorted(named):
        wanted = not config.languages or path.suffix.lower() in suffixes
        require(wanted, f"{path} is in none of the --languages; leave it out, or add its suffix to them")
    ignored = cache(Ignored)

    def unwanted(root: Path, path: Path) -> str:
        if path in named:
            return ""
        if path != root and path.is_dir() and (reason := foreign_folder(path)):
            return reason
        if config.paths and path in ignored(root):
            return "ignored"
        if not config.paths and path.name in ("test", "tests", "idle_test"):  # only some installations have them
            return "tests"
        return "other language" if path.is_file() and path.suffix.lower() not in suffixes else ""

    train, val = find(patterns, config.val, unwanted, report)
    read = Sources(report, config.encoding, named).read
    if config.val:
        return given(partial(read, train), partial(read, val), "by --val")

    # The checkouts in a named folder are held out whole, by a hash of their names. Until one is, files are.
    fraction = config.val_fraction or 0.1
    folders = {root for pattern in patterns for root in expand(pattern) if not is_checkout(root)}
    names = {path: _checkout_name(path, folders) for path in train}
    held_out = {name for name in names.values() if name and unit_hash(os.fsencode(name)) < fraction}
    if not held_out:
        return divide(partial(read, train), fraction)
    val = [path for path in train if names[path] in held_out]
    train = [path for path in train if names[path] not in held_out]
    require(train, f"all the repositories ({', '.join(held_out)}) fall to validation; name each to split it by file")
    return given(partial(read, train), partial(read, val), "by repository", fraction)


def _checkout_name(path: Path, folders: set[Path]) -> str:
    """Of the outermost checkout that holds the file and lies inside one of the folders, if there is one."""
    name = ""
    for parent in path.parents:
        if parent in folders:
            return name
        if is_checkout(parent):
            name = parent.name
    return ""


def main(argv: list[str]) -> None:
    config = configure(_CodeConfig, argv)
    suffixes = _suffixes(config.languages)
    require(not (config.paths and config.source), "give either paths or a --source, not both")
    require(config.paths or ".py" in suffixes, "the sources hold only Python; give paths or drop --languages")
    prepare(config, partial(codeparrot if config.source == "codeparrot" else _plan_trees, config))


if __name__ == "__main__":
    run(main)
