"""python data/prepare_code.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from _errors import run
from configurator import configure
from data._code import VENDORED, keep_written, read_files
from data._prepare import Config, prepare
from data._split import Document, divide
from data._trees import walk


def _stdlib(skipped: Counter[str]) -> Iterator[Document]:
    def unwanted(root: Path, path: Path) -> str:
        if path.is_dir():
            tests = path.name in ("test", "tests", "idle_test")
            return "tests" if tests else "vendored" if re.fullmatch(VENDORED, path.name) else ""
        return "" if path.suffix == ".py" else "other language"

    paths = walk([Path(sysconfig.get_path("stdlib"))], unwanted, skipped)
    return keep_written(read_files(paths, "utf-8", skipped), skipped)


def _main(argv: list[str]) -> None:
    config = configure(Config, argv)
    prepare(config, lambda: divide(_stdlib, config.val_fraction or 0.1))


if __name__ == "__main__":
    run(_main)
