"""A user's mistake ends in a short message. Anything else is a bug, and keeps its traceback."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType


class UserError(ValueError):
    """Its message names the cause, the key and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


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
