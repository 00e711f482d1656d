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
from nanocope.data.documents import Texts, format_of
from nanocope.data.pipeline import Config, prepare
from nanocope.data.report import Report
from nanocope.data.split import Plan, divide, given

_Source = Literal["shakespeare", "wikitext103", "fineweb_edu", "fineweb"]


@dataclasses.dataclass
class _TextConfig(Config):
    """Turn plain text, JSON, CSV, Parquet and Arrow files, or a standard corpus, into training data."""

    source: _Source | None = None  # in place of paths: shakespeare, wikitext103, fineweb_edu or fineweb
    field: str | None = None  # the field or column that holds the text, such as body or doc.text; auto is text
    quotes: bool | None = None  # whether quotation marks enclose a table's cells; auto is True, unless in doubt
    columns: list[str] = dataclasses.field(default_factory=list)  # of tables without a header, such as label,text


def _plan_files(config: _TextConfig, report: Report) -> Plan:
    texts = Texts(report, config.field, config.encoding, config.quotes, config.columns)
    train, val = texts.choose(config.paths, config.val)
    if not val:
        return divide(partial(texts.read, train), config.val_fraction or 0.1)
    if config.val_fraction:
        warn("--val_fraction is not used, since the data has its own validation split; or name only its train split")
    method = "by --val" if config.val else f"the data set's own, such as {val[0]} for val"
    single = len(train) == len(val) == 1 and format_of(train[0]) == format_of(val[0]) == "text"
    return given(partial(texts.read, train), partial(texts.read, val), method, single=single)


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
