"""A user's mistake ends in a short message. Anything else is a bug, and keeps its traceback."""

import importlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from types import ModuleType


class UserError(ValueError):
    """Its message names the cause, the key and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def quote(text: object) -> str:
    """A user's path or name inside advice, so that the advice can be pasted into a shell."""
    return subprocess.list2cmdline([str(text)]) if os.name == "nt" else shlex.quote(str(text))


def warn(message: str) -> None:
    """On stderr, so that samples and tables stay clean, and once however many ranks there are."""
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr, flush=True)


def extra(module: str, package: str = "") -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UserError(f"this needs {package} ({error}): pip install {package}") from error


def run(main: Callable[[list[str]], object]) -> None:
    """Call a script's main function with the command line."""
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for ASCII terminals
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
