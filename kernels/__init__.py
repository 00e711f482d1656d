"""The fast paths behind `cope.cope_attention`. Nothing here is a public interface."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

# transformers needs PyPI's `kernels`, which this folder would hide from a Python started in the clone.
# So the bare name goes to that package, with this folder added to it for `python -m kernels.report`.
if __name__ == "kernels":
    folder = Path(__file__).resolve().parent
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != folder.parent]
    spec = importlib.machinery.PathFinder.find_spec("kernels", elsewhere)
    if spec and spec.loader:
        theirs = sys.modules["kernels"] = importlib.util.module_from_spec(spec)
        theirs.__path__.append(str(folder))
        spec.loader.exec_module(theirs)
