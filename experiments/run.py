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

from nanocope import bench, eval, train
from nanocope.analysis import probe
from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data import prepare_text
from nanocope.data.loader import open_dataset
from nanocope.experiments import grid, tables
from nanocope.training import checkpoint, loading, logs
from nanocope.training.backend import attention_backend

__all__: list[str] = []


@dataclass
class _Config:
    """python experiments/run.py [--key=value ...]"""

    only: list[str] = field(default_factory=list)  # tables to run, as in flipflop,text; by default all
    jobs: int = 2  # runs side by side, on one thread each
    out_dir: str = "out-experiments"  # for the checkpoints and logs
    results: str = str(Path(__file__).parent / "results")  # a file per table; a run that is in it is skipped
    page: str = str(Path(__file__).parents[1] / "docs/results.md")  # its marked tables are rewritten


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{k}={','.join(map(str, v)) if isinstance(v, list) else v}" for k, v in settings.items()]


def _train(arm: grid.Arm, rate: float, seed: int, cfg: _Config) -> list[dict[str, Any]]:
    """Train, or continue training, and return what eval.py measures."""
    folder, settings = arm.folder(cfg.out_dir, rate, seed), arm.settings | dict(learning_rate=rate, seed=seed)
    folder.mkdir(parents=True, exist_ok=True)
    if arm.start:
        _train(arm.start, rate, seed, cfg)
        settings["init_from"] = arm.start.folder(cfg.out_dir, rate, seed) / "ckpt.pt"
    with (folder / "output.txt").open("a") as output, contextlib.redirect_stdout(output):
        train.main([*_flags(settings), f"--out_dir={folder}", "--init_from=auto"])
        return eval.main(_flags(arm.evaluation | dict(out_dir=folder, device="cpu")))


def _one_run(arm: grid.Arm, rate: float, seed: int, cfg: _Config) -> dict[str, Any]:
    path = Path(cfg.results, f"{arm.table}.jsonl")
    for record in grid.records(arm, path):
        if (record["rate"], record["seed"]) == (rate, seed):
            return record
    started, folder = time.process_time(), arm.folder(cfg.out_dir, rate, seed)
    scores = _train(arm, rate, seed, cfg)
    if "task" in arm.train:  # examples of their own, apart from the reported ones
        search_loss = scores[0].pop("val_loss")
    else:  # the run is shorter than an epoch, so its last batches were new to it
        log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        search_loss = mean(line["loss"] for line in log[-len(log) // 10 :])
    record = dict(arm=arm.name, settings=arm.digest, rate=rate, seed=seed, search_loss=search_loss, scores=scores)
    facts = logs.environment(torch.device("cpu"))
    record |= {"cpu_seconds": round(time.process_time() - started)} | {k: facts[k] for k in ("torch", "hardware")}
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
    print(f"{arm.table}, {arm.name}, rate {rate}, seed {seed}: {record['cpu_seconds']} s", flush=True)
    return record


def _one_arm(arm: grid.Arm, cfg: _Config) -> None:
    torch.set_num_threads(1)
    best = min(arm.rates, key=lambda rate: _one_run(arm, rate, arm.seeds[0], cfg)["search_loss"])
    for seed in arm.seeds[1:]:
        _one_run(arm, best, seed, cfg)


def _costs(arms: list[grid.Arm], cfg: _Config) -> None:
    """Time the trained variants in turns, now that nothing else runs, and find their near bands at 1,024."""
    device, calls, facts = torch.device("cpu"), {}, {}
    for arm in arms:
        folder = arm.folder(cfg.out_dir, arm.rates[0], arm.seeds[0])
        if not (folder / "ckpt.pt").exists():  # its numbers were stored, but its weights are gone
            _train(arm, arm.rates[0], arm.seeds[0], cfg)
        model = loading.restore(checkpoint.load(folder / "ckpt.pt"), device)
        c, ids = model.config, torch.tensor(open_dataset(arm.train["dataset"]).val.read(0, 1025))
        layers = probe.layers(model, ids[None, : c.block_size if "abs" in c.pos else 1024]).values()
        shares = [probe.gate_summary(x.inputs, c.npos)[1] for x in layers]
        path = attention_backend(c, device, torch.float32).name
        facts[arm.name] = {"path": path, "near_share": mean(shares) if shares and "abs" not in c.pos else None}
        batch = ids[:-1].view(-1, c.block_size), ids[1:].view(-1, c.block_size)
        calls[arm.name] = lambda model=model, batch=batch: model(*batch)[1].backward()
    cells = bench.race(calls, 9, device)  # type: ignore[arg-type]
    costs = {"environment": logs.environment(device), "variants": {name: facts[name] | cells[name] for name in facts}}
    Path(cfg.results, "costs.json").write_text(json.dumps(costs, indent=1) + "\n")


def prepare_data(datasets: set[str]) -> None:
    if "stdlib" in datasets:
        train.prepare_demo_data()
    if "shakespeare_char" in datasets and not Path("data/shakespeare_char/meta.json").exists():
        prepare_text.main(["--source=shakespeare", "--tokenizer=char", "--out_dir=data/shakespeare_char"])


def main(argv: list[str]) -> None:
    cfg, arms = configure(_Config, argv), grid.arms()
    names = list(dict.fromkeys(arm.table for arm in arms))
    require(set(cfg.only) <= set(names), f"only takes some of {','.join(names)}, not {','.join(cfg.only)}")
    require(cfg.jobs > 0, f"jobs must be at least 1, not {cfg.jobs}")
    arms = [arm for table in cfg.only or names for arm in arms if arm.table == table]
    Path(cfg.results).mkdir(parents=True, exist_ok=True)
    lacking = [arm for arm in arms if arm not in [row[0] for row in tables.finished(arm.table, Path(cfg.results))]]
    prepare_data({arm.train.get("dataset", "") for arm in lacking})
    with ProcessPoolExecutor(cfg.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_one_arm, lacking, [cfg] * len(lacking)))
    if (variants := [arm for arm in arms if arm.table == "variants"]) and not Path(cfg.results, "costs.json").exists():
        prepare_data({variants[0].train["dataset"]})
        _costs(variants, cfg)
    tables.write(Path(cfg.results), Path(cfg.page))


if __name__ == "__main__":
    run(main)
