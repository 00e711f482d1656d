"""Fill a dataclass from `config/x.py ... --key=value ...`, in order, so that the last one wins."""

import dataclasses
import difflib
import inspect
import math
import re
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from nanocope.cli.errors import UserError, require

_Config = TypeVar("_Config")
_WORDS = {"true": True, "false": False, "1": True, "0": False}


def configure(cls: type[_Config], argv: list[str], base: dict[str, Any] | None = None) -> _Config:
    """Apply `argv` on top of `base`, on top of the class's defaults.

    A bare argument is a config file, unless the class has a `paths` field to collect it.
    """
    settings = (base or {}) | dict(read_assignments(cls, argv))
    try:
        return cls(**settings)
    except ValueError as error:  # the dataclass validates itself
        raise UserError(str(error)) from error


def read_assignments(cls: type, argv: list[str]) -> Iterator[tuple[str, Any]]:
    kinds, args, paths = typing.get_type_hints(cls), list(argv), []
    while args:
        arg = args.pop(0)
        if arg in ("-h", "--help"):
            print("\n".join(_help(cls)))
            sys.exit(0)
        elif arg.startswith("--"):
            key, equals, text = arg[2:].partition("=")
            key = key.replace("-", "_")
            require(key in kinds, _unknown(key, kinds))
            if not equals and bool in (kinds[key], *typing.get_args(kinds[key])):
                text = args.pop(0) if args and args[0].lower() in _WORDS else "true"
            elif not equals:
                require(args and not args[0].startswith("--"), f"--{key} needs a value: --{key}=VALUE")
                text = args.pop(0)
            yield key, _convert(key, text, kinds[key])
        elif "paths" in kinds:
            paths.append(arg)
            yield "paths", paths
        else:
            yield from _read(arg, kinds)


def _read(name: str, kinds: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Run a config file. The bundled recipes are found from any folder."""
    path = next((p for p in (Path(name), Path(__file__).parent / name) if p.is_file()), None)
    if path is None:
        raise UserError(f"no config file {name!r}; a setting is written --key=value")
    scope: dict[str, Any] = {"__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), path, "exec"), scope)
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {error}") from error
    for key, value in scope.items():
        if not (key.startswith("_") or callable(value) or inspect.ismodule(value)):
            require(key in kinds, f"{name}: {_unknown(key, kinds)} (start a helper variable with _)")
            yield key, _convert(key, value, kinds[key])


def _convert(key: str, value: Any, kind: Any) -> Any:
    """Parse a flag's text, or check a file's value, by the key's declared type."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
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
    for field in dataclasses.fields(cls):
        comment = re.search(rf"^    {field.name}: (?:.*\n)??.*?  # (.*)", source, re.MULTILINE)
        default = field.default_factory() if callable(field.default_factory) else field.default
        text = ",".join(map(str, default)) if isinstance(default, list) else repr(default).strip("'")
        flag = "PATH ..." if field.name == "paths" else f"--{field.name}={'auto' if default is None else text}"
        yield f"  {flag:36} {comment[1] if comment else ''}"
