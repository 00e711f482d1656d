"""Write a folder of prepared data, whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanocope.cli.errors import require
from nanocope.data.encoding import Chunk
from nanocope.data.loader import DTYPES, SPLITS, VERSION, shard_paths
from nanocope.data.tokenization import Tokenizer

FILES = ("meta.json", "val.bin", "train.bin")  # in the order they appear: nothing opens without the last
SCRATCH = ".preparing-"
DOWNLOADS = ".nanocope-downloads"  # kept after a failure, for the next run to continue


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Give a scratch folder, and move its FILES into `folder` if all goes well. Other files stay."""
    new = not folder.exists()
    require(new or folder.is_dir(), f"--out_dir={folder} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    meta = folder / "meta.json"
    ours = not meta.exists() or all(key in meta.read_bytes() for key in (b'"dtype"', b'"tokenizer"'))
    require(ours, f"{meta} is not from prepared data and would be lost; choose another --out_dir")
    used = any(shard_paths(folder, split) for split in SPLITS)
    require(overwrite or not used, f"{folder} holds prepared data; pass --overwrite or another --out_dir")
    for stale in folder.glob(f"{SCRATCH}*"):  # from a run that was killed
        shutil.rmtree(stale)
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
            yield Path(scratch)
            require(os.path.isdir(scratch), f"another run is preparing {folder}; run one at a time")
            swap_in(Path(scratch), folder)
        shutil.rmtree(folder / DOWNLOADS, ignore_errors=True)
    finally:
        if new and not any(folder.iterdir()):
            folder.rmdir()


def swap_in(scratch: Path, folder: Path) -> None:
    """Move the earlier files aside and the new ones in. If a move fails or is interrupted, undo them all."""
    moves = [(folder / name, scratch / f"earlier-{name}") for name in reversed(FILES) if (folder / name).exists()]
    moves += [(scratch / name, folder / name) for name in FILES]
    try:
        for source, target in moves:
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                os.replace(target, source)
        raise


def write(folder: Path, tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> tuple[dict[str, int], dict[str, int]]:
    """Append each chunk of ids to its split. Returns the splits' numbers of tokens and of documents."""
    dtype = "uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32"
    tokens, marks, unmarked = (dict.fromkeys(SPLITS, 0) for _ in range(3))
    mark = tokenizer.start[0] if tokenizer.start else tokenizer.eot  # each whole document has one
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / name, "wb")) for name in FILES}
        progress = stack.enter_context(tqdm(unit=" tokens", unit_scale=True, delay=1, mininterval=1, leave=False))
        for split, ids in chunks:
            files[f"{split}.bin"].write(ids.astype(DTYPES[dtype]).tobytes())
            tokens[split] += len(ids)
            marks[split] += int(np.count_nonzero(ids == mark))
            unmarked[split] = int(not tokenizer.start and ids[-1] != mark)  # a last document without its end
            progress.update(len(ids))
        meta = {"version": VERSION, "dtype": dtype, "tokenizer": tokenizer.spec, "tokens": tokens}
        files["meta.json"].write(json.dumps(meta, indent=2).encode() + b"\n")
        for file in files.values():  # on the disk before they get their names
            file.flush()
            os.fsync(file.fileno())
    return tokens, {split: marks[split] + unmarked[split] for split in SPLITS}
