"""Fill a dataclass from `config/x.py ... --key=value ...`, in order, so that the last one wins."""

import builtins
import dataclasses
import difflib
import inspect
import math
import os
import re
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from nanocope.cli.errors import UserError, require

__all__ = ["configure"]

PathText = Annotated[str, "path"]  # an option in which ~ is the home folder: no shell expands it after --key=
_Config = TypeVar("_Config")
_WORDS = {"true": True, "false": False, "1": True, "0": False}


class Assignment(NamedTuple):
    key: str
    value: Any
    is_flag: bool  # or else a config file made it


def configure(cls: type[_Config], argv: list[str], base: dict[str, Any] | None = None) -> _Config:
    """Apply `argv` on top of `base`, on top of the class's defaults.

    A bare argument is a config file, unless the class has a `paths` field to collect it.
    """
    options = dict(base or {})
    for key, value, _ in read_assignments(cls, argv, base):
        options[key] = value
    try:
        return cls(**options)
    except ValueError as error:  # the dataclass validates itself
        raise UserError(str(error)) from error


def read_assignments(cls: type, argv: list[str], base: dict[str, Any] | None = None) -> list[Assignment]:
    kinds = typing.get_type_hints(cls, include_extras=True)
    assignments: list[Assignment] = []
    args, paths = list(argv), []
    while args:
        arg = args.pop(0)
        if arg in ("-h", "--help"):
            print("\n".join(_help(cls)))
            sys.exit(0)
        elif arg.startswith("--"):
            assignments.append(_read_flag(arg, args, kinds))
        elif "paths" in kinds:
            paths.append(arg)
            assignments.append(Assignment("paths", paths, is_flag=True))
        else:
            so_far = _defaults(cls) | (base or {}) | {key: value for key, value, _ in assignments}
            assignments += _read_file(arg, kinds, so_far)
    return assignments


def _defaults(cls: type) -> dict[str, Any]:
    fields = dataclasses.fields(cls)
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}


def _read_flag(flag: str, rest: list[str], kinds: dict[str, Any]) -> Assignment:
    """--key=value, --key alone for True, or --key value, which takes the value out of `rest`."""
    key, equals, text = flag[2:].partition("=")
    key = key.replace("-", "_")
    if key not in kinds:
        raise UserError(_unknown(key, kinds))
    if not equals and bool in (kinds[key], *typing.get_args(kinds[key])):
        text = rest.pop(0) if rest and rest[0].lower() in _WORDS else "true"
    elif not equals:
        require(rest and not rest[0].startswith("--"), f"--{key} needs a value: --{key}=VALUE")
        text = rest.pop(0)
    return Assignment(key, _convert(key, text, kinds[key]), is_flag=True)


def _read_file(name: str, kinds: dict[str, Any], so_far: dict[str, Any]) -> Iterator[Assignment]:
    """Run a config file. The bundled recipes are found from any folder."""
    path = next((p for p in (Path(name), Path(__file__).parent / name) if p.is_file()), None)
    if path is None:
        raise UserError(f"no config file {name!r}; an option is written --key=value")
    # The file may read any option. They stand among the builtins, so the scope holds only what it assigns.
    scope: dict[str, Any] = {"__file__": str(path), "__builtins__": vars(builtins) | so_far}
    try:
        exec(compile(path.read_bytes(), path, "exec"), scope)
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {error}") from error
    for key, value in scope.items():
        if not (key.startswith("_") or callable(value) or inspect.ismodule(value)):
            if key not in kinds:
                raise UserError(f"{name}: {_unknown(key, kinds)} (start a helper variable with _)")
            yield Assignment(key, _convert(key, value, kinds[key]), is_flag=False)


def _convert(key: str, value: Any, kind: Any) -> Any:
    """Parse a flag's text, or check a file's value, by the key's declared type."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind == PathText:
        return os.path.expanduser(_convert(key, value, str))
    if origin in (types.UnionType, typing.Union):  # X | None, where None means automatic
        return None if value in (None, "None", "auto") else _convert(key, value, args[0])
    if origin is list:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [_convert(key, item, args[0]) for item in items if item != ""]
    if origin is Literal:
        require(value in args, f"{key} must be one of {', '.join(args)}, not {value!r}")
        return value
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind is bool and str(value).lower() in _WORDS:
        return _WORDS[str(value).lower()]
    if kind in (int, float):
        for parse in kind, float:  # so that 6e5 is a whole number too
            try:
                number = parse(str(value))
                if math.isfinite(number) and number == kind(number):
                    return kind(number)
            except (ValueError, OverflowError):
                continue
    wanted = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}[kind]
    raise UserError(f"{key} must be {wanted}, not {value!r}")


def _unknown(key: str, kinds: dict[str, Any]) -> str:
    nearest = difflib.get_close_matches(key, kinds, n=1, cutoff=0.5)
    return f"unknown key {key!r}; " + (f"did you mean {nearest[0]!r}?" if nearest else "--help lists the keys")


def _help(cls: type) -> Iterator[str]:
    """Every key with its default; its meaning is the comment on its line."""
    source = "".join(inspect.getsource(c) for c in cls.__mro__[:-1])
    yield f"{inspect.getdoc(cls)}\n"
    for key, default in _defaults(cls).items():
        comment = re.search(rf"^    {key}: (?:.*\n)??.*?  # (.*)", source, re.MULTILINE)
        text = ",".join(map(str, default)) if isinstance(default, list) else repr(default).strip("'")
        flag = "PATH ..." if key == "paths" else f"--{key}={'auto' if default is None else text}"
        yield f"  {flag:36} {comment[1] if comment else ''}"
