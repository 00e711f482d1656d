"""What a run shows and records: the progress bar or plain lines, log.jsonl, and Weights & Biases."""

import datetime
import importlib.metadata
import json
import math
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import extra
from nanocope.model import GPT

# Dense 16-bit TFLOP/s with float32 sums, from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121, "A40": 150, "A10": 125, "T4": 65, "V100": 125,
    "RTX 5090": 210, "RTX 4090": 165, "RTX 3090": 71, "MI300X": 1307,
}  # fmt: skip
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


def peak_flops(name: str) -> float | None:
    words = f" {name.replace('-', ' ')} "  # whole words: an RTX A4000 is no A40
    known = (tflops * 1e12 for gpu, tflops in PEAK_TFLOPS.items() if f" {gpu} " in words)
    return None if "Laptop" in name else next(known, None)


def environment(device: torch.device) -> dict[str, Any]:
    """The versions, the hardware and the git commit."""
    facts = {"python": platform.python_version(), "hardware": hardware(device), "threads": torch.get_num_threads()}
    for package in "torch", "triton", "numpy":
        facts[package] = next((d.version for d in importlib.metadata.distributions(name=package)), None)
    command = ["git", "--git-dir", str(Path(__file__).parents[1] / ".git"), "rev-parse", "HEAD"]
    try:
        facts["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:  # no git
        facts["commit"] = None
    return facts


def flops_per_token(model: GPT) -> int:
    """Forward and backward, counted as in the PaLM paper and nanoGPT. CoPE's own work counts as nothing."""
    c = model.config
    only_looked_up = ["wpe.weight"] if c.tie_embeddings else ["wpe.weight", "wte.weight"]
    weights = sum(p.numel() for name, p in model.named_parameters() if name not in only_looked_up)
    return 6 * weights + 12 * c.n_layer * c.n_embd * c.block_size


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


class Log:
    """A line of log.jsonl for each logged step. Every figure in it also goes to the screen and to wandb."""

    def __init__(
        self, path: Path, size: int, step: int, config: dict[str, Any], facts: dict[str, Any], speed_limit: float | None
    ) -> None:
        """`size` is the file's length at the checkpoint of `step`. `speed_limit` is the tokens/s at 100% MFU."""
        self.opening: dict[str, Any] = {"run": facts | {"config": config}}  # goes into the first line
        self.fault, self.speed_limit, self.steps = facts.get("attention_fault"), speed_limit, config["max_iters"]
        self.wandb = None
        if config["wandb_log"]:
            self.wandb = extra("wandb").init(
                project=config["wandb_project"],
                name=config["wandb_run_name"],
                id=facts["id"],
                resume="allow",
                dir=config["out_dir"],
                config=config,
                allow_val_change=True,
            )
        self.file = path.open("ab")  # noqa: SIM115
        self.file.truncate(min(size, self.file.tell()))  # later steps are about to be made again
        self.bar = None
        if sys.stdout.isatty():
            from tqdm import tqdm  # gpu_check.py trains on a bare torch, without it

            self.bar = tqdm(total=self.steps, initial=step, file=sys.stdout, dynamic_ncols=True)
        self.first_step, self.started = step, time.perf_counter()

    def write(self, step: int, figures: dict[str, float], evaluation: dict[str, float]) -> None:
        """`figures` are of the step that was just made. Either may be empty."""
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        if not figures and not evaluation:
            return
        if figures and self.speed_limit:
            figures = figures | {"mfu": 100 * figures["tokens_per_s"] / self.speed_limit}
        record: dict[str, Any] = {key: float(value) for key, value in (figures | evaluation).items()}
        record = {key: value for key, value in record.items() if math.isfinite(value)}  # JSON has no others
        if evaluation and self.fault:
            record["attention_fault"] = self.fault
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
        if evaluation and self.fault:
            say(f"WARNING: ATTENTION IS ON THE SLOWER EAGER PATH, since the self-check failed: {self.fault}")
        sys.stdout.flush()

    def sync(self) -> int:
        """Make the file durable, and return its length for the checkpoint."""
        os.fsync(self.file.fileno())
        return os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.file.close()
        if self.wandb:
            self.wandb.finish()
            self.wandb = None
