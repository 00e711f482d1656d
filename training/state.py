"""All that a run must carry from one step to the next, and how it goes into and out of a checkpoint."""

import math
import uuid
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nanocope.cli.errors import require
from nanocope.data.mixture import Mixture
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.tasks.synthetic import Task


@dataclass
class RunState:
    model: GPT
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    config: dict[str, Any]  # every option
    tokenizer: dict[str, Any]  # its spec
    data: str  # the data's fingerprint
    step: int = 0  # updates made
    windows: int = 0  # windows or examples drawn
    best_val_loss: float = math.inf
    owes_evaluation: bool = False  # this step's evaluation failed
    log_size: int = 0  # bytes of log.jsonl at the last save
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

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
        }

    def whole(self) -> dict[str, Any]:
        """What ckpt.pt holds."""
        return self.weights_only() | {
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "windows": self.windows,
            "best_val_loss": self.best_val_loss,
            "owes_evaluation": self.owes_evaluation,
            "log_size": self.log_size,
            "id": self.id,
        }

    def resume(self, saved: dict[str, Any]) -> list[str]:
        """Go on from a checkpoint whose weights the model already has. Returns what the user should be told."""
        before = saved["config"]
        self.step, self.log_size = saved["iter_num"], saved["log_size"]
        self.owes_evaluation = saved.get("owes_evaluation", False)
        if self.config["from_step"] is None:  # going back takes a new id, as wandb ignores steps that a run has had
            self.id = saved["id"]
        self.windows = saved.get("windows", self.step * before["gradient_accumulation_steps"] * before["batch_size"])
        if not self.config["task"]:  # as many tokens into the epoch as before
            self.windows = self.windows * before["block_size"] // self.config["block_size"]

        device = self.model.head_weight.device
        for optimizer, mapped in zip(self.optimizers, saved.pop("optimizers"), strict=True):
            moments = tree_map_only(torch.Tensor, lambda x: x.to(device if x.ndim else "cpu", copy=True), mapped)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})  # rates come from the options
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])

        if not self.has_data_of(saved):
            return ["The data is not what this run had last, so its best validation loss on that does not count."]
        if self.config["seed"] != before["seed"] or self.config["block_size"] != before["block_size"]:
            return ["A new seed or block_size shuffles the data anew, so some that was seen may come again."]
        return []

    def has_data_of(self, saved: dict[str, Any]) -> bool:
        if "data" in saved:
            return saved["data"] == self.data
        names = [name for name in saved["config"] if name == "dataset" or name.startswith("task")]
        return all(saved["config"][name] == self.config[name] for name in names if name != "task_ramp")


def build_model(options: ModelOptions, data: Mixture | Task, saved: dict[str, Any]) -> GPT:
    """A model for this data, with the weights of the checkpoint `saved` if there is one."""
    tokenizer, before = data.tokenizer, saved.get("model_args", {})
    require(
        tokenizer.eot is not None or not options.mask_documents,
        "mask_documents needs an end-of-text token, which this data lacks; pass --mask_documents=False",
    )
    vocab_size = tokenizer.vocab_size
    if before:
        vocab_size = before["vocab_size"]
    elif vocab_size > 1024:
        vocab_size = 64 * math.ceil(vocab_size / 64)  # tensor cores like round sizes

    train_length = data.longest_trained if isinstance(data, Task) else options.block_size
    if before and not isinstance(data, Task):
        earlier = before.get("train_length") or before["block_size"]
        train_length = earlier if options.rope_factor > 1 else max(earlier, train_length)  # YaRN stretches the first

    values = {option.name: getattr(options, option.name) for option in fields(ModelOptions)}
    values["train_length"] = options.train_length or train_length
    n_tokens = min(tokenizer.vocab_size, vocab_size)
    model = GPT(GPTConfig(**values, vocab_size=vocab_size, n_tokens=n_tokens, eot=tokenizer.eot))
    if saved:
        load_weights(model, saved.pop("model"))
    return model


def load_weights(model: GPT, weights: dict[str, torch.Tensor]) -> None:
    """CoPE's table stays zero where the checkpoint has none, and a shorter block_size keeps the first positions."""
    if model.wpe is not None:
        rows, size = len(weights["wpe.weight"]), model.config.block_size
        require(
            size <= rows,
            f"block_size={size} is more than the checkpoint's {rows} absolute positions; "
            f"pass --block_size={rows}, or for a task a lower --task_size",
        )
        weights = weights | {"wpe.weight": weights["wpe.weight"][:size]}
    tables = {name: weight for name, weight in model.state_dict().items() if ".cope." in name}
    model.load_state_dict(tables | weights)
