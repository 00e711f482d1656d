"""Run whatever the grid still lacks, keep each run's numbers, and rewrite docs/results.md from them."""

import contextlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import _log
import eval
import train
from _errors import require, run
from configurator import configure
from experiments import _grid

__all__: list[str] = []


@dataclass
class _Config:
    """python experiments/run.py [--key=value ...]"""

    only: list[str] = field(default_factory=list)  # tables to run, as in flipflop,text; by default all
    jobs: int = 2  # runs side by side, on one thread each
    out_dir: str = "out-experiments"  # for the checkpoints and logs
    results: str = str(Path(__file__).parent / "results")  # a file per table; a run that is in it is skipped


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{k}={','.join(map(str, v)) if isinstance(v, list) else v}" for k, v in settings.items()]


def _one_run(arm: _grid.Arm, rate: float, seed: int, cfg: _Config) -> dict[str, Any]:
    path = Path(cfg.results, f"{arm.table}.jsonl")
    for record in _grid.records(arm, path):
        if (record["rate"], record["seed"]) == (rate, seed):
            return record
    folder = arm.folder(cfg.out_dir, rate, seed)
    folder.mkdir(parents=True, exist_ok=True)
    settings = arm.settings | dict(learning_rate=rate, seed=seed, out_dir=folder, init_from="auto")
    started = time.process_time()
    with (folder / "output.txt").open("a") as output, contextlib.redirect_stdout(output):
        train._main(_flags(settings))
        scores = eval._main(_flags(arm.evaluation | dict(out_dir=folder, device="cpu")))
    if "task" in arm.train:  # examples of their own, apart from the reported ones
        search_loss = scores[0].pop("val_loss")
    else:  # the run is shorter than an epoch, so its last batches were new to it
        log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        search_loss = mean(line["loss"] for line in log[-len(log) // 10 :])
    record = dict(
        arm=arm.name, settings=arm.digest, rate=rate, seed=seed, search_loss=search_loss, scores=scores
    )
    facts = _log.environment(torch.device("cpu"))
    record |= {"cpu_seconds": round(time.process_time() - started)} | {
        k: facts[k] for k in ("torch", "hardware")
    }
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
    print(f"{arm.table}, {arm.name}, rate {rate}, seed {seed}: {record['cpu_seconds']} s", flush=True)
    return record


def _one_arm(arm: _grid.Arm, cfg: _Config) -> None:
    torch.set_num_threads(1)
    best = min(arm.rates, key=lambda rate: _one_run(arm, rate, arm.seeds[0], cfg)["search_loss"])
    for seed in arm.seeds[1:]:
        _one_run(arm, best, seed, cfg)


def _main(argv: list[str]) -> None:
    cfg, arms = configure(_Config, argv), _grid.arms()
    tables = list(dict.fromkeys(arm.table for arm in arms))
    require(set(cfg.only) <= set(tables), f"only takes some of {','.join(tables)}, not {','.join(cfg.only)}")
    require(cfg.jobs > 0, f"jobs must be at least 1, not {cfg.jobs}")
    arms = [arm for table in cfg.only or tables for arm in arms if arm.table == table]
    Path(cfg.results).mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(cfg.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_one_arm, arms, [cfg] * len(arms)))


if __name__ == "__main__":
    run(_main)
