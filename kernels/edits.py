"""Has cope.py been edited? The fast paths follow its gate, but they implement one version of its equations.

Comparing values cannot tell: a window of 512 shows only on a longer text. So the source is compared.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from types import FunctionType
from typing import Any

from nanocope.kernels import gate
from nanocope.kernels.call import isolated

PAPER = {"gate": "df1272dfe7bc", "equations": "a2060da57a9f"}  # the fingerprints of the code as it is released
IMPLEMENTED = PAPER["equations"]  # after porting an edit to the fast paths, put its fingerprint here


def fingerprints(cope: str) -> dict[str, str]:
    """Of the module with this name. The paper's are called so, and survive a release that only rewords them."""
    scope = vars(sys.modules[cope])
    found = {"gate": _fingerprint(scope["gate"]), "equations": _fingerprint(scope["reference"], skip="gate")}
    return {part: "paper" if digest == PAPER[part] else digest for part, digest in found.items()}


def gate_source(cope: str) -> tuple[str, str]:
    """The gate as the fast paths take it, or else "" and the reason why only the equations will do."""
    scope = vars(sys.modules[cope])
    return _gate_source(cope, *[x for x in scope.values() if type(x) in (FunctionType, int, float)])


@functools.lru_cache(16)
def _gate_source(cope: str, *definitions: object) -> tuple[str, str]:
    """A program may replace a function or a number of the module while it runs, so those are the cache's key."""
    scope = vars(sys.modules[cope])
    digest = _fingerprint(scope["reference"], skip="gate")
    if digest != IMPLEMENTED:
        return "", f"cope.equations or a helper of it has been edited (its fingerprint is {digest})"
    try:
        return isolated(lambda: gate.translate(scope["gate"])), ""
    except ValueError as error:
        return "", f"cope.gate {error}"


def _fingerprint(function: Any, skip: str = "") -> str:
    """A hash of a function, and of all the functions and numbers that it names, without comments and layout."""
    texts, queue, seen = [], [function], {skip}
    for item in queue:
        if not isinstance(item, FunctionType):
            texts.append(repr(item) if isinstance(item, int | float) else type(item).__name__)
            continue
        text, names = _read(item)
        texts.append(text)
        fresh = [name for name in names if name not in seen and name in item.__globals__]
        seen.update(fresh)
        ours = [item.__globals__[name] for name in fresh]
        queue += [x for x in ours if isinstance(x, int | float) or inspect.getmodule(x) is inspect.getmodule(item)]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


@functools.cache  # so that what is hashed is what was read first, though the file be edited during a run
def _read(function: FunctionType) -> tuple[str, list[str]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        code = function.__code__
        return repr((code.co_code, code.co_consts, code.co_names)), list(code.co_names)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
