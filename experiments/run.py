"""Run whatever the grid still lacks, keep each run's numbers, and rewrite docs/results.md from them."""

import contextlib
import json
import multiprocessing
import random
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope import eval, train
from nanocope.cli.errors import require, run
from nanocope.configurator import PathText, configure
from nanocope.data import prepare_text
from nanocope.experiments import grid, measures, tables
from nanocope.training import loading, logs
from nanocope.training.runtime import DeviceOptions, Runtime


@dataclass
class ExperimentsConfig:
    """python experiments/run.py [--key=value ...]"""

    only: list[str] = field(default_factory=list)  # tables to run, as in flipflop,text; by default all
    jobs: int = 2  # runs side by side, on one thread each
    out_dir: PathText = "out-experiments"  # for the checkpoints and logs
    results: PathText = str(Path(__file__).parent / "results")  # a file per table; a run that is in it is skipped
    page: PathText = str(Path(__file__).parents[1] / "docs/results.md")  # its marked tables are rewritten


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def trained(arm: grid.Arm, rate: float, seed: int, out_dir: str) -> Path:
    """The run's folder, after whatever training it still lacked."""
    folder = arm.folder(out_dir, rate, seed)
    settings = arm.settings | dict(learning_rate=rate, seed=seed, out_dir=folder)
    if arm.start:
        settings["init_from"] = trained(arm.start, rate, seed, out_dir) / "ckpt.pt"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("a") as output, contextlib.redirect_stdout(output):
        train.main([*flags(settings), "--init_from=auto"])
    return folder


def measure_arm(arm: grid.Arm, folder: Path, rt: Runtime) -> dict[str, Any]:
    with (folder / "output.txt").open("a") as output, contextlib.redirect_stdout(output):
        (scores,) = eval.main(flags(arm.measure | dict(out_dir=folder, device="cpu")))
    if "task" in arm.train:  # examples of their own, apart from the reported ones
        return {"search_loss": scores.pop("val_loss"), "scores": scores}

    # The run is shorter than an epoch, so its last batches were new to it.
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    scores = {"loss": scores["loss"]}
    if arm.table == "variants":
        scores |= measures.variant_facts(arm.train["dataset"], loading.load_trained(folder), rt)
    return {"search_loss": mean(line["loss"] for line in log[-len(log) // 10 :]), "scores": scores}


def run_once(row: grid.Row, rate: float, seed: int, cfg: ExperimentsConfig) -> None:
    if (rate, seed) in grid.records(row, Path(cfg.results)):
        return
    started, rt = time.process_time(), Runtime(DeviceOptions(device="cpu"))
    record: dict[str, Any] = {"arm": row.name, "settings": row.digest, "rate": rate, "seed": seed}
    if isinstance(row, grid.Arm):
        record |= measure_arm(row, trained(row, rate, seed, cfg.out_dir), rt)
    else:
        state = loading.load_trained(trained(row.arm, rate, seed, cfg.out_dir))
        record["scores"] = measures.BY_KIND[row.kind](row, state, rt)
    record["cpu_seconds"] = round(time.process_time() - started)
    facts = logs.environment(rt.device)
    with Path(cfg.results, f"{row.table}.jsonl").open("a") as file:
        file.write(json.dumps(record | {"torch": facts["torch"], "hardware": facts["hardware"]}) + "\n")
    print(f"{row.table}, {row.name}, rate {rate}, seed {seed}: {record['cpu_seconds']} s", flush=True)


def run_arm(arm: grid.Arm, views: list[grid.View], cfg: ExperimentsConfig) -> None:
    """The search, the other seeds, and then the views. One process does all that touches an arm's folders."""
    torch.set_num_threads(1)
    for rate in arm.rates:
        run_once(arm, rate, arm.seeds[0], cfg)
    best = grid.best_rate(arm, Path(cfg.results))
    assert best is not None
    rows: list[grid.Row] = [arm, *views]
    for row in rows:
        for seed in arm.seeds:
            run_once(row, best, seed, cfg)


def repeats() -> str:
    """Random letters in which strings come twice, so that a model can do nothing but learn to copy."""
    rng = random.Random(0)

    def letters(fewest: int, most: int) -> str:
        return "".join(rng.choices(string.ascii_letters, k=rng.randint(fewest, most)))

    return "".join(text + letters(0, 16) + text for text in (letters(8, 24) for _ in range(25000)))


def prepare_data(datasets: set[str]) -> None:
    if "stdlib" in datasets:
        train.prepare_demo_data()
    if "shakespeare_char" in datasets and not Path("data/shakespeare_char/meta.json").exists():
        prepare_text.main(["--source=shakespeare", "--tokenizer=char", "--out_dir=data/shakespeare_char"])
    if "repeats" in datasets and not Path("data/repeats/meta.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "repeats.txt").write_text(repeats())
            prepare_text.main([folder, "--tokenizer=char", "--out_dir=data/repeats"])


def main(argv: list[str]) -> None:
    cfg = configure(ExperimentsConfig, argv)
    results, rows = Path(cfg.results), grid.rows()
    names = list(dict.fromkeys(row.table for row in rows))
    require(set(cfg.only) <= set(names), f"only takes some of {','.join(names)}, not {','.join(cfg.only)}")
    require(cfg.jobs > 0, f"jobs must be at least 1, not {cfg.jobs}")
    results.mkdir(parents=True, exist_ok=True)

    lacking = [row for row in rows if row.table in (cfg.only or names) and not tables.finished(row, results)]
    work = []
    for arm in grid.arms():
        views = [row for row in lacking if isinstance(row, grid.View) and row.arm == arm]
        if views or arm in lacking:
            work.append((arm, views))
    prepare_data({arm.train.get("dataset", "") for arm, _ in work})
    with ProcessPoolExecutor(cfg.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(run_arm, arm, views, cfg) for arm, views in work]:
            job.result()
    tables.write(results, Path(cfg.page))


if __name__ == "__main__":
    run(main)
