"""From the name of a run, a file or a pretrained model to a model that is ready for inference."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from nanocope.cli.errors import UserError
from nanocope.configurator import PathText
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training import checkpoint, pretrained
from nanocope.training.backend import attention_backend


@dataclass(kw_only=True)
class SourceOptions:
    """Which model a command reads, and the model options that need no training to change."""

    out_dir: PathText = "out"  # the run
    init_from: PathText = "resume"  # resume (the run in out_dir), a checkpoint's path, or gpt2[-medium|-large|-xl]
    attn: Literal["auto", "triton", "eager", "reference"] = "auto"  # or triton, eager, reference
    length_correction: bool | None = None  # for cope and rel beyond train_length; auto: as the model was saved
    train_length: int | None = None  # where the correction and YaRN begin; auto: as saved
    rope_theta: float | None = None  # the base of RoPE's wavelengths; auto: as saved
    rope_factor: float | None = None  # stretch RoPE to so many times train_length, by YaRN; auto: as saved
    window: int | None = None  # a token sees only so many, itself included; 0: all; auto: as saved
    cope_reach: int | None = None  # a key so many tokens back is at the cap; 0: no bound; auto: as saved

    @property
    def model_changes(self) -> dict[str, Any]:
        names = {field.name for field in fields(SourceOptions)} & {field.name for field in fields(ModelOptions)}
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def load_state(source: str | Path) -> dict[str, Any]:
    """A checkpoint's path or a pretrained model's name, as what a best.pt holds."""
    if source in pretrained.GPT2_NAMES:
        return pretrained.download(str(source)) | {"source": str(source)}
    return checkpoint.load(source)


def load_trained(out_dir: str | Path, init_from: str = "resume") -> dict[str, Any]:
    """What sampling and evaluation read: a run's latest state, or its best if it asked for that or has no other."""
    if init_from != "resume":
        return load_state(init_from)
    latest, best = Path(out_dir, "ckpt.pt"), Path(out_dir, "best.pt")
    if best.exists() and not latest.exists():
        return load_state(best)
    state = load_state(latest)
    if best.exists() and not state["config"].get("always_save_checkpoint", True):
        return load_state(best)
    return state


def restore(state: dict[str, Any], device: torch.device, **changes: Any) -> GPT:
    """The model in evaluation mode, with `changes` to its options."""
    n_tokens = min(state["tokenizer"]["vocab_size"], state["model_args"]["vocab_size"])
    from_tokenizer = {"n_tokens": n_tokens, "eot": state["tokenizer"]["eot"]}
    try:
        model = GPT(GPTConfig(**state["model_args"] | from_tokenizer | {"attn": "auto"} | changes))
    except ValueError as error:
        raise UserError(str(error)) from error
    if model.config.attn != "auto":  # refuse now what cannot run
        attention_backend(model.config, device, torch.float32)
    model.load_state_dict(state["model"])
    return model.to(device).eval()
