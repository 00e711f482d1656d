"""What becomes of the files that a run finds in its out_dir. Those that are in its way move to a folder inside."""

import contextlib
import copy
import itertools
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from nanocope.cli.errors import UserError, quote
from nanocope.training import checkpoint, loading
from nanocope.training.checkpoint import checkpoints, kept_states, last_save
from nanocope.training.feeding import Data
from nanocope.training.runtime import Runtime
from nanocope.training.state import RunState


def advice(out_dir: Path, init_from: str) -> str:
    """For a run that may not use this folder."""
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


def from_its_weights(path: Path) -> str:
    return f"Start from its weights with --init_from={quote(path)} {other_folder(path.parent)}"


def other_folder(out_dir: Path) -> str:
    """A flag to advise. `.` and `..` have no name to put a number after."""
    return f"--out_dir={quote(unused(out_dir if out_dir.name.strip('.') else out_dir.resolve()))}"


def unused(path: Path) -> Path:
    """The first of path-2, path-3 and so on that does not exist."""
    names = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(name for name in names if not name.exists())


@contextlib.contextmanager
def taking_over(state: RunState, data: Data, resumed_from: Path | None, rt: Runtime) -> Iterator[None]:
    out_dir = Path(state.config["out_dir"])
    if resumed_from:
        undo_later_steps(out_dir, state, resumed_from)
        cut_log(out_dir / "log.jsonl", state.step)
        state.best_val_loss = measure_best(out_dir, state, data, rt)
        yield
        return

    # --overwrite. The old run waits, and is deleted only if the new one reaches its end.
    old = move_run(out_dir, unused(out_dir / "replaced"))
    its_last_save, is_complete = last_save(old), False
    try:
        print(f"The run that was here is in {old}, and will be deleted when this one is complete.", flush=True)
        yield
        is_complete = state.step == state.config["max_iters"]
    finally:
        if is_complete and last_save(old) == its_last_save:  # nobody has moved it or gone on with it
            shutil.rmtree(old, ignore_errors=True)
        elif (out_dir / "best.pt").exists():
            print(f"The run that was here is kept. Continue it with --init_from=resume --out_dir={quote(old)}")
        else:  # stopped before its first evaluation, as a mistake would be
            if last_save(out_dir):
                state.config["out_dir"] = str(move_run(out_dir, unused(out_dir / "stopped")))
            move_run(old, out_dir)
            old.rmdir()
            print(f"The run that was in {out_dir} is back there.", flush=True)


def run_files(out_dir: Path) -> list[Path]:
    return [*checkpoints(out_dir), *out_dir.glob("log.jsonl"), *out_dir.glob("code-????????.diff")]


def move_run(source: Path, target: Path) -> Path:
    target.mkdir(exist_ok=True)
    for path in run_files(source):
        path.replace(target / path.name)
    return target


def undo_later_steps(out_dir: Path, state: RunState, resumed_from: Path) -> None:
    """Going back moves what came later into a folder that is itself a run, and can be resumed."""
    kept = kept_states(out_dir)
    later = [path for step, path in kept.items() if step > state.step]
    if not later and resumed_from.name == "ckpt.pt":
        return
    aside = unused(out_dir / "undone")
    aside.mkdir()
    for path in set(run_files(out_dir)) - set(kept.values()):
        shutil.copy(path, aside)
    for path in later:
        path.rename(aside / path.name)
    checkpoint.save(out_dir / "ckpt.pt", state.whole())
    print(f"Going back to step {state.step}. The later states and their log are in {aside}", flush=True)


def cut_log(path: Path, step: int) -> None:
    """Keep the whole records up to this step. Later steps are about to be made again."""
    partial = path.with_name(path.name + ".partial")
    path.touch()
    with path.open("rb") as old, partial.open("wb") as new:
        for line in old:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] <= step:
                    new.write(line.strip() + b"\n")
    partial.replace(path)


def measure_best(out_dir: Path, state: RunState, data: Data, rt: Runtime) -> float:
    """The loss of best.pt on the windows that the run evaluates on now. Each data has a best.pt of its own."""
    best, earlier = out_dir / "best.pt", sorted(out_dir.glob("earlier-best-*.pt"))
    model, alone, batch_size = copy.deepcopy(state.model), copy.copy(rt), state.config["batch_size"]
    alone.world = 1  # the other ranks are not here
    try:
        if best.exists() and loading.read(best).get("data", state.data) != state.data:
            aside = best.rename(unused(out_dir / "earlier-best.pt"))
            print(f"best.pt belongs to other data, and is now {aside}", flush=True)
        for path in earlier:
            if not best.exists() and loading.read(path).get("data") == state.data:
                path.rename(best)
        loading.load_weights(model, loading.read(best)["model"], str(best))
    except UserError:  # there is none, or it is damaged
        return math.inf
    loss = data.validate(model, state.config["eval_iters"] * batch_size, batch_size, alone)["val_loss"]
    return loss if math.isfinite(loss) else math.inf
