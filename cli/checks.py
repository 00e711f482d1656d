"""Checks that a dataclass of options makes on itself."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from nanocope.cli.errors import require

RUN_FILES = "ckpt.pt", "best.pt", "step-*.pt", "earlier-best-*.pt", "log.jsonl", "code-*.diff", ".lock"


def at_least(options: object, least: int, *names: str) -> None:
    """An option that is None is automatic, and passes."""
    for name in names:
        value = getattr(options, name)
        require(value is None or value >= least, f"{name} must be at least {least}, not {value}")


def at_most(options: object, most: int, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(value is None or value <= most, f"{name} must be at most {most:,}, not {value}")


def below_one(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(0 <= value < 1, f"{name} must be at least 0 and below 1, not {value}")


def known_choices(options: object) -> None:
    """Every option typed as a Literal holds one of its values."""
    for name, kind in get_type_hints(type(options)).items():
        if get_origin(kind) is Literal:
            value, choices = getattr(options, name), get_args(kind)
            require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def output_file(options: object, name: str) -> None:
    """Refused now, not after the work. An empty name means no file."""
    if text := getattr(options, name):
        path = Path(text).resolve()
        require(path.parent.is_dir(), f"{name}={text} is in a folder that does not exist")
        require(not path.is_dir(), f"{name}={text} is a folder; name a file")
        in_a_run = any((path.parent / sign).exists() for sign in ("ckpt.pt", "best.pt", ".lock"))
        is_its_own = any(fnmatch(path.name.lower(), pattern) for pattern in RUN_FILES)  # macOS ignores the case
        require(not (in_a_run and is_its_own), f"{name}={text} is a run's own file; name another")
