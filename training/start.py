"""What a run starts from, and with which options.

Arguments beat a checkpoint's options, which beat the defaults; but a model's shape is always its checkpoint's.
"""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, require
from nanocope.configurator import read_assignments
from nanocope.training.checkpoint import checkpoints, last_save
from nanocope.training.state import Start


def resolve(cls: type, argv: list[str]) -> Start:
    assignments = read_assignments(cls, argv)
    last = {assignment.key: assignment for assignment in assignments}
    given = {key: assignment.value for key, assignment in last.items()}
    flags = {key for key, assignment in last.items() if assignment.is_flag}
    has_recipe = not all(assignment.is_flag for assignment in assignments)
    options: dict[str, Any] = {option.name: option.default for option in fields(cls)} | given
    out_dir, init_from = Path(options["out_dir"]), options["init_from"]
    start = Start(options, given, flags, last_save(out_dir))
    refuse_clashes(options)

    # With nothing to resume, `auto` means the init_from that stood before it.
    if init_from == "auto":
        earlier = [value for key, value, _ in assignments if key == "init_from" and value not in ("auto", "resume")]
        init_from = "resume" if start.last_save else earlier[-1] if earlier else "scratch"
    if init_from == "resume":
        may_use_folder = start.last_save or options["from_step"] is not None
    else:
        may_use_folder = options["overwrite"] or options["eval_only"]
    if checkpoints(out_dir) and not may_use_folder:
        from nanocope.training import used_folder

        raise UserError(used_folder.advice(out_dir, options["init_from"]))

    if init_from != "scratch":
        from nanocope.training import resuming

        resuming.take_options(start, init_from, has_recipe)
    elif not has_recipe and not given.keys() & {"dataset", "task"}:
        options |= {key: value for key, value, _ in read_assignments(cls, ["config/demo.py"])} | given
    if options["decay_lr"] and not options["eval_only"]:
        mend_schedule(start)
    return start


def refuse_clashes(options: dict[str, Any]) -> None:
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    continues = options["init_from"] in ("resume", "auto")
    if options["overwrite"] and (continues or restarts):
        other = f"--init_from={options['init_from']}" if continues else "--max-restarts"
        raise UserError(f"--overwrite would discard the run that {other} continues; drop one of the two")
    if options["from_step"] is not None:
        require(options["init_from"] == "resume", "from_step goes back in a run; pass --init_from=resume")
        require(not restarts, "from_step would go back again at every restart; go back once without --max-restarts")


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
