"""python experiments/race.py: how soon Muon passes the loss of nanoGPT's CPU recipe on Tiny Shakespeare."""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import torch

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope import eval, train
from nanocope.cli.errors import require, run
from nanocope.experiments.run import prepare_data
from nanocope.training import logs

__all__: list[str] = []
_NANOGPT = (
    "--optimizer=adamw --learning_rate=1e-3 --min_lr=1e-4 --warmup_iters=100 --weight_decay=0.1 "
    "--schedule=cosine --flat_fraction=0"
)
_SHORT = "--max_iters=300 --lr_decay_iters=300 --learning_rate=7e-3"
_RUNS = {  # flags on top of config/shakespeare_cpu.py
    "abs, nanoGPT's recipe": f"--pos=abs {_NANOGPT}",
    "cope, Muon, 300 steps": _SHORT,
    "rope, Muon, 300 steps": f"--pos=rope {_SHORT}",
}


def main(argv: list[str]) -> None:
    require(not argv, "race.py takes no arguments")
    prepare_data({"shakespeare_char"})
    print(logs.environment(torch.device("cpu")))
    for name, flags in {"warm-up": "--max_iters=10", **_RUNS}.items():
        with tempfile.TemporaryDirectory() as out_dir, contextlib.redirect_stdout(io.StringIO()):
            common, started = [f"--out_dir={out_dir}", "--device=cpu"], time.perf_counter()
            train.main(["config/shakespeare_cpu.py", *flags.split(), *common])
            seconds, (result,) = time.perf_counter() - started, eval.main(common)
        print(f"{name}: loss {result['loss']:.3f} on the whole validation split, after {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    run(main)
