"""Start from a checkpoint. A resumed run takes all of it; a fine-tune takes the model, and begins at step 0."""

import copy
import math
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanocope.cli.errors import require
from nanocope.model import ModelOptions
from nanocope.training import loading
from nanocope.training.checkpoint import checkpoints, kept_states, listed
from nanocope.training.state import RunState, Start
from nanocope.training.used_folder import from_its_weights, other_folder

TABLE = {"npos", "cope_kind", "cope_shared", "cope_scaled", "cope_every"}
SHAPE = TABLE | {
    "n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "norm", "norm_eps", "mlp", "mlp_width", "tie_embeddings",
    "bias", "pos", "cope_gate", "rel_max",
}  # fmt: skip
FOR_TRAINING = {"dropout", "init_std", "attn", "recompute"}  # model options that leave a trained model as it is
FOR_ONE_CALL = {"out_dir", "init_from", "from_step", "overwrite", "eval_only"}  # never inherited
FOR_ONE_RUN = {"device", "dtype", "compile", "backend", "attn", "sequence_parallel", "wandb_log"}  # not by a fine-tune


def take_options(start: Start, source: str, has_recipe: bool) -> None:
    """Open the checkpoint, and fill in the options that the arguments leave to it."""
    out_dir = Path(start.options["out_dir"])
    inherited, fixed = resume(start, out_dir) if source == "resume" else fine_tune(start, out_dir, source, has_recipe)

    # A model option that is newer than the checkpoint has its default. Two that were automatic stay so.
    for option in fields(ModelOptions):
        if option.name in ("train_length", "length_correction"):
            inherited[option.name] = start.saved["config"].get(option.name)
        elif option.name not in FOR_TRAINING:
            inherited[option.name] = start.saved["model_args"].get(option.name, option.default)

    for key in sorted(start.options.keys() & inherited.keys()):
        own, asked = inherited[key], start.given.get(key, inherited[key])
        if key in fixed and asked not in (own, None):
            require(key not in start.flags, f"{key}={asked} contradicts the checkpoint's {key}={own}; drop it")
            start.notes.append(f"The checkpoint's {key}={own} stands, not the recipe's {asked}.")
        start.options[key] = own if key in fixed else asked


def resume(start: Start, out_dir: Path) -> tuple[dict[str, Any], set[str]]:
    """Returns the options that the run inherits, and the names of those that it cannot change."""
    path, step = out_dir / "ckpt.pt", start.options["from_step"]
    if step is not None:
        kept = kept_states(out_dir)
        steps = ", ".join(map(str, kept)) or "none: a run keeps them with --keep_interval"
        require(step in kept, f"{out_dir} keeps no state of step {step}. It has {steps}")
        path = kept[step]
    start.saved, start.resumed_from = loading.load_state(path), path
    require("optimizers" in start.saved, f"{path} cannot be resumed. {from_its_weights(path)}")

    options = {key: value for key, value in start.saved["config"].items() if key not in FOR_ONE_CALL}
    options["sequence_parallel"] = math.gcd(options.get("sequence_parallel", 1), int(os.environ.get("WORLD_SIZE", 1)))
    has_positions = "wpe.weight" in start.saved["model"]
    return options, SHAPE | {"optimizer"} | ({"block_size"} if has_positions else set())


def fine_tune(start: Start, out_dir: Path, source: str, has_recipe: bool) -> tuple[dict[str, Any], set[str]]:
    """Returns what `resume` does."""
    doomed = [] if start.options["eval_only"] else [path.resolve() for path in checkpoints(out_dir)]
    require(Path(source).resolve() not in doomed, f"this run would delete {source}; pass {other_folder(out_dir)}")
    saved = start.saved = loading.load_state(source)
    saved.pop("optimizers", None)

    # A recipe is whole in itself. Without one, the data, the optimizer and the schedule are the checkpoint's.
    left_out = FOR_ONE_CALL | FOR_ONE_RUN | ({"task"} if "dataset" in start.given else set())
    options = {} if has_recipe else {key: value for key, value in saved["config"].items() if key not in left_out}
    has_data = has_recipe or (options | start.given).keys() & {"dataset", "task"}
    require(has_data, f"{source} has no data of its own; name some with --dataset, which data/prepare_text.py makes")
    if loading.counts(saved):
        return options, SHAPE

    # A model that does not count yet can take CoPE on, since a table of zeros adds nothing to the attention.
    base = saved["model_args"]["pos"].removeprefix("cope").removeprefix("+") or "none"
    choices = {"none": ["cope", "none"], "alibi": ["alibi"]}.get(base, [f"cope+{base}", base])
    fits = start.options["pos"] in choices
    require(fits or "pos" not in start.flags, f"{source} needs pos={' or pos='.join(choices)}")
    saved["model"] = {name: weight for name, weight in saved["model"].items() if ".cope." not in name}
    return options, SHAPE - TABLE - ({"pos"} if fits else set())


def take_state(state: RunState, start: Start) -> None:
    """Give a new model the checkpoint's weights, and a resumed run all the rest."""
    weights, block_size = start.saved.pop("model"), state.model.config.block_size
    if "wpe.weight" in weights and not start.resumed_from:  # a shorter block_size keeps the first positions
        rows = len(weights["wpe.weight"])
        require(
            block_size <= rows,
            f"block_size={block_size} is more than the checkpoint's {rows} absolute positions; "
            f"pass --block_size={rows}, or for a task a lower --task_size",
        )
        weights["wpe.weight"] = weights["wpe.weight"][:block_size]
    if fresh := loading.load_weights(state.model, weights, start.saved["source"], may_lack=not start.resumed_from):
        start.notes.append(f"These parameters are not in the checkpoint, and start fresh: {listed(fresh)}")
    if start.resumed_from:
        take_progress(state, start.saved)
        start.notes += changes(state, start.saved)


def take_progress(state: RunState, saved: dict[str, Any]) -> None:
    before, source = saved["config"], Path(saved["source"])
    state.step = saved["iter_num"]
    state.windows = saved.get("windows", state.step * before["gradient_accumulation_steps"] * before["batch_size"])
    if not state.config["task"]:  # as many tokens into the epoch as before
        state.windows = state.windows * before["block_size"] // state.config["block_size"]
    if state.config["from_step"] is None:  # going back takes a new id, as wandb ignores steps that a run has had
        state.id = saved["id"]

    require(
        saved.get("optimized", state.optimized) == state.optimized,
        f"train.py now groups the parameters in another way than for {source}, so its optimizer does not fit. "
        + from_its_weights(source),
    )
    for optimizer, moments in zip(state.optimizers, saved.pop("optimizers"), strict=True):
        if state.model.wte.weight.is_cpu:  # or it would go on using the mapped file
            moments = copy.deepcopy(moments)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})  # rates come from the options
    if saved["scaler"]:
        state.scaler.load_state_dict(saved["scaler"])


def changes(state: RunState, saved: dict[str, Any]) -> list[str]:
    before, now, notes = saved["config"], state.config, []
    keys = sorted((before.keys() & now.keys()) - FOR_ONE_CALL - {"dataset"})  # that one is told by its content
    if changed := [f"{key} from {before[key]} to {now[key]}" for key in keys if now[key] not in (before[key], None)]:
        notes.append(f"Changed since the checkpoint: {', '.join(changed)}.")
    if saved.get("data", state.data) != state.data:
        notes.append("The data is not what this run had last, so its best validation loss starts anew.")
    elif (before["seed"], before["block_size"]) != (now["seed"], now["block_size"]):
        notes.append("A new seed or block_size shuffles the data anew, so some that was seen may come again.")
    return notes
