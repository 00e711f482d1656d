"""python data/prepare_code.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import os
import re
import sys
import sysconfig
from collections import Counter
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
from nanocope.data.report import Tally
from nanocope.data.source_code import LANGUAGES, VENDORED, Sources
from nanocope.data.split import Plan, divide, given, unit_hash
from nanocope.data.trees import expand, named_files, walk, walk_splits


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


def _plan_trees(config: _CodeConfig) -> Plan:
    suffixes, named = _suffixes(config.languages), named_files(config.paths + config.val)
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

    skipped: Tally = Counter()
    train, val = walk_splits(config.paths, config.val, unwanted, skipped)
    sources = Sources(skipped, config.encoding, named)
    fraction = config.val_fraction or 0.1
    if config.val:
        return given(partial(sources.read, train), partial(sources.read, val), "by --val")

    # The checkouts in a named folder are held out whole, by a hash of their names. Until one is, files are.
    collections = {root for root in expand(config.paths) if not is_checkout(root)}
    names = {path: _checkout_name(path, collections) for path in train}
    held_out = {name for name in names.values() if name and unit_hash(os.fsencode(name)) < fraction}
    if not held_out:
        return divide(partial(sources.read, train), fraction)
    val = [path for path in train if names[path] in held_out]
    train = [path for path in train if names[path] not in held_out]
    require(train, f"all the repositories ({', '.join(held_out)}) fall to validation; name each to split it by file")
    plan = given(partial(sources.read, train), partial(sources.read, val), "by repository")
    plan.fraction = fraction
    return plan


def _checkout_name(path: Path, collections: set[Path]) -> str:
    """Of the outermost checkout that holds the file and lies inside one of these folders, if there is one."""
    name = ""
    for folder in path.parents:
        if folder in collections:
            return name
        if is_checkout(folder):
            name = folder.name
    return ""


def _plan_stdlib(config: _CodeConfig) -> Plan:
    """Without its tests, which only some installations have."""

    def unwanted(root: Path, path: Path) -> str:
        if not path.is_dir():
            return "" if path.suffix == ".py" else "other language"
        if path.name == "__pycache__":
            return "generated"
        if path.name in ("test", "tests", "idle_test"):
            return "tests"
        return "vendored" if re.fullmatch(VENDORED, path.name) else ""

    skipped: Tally = Counter()
    paths = list(walk([Path(sysconfig.get_path("stdlib"))], unwanted, skipped))
    return divide(partial(Sources(skipped).read, paths), config.val_fraction or 0.1)


def main(argv: list[str]) -> None:
    config = configure(_CodeConfig, argv)
    suffixes = _suffixes(config.languages)
    require(not (config.paths and config.source), "give either paths or a --source, not both")
    require(config.paths or ".py" in suffixes, "the sources hold only Python; give paths or drop --languages")
    if config.source == "codeparrot":
        prepare(config, partial(codeparrot, config))
    else:
        prepare(config, partial(_plan_trees if config.paths else _plan_stdlib, config))


if __name__ == "__main__":
    run(main)
