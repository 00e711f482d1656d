"""python data/prepare_text.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from _errors import require, run
from configurator import configure
from data import _sources
from data._documents import documents
from data._prepare import Config, prepare
from data._split import divide
from data._trees import expand

_Source = Literal["shakespeare", "wikitext103", "fineweb_edu", "fineweb"]


@dataclass
class _TextConfig(Config):
    """Turn plain text, JSON Lines and Parquet files, or a standard corpus, into training data."""

    source: _Source | None = None  # in place of paths: shakespeare, wikitext103, fineweb_edu or fineweb
    field: str = "text"  # where a JSON Lines or Parquet record has its text


def _main(argv: list[str]) -> None:
    config = configure(_TextConfig, argv)
    require(bool(config.paths) != bool(config.source), "give either paths or a --source, such as shakespeare")
    if config.source == "fineweb":
        _sources.copy_fineweb(config)
    elif config.source:
        prepare(config, partial(getattr(_sources, config.source), config))
    else:
        read = partial(documents, expand(config.paths), config.field, config.encoding)
        prepare(config, partial(divide, read, config.val_fraction or 0.1))


if __name__ == "__main__":
    run(_main)
