"""What the demo adds to a run: a place for data that every machine has, and where to go next."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nanocope.cli.errors import UserError

FOLDER = Path("data", "stdlib")
SAMPLE_FLAGS = "--start=def ", "--num_samples=1", "--max_new_tokens=400", "--temperature=0.7"


@contextmanager
def data_lock() -> Iterator[None]:
    """One rank prepares the data, and the others wait."""
    FOLDER.parent.mkdir(exist_ok=True)
    try:
        with FileLock(FOLDER.with_suffix(".lock"), timeout=120):
            yield
    except Timeout as error:
        raise UserError(f"another run is preparing {FOLDER}. If none is, remove {error.lock_file}") from error


def next_steps(out_dir: str) -> str:
    out_dir = shlex.quote(out_dir)
    steps = [
        ("more samples", "sample", f'--out_dir={out_dir} --start="class "'),
        ("longer contexts", "eval", f"--out_dir={out_dir} --contexts=64,256,1024"),
        ("see what it counts", "plot", f'--out_dir={out_dir} --start="def f(x, y): return x"'),
        ("prepare your code", "data/prepare_code", "PATH --out_dir=data/mine --tokenizer=byte"),
        ("and train on it", "train", "config/demo.py --dataset=mine --out_dir=out-mine"),
    ]
    python = sys.executable.removeprefix(os.getcwd() + os.sep)
    lines = ["What to try next:"]
    for purpose, script, arguments in steps:
        in_clone = Path(f"{script}.py").exists()
        command = f"{python} {script}.py" if in_clone else f"nanocope {Path(script).name}"
        lines.append(f"  {purpose:20}{command} {arguments}")
    return "\n".join(lines)
