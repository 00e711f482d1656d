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
from nanocope.data.documents import Corpus
from nanocope.data.pipeline import Config, prepare
from nanocope.data.split import Plan, divide

_Source = Literal["shakespeare", "wikitext103", "fineweb_edu", "fineweb"]


@dataclass
class _TextConfig(Config):
    """Turn plain text, JSON, CSV, Parquet and Arrow files, or a standard corpus, into training data."""

    source: _Source | None = None  # in place of paths: shakespeare, wikitext103, fineweb_edu or fineweb
    field: str | None = None  # the field or column that holds the text, such as body or doc.text; auto is text
    quotes: bool = True  # False for a table in which a quotation mark is plain text, as in many TSV files


def _plan_files(config: _TextConfig) -> Plan:
    corpus = Corpus(config.paths, config.field, config.encoding, config.quotes)
    return divide(corpus.read, config.val_fraction or 0.1)


def main(argv: list[str]) -> None:
    config = configure(_TextConfig, argv)
    require(bool(config.paths) != bool(config.source), "give either paths or a --source, such as shakespeare")
    if config.source:
        own = "text" if config.source in ("wikitext103", "fineweb_edu") else None
        require(config.field in (None, own), f"--field applies to nothing in --source={config.source}; drop it")
    if config.source == "fineweb":
        corpora.copy_fineweb(config)
    elif config.source:
        prepare(config, partial(getattr(corpora, config.source), config))
    else:
        prepare(config, partial(_plan_files, config))


if __name__ == "__main__":
    run(main)
