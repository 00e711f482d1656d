"""What the two scripts share: their flags, and the way from documents to token files."""

import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nanocope.cli.errors import UserError, require, warn
from nanocope.data.encoding import tokenize
from nanocope.data.output import staged, write
from nanocope.data.report import Report, listing
from nanocope.data.split import Plan
from nanocope.data.tokenization import Tokenizer
from nanocope.data.tokenizer_choice import tokenizer_maker

FEW = {"train": 10_000, "val": 1_000}  # tokens, below which a split gets a warning


@dataclass
class Config:
    paths: list[str] = field(default_factory=list)  # files, folders and globs
    out_dir: str = ""  # the folder for train.bin, val.bin and meta.json; required
    tokenizer: str = "gpt2"  # byte, char, bpe:4096, hf:NAME, like:DATA_OR_RUN, or a tiktoken encoding
    val: list[str] = field(default_factory=list)  # the files, folders and globs to validate on, with commas between
    val_fraction: float | None = None  # or else the share held out; auto is 0.1, or the data set's own split
    max_tokens: int | None = None  # the most training tokens, with val in proportion (as many, if it is given)
    encoding: str = "utf-8"  # of files that do not declare theirs
    overwrite: bool = False  # replace the prepared data in out_dir

    def __post_init__(self) -> None:
        require(self.out_dir, "say where the tokens go: --out_dir=data/NAME")
        fraction, limit = self.val_fraction, self.max_tokens
        require(fraction is None or 0 < fraction < 1, f"val_fraction must lie between 0 and 1, not {fraction}")
        require(limit is None or limit > 0, f"max_tokens must be positive, not {limit}")
        require(not self.val or self.paths, "--val goes with paths of your own; give those, or drop it")
        require(not self.val or fraction is None, "give either --val or --val_fraction, not both")
        if os.path.exists(os.path.expanduser(",".join(self.val))):  # one path, with commas in its name
            self.val = [",".join(self.val)]
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(f"unknown --encoding={self.encoding}; try utf-8, cp1252 or utf-16-le") from None

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.out_dir))

    @property
    def limit(self) -> int:
        return self.max_tokens or sys.maxsize


def prepare(config: Config, make_plan: Callable[[Report], Plan]) -> None:
    report = Report()
    with staged(config.folder, config.overwrite) as scratch:
        make_tokenizer = tokenizer_maker(config.tokenizer, config.limit)  # fails before a long download
        plan = make_plan(report)
        tokenizer, encode = make_tokenizer(plan)
        tokenizer = tokenizer.for_corpus(plan.single)
        chunks = tokenize(plan, encode, (tokenizer.start, tokenizer.end), config.limit)
        tokens, documents = write(scratch, tokenizer, chunks)
        skipped = f"(skipped: {listing(report.skipped)})"
        require(any(tokens.values()), f"found no text to prepare {skipped}; check the paths and flags")
        for split, count in tokens.items():
            require(count, f"nothing is left for the {split} split {skipped}; give more text, or pass --val=FILES")

    summarize(config.folder, tokenizer, tokens, documents)
    share = tokens["val"] / sum(tokens.values())
    print(f"split: {plan.method}, with {share:.1%} of the tokens in val")
    if report.used:
        print(f"read: {listing(report.used)}")
    print("skipped:", listing(report.skipped, "\n         "))
    if plan.fraction and not (0.5 <= share / plan.fraction <= 2 and (1 - share) / (1 - plan.fraction) <= 2):
        warn(f"val has {share:.1%} of the tokens, far from --val_fraction={plan.fraction}; to choose, pass --val=FILES")
    if tokenizer.eot is None and not plan.single:
        warn("this tokenizer has no end-of-text token, so nothing separates the documents")


def summarize(folder: Path, tokenizer: Tokenizer, tokens: dict[str, int], documents: dict[str, int]) -> None:
    print(f"{folder}: {tokenizer.spec['name']} tokenizer, vocabulary of {tokenizer.vocab_size:,}")
    for split, count in tokens.items():
        noun = "document" if documents[split] == 1 else "documents"
        print(f"{split}: {count:,} tokens, {documents[split]:,} {noun}")
    few = [f"{split} has only {count:,} tokens" for split, count in tokens.items() if count < FEW[split]]
    if few:
        warn(f"{' and '.join(few)}: very few to learn or measure from, and block_size must be less; give more text")
