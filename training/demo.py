"""What the demo adds to a run: data that every machine has, a sample at the end, and where to go next."""

import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanocope import sample
from nanocope.cli.errors import UserError, quote
from nanocope.data import prepare_code
from nanocope.model import GPT
from nanocope.training.feeding import DEMO_DATASET, Text
from nanocope.training.runtime import Runtime

FOLDER = Path("data", DEMO_DATASET)


class Demo(Text):
    def __init__(self, config: dict[str, Any]) -> None:
        prepare()
        super().__init__(config)
        self.config = config

    def report(self, model: GPT, evaluation: dict[str, float], rt: Runtime) -> str:
        if self.config["eval_only"]:
            return ""
        with rt.autocast():
            (text,) = sample.complete(model, self.tokenizer, ["def "], max_new_tokens=400, temperature=0.7)
        return f"\nA sample:\n\ndef {text}\n\n{next_steps(self.config['out_dir'])}"


def prepare() -> None:
    """One rank prepares Python's standard library, and the others wait."""
    FOLDER.parent.mkdir(exist_ok=True)
    try:
        with FileLock(FOLDER.with_suffix(".lock"), timeout=120):
            if not (FOLDER / "meta.json").exists():
                prepare_code.main([f"--out_dir={FOLDER}", "--tokenizer=byte"])
    except Timeout as error:
        raise UserError(f"another run is preparing {FOLDER}. If none is, remove {error.lock_file}") from error


def next_steps(out_dir: str) -> str:
    run = f"--out_dir={quote(out_dir)}"
    steps = [
        ("more samples", "sample", f'{run} --start="class "'),
        ("longer contexts", "eval", f"{run} --contexts=64,256,1024"),
        ("see what it counts", "plot", f'{run} --start="def f(x, y): return x"'),
        ("prepare your code", "data/prepare_code", "PATH --out_dir=data/mine --tokenizer=byte"),
        ("and train on it", "train", "config/demo.py --dataset=mine --out_dir=out-mine"),
    ]
    python = quote(sys.executable.removeprefix(os.getcwd() + os.sep))
    lines = ["What to try next:"]
    for purpose, script, arguments in steps:
        in_clone = Path(f"{script}.py").exists()
        command = f"{python} {script}.py" if in_clone else f"nanocope {Path(script).name}"
        lines.append(f"  {purpose:20}{command} {arguments}")
    return "\n".join(lines)
