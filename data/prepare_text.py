"""python data/prepare_text.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data import corpora
from nanocope.data.documents import documents
from nanocope.data.pipeline import Config, prepare
from nanocope.data.split import divide
from nanocope.data.trees import expand

_Source = Literal["shakespeare", "wikitext103", "fineweb_edu", "fineweb"]


@dataclass
class _TextConfig(Config):
    """Turn plain text, JSON Lines and Parquet files, or a standard corpus, into training data."""

    source: _Source | None = None  # in place of paths: shakespeare, wikitext103, fineweb_edu or fineweb
    field: str = "text"  # where a JSON Lines or Parquet record has its text


def main(argv: list[str]) -> None:
    config = configure(_TextConfig, argv)
    require(bool(config.paths) != bool(config.source), "give either paths or a --source, such as shakespeare")
    if config.source == "fineweb":
        corpora.copy_fineweb(config)
    elif config.source:
        prepare(config, partial(getattr(corpora, config.source), config))
    else:
        read = partial(documents, expand(config.paths), config.field, config.encoding)
        prepare(config, partial(divide, read, config.val_fraction or 0.1))


if __name__ == "__main__":
    run(main)
