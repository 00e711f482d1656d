"""Apply .gitignore files, in a checkout or outside one."""

import contextlib
import functools
import os
import re
from pathlib import Path

from pathspec import GitIgnoreSpec


class Ignored:
    """What is ignored below `root`. The rules above it count too, up to the top of its checkout."""

    def __init__(self, root: Path) -> None:
        self.root = absolute(root)
        self.rules = functools.cache(read_rules)
        self.top = next(filter(is_checkout, [self.root, *self.root.parents]), self.root)
        if self.matches(self.root):  # ignored, but the user named it
            self.top = self.root

    def __contains__(self, path: Path) -> bool:
        return self.matches(absolute(path))

    def matches(self, path: Path) -> bool:
        if path == self.top:
            return False
        slash = "/" if path.is_dir() and not path.is_symlink() else ""
        for folder in path.parents:  # the nearest rule that applies decides
            verdict = self.rules(folder).check_file(path.relative_to(folder).as_posix() + slash).include
            if verdict is not None or folder == self.top or is_checkout(folder):
                return bool(verdict)
        return False


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # unlike resolve(), it leaves links where they are


def is_checkout(folder: Path) -> bool:
    return (folder / ".git").exists()


def read_rules(folder: Path) -> GitIgnoreSpec:
    rules = GitIgnoreSpec([])
    for path in filter(Path.is_file, [folder / ".git/info/exclude", folder / ".gitignore"]):
        for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
            with contextlib.suppress(ValueError, re.error):  # git passes over a malformed line
                rules += GitIgnoreSpec.from_lines([line])
    return rules
