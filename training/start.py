"""What a run starts from, and with which options: nothing, its own checkpoint, or another's weights.

It refuses what would lose work, and mends a schedule that could only be a mistake.
"""

import math
import os
import shlex
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, require
from nanocope.configurator import read_assignments
from nanocope.model import GPTConfig, ModelOptions
from nanocope.training import checkpoint
from nanocope.training.loading import known_model_args, load_state
from nanocope.training.run_folder import Stamp, checkpoints, kept_path, kept_states, stamp_of, unused

# A resumed run inherits every option but the first set's, and a fine-tune every one but both sets'.
FOR_ONE_CALL = {"out_dir", "init_from", "from_step", "overwrite", "eval_only"}
FOR_ONE_RUN = {"device", "dtype", "compile", "backend", "attn", "sequence_parallel", "wandb_log"}

# A checkpoint fixes every model option, a newly added one too, except those of these three sets.
ONLY_FOR_TRAINING = {"dropout", "init_std", "attn", "recompute"}
ADJUSTABLE = {
    "block_size", "length_correction", "train_length", "window", "mask_documents", "rope_theta", "rope_factor",
    "cope_reach",
}  # fmt: skip
OF_A_NEW_TABLE = {"pos", "npos", "cope_kind", "cope_shared", "cope_scaled", "cope_every"}


@dataclass
class Request:
    """What the command line says."""

    given: dict[str, Any]  # by flags and recipes
    flags: set[str]  # the options whose value came from a flag
    has_recipe: bool
    defaults: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, self.defaults[key])

    @property
    def continues(self) -> bool:
        return self["init_from"] in ("resume", "auto")


@dataclass
class Start:
    options: dict[str, Any]
    saved: dict[str, Any] = field(default_factory=dict)  # the checkpoint, if there is one
    resumed_from: Path | None = None
    stamp: Stamp = None  # of out_dir when this was decided
    notes: list[str] = field(default_factory=list)  # what was decided for the user, to be said


def resolve(cls: type, argv: list[str]) -> Start:
    assignments = read_assignments(cls, argv)
    last = {assignment.key: assignment for assignment in assignments}
    request = Request(
        given={key: assignment.value for key, assignment in last.items()},
        flags={key for key, assignment in last.items() if assignment.is_flag},
        has_recipe=any(arg.endswith(".py") and not arg.startswith("-") for arg in argv),
        defaults={option.name: option.default for option in fields(cls)},
    )
    out_dir, init_from = Path(request["out_dir"]), request["init_from"]
    stamp = stamp_of(out_dir)
    check_flags(request)

    if init_from == "resume" or (init_from == "auto" and stamp):
        start = resume(request, out_dir)
    else:
        if not request["overwrite"] and not request["eval_only"] and checkpoints(out_dir):
            raise UserError(used_folder_advice(out_dir, request))
        # `auto` with nothing to resume defers to the init_from that stood before it.
        sources = [value for key, value, _ in assignments if key == "init_from" and value not in ("auto", "resume")]
        if sources and sources[-1] != "scratch":
            start = fine_tune(request, out_dir, sources[-1])
        else:
            start = from_scratch(request, cls)
    start.stamp = stamp
    start.options = request.defaults | start.options
    if start.options["decay_lr"] and not request["eval_only"]:
        mend_schedule(start, request)
    return start


def check_flags(request: Request) -> None:
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if request["overwrite"] and (request.continues or restarts):
        other = f"--init_from={request['init_from']}" if request.continues else "--max-restarts"
        raise UserError(f"--overwrite would discard the run that {other} continues; drop one of the two")
    if request["from_step"] is not None:
        require(request["init_from"] == "resume", "from_step goes back in a run; pass --init_from=resume")
        require(not restarts, "from_step would go back again at every restart; go back once without --max-restarts")


def from_scratch(request: Request, cls: type) -> Start:
    options = dict(request.given)
    if not request.has_recipe and not options.keys() & {"dataset", "task"}:
        options = {key: value for key, value, _ in read_assignments(cls, ["config/demo.py"])} | options
    if options.get("length_correction") is None:
        options["length_correction"] = not options.get("task")
    return Start(options)


def resume(request: Request, out_dir: Path) -> Start:
    path = out_dir / "ckpt.pt"
    if request["from_step"] is not None:
        path = kept_path(out_dir, request["from_step"])
        steps = ", ".join(map(str, kept_states(out_dir))) or "none: a run keeps them with --keep_interval"
        require(path.exists(), f"{out_dir} keeps no state of step {request['from_step']}. It has {steps}")
    elif not path.exists() and checkpoints(out_dir):
        raise UserError(used_folder_advice(out_dir, request))
    saved = checkpoint.read(path)
    if not checkpoint.is_nanogpts(saved):
        saved = checkpoint.checked(saved, path)
    if not is_resumable(saved):
        raise UserError(used_folder_advice(out_dir, request))

    start = Start(inherited(saved, request, FOR_ONE_CALL), saved, path)
    world = int(os.environ.get("WORLD_SIZE", 1))
    start.options["sequence_parallel"] = math.gcd(start.options.get("sequence_parallel", 1), world)
    start.options |= request.given
    held = model_options(saved) | {"optimizer": saved["config"]["optimizer"]}
    fixed = {"block_size"} if "abs" in held["pos"] else set()
    hold_to(held, start, request, by_recipe={"block_size"} - fixed, by_flag=ADJUSTABLE - fixed)
    return start


