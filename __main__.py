"""`nanocope SCRIPT [arguments]` runs one of the scripts, as `python SCRIPT.py` does in a clone."""

import runpy
import sys
from pathlib import Path

_SCRIPTS = {
    Path(path).name: path
    for path in ("train", "sample", "eval", "plot", "bench", "harness", "data/prepare_text", "data/prepare_code")
}


def _main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    usage = f"usage: nanocope {{{','.join(_SCRIPTS)}}} [--help | arguments]"
    if name in ("-h", "--help"):
        return print(usage)
    if name not in _SCRIPTS:
        sys.exit(usage)
    root = Path(__file__).parent
    sys.path[0] = str(root)  # the scripts import each other by bare names, such as model and data
    runpy.run_path(str(root / f"{_SCRIPTS[name]}.py"), run_name="__main__")


if __name__ == "__main__":
    _main()
