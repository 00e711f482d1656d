"""All that a run must carry from one step to the next, and how it goes into and out of a checkpoint."""

import copy
import math
import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch

from nanocope.cli.errors import require
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training import checkpoint
from nanocope.training.feeding import Data, Text
from nanocope.training.start import Start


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
    fingerprints: dict[str, str] = field(default_factory=dict)  # now, as cope.py may be edited later

    @property
    def is_kept(self) -> bool:
        """This step gets a file of its own."""
        return self.config["keep_interval"] > 0 and self.step % self.config["keep_interval"] == 0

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
            "scaler": self.scaler.state_dict(),
            "windows": self.windows,
            "best_val_loss": self.best_val_loss,
            "id": self.id,
        }

    def resume(self, start: Start) -> None:
        """Go on from a checkpoint whose weights the model already has."""
        saved, before = start.saved, start.saved["config"]
        self.step = saved["iter_num"]
        self.windows = saved.get("windows", self.step * before["gradient_accumulation_steps"] * before["batch_size"])
        if self.config["from_step"] is None:  # going back takes a new id, as wandb ignores steps that a run has had
            self.id = saved["id"]
        for optimizer, moments in zip(self.optimizers, saved.pop("optimizers"), strict=True):
            if self.model.wte.weight.is_cpu:  # no other device could go on using the mapped file
                moments = copy.deepcopy(moments)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})  # rates come from the options
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        if saved.get("data", self.data) != self.data:
            start.notes.append("The data is not what this run had last, so its best validation loss starts anew.")


def build_model(options: ModelOptions, data: Data, start: Start) -> GPT:
    """A model for this data, with the checkpoint's weights if there is one."""
    tokenizer, before = data.tokenizer, start.saved.get("model_args", {})
    require(
        tokenizer.eot is not None or not options.mask_documents,
        "mask_documents needs an end-of-text token, which this data lacks; pass --mask_documents=False",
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
    model = GPT(GPTConfig(**values, vocab_size=vocab_size, n_tokens=n_tokens, eot=tokenizer.eot))

    if start.saved:
        weights, is_new_run = start.saved.pop("model"), not start.resumed_from
        if is_new_run and "wpe.weight" in weights:  # a shorter block_size keeps the first positions
            rows = len(weights["wpe.weight"])
            require(
                options.block_size <= rows,
                f"block_size={options.block_size} is more than the checkpoint's {rows} absolute positions; "
                f"pass --block_size={rows}, or for a task a lower --task_size",
            )
            weights["wpe.weight"] = weights["wpe.weight"][: options.block_size]
        if fresh := checkpoint.load_weights(model, weights, start.saved["source"], may_lack=is_new_run):
            start.notes.append(
                f"These parameters are not in the checkpoint, and start fresh: {checkpoint.listed(fresh)}"
            )
    return model
