"""From the name of a run, a file or a pretrained model to a model that is ready for inference."""

import os
import pickle
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from nanocope import cope
from nanocope.cli.errors import UserError, quote, require, warn
from nanocope.configurator import PathText
from nanocope.data.moved import follow_move
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training.checkpoint import VERSION, listed

SAME_CODE = "use the options and the code that saved it"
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
    if not is_pretrained(source):
        return checked(read(Path(source)))
    from nanocope.hf import pretrained

    name = str(source)
    state = pretrained.load_gpt2(name) if name in GPT2_NAMES else pretrained.load(name.removeprefix("hf:"))
    return checked(state | {"source": name})


def load_trained(out_dir: str | Path, init_from: str = "resume") -> dict[str, Any]:
    """What sampling and evaluation read: a run's latest state, or its best if it asked for that or has no other."""
    if init_from != "resume":
        return load_state(init_from)
    latest, best = Path(out_dir, "ckpt.pt"), Path(out_dir, "best.pt")
    state = read(best if best.exists() and not latest.exists() else latest)
    if best.exists() and not state["config"].get("always_save_checkpoint", True):
        state = read(best)
    return checked(state)


def read(path: Path) -> dict[str, Any]:
    """One of our checkpoints, or the weights of one of nanoGPT's. No code in the file is run."""
    if not path.is_file():
        folder = path if path.is_dir() else path.parent
        if (folder / "config.json").exists() and not (folder / "ckpt.pt").exists():
            name = quote(f"hf:{folder}")
            raise UserError(f"{folder} holds a model in Hugging Face's format; name it with --init_from={name}")
        require(path != folder, f"{path} is a folder; name a checkpoint, as in --init_from={quote(path / 'ckpt.pt')}")
        raise UserError(f"there is no checkpoint at {path}; check out_dir and init_from")
    try:
        if os.environ.get("LOCAL_RANK", "0") == "0":  # torch.load ignores checksums; once a node will do
            with zipfile.ZipFile(path) as archive:
                require(archive.testzip() is None, "a checksum is wrong")
        # Mapped, a node's ranks share one copy. But Windows could then neither replace the file nor move it.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain data, so it is not loaded") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, UserError) as error:
        raise UserError(f"{path} is truncated, damaged or no checkpoint; try best.pt or a copy") from error

    keys = state.keys() if isinstance(state, dict) else set()
    if keys >= {"model", "model_args"} and "version" not in keys:
        from nanocope.hf import nanogpt

        return nanogpt.convert(state, path) | {"source": str(path)}
    require("version" in keys and isinstance(state["version"], int), f"{path} is not a nanocope checkpoint")
    require(state["version"] <= VERSION, f"{path} has format {state['version']}; it needs a newer nanocope")
    require(keys >= {"model", "model_args", "config", "tokenizer"}, f"{path} is not a nanocope checkpoint")
    if state["config"].get("dataset"):
        state["config"]["dataset"] = follow_move(state["config"]["dataset"], path)
    return state | {"source": str(path)}


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """Refuse a model with options that this code lacks, and warn of one that learnt to count in another way."""
    unknown = state["model_args"].keys() - {field.name for field in fields(GPTConfig)}
    require(not unknown, f"{state['source']} has options that model.py lacks ({listed(unknown)}); {SAME_CODE}")
    then, now = state.get("fingerprints", cope.RELEASED), cope.fingerprints()
    changes = [f"cope.{part} (then {then.get(part)}, now {now[part]})" for part in now if then.get(part) != now[part]]
    if changes and counts(state):
        warn(
            f"{state['source']} was trained with another {' and '.join(changes)}, so its results will differ. "
            "A run keeps its edits in code-*.diff"
        )
    return state


def counts(state: dict[str, Any]) -> bool:
    """It has CoPE, and not only the table of zeros that a pretrained model is given."""
    tables = [weight for name, weight in state["model"].items() if ".cope." in name]
    return "cope" in state["model_args"]["pos"] and (not tables or any(table.any() for table in tables))


def restore(state: dict[str, Any], device: torch.device, **changes: Any) -> GPT:
    """The model in evaluation mode, with `changes` to its options."""
    model = GPT(model_config(state, changes))
    load_weights(model, state["model"], state.get("source", "the checkpoint"))
    return model.to(device).eval()


def load_weights(model: GPT, weights: dict[str, torch.Tensor], source: str, may_lack: bool = False) -> list[str]:
    """Returns the names of the model's weights that were not among these, which stay as they are."""
    own = model.state_dict()
    unfit = [name for name, weight in weights.items() if name not in own or own[name].shape != weight.shape]
    require(not unfit, f"{source} has weights that do not fit this model ({listed(unfit)}); {SAME_CODE}")
    lacking = [name for name in own if name not in weights]
    require(may_lack or not lacking, f"{source} lacks {listed(lacking)}; {SAME_CODE}, or fine-tune it")
    model.load_state_dict(own | weights)
    return lacking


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
