"""Apply .gitignore files as git does, in a checkout or outside one."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from nanocope.cli.errors import extra

Rules = list[tuple[Path, Any]]  # folders and their patterns, deepest first


class Ignored:
    """What is ignored below `root`. The rules above it count too, up to the top of its checkout."""

    def __init__(self, root: Path) -> None:
        self.root = absolute(root)
        self.cache: dict[Path, Rules] = {}

    def __contains__(self, path: Path) -> bool:
        path = absolute(path)
        return path != self.root and matches(self.rules(path.parent), path)

    def rules(self, folder: Path) -> Rules:
        if folder not in self.cache:
            inside = self.root in folder.parents or any((p / ".git").exists() for p in folder.parents)
            above = self.rules(folder.parent) if inside and not (folder / ".git").exists() else []
            if matches(above, folder):  # ignored, but the user named it or something in it
                above = []
            files = [path for path in (folder / ".gitignore", folder / ".git/info/exclude") if path.is_file()]
            self.cache[folder] = [(folder, parse(path)) for path in files] + above
        return self.cache[folder]


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # unlike resolve(), it leaves links where they are


def matches(rules: Rules, path: Path) -> bool:
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def parse(path: Path) -> Any:
    spec = extra("pathspec").GitIgnoreSpec
    patterns = []
    for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
        with contextlib.suppress(ValueError, re.error):  # git passes over a malformed line
            patterns += spec.from_lines([line]).patterns
    return spec(patterns)
