"""python data/bench.py [--megabytes=1000]"""

import contextlib
import io
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data import prepare_code, prepare_text
from nanocope.data.loader import open_dataset
from nanocope.data.pipeline import cores
from nanocope.data.tokenization import encoding

_RECORD, _STRETCH = 4000, 100_000  # characters that tiktoken gets at once: a web page, or part of one file


@dataclass
class _Config:
    """Measure preparation and loading with GPT-2's tokenizer, on the standard library's text repeated."""

    megabytes: int = 1000  # of the large file; the small files have a tenth. It takes twice this on disk

    def __post_init__(self) -> None:
        require(self.megabytes >= 10, f"megabytes must be at least 10, not {self.megabytes}")


def _write_files(folder: Path, megabytes: int) -> None:
    text = "".join(block for document in prepare_code.standard_library(Counter()) for block in document)
    small = (text * (megabytes * 10**5 // len(text) + 1))[: megabytes * 10**5]
    (folder / "small.txt").write_text(small, "utf-8")
    with open(folder / "large.txt", "w", encoding="utf-8") as file:
        file.writelines([small] * 10)
    with open(folder / "small.jsonl", "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in _cut(small, _RECORD))


def _cut(text: str, size: int) -> list[str]:
    return [text[i : i + size] for i in range(0, len(text), size)]


def _peak_mb() -> float:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def pipeline(path: Path) -> tuple[float, float]:
    encoding("gpt2")  # off the clock here and in _tiktoken
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        prepare_text.main([str(path), f"--out_dir={path}.out"])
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


def main(argv: list[str]) -> None:
    size = configure(_Config, argv).megabytes
    print(f"{cores()} cores")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _alone(_write_files, folder, size)
        peaks = {}
        for file, cut in ("small.txt", _STRETCH), ("small.jsonl", _RECORD):
            seconds, peaks[file] = _alone(pipeline, folder / file)
            ours, theirs = size / 10 / seconds, size / 10 / _alone(_tiktoken, folder / "small.txt", cut)
            print(f"speed, {file}: {ours:.1f} MB/s, tiktoken's batches {theirs:.1f}: {ours / theirs:.2f} x")
        small, large = peaks["small.txt"], _alone(pipeline, folder / "large.txt")[1]
        print(f"peak MB: {large:.0f} for {size} MB, {small:.0f} for {size / 10:g} MB: {large / small:.2f} x")
        steps = 10 * size
        speed, early, late = _alone(_load, folder / "large.txt.out", steps)
        print(f"loader, 12 x 1,024: {speed / 1e6:.1f}M tokens/s")
        print(f"its peak MB: {late:.0f} after {steps} steps, {early:.0f} after a tenth: {late / early:.2f} x")


if __name__ == "__main__":
    run(main)