def fine_tune(request: Request, out_dir: Path, source: str) -> Start:
    doomed = [] if request["eval_only"] else [path.resolve() for path in checkpoints(out_dir)]
    require(Path(source).resolve() not in doomed, f"this run would delete {source}; pass {other_folder(out_dir)}")
    saved = load_state(source)
    saved.pop("optimizers", None)

    # A recipe is whole in itself. Without one, the data and the optimizer are the checkpoint's own.
    options = {} if request.has_recipe else inherited(saved, request, FOR_ONE_CALL | FOR_ONE_RUN)
    if "dataset" in request.given:
        options.pop("task", None)
    start = Start(options | request.given, saved)
    require(
        request.has_recipe or start.options.get("dataset") or start.options.get("task"),
        f"{source} has no data of its own; name some with --dataset, which data/prepare_text.py makes",
    )

    # A model that has learnt no table can take CoPE on. A table of zeros adds nothing to the attention.
    held, free = model_options(saved), set(ADJUSTABLE)
    tables = [name for name in saved["model"] if ".cope." in name]
    if "cope" not in held["pos"] or (tables and not any(saved["model"][name].any() for name in tables)):
        base = held["pos"].removeprefix("cope").removeprefix("+") or "none"
        choices = {"none": ["none", "cope"], "alibi": ["alibi"]}.get(base, [base, f"cope+{base}"])
        free |= OF_A_NEW_TABLE if request["pos"] in choices else OF_A_NEW_TABLE - {"pos"}
        advice = " or ".join(f"pos={choice}" for choice in reversed(choices))
        require("pos" not in request.flags or request["pos"] in choices, f"{source} needs {advice}")
        saved["model"] = {name: weight for name, weight in saved["model"].items() if name not in tables}
    hold_to(held, start, request, by_recipe=free, by_flag=free)
    return start


def inherited(saved: dict[str, Any], request: Request, left_out: set[str]) -> dict[str, Any]:
    known = request.defaults.keys() - left_out
    return {key: value for key, value in saved["config"].items() if key in known}


def model_options(saved: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's model. An option that is newer than the checkpoint has its default."""
    values = asdict(GPTConfig(**known_model_args(saved)))
    values["train_length"] = saved["config"].get("train_length")  # as it was asked for: auto follows block_size
    return {option.name: values[option.name] for option in fields(ModelOptions) if option.name not in ONLY_FOR_TRAINING}


def hold_to(held: dict[str, Any], start: Start, request: Request, by_recipe: set[str], by_flag: set[str]) -> None:
    """The checkpoint's options beat a recipe's, and a flag that contradicts them is refused."""
    for key, own in held.items():
        asked = request.given.get(key, own)
        if key in (by_flag if key in request.flags else by_recipe):
            start.options[key] = own if key == "length_correction" and asked is None else asked
            continue
        start.options[key] = own
        if asked is not None and asked != own:
            require(key not in request.flags, f"{key}={asked} contradicts the checkpoint's {key}={own}; drop it")
            start.notes.append(f"The checkpoint's {key}={own} stands, not the recipe's {asked}.")


def mend_schedule(start: Start, request: Request) -> None:
    """No step runs above the peak learning rate, or at a rate of 0 that nobody asked for."""
    options = start.options
    peak, floor = options["learning_rate"], options["min_lr"]
    steps, decay_steps = options["max_iters"], options["lr_decay_iters"]
    if 0 <= peak < floor:
        options["min_lr"] = peak / 10
        start.notes.append(f"min_lr={floor:g} is above learning_rate={peak:g}, so it becomes {peak / 10:g}.")
    if peak == 0:
        start.notes.append("learning_rate is 0, so the weights will not change.")
    elif floor == 0 and steps > max(decay_steps, options["warmup_iters"]):
        problem = f"the learning rate falls to 0 at lr_decay_iters={decay_steps}, before max_iters={steps}"
        before = start.saved["config"] if start.resumed_from else None
        remedy = f"pass --lr_decay_iters={steps}"
        if "lr_decay_iters" in request.flags:
            start.notes.append(f"As asked, {problem}. The steps after that change nothing.")
        elif before is None:
            options["lr_decay_iters"] = steps
            start.notes.append(f"The schedule is stretched to lr_decay_iters={steps}, or else {problem}.")
        elif before["lr_decay_iters"] >= steps:  # it was stretched, and the recipe would undo that
            options["lr_decay_iters"] = before["lr_decay_iters"]
        elif steps > before["max_iters"]:
            raise UserError(f"{problem}. To raise it again for the new steps, {remedy}")
        else:
            start.notes.append(f"As before, {problem}. To train on after that, {remedy}.")


def is_resumable(saved: Any) -> bool:
    return isinstance(saved, dict) and "optimizers" in saved


def other_folder(out_dir: Path) -> str:
    return f"--out_dir={shlex.quote(str(unused(out_dir.resolve() if not out_dir.name else out_dir)))}"


def used_folder_advice(out_dir: Path, request: Request) -> str:
    """What can be done with a folder that holds checkpoints."""
    first, kept, elsewhere = checkpoints(out_dir)[0], kept_states(out_dir), other_folder(out_dir)
    try:
        saved = checkpoint.read(first, verify=False)
    except UserError:  # damaged
        saved = None
    from_weights = f"Start from its weights with --init_from={shlex.quote(str(first))} {elsewhere}"
    if checkpoint.is_nanogpts(saved):
        return f"{out_dir} already holds a run of nanoGPT's, which cannot be resumed here. {from_weights}"
    if first.name == "ckpt.pt" and is_resumable(saved):
        way_on = "Continue it with --init_from=resume"
    elif kept:
        way_on = f"Continue it with --init_from=resume --from_step={max(kept)}"
    else:
        way_on = f"It has no state to resume. {from_weights}"
    anew = f"start anew with {elsewhere}, or replace it with --overwrite"
    if request.continues:
        anew = f"drop --init_from={request['init_from']} and {anew}"
    return f"{out_dir} already holds a run. {way_on}; or {anew}"
