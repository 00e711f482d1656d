"""From the name of a run, a file or a pretrained model to a model that is ready for inference."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from nanocope.cli.errors import UserError, quote, require
from nanocope.configurator import PathText
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training import checkpoint

GPT2_NAMES = "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"
ENCODINGS_OF = {  # the options that only some encodings read
    "length_correction": ("cope", "rel"),
    "rope_theta": ("rope",),
    "rope_factor": ("rope",),
    "cope_reach": ("cope",),
}


@dataclass(kw_only=True)
class SourceOptions:
    """Which model a command reads, and the model options that need no training to change."""

    out_dir: PathText = "out"  # the run
    init_from: PathText = "resume"  # resume (the run in out_dir), a checkpoint's path, gpt2, or hf:NAME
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


def is_pretrained(source: str | Path) -> bool:
    return isinstance(source, str) and (source in GPT2_NAMES or source.startswith("hf:"))


def load_state(source: str | Path) -> dict[str, Any]:
    """A checkpoint's path or a pretrained model's name, as what a best.pt holds."""
    if is_pretrained(source):
        from nanocope.hf import pretrained

        name = str(source)
        if name in GPT2_NAMES:  # its table is empty, so it has no use for any one way of counting
            return pretrained.load_gpt2(name) | {"source": name}
        state = pretrained.load(name.removeprefix("hf:")) | {"source": name}
    else:
        path = Path(source)
        refuse_hugging_face_folder(path)
        require(
            not path.is_dir(), f"{path} is a folder; name a checkpoint, as in --init_from={quote(path / 'ckpt.pt')}"
        )
        state = checkpoint.load(path)
    checkpoint.check_code(state)
    return state


def refuse_hugging_face_folder(folder: Path) -> None:
    is_one = (folder / "config.json").exists() and not (folder / "ckpt.pt").exists()
    name = quote(f"hf:{folder}")
    require(not is_one, f"{folder} holds a model in Hugging Face's format; name it with --init_from={name}")


def load_trained(out_dir: str | Path, init_from: str = "resume") -> dict[str, Any]:
    """What sampling and evaluation read: a run's latest state, or its best if it asked for that or has no other."""
    if init_from != "resume":
        return load_state(init_from)
    latest, best = Path(out_dir, "ckpt.pt"), Path(out_dir, "best.pt")
    if best.exists() and not latest.exists():
        return load_state(best)
    refuse_hugging_face_folder(Path(out_dir))
    state = checkpoint.load(latest)
    if best.exists() and not state["config"].get("always_save_checkpoint", True):
        state = checkpoint.load(best)
    checkpoint.check_code(state)
    return state


def restore(state: dict[str, Any], device: torch.device, **changes: Any) -> GPT:
    """The model in evaluation mode, with `changes` to its options."""
    model = GPT(model_config(state, changes))
    checkpoint.load_weights(model, state["model"], state.get("source", "the checkpoint"))
    return model.to(device).eval()


def model_config(state: dict[str, Any], changes: dict[str, Any]) -> GPTConfig:
    saved, tokenizer = state["model_args"], state["tokenizer"]
    n_tokens = min(tokenizer["vocab_size"], saved["vocab_size"])
    here: dict[str, Any] = {"n_tokens": n_tokens, "eot": tokenizer["eot"], "attn": "auto"}
    try:
        config = GPTConfig(**saved | here | changes)
    except ValueError as error:
        raise UserError(str(error)) from error
    for name, encodings in ENCODINGS_OF.items():
        applies = any(encoding in config.pos for encoding in encodings)
        require(applies or not changes.get(name), f"{name} does nothing to a model with pos={config.pos}; drop it")

    # A task's older checkpoint has no train_length, and its block_size is that of the longest split.
    if state["config"].get("task") and not config.train_length and (config.length_correction or config.rope_factor > 1):
        from nanocope.tasks import open_task

        config.train_length = open_task(state["config"] | {"dataset": ""}).longest_trained
    return config
