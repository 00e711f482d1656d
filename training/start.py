"""What a run starts from, and with which options.

Arguments beat a checkpoint's options, which beat the defaults; but a model's shape is always its checkpoint's.
"""

import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, quote, require
from nanocope.configurator import read_assignments
from nanocope.model import ModelOptions
from nanocope.training import checkpoint
from nanocope.training.checkpoint import checkpoints, kept_states, last_save, unused

Options = dict[str, Any]

TABLE = {"npos", "cope_kind", "cope_shared", "cope_scaled", "cope_every"}
SHAPE = TABLE | {
    "n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "norm", "norm_eps", "mlp", "mlp_width", "tie_embeddings",
    "bias", "pos", "cope_gate", "rel_max",
}  # fmt: skip
FOR_TRAINING = {"dropout", "init_std", "attn", "recompute"}  # model options that leave a trained model as it is
FOR_ONE_CALL = {"out_dir", "init_from", "from_step", "overwrite", "eval_only"}  # never inherited
FOR_ONE_RUN = {"device", "dtype", "compile", "backend", "attn", "sequence_parallel", "wandb_log"}  # not by a fine-tune


@dataclass
class Start:
    given: Options  # by the arguments: flags and recipes
    flags: set[str]  # the options whose last word was a flag's
    options: Options  # all of them, as far as they are decided
    saved: dict[str, Any] = field(default_factory=dict)  # the checkpoint, if there is one
    resumed_from: Path | None = None
    last_save: int = 0  # into out_dir, when all this was decided
    notes: list[str] = field(default_factory=list)  # to be told to the user


def resolve(cls: type, argv: list[str]) -> Start:
    assignments = read_assignments(cls, argv)
    last = {assignment.key: assignment for assignment in assignments}
    given = {key: assignment.value for key, assignment in last.items()}
    flags = {key for key, assignment in last.items() if assignment.is_flag}
    has_recipe = not all(assignment.is_flag for assignment in assignments)
    start = Start(given, flags, {option.name: option.default for option in fields(cls)} | given)
    out_dir, init_from = Path(start.options["out_dir"]), start.options["init_from"]
    start.last_save = last_save(out_dir)
    refuse_clashes(start.options)

    if init_from == "resume" or (init_from == "auto" and start.last_save):
        resume(start, out_dir)
    else:
        if checkpoints(out_dir) and not start.options["overwrite"] and not start.options["eval_only"]:
            raise UserError(used_folder_advice(out_dir, init_from))
        # With nothing to resume, `auto` means the init_from that stood before it.
        sources = [value for key, value, _ in assignments if key == "init_from" and value not in ("auto", "resume")]
        if sources and sources[-1] != "scratch":
            fine_tune(start, out_dir, sources[-1], has_recipe)
        elif not has_recipe and not given.keys() & {"dataset", "task"}:
            start.options |= {key: value for key, value, _ in read_assignments(cls, ["config/demo.py"])} | given
    if start.options["decay_lr"] and not start.options["eval_only"]:
        mend_schedule(start)
    if start.resumed_from:
        note_changes(start)
    return start


def refuse_clashes(options: Options) -> None:
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    continues = options["init_from"] in ("resume", "auto")
    if options["overwrite"] and (continues or restarts):
        other = f"--init_from={options['init_from']}" if continues else "--max-restarts"
        raise UserError(f"--overwrite would discard the run that {other} continues; drop one of the two")
    if options["from_step"] is not None:
        require(options["init_from"] == "resume", "from_step goes back in a run; pass --init_from=resume")
        require(not restarts, "from_step would go back again at every restart; go back once without --max-restarts")


def resume(start: Start, out_dir: Path) -> None:
    path, step = out_dir / "ckpt.pt", start.options["from_step"]
    if step is not None:
        kept = kept_states(out_dir)
        steps = ", ".join(map(str, kept)) or "none: a run keeps them with --keep_interval"
        require(step in kept, f"{out_dir} keeps no state of step {step}. It has {steps}")
        path = kept[step]
    elif not path.exists() and checkpoints(out_dir):
        raise UserError(used_folder_advice(out_dir, "resume"))
    start.saved, start.resumed_from = checkpoint.load(path), path
    require("optimizers" in start.saved, f"{path} cannot be resumed. {from_its_weights(path)}")
    checkpoint.check_code(start.saved)

    options = {key: value for key, value in start.saved["config"].items() if key not in FOR_ONE_CALL}
    options["sequence_parallel"] = math.gcd(options.get("sequence_parallel", 1), int(os.environ.get("WORLD_SIZE", 1)))
    has_positions = "wpe.weight" in start.saved["model"]
    inherit(start, options, fixed=SHAPE | {"optimizer"} | ({"block_size"} if has_positions else set()))


