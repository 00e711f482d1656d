"""From the name of a run, a file or a pretrained model to a model that is ready for inference."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from nanocope.cli.errors import UserError, require
from nanocope.configurator import PathText
from nanocope.data.tokenization import Tokenizer
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training import checkpoint, nanogpt, pretrained
from nanocope.training.backend import require_possible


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


def load_state(source: str | Path) -> dict[str, Any]:
    """A checkpoint's path or a pretrained model's name, as what a best.pt holds."""
    if source in pretrained.GPT2_NAMES:
        state = pretrained.load_gpt2(str(source))
    elif str(source).startswith("hf:"):
        state = pretrained.load(str(source).removeprefix("hf:"))
    else:
        path = Path(source)
        refuse_hugging_face_folder(path)
        require(not path.is_dir(), f"init_from={path} is a folder; name a checkpoint, such as {path / 'ckpt.pt'}")
        saved = checkpoint.read(path)
        state = nanogpt.convert(saved, path) if checkpoint.is_nanogpts(saved) else checkpoint.checked(saved, path)
    return state | {"source": str(source)}


def refuse_hugging_face_folder(folder: Path) -> None:
    is_one = (folder / "config.json").exists() and not (folder / "ckpt.pt").exists()
    require(not is_one, f"{folder} holds a model in Hugging Face's format; name it with --init_from=hf:{folder}")


def load_trained(out_dir: str | Path, init_from: str = "resume") -> dict[str, Any]:
    """What sampling and evaluation read: a run's latest state, or its best if it asked for that or has no other."""
    if init_from != "resume":
        return load_state(init_from)
    latest, best = Path(out_dir, "ckpt.pt"), Path(out_dir, "best.pt")
    if best.exists() and not latest.exists():
        return load_state(best)
    refuse_hugging_face_folder(Path(out_dir))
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
    except TypeError as error:
        raise UserError(
            f"this model has an option that model.py lacks ({error}); use the code that saved it"
        ) from error
    require_possible(model.config, device, torch.float32)
    model.load_state_dict(state["model"])
    return model.to(device).eval()


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text as a model reads it. An empty one starts as a new document does."""
    return tokenizer.start_ids() + tokenizer.encode(text) or [tokenizer.eot or 0]
