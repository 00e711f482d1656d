"""`nanocope SCRIPT [arguments]` runs one of the scripts, as `python SCRIPT.py` does in a clone."""

import importlib
import sys

from nanocope.cli.errors import run

SCRIPTS = {
    "train": "nanocope.train",
    "sample": "nanocope.sample",
    "eval": "nanocope.eval",
    "plot": "nanocope.plot",
    "bench": "nanocope.bench",
    "harness": "nanocope.harness",
    "export": "nanocope.export",
    "gpu_check": "nanocope.gpu_check",
    "prepare_text": "nanocope.data.prepare_text",
    "prepare_code": "nanocope.data.prepare_code",
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    usage = f"usage: nanocope {{{','.join(SCRIPTS)}}} [--help | arguments]"
    if name in ("-h", "--help"):
        print(usage)
    elif name in SCRIPTS:
        run(importlib.import_module(SCRIPTS[name]).main)
    else:
        sys.exit(usage)


if __name__ == "__main__":
    main()
