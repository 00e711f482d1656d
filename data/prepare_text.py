"""python data/prepare_text.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from _errors import run
from configurator import configure
from data._documents import TextFile, expand
from data._prepare import Config, prepare
from data._split import divide


def _main(argv: list[str]) -> None:
    config = configure(Config, argv)
    files = [TextFile(path, config.encoding) for path in expand(config.paths)]
    prepare(config, lambda: divide(lambda _: iter(files), config.val_fraction or 0.1))


if __name__ == "__main__":
    run(_main)
