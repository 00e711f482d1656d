"""What a run shows and records: its opening lines, its progress, log.jsonl, its code, and Weights & Biases."""

import contextlib
import datetime
import difflib
import hashlib
import importlib.metadata
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import extra, require
from nanocope.training.backend import attention_backend
from nanocope.training.runtime import Runtime
from nanocope.training.state import RunState

ROOT = Path(__file__).resolve().parents[1]
WORDING = {
    "loss": "loss {:.4f}",
    "val_loss": "val loss {:.4f}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1f}%",
}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.machine()


def environment(device: torch.device) -> dict[str, Any]:
    """The versions, the hardware and the git commit."""
    facts = {"python": platform.python_version(), "hardware": hardware(device), "threads": torch.get_num_threads()}
    for package in "torch", "triton", "numpy":
        facts[package] = next((d.version for d in importlib.metadata.distributions(name=package)), None)
    return facts | {"commit": git("rev-parse", "HEAD").strip() or None}


def git(*arguments: str) -> str:
    """Its output, or nothing where there is no git or nanocope is no clone."""
    try:
        result = subprocess.run(["git", "--git-dir=.git", *arguments], cwd=ROOT, capture_output=True)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.decode(errors="surrogateescape")


def code_diff() -> bytes:
    """From the commit to the code that runs. An imported file that git does not know stands in it whole."""
    diff = git("diff-index", "--patch", "--diff-filter=a", "HEAD", "--", "*.py")  # all but added files
    known = git("ls-tree", "-r", "--name-only", "HEAD").splitlines()
    for path in sorted([*ROOT.glob("*.py"), *ROOT.glob("*/*.py")]):
        name = path.relative_to(ROOT).as_posix()
        module = name.removesuffix(".py").replace("/", ".")
        is_imported = name == "train.py" or module in sys.modules or f"nanocope.{module}" in sys.modules
        if is_imported and name not in known:
            lines = [line + "\n" for line in path.read_text("utf-8", "surrogateescape").splitlines()]
            diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
    return diff.encode(errors="surrogateescape")


def describe(figures: dict[str, float]) -> str:
    """One line for the screen. Figures by layer or by sequence are left to the file."""
    parts = []
    for key, value in figures.items():
        if key.startswith("error/"):
            parts.append(f"{key} {value:.2f}%")
        elif key in WORDING:
            parts.append(WORDING[key].format(value))
        elif "/layer" not in key and not key.startswith("sequence_error/"):
            parts.append(f"{key} {value:.4g}")
    return ", ".join(parts)


def announce(state: RunState, notes: list[str], compiled: bool, rt: Runtime) -> dict[str, Any]:
    """Check the attention back end and describe the run. Returns the facts for the log's first line."""
    model, config = state.model, state.config
    choice = attention_backend(model.config, rt.device, rt.dtype)
    facts = environment(rt.device) | {"ranks": rt.world, "attention": choice.name, "id": state.id, "data": state.data}

    tokens = config["gradient_accumulation_steps"] * config["batch_size"] * config["block_size"]
    rt.say(f"model: {sum(p.numel() for p in model.parameters()) / 1e6:.2f}M parameters, pos={model.config.pos}")
    rt.say(f"device: {rt.world} x {rt.device.type} ({facts['hardware']}), {rt.dtype}, compile={compiled}")
    for line in dict.fromkeys(rt.gather(f"attention: {choice.name} ({choice.reason})")):  # one slow rank holds up all
        rt.say(line)
    if config["sequence_parallel"] > 1:
        rt.say(f"each window is split over {config['sequence_parallel']} ranks")
    rt.say(f"tokens per step: up to {tokens:,}" if config["task"] else f"tokens per step: {tokens:,}")
    source = config["task"] or config["dataset"]
    rt.say(f"steps: {state.step:,} to {config['max_iters']:,}, on {source}, into {config['out_dir']}")
    rt.say("\n".join(notes))
    return facts | {"attention_reason": choice.reason}


class Log(contextlib.AbstractContextManager):
    """A line of log.jsonl for each logged step. Every figure in it also goes to the screen and to wandb."""

    def __init__(self, state: RunState, resumed: bool, facts: dict[str, Any], rt: Runtime) -> None:
        config, out_dir = state.config, Path(state.config["out_dir"])
        path = out_dir / "log.jsonl"
        if path.exists() and not resumed:  # a run that never saved may have left it
            require(re.match(rb'{"step": 0,|$', path.read_bytes()), f"{path} is no run's log; choose another --out_dir")
        if diff := code_diff():
            facts = facts | {"diff": f"code-{hashlib.sha256(diff).hexdigest()[:8]}.diff"}
            (out_dir / facts["diff"]).write_bytes(diff)
        self.opening: dict[str, Any] = {"run": facts | {"config": config}}  # goes into the first line

        self.wandb = self.bar = None
        if config["wandb_log"]:
            names = dict(project=config["wandb_project"], name=config["wandb_run_name"], id=state.id)
            self.wandb = extra("wandb").init(**names, resume="allow", dir=out_dir, config=config, allow_val_change=True)
        if sys.stdout.isatty():
            from tqdm import tqdm  # gpu_check.py trains on a bare torch, without it

            self.bar = tqdm(total=config["max_iters"], initial=state.step, file=sys.stdout, dynamic_ncols=True)
        self.speed_limit = rt.gpu and rt.dtype != torch.float32 and rt.gpu.speed_limit(state.model)
        self.ranks = rt.world
        self.state, self.steps = state, config["max_iters"]
        self.first_step, self.started = state.step, time.perf_counter()
        self.file = path.open("ab" if resumed else "wb")  # noqa: SIM115

    def write(self, step: int, figures: dict[str, float], evaluation: dict[str, float]) -> None:
        """`figures` are of the step that was just made. Either may be empty."""
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        if not figures and not evaluation:
            return
        figures = {key: value for key, value in figures.items() if (key, value) != ("extra_token_loss", 0)}
        if figures and self.speed_limit:
            figures["mfu"] = 100 * figures["tokens_per_s"] / (self.ranks * self.speed_limit)
        record = {key: float(x) for key, x in (figures | evaluation).items() if math.isfinite(x)}  # JSON has no others
        self.file.write(json.dumps({"step": step} | record | self.opening).encode() + b"\n")
        self.file.flush()
        self.opening = {}
        self.show(step, figures, evaluation)
        if self.wandb:
            self.wandb.log(record, step=step)

    def show(self, step: int, figures: dict[str, float], evaluation: dict[str, float]) -> None:
        say = print if self.bar is None else self.bar.write
        if figures and self.bar is not None:
            self.bar.set_postfix_str(describe(figures), refresh=False)
        elif figures:
            left = (self.steps - step) * (time.perf_counter() - self.started) / (step - self.first_step)
            say(f"step {step}/{self.steps}: {describe(figures)}, {datetime.timedelta(seconds=round(left))} left")
        if evaluation:
            say(f"step {step}: {describe(evaluation)}")
        sys.stdout.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.file.close()
        if self.wandb:
            self.wandb.finish(exit_code=1 if failure or self.state.step < self.steps else 0)
        if self.bar is not None:
            self.bar.close()
