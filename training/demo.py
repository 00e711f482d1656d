"""What the demo adds to a run: data that every machine has, a sample, and where to go next."""

import os
import shlex
import sys
from pathlib import Path

from filelock import FileLock

from nanocope import sample

FOLDER = Path("data", "stdlib")


def prepare() -> None:
    from nanocope.data import prepare_code  # other runs do without its imports

    FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(FOLDER.with_suffix(".lock")):  # one rank prepares, and the others wait
        if not (FOLDER / "meta.json").exists():
            prepare_code.main([f"--out_dir={FOLDER}", "--tokenizer=byte"])


def show(out_dir: str, device: str) -> None:
    print("\nA sample:\n")
    flags = "--start=def ", "--num_samples=1", "--max_new_tokens=400", "--temperature=0.7"
    sample.main([f"--out_dir={out_dir}", f"--device={device}", *flags])
    steps = {
        "more samples": f'sample --out_dir={shlex.quote(out_dir)} --start="class "',
        "longer contexts": f"eval --out_dir={shlex.quote(out_dir)} --lengths=64,256,1024",
        "see what it counts": f'plot --out_dir={shlex.quote(out_dir)} --start="def f(x, y): return x"',
        "prepare your code": "data/prepare_code PATH --out_dir=data/mine --tokenizer=byte",
        "and train on it": "train config/demo.py --dataset=mine --out_dir=out-mine",
    }
    print("What to try next:")
    for purpose, command in steps.items():
        script, _, arguments = command.partition(" ")
        python, installed = (
            f"{sys.executable.removeprefix(os.getcwd() + os.sep)} {script}.py",
            f"nanocope {Path(script).name}",
        )
        print(f"  {purpose:20}{python if Path(f'{script}.py').exists() else installed} {arguments}")
