"""python data/bench.py [--measure=speed,memory,loader] [--megabytes=1000]"""

import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data import prepare_code, prepare_text
from nanocope.data.encoding import cores
from nanocope.data.loader import open_dataset
from nanocope.data.report import Report
from nanocope.data.tokenization import encoding

_RECORD, _STRETCH = 4000, 100_000  # characters that tiktoken gets at once: a web page, or part of one file


@dataclass
class _Config:
    """Measure preparation and loading, on the standard library's text repeated."""

    measure: list[Literal["speed", "memory", "loader"]] = field(default_factory=list)  # all three if empty
    megabytes: int = 1000  # of the large files; the small ones have a tenth. It takes five times this on disk
    tokenizer: str = "byte"  # for memory; speed is measured with gpt2
    repeats: int = 5  # of each timing; the median is reported

    def __post_init__(self) -> None:
        require(self.megabytes >= 10, f"megabytes must be at least 10, not {self.megabytes}")
        require(self.repeats >= 1, f"repeats must be at least 1, not {self.repeats}")


def _write(path: Path, megabytes: int) -> None:
    """As one text, or as records in the format of the file's suffix."""
    library = "".join(block for document in prepare_code.standard_library(Report()) for block in document.blocks)
    records = itertools.islice(itertools.cycle(_cut(library, _RECORD)), megabytes * 10**6 // _RECORD)
    with open(path, "w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(records)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(records))
        else:
            csv.writer(file).writerows(itertools.chain([("id", "text")], enumerate(records)))


def _cut(text: str, size: int) -> list[str]:
    return [text[i : i + size] for i in range(0, len(text), size)]


def _peak_mb() -> float:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _prepare(path: Path, tokenizer: str) -> tuple[float, float]:
    if tokenizer == "gpt2":
        encoding("gpt2")  # off the clock here and in _tiktoken
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        prepare_text.main([str(path), f"--out_dir={path.parent / 'out'}", f"--tokenizer={tokenizer}", "--overwrite"])
    return time.perf_counter() - start, _peak_mb()


def _tiktoken(path: Path, size: int) -> float:
    """Only the encoding: the text is in memory, and the tokens are thrown away."""
    gpt2 = encoding("gpt2")
    batches = [_cut(text, size) for text in _cut(path.read_text("utf-8"), 2 * 10**6 * cores())]
    start = time.perf_counter()
    for batch in batches:
        gpt2.encode_ordinary_batch(batch, num_threads=cores())
    return time.perf_counter() - start


def _load(folder: Path, steps: int) -> tuple[float, float, float]:
    train = open_dataset(folder).train
    start, peaks = time.perf_counter(), []
    for step in range(steps):
        train.windows(1024, 0, 12 * step, 12)
        if step in (steps // 10, steps - 1):
            peaks.append(_peak_mb())
    return steps * 12 * 1024 / (time.perf_counter() - start), peaks[0], peaks[1]


def _alone(function: Callable[..., Any], *args: object) -> Any:
    """In a process of its own, which has its own peak memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(function, args)
        pool.close()
        pool.join()
    return result


def _speed(folder: Path, megabytes: int, repeats: int) -> None:
    for suffix in ".txt", ".jsonl", ".csv":
        _alone(_write, folder / f"a{suffix}", megabytes)
    for suffix, size in (".txt", _STRETCH), (".jsonl", _RECORD), (".csv", _RECORD):
        ours, theirs = [], []
        for _ in range(repeats):  # in turns, so that a busy spell slows both
            ours.append(megabytes / _alone(_prepare, folder / f"a{suffix}", "gpt2")[0])
            theirs.append(megabytes / _alone(_tiktoken, folder / "a.txt", size))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"speed, {suffix}: {median(ours):.1f} MB/s, tiktoken's batches {median(theirs):.1f}: "
            f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def _memory(folder: Path, megabytes: int, tokenizer: str) -> None:
    for suffix in ".txt", ".jsonl", ".csv":
        path, peaks = folder / f"a{suffix}", []
        for size in megabytes, 10 * megabytes:
            _alone(_write, path, size)
            peaks.append(_alone(_prepare, path, tokenizer)[1])
            path.unlink()
        small, large = peaks
        print(f"peak MB, {suffix}: {large:.0f} for {10 * megabytes} MB, {small:.0f} for a tenth: {large / small:.2f} x")


def _loader(folder: Path, megabytes: int) -> None:
    _alone(_write, folder / "a.txt", megabytes)
    _alone(_prepare, folder / "a.txt", "byte")
    steps = 100 * megabytes
    speed, early, late = _alone(_load, folder / "out", steps)
    print(f"loader, 12 x 1,024: {speed / 1e6:.1f}M tokens/s")
    print(f"its peak MB: {late:.0f} after {steps} steps, {early:.0f} after a tenth: {late / early:.2f} x")


def main(argv: list[str]) -> None:
    config = configure(_Config, argv)
    measure = config.measure or ["speed", "memory", "loader"]
    small = config.megabytes // 10
    print(f"{cores()} cores")
    with tempfile.TemporaryDirectory() as name:
        if "speed" in measure:
            _speed(Path(name), small, config.repeats)
        if "memory" in measure:
            _memory(Path(name), small, config.tokenizer)
        if "loader" in measure:
            _loader(Path(name), small)


if __name__ == "__main__":
    run(main)
