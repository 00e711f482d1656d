"""What the two scripts share: their flags, and the way from documents to token files."""

import io
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanocope.cli.errors import UserError, require
from nanocope.data.encoding import Chunk, Encode, count_tokens, rooms, tokenize
from nanocope.data.output import staged, write
from nanocope.data.report import Report
from nanocope.data.split import PROMISE, Plan, is_fair
from nanocope.data.tokenization import Tokenizer
from nanocope.data.tokenizer_choice import tokenizer_maker

FEW = {"train": 10_000, "val": 1_000}  # tokens, below which a split gets a warning


@dataclass
class Config:
    paths: list[str] = field(default_factory=list)  # files, folders and globs
    out_dir: str = ""  # the folder for train.bin, val.bin and meta.json; required
    tokenizer: str = "gpt2"  # byte, char, bpe:4096, hf:NAME, like:DATA_OR_RUN, or a tiktoken encoding
    val_fraction: float | None = None  # the share held out; auto is 0.1, or what the source has
    max_tokens: int | None = None  # the most training tokens, with val in proportion; auto takes all
    encoding: str = "utf-8"  # of files that do not declare theirs
    overwrite: bool = False  # replace the prepared data in out_dir

    def __post_init__(self) -> None:
        require(self.out_dir, "say where the tokens go: --out_dir=data/NAME")
        fraction, limit = self.val_fraction, self.max_tokens
        require(fraction is None or 0 < fraction < 1, f"val_fraction must lie between 0 and 1, not {fraction}")
        require(limit is None or limit > 0, f"max_tokens must be positive, not {limit}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(f"unknown --encoding={self.encoding}; try utf-8, cp1252 or utf-16-le") from None

    @property
    def folder(self) -> Path:
        return Path(self.out_dir).expanduser()

    @property
    def limit(self) -> int:
        return self.max_tokens or sys.maxsize


@dataclass
class Outcome:
    tokenizer: Tokenizer
    tokens: dict[str, int]  # by split
    documents: Counter[str]

    @property
    def val_share(self) -> float:
        return self.tokens["val"] / max(1, sum(self.tokens.values()))


def prepare(config: Config, make_plan: Callable[[], Plan]) -> None:
    with staged(config.folder, config.overwrite) as scratch:
        make_tokenizer = tokenizer_maker(config.tokenizer, config.limit)  # fails before a long download
        plan = make_plan()
        tokenizer, encode = make_tokenizer(plan)
        outcome, report = follow(plan, tokenizer, encode, config.limit, scratch)

        # The plan went by characters. Should the tokens miss val_fraction, plan again by tokens.
        if plan.redo and misses_fraction(plan, outcome, config.limit):
            plan = plan.redo(partial(count_tokens, encode))
            tokenizer, encode = make_tokenizer(plan)
            outcome, report = follow(plan, tokenizer, encode, config.limit, scratch)
        require_both(outcome)

    summarize(config.folder, outcome)
    print(f"split: {plan.method}, with {outcome.val_share:.1%} of the tokens in val")
    if report.used.counts:
        print(f"read: {report.used}")
    print("skipped:", "\n         ".join(report.skipped.entries()))
    if plan.redo and misses_fraction(plan, outcome, config.limit):
        warn(f"the documents are too few, short or alike to hold out --val_fraction={plan.fraction}; give more")
    if tokenizer.eot is None and not plan.single:
        warn("this tokenizer has no end-of-text token, so nothing separates the documents")


def follow(plan: Plan, tokenizer: Tokenizer, encode: Encode, limit: int, folder: Path) -> tuple[Outcome, Report]:
    report = Report()
    eot = None if plan.single else tokenizer.eot
    return store(folder, tokenizer, tokenize(plan, encode, eot, limit, report)), report


def misses_fraction(plan: Plan, outcome: Outcome, limit: int) -> bool:
    is_full = outcome.tokens == rooms(plan, limit)  # both splits have all that max_tokens allows
    return not is_full and not is_fair(outcome.val_share, plan.fraction, PROMISE)


def store(folder: Path, tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> Outcome:
    """Write the chunks, showing progress."""
    documents: Counter[str] = Counter()
    unfinished = {}

    def watched() -> Iterator[Chunk]:
        with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, delay=1, mininterval=1, leave=False) as bar:
            for split, ids in chunks:
                documents[split] += int(np.count_nonzero(ids == tokenizer.eot))
                unfinished[split] = ids[-1] != tokenizer.eot
                bar.update(len(ids))
                yield split, ids

    counts = write(folder, tokenizer, watched())
    documents.update(split for split in unfinished if unfinished[split])
    return Outcome(tokenizer, counts, documents)


def require_both(outcome: Outcome) -> None:
    for split, count in outcome.tokens.items():
        require(
            count,
            f"nothing is left for the {split} split: the documents are too few, too short or all the same; "
            "give more text, or another --val_fraction",
        )


def summarize(folder: Path, outcome: Outcome) -> None:
    tokenizer, counts, documents = outcome.tokenizer, outcome.tokens, outcome.documents
    print(f"{folder}: {tokenizer.spec['name']} tokenizer, vocabulary of {tokenizer.vocab_size:,}")
    for split, count in counts.items():
        noun = "document" if documents[split] == 1 else "documents"
        print(f"{split}: {count:,} tokens, {documents[split]:,} {noun}")
    few = [f"{split} has only {count:,} tokens" for split, count in counts.items() if count < FEW[split]]
    if few:
        warn(f"{' and '.join(few)}: very few to learn or measure from, and block_size must be less; give more text")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
