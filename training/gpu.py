"""An NVIDIA or AMD GPU: whether torch can use it and compile for it, and how fast it could be."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from nanocope.cli.errors import UserError, require
from nanocope.model import GPT

OLDER_BUILD = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
# Dense 16-bit TFLOP/s with float32 sums, from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121, "A40": 150, "A10": 125, "T4": 65, "V100": 125,
    "RTX 5090": 210, "RTX 4090": 165, "RTX 3090": 71, "MI300X": 1307,
}  # fmt: skip


class GPU:
    def __init__(self, index: int) -> None:
        try:  # one kernel shows that the driver runs this build of torch, and that the build has code for the card
            torch.cuda.set_device(index)
            torch.ones(1, device="cuda").item()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            require("out of memory" not in cause, f"cuda:{index} has no memory left; nvidia-smi shows who holds it")
            raise UserError(
                f"this torch, built for CUDA {torch.version.cuda}, cannot use cuda:{index}: {cause}\n"
                f"Pass --device=cpu; or for a new card, upgrade torch; or for an old card or driver: {OLDER_BUILD}"
            ) from error
        card = torch.cuda.get_device_properties(index)
        self.name, self.memory = card.name, card.total_memory
        self.has_bfloat16 = card.major >= 8  # is_bf16_supported() would count emulation, as on a T4 or V100

    @property
    def can_compile(self) -> bool:
        """Inductor needs Triton, a C compiler and Python's headers, and Triton needs Ampere or later."""
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        return self.has_bfloat16 and bool(compiler) and headers and importlib.util.find_spec("triton") is not None

    def speed_limit(self, model: GPT) -> float | None:
        """The tokens a second that would be an MFU of 100% in half precision, if the card is a known one."""
        words = f" {self.name.replace('-', ' ')} "  # whole words: an RTX A4000 is no A40
        peaks = [1e12 * tflops for name, tflops in PEAK_TFLOPS.items() if f" {name} " in words]
        return peaks[0] / flops_per_token(model) if peaks and "Laptop" not in self.name else None


def flops_per_token(model: GPT) -> int:
    """Forward and backward, counted as in the PaLM paper and nanoGPT. CoPE's own work counts as nothing."""
    c = model.config
    only_looked_up = ["wpe.weight"] if c.tie_embeddings else ["wpe.weight", "wte.weight"]
    weights = sum(p.numel() for name, p in model.named_parameters() if name not in only_looked_up)
    return 6 * weights + 12 * c.n_layer * c.n_head * c.head_size * c.block_size
