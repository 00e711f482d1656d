"""What a run starts from, and all that it carries from one step to the next."""

import math
import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from nanocope import cope
from nanocope.cli.errors import require
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training.feeding import Data, Text
from nanocope.training.runtime import Runtime


@dataclass
class Start:
    options: dict[str, Any]  # all of them
    given: dict[str, Any]  # by the arguments: flags and recipes
    flags: set[str]  # the options whose last word was a flag's
    last_save: int  # into out_dir, when all this was decided
    saved: dict[str, Any] = field(default_factory=dict)  # the checkpoint, if there is one
    resumed_from: Path | None = None
    notes: list[str] = field(default_factory=list)  # to be told to the user


@dataclass
class RunState:
    model: GPT
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    config: dict[str, Any] = field(default_factory=dict)  # every option
    tokenizer: dict[str, Any] = field(default_factory=dict)  # its spec
    data: str = ""  # the data's fingerprint
    step: int = 0  # updates made
    windows: int = 0  # windows or examples drawn
    best_val_loss: float = math.inf
    is_sound: bool = True  # worth saving: not halfway through an update, and not diverged
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # for Weights & Biases
    fingerprints: dict[str, str] = field(default_factory=cope.fingerprints)  # now, as cope.py may be edited later

    @property
    def is_kept(self) -> bool:
        """This step gets a file of its own."""
        return self.config["keep_interval"] > 0 and self.step % self.config["keep_interval"] == 0

    @property
    def optimized(self) -> list[list[str | None]]:
        """The names of each optimizer's parameters. Its state knows them only by their order."""
        names = {id(p): name for name, p in self.model.named_parameters()}
        return [[names.get(id(p)) for group in one.param_groups for p in group["params"]] for one in self.optimizers]

    def weights_only(self) -> dict[str, Any]:
        """What best.pt holds."""
        return {
            "model": self.model.state_dict(),
            "model_args": asdict(self.model.config),
            "iter_num": self.step,
            "config": self.config,
            "tokenizer": self.tokenizer,
            "data": self.data,
            "fingerprints": self.fingerprints,
        }

    def whole(self) -> dict[str, Any]:
        """What ckpt.pt holds."""
        return self.weights_only() | {
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "optimized": self.optimized,
            "scaler": self.scaler.state_dict(),
            "windows": self.windows,
            "best_val_loss": self.best_val_loss,
            "id": self.id,
        }


def build_model(options: ModelOptions, data: Data, start: Start, rt: Runtime) -> GPT:
    """A model with new weights. The data and the checkpoint, if there is one, decide its automatic options."""
    tokenizer, before = data.tokenizer, start.saved.get("model_args", {})
    require(
        tokenizer.eot is not None or not options.mask_documents,
        "mask_documents needs an end-of-text token, which this data lacks; pass --mask_documents=False",
    )
    least = 2 * options.n_layer * options.n_embd * (options.n_embd + (options.mlp_width or 4 * options.n_embd))
    require(
        4 * least < rt.memory,
        f"n_layer={options.n_layer} and n_embd={options.n_embd} make weights of over {4 * least / 1e9:,.0f} GB, "
        f"and the {rt.device.type} has {rt.memory / 1e9:,.0f}; lower one of them",
    )
    vocab_size = tokenizer.vocab_size
    if before:
        vocab_size = before["vocab_size"]
    elif vocab_size > 1024:
        vocab_size = 64 * math.ceil(vocab_size / 64)  # tensor cores like round sizes

    values = {option.name: getattr(options, option.name) for option in fields(ModelOptions)}
    if options.length_correction is None:
        values["length_correction"] = before.get("length_correction", False) if before else isinstance(data, Text)
    if options.train_length is None:
        values["train_length"] = data.longest_trained
        if before and isinstance(data, Text):  # the longest that it has seen; but YaRN stretches the first
            earlier = before.get("train_length") or before["block_size"]
            values["train_length"] = earlier if options.rope_factor > 1 else max(earlier, data.longest_trained)
    n_tokens = min(tokenizer.vocab_size, vocab_size)
    return GPT(GPTConfig(**values, vocab_size=vocab_size, n_tokens=n_tokens, eot=tokenizer.eot)).to(rt.device)
