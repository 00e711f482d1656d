"""python data/prepare_text.py [PATH ...] [--source=NAME] --out_dir=DIR"""

import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run, warn
from nanocope.configurator import configure
from nanocope.data import corpora
from nanocope.data.documents import Corpus, Layout
from nanocope.data.pipeline import Config, prepare
from nanocope.data.split import Plan, divide, given

_Source = Literal["shakespeare", "wikitext103", "fineweb_edu", "fineweb"]


@dataclasses.dataclass
class _TextConfig(Config):
    """Turn plain text, JSON, CSV, Parquet and Arrow files, or a standard corpus, into training data."""

    source: _Source | None = None  # in place of paths: shakespeare, wikitext103, fineweb_edu or fineweb
    field: str | None = None  # the field or column that holds the text, such as body or doc.text; auto is text
    quotes: bool | None = None  # whether quotation marks enclose a table's cells; auto is True, unless in doubt
    columns: list[str] = dataclasses.field(default_factory=list)  # of tables without a header, such as label,text


def _plan_files(config: _TextConfig) -> Plan:
    corpus = Corpus(config.paths, config.val, Layout(config.field, config.encoding, config.quotes, config.columns))
    train, val = partial(corpus.read, corpus.train), partial(corpus.read, corpus.val)
    if not (corpus.val or config.val):
        return divide(train, config.val_fraction or 0.1)
    require(corpus.val, "--val names no text that can be read; check its paths")
    if config.val_fraction:
        warn(
            "--val_fraction is not used, since the data set has its own validation split; or name only its train split"
        )
    plan = given(train, val, "by --val" if config.val else f"the data set's own, such as {corpus.val[0]} for val")
    plan.single = list(corpus.formats.values()) == ["text", "text"]
    return plan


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
