"""Run whatever the grid still lacks, keep each run's numbers, and rewrite README.md beside it from them."""

import contextlib
import io
import json
import multiprocessing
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
from nanocope.training import demo, loading, logs
from nanocope.training.runtime import DeviceOptions, Runtime


@dataclass
class ExperimentsConfig:
    """python experiments/run.py [--key=value ...]"""

    only: list[str] = field(default_factory=list)  # tables to run, as in flipflop,text; by default all
    jobs: int = 2  # runs side by side, on one thread each
    out_dir: PathText = "out-experiments"  # for the checkpoints and logs
    results: PathText = str(Path(__file__).parent / "results")  # a file per table; a run that is in it is skipped
    page: PathText = str(Path(__file__).parent / "README.md")  # its marked tables are rewritten


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def trained(arm: grid.Arm, rate: float, seed: int, out_dir: str) -> Path:
    """The run's folder, after whatever training it still lacked."""
    folder = arm.folder(out_dir, rate, seed)
    if (folder / "ckpt.pt").exists() and loading.load_trained(folder)["iter_num"] == arm.settings["max_iters"]:
        return folder
    settings = arm.settings | dict(learning_rate=rate, seed=seed, out_dir=folder)
    if arm.start:
        settings["init_from"] = trained(arm.start, rate, seed, out_dir) / "ckpt.pt"
    train.main([*flags(settings), "--init_from=auto"])
    return folder


def measure_arm(arm: grid.Arm, folder: Path) -> dict[str, Any]:
    """Its scores, and the loss that the search goes by, which is never on the reported examples."""
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    last_batches = mean(line["loss"] for line in log[-len(log) // 10 :])  # new to it, as no run ends an epoch
    if arm.measure is None:
        return {"search_loss": last_batches, "scores": {}}
    (row,) = eval.main(flags(arm.measure | dict(out_dir=folder, device="cpu")))
    if "task" in arm.train:
        return {"search_loss": row["val_loss"], "scores": {key: row[key] for key in row if "error/" in key}}
    return {"search_loss": last_batches, "scores": {"loss": row["loss"]}}


def run_once(row: grid.Row, rate: float, seed: int, cfg: ExperimentsConfig) -> None:
    if (rate, seed) in grid.records(row, Path(cfg.results)):
        return
    started, rt = time.process_time(), Runtime(DeviceOptions(device="cpu"))
    record: dict[str, Any] = {"arm": row.name, "settings": row.digest, "rate": rate, "seed": seed}
    with contextlib.redirect_stdout(io.StringIO()):
        if isinstance(row, grid.Arm):
            record |= measure_arm(row, trained(row, rate, seed, cfg.out_dir))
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
        run_once(arm, rate, arm.search_seed, cfg)
    best = grid.best_rate(arm, Path(cfg.results))
    assert best is not None
    rows: list[grid.Row] = [arm, *views]
    for row in rows:
        for seed in arm.seeds:
            run_once(row, best, seed, cfg)


def prepare_data(datasets: set[str]) -> None:
    if "stdlib" in datasets:
        demo.prepare()
    if "shakespeare_char" in datasets and not Path("data/shakespeare_char/meta.json").exists():
        prepare_text.main(["--source=shakespeare", "--tokenizer=char", "--out_dir=data/shakespeare_char"])
    if "letters" in datasets and not Path("data/letters/meta.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "letters.json").write_text(json.dumps([{"text": t} for t in measures.letter_documents()]))
            prepare_text.main([folder, "--tokenizer=byte", "--out_dir=data/letters"])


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
