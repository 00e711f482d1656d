"""What a run shows and records: the progress bar or plain lines, log.jsonl, and Weights & Biases."""

import datetime
import importlib.metadata
import json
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
    weights = sum(p.numel() for name, p in model.named_parameters() if name != "wpe.weight")
    return 6 * weights + 12 * c.n_layer * c.n_embd * c.block_size


class Log:
    """One line of log.jsonl per logged step. Only rank 0 has one."""

    def __init__(self, config: dict[str, Any], facts: dict[str, Any], step: int, size: int, peak: float | None) -> None:
        """`size` is the file's length at the checkpoint of `step`; `peak` is the tokens/s at 100% MFU."""
        self.first, self.peak, self.steps = {"run": facts | {"config": config}}, peak, config["max_iters"]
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
        self.file = Path(config["out_dir"], "log.jsonl").open("ab")  # noqa: SIM115
        self.file.truncate(min(size, self.file.tell()))  # later steps are about to be made again
        self.bar = None
        if sys.stdout.isatty():
            self.bar = extra("tqdm").tqdm(total=self.steps, initial=step, file=sys.stdout, dynamic_ncols=True)
        self.start = step, time.perf_counter()

    def write(self, step: int, record: dict[str, float]) -> None:
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        if not record:
            return
        if "loss" in record and self.peak:
            record["mfu"] = 100 * record["tokens_per_s"] / self.peak
        self.file.write(json.dumps({"step": step} | record | self.first).encode() + b"\n")
        self.file.flush()
        self.first = {}
        if "loss" in record:
            text = f"loss {record['loss']:.4f}, {record['tokens_per_s']:,.0f} tokens/s"
            if self.peak:
                text += f", MFU {record['mfu']:.1f}%"
            if self.bar is not None:
                self.bar.set_postfix_str(text, refresh=False)
            else:
                left = (self.steps - step) * (time.perf_counter() - self.start[1]) / (step - self.start[0])
                print(f"step {step}/{self.steps}: {text}, {datetime.timedelta(seconds=round(left))} left")
        if "val_loss" in record:
            errors = "".join(f", {key} {x:.2f}%" for key, x in record.items() if key.startswith("error/"))
            (print if self.bar is None else self.bar.write)(f"step {step}: val loss {record['val_loss']:.4f}{errors}")
        sys.stdout.flush()
        if self.wandb:
            self.wandb.log(record, step=step)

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