def fine_tune(start: Start, out_dir: Path, source: str, has_recipe: bool) -> None:
    from nanocope.training.loading import load_state

    doomed = [] if start.options["eval_only"] else [path.resolve() for path in checkpoints(out_dir)]
    require(Path(source).resolve() not in doomed, f"this run would delete {source}; pass {other_folder(out_dir)}")
    saved = start.saved = load_state(source)
    saved.pop("optimizers", None)

    # A recipe is whole in itself. Without one, the data, the optimizer and the schedule are the checkpoint's.
    left_out = FOR_ONE_CALL | FOR_ONE_RUN | ({"task"} if "dataset" in start.given else set())
    options = {} if has_recipe else {key: value for key, value in saved["config"].items() if key not in left_out}
    has_data = has_recipe or (options | start.given).keys() & {"dataset", "task"}
    require(has_data, f"{source} has no data of its own; name some with --dataset, which data/prepare_text.py makes")

    # A model that has learnt no table can take CoPE on, since a table of zeros adds nothing to the attention.
    fixed, pos = SHAPE, saved["model_args"]["pos"]
    tables = [name for name in saved["model"] if ".cope." in name]
    if "cope" not in pos or (tables and not any(saved["model"][name].any() for name in tables)):
        base = pos.removeprefix("cope").removeprefix("+") or "none"
        choices = {"none": ["cope", "none"], "alibi": ["alibi"]}.get(base, [f"cope+{base}", base])
        fits = start.options["pos"] in choices
        require(fits or "pos" not in start.flags, f"{source} needs pos={' or pos='.join(choices)}")
        fixed = SHAPE - TABLE - ({"pos"} if fits else set())
        saved["model"] = {name: weight for name, weight in saved["model"].items() if name not in tables}
    inherit(start, options, fixed)


def inherit(start: Start, options: Options, fixed: set[str]) -> None:
    """Take these of the checkpoint's options, and its model's. The arguments beat all but the `fixed` ones."""
    automatic = {key: start.saved["config"].get(key) for key in ("train_length", "length_correction")}  # may stay auto
    model = {option.name: option.default for option in fields(ModelOptions) if option.name not in FOR_TRAINING}
    saved = options | {key: start.saved["model_args"].get(key, default) for key, default in model.items()} | automatic
    for key in start.options.keys() & saved.keys():
        own, asked = saved[key], start.given.get(key, saved[key])
        if key in fixed and asked not in (own, None):
            require(key not in start.flags, f"{key}={asked} contradicts the checkpoint's {key}={own}; drop it")
            start.notes.append(f"The checkpoint's {key}={own} stands, not the recipe's {asked}.")
        start.options[key] = own if key in fixed else asked


def mend_schedule(start: Start) -> None:
    """No step runs above the peak learning rate, or at a rate of 0 that nobody asked for. Say what else is odd."""
    options, note = start.options, start.notes.append
    peak, floor = options["learning_rate"], options["min_lr"]
    steps, warmup, decay = options["max_iters"], options["warmup_iters"], options["lr_decay_iters"]
    if 0 <= peak < floor:
        options["min_lr"] = peak / 10
        note(f"min_lr={floor:g} is above learning_rate={peak:g}, so it becomes {peak / 10:g}.")
    if peak == 0:
        note("learning_rate is 0, so the weights will not change.")
    elif 0 < steps <= warmup:
        note(f"max_iters={steps} ends the run while the learning rate is still rising; lower warmup_iters={warmup}.")
    elif 0 < steps < decay:
        note(f"max_iters={steps} ends the run before the learning rate has fallen; pass --lr_decay_iters={steps}.")
    elif floor == 0 and steps > decay:
        before = start.saved["config"] if start.resumed_from else {}
        if "lr_decay_iters" in start.flags or (steps, decay) == (before.get("max_iters"), before.get("lr_decay_iters")):
            note(f"The learning rate falls to 0 at lr_decay_iters={decay}, so the steps after that change nothing.")
        else:
            options["lr_decay_iters"] = steps
            note(f"The schedule is stretched to lr_decay_iters={steps}, or the learning rate would be 0 after {decay}.")


def note_changes(start: Start) -> None:
    before, now = start.saved["config"], start.options
    keys = sorted((before.keys() & now.keys()) - FOR_ONE_CALL - {"dataset"})  # that one is told by its content
    changes = [f"{key} from {before[key]} to {now[key]}" for key in keys if now[key] not in (before[key], None)]
    if changes:
        start.notes.append(f"Changed since the checkpoint: {', '.join(changes)}.")


def other_folder(out_dir: Path) -> str:
    return f"--out_dir={quote(unused(out_dir if out_dir.name else out_dir.resolve()))}"


def from_its_weights(path: Path) -> str:
    return f"Start from its weights with --init_from={quote(path)} {other_folder(path.parent)}"


def used_folder_advice(out_dir: Path, init_from: str) -> str:
    first, kept = checkpoints(out_dir)[0], kept_states(out_dir)
    if first.name == "ckpt.pt" and (out_dir / "log.jsonl").exists():  # nanoGPT writes no log
        way_on = "Continue it with --init_from=resume"
    elif kept:
        way_on = f"Continue it with --init_from=resume --from_step={max(kept)}"
    else:
        way_on = from_its_weights(first)
    drop = f"drop --init_from={init_from} and " if init_from in ("resume", "auto") else ""
    anew = f"{drop}start anew with {other_folder(out_dir)}, or replace it with --overwrite"
    return f"{out_dir} already holds a run. {way_on}; or {anew}"
