"""What a run keeps in its out_dir, and the order of writes by which a kill at any moment loses nothing."""

import contextlib
import copy
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanocope.cli.errors import UserError, quote, require
from nanocope.training import checkpoint
from nanocope.training.checkpoint import checkpoints, kept_states, last_save, unused
from nanocope.training.feeding import Data
from nanocope.training.logs import Log
from nanocope.training.runtime import Runtime
from nanocope.training.start import Start
from nanocope.training.state import RunState


def run_files(out_dir: Path) -> list[Path]:
    return [*checkpoints(out_dir), *out_dir.glob("log.jsonl"), *out_dir.glob("code-????????.diff")]


class Recorder:
    """Logs and saves a run. Only rank 0 has a file for that, and the others do nothing."""

    def __init__(self, state: RunState, file: Log | None) -> None:
        self.state, self.file, self.out_dir = state, file, Path(state.config["out_dir"])
        self.saved_step, self.val_losses = state.step, dict[int, float]()

    def log(self, figures: dict[str, float], evaluation: dict[str, float]) -> None:
        if evaluation:
            self.val_losses[self.state.step] = evaluation["val_loss"]
        if self.file:
            self.file.write(self.state.step, figures, evaluation)

    def save(self) -> None:
        if not self.file:
            return
        state, files = self.state, {}
        self.saved_step = state.step
        self.file.sync()
        if self.val_losses.get(state.step, math.inf) < state.best_val_loss:
            state.best_val_loss = self.val_losses[state.step]
            files["best.pt"] = state.weights_only()
        if state.is_kept:
            files[f"step-{state.step:06}.pt"] = state.whole()
        files["ckpt.pt"] = state.whole()
        # ckpt.pt comes last, so that a resumed run makes again what a kill cut short; or first, if there is none.
        for name in files if last_save(self.out_dir) else reversed(files):
            checkpoint.save(self.out_dir / name, files[name])


@contextlib.contextmanager
def recording(state: RunState, data: Data, start: Start, facts: dict[str, Any], rt: Runtime) -> Iterator[Recorder]:
    """Take the folder, and bring it to the step that the run starts from."""
    if rt.rank > 0:
        yield Recorder(state, None)
        return
    out_dir = Path(state.config["out_dir"])
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(out_dir))
        require(last_save(out_dir) == start.last_save, f"another run has just saved to {out_dir}; start again")
        if start.resumed_from:
            undo_later_steps(out_dir, state, start.resumed_from)
            state.best_val_loss = measure_best(out_dir, state, data, rt)
        elif checkpoints(out_dir):
            stack.enter_context(replacing(out_dir))
        recorder = Recorder(state, stack.enter_context(Log(state, bool(start.resumed_from), facts, rt)))
        try:
            yield recorder
        except Exception:  # such as a lost terminal, lost data or a dead rank: the steps so far are still good
            if state.is_sound and state.step > recorder.saved_step:
                recorder.save()
            raise


def locked(out_dir: Path) -> contextlib.AbstractContextManager:
    """Keep other runs out. Where the file system has locks, it frees this one however the process ends."""
    out_dir.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(out_dir / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise UserError(
            f"another run is writing to {out_dir}; stop it, or choose another --out_dir.\n"
            f"If none is, a killed run has left its lock: remove {quote(out_dir / '.lock')}"
        ) from error


@contextlib.contextmanager
def replacing(out_dir: Path) -> Iterator[None]:
    """The old run waits in a folder of its own, and is deleted only if the new one reaches its end."""
    aside, its_last_save = unused(out_dir / "replaced"), last_save(out_dir)
    print(f"The run that was here is in {aside}, and will be deleted when this one is complete.", flush=True)
    aside.mkdir()
    try:
        for path in run_files(out_dir):
            path.replace(aside / path.name)
        yield
    except BaseException:
        if last_save(out_dir):
            print(f"The run that was here before is kept. Continue it with --init_from=resume --out_dir={quote(aside)}")
        else:  # the new run has nothing to lose
            for path in run_files(aside):
                path.replace(out_dir / path.name)
            aside.rmdir()
        raise
    if last_save(aside) == its_last_save:  # nobody has moved it or gone on with it
        shutil.rmtree(aside, ignore_errors=True)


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


def measure_best(out_dir: Path, state: RunState, data: Data, rt: Runtime) -> float:
    """The loss of best.pt on the windows that the run evaluates on now. Each data has a best.pt of its own."""
    best, earlier = out_dir / "best.pt", out_dir / f"earlier-best-{state.data}.pt"
    model, batch_size = copy.deepcopy(state.model), state.config["batch_size"]
    try:
        if best.exists() and (its_data := checkpoint.load(best).get("data", state.data)) != state.data:
            aside = best.replace(out_dir / f"earlier-best-{its_data}.pt")
            print(f"best.pt belongs to other data, and is now {aside}", flush=True)
        if earlier.exists() and not best.exists():
            earlier.rename(best)
        checkpoint.load_weights(model, checkpoint.load(best)["model"], str(best))
    except UserError:  # there is none, or it is damaged
        return math.inf
    loss = data.validate(model, state.config["eval_iters"] * batch_size, batch_size, rt.alone())["val_loss"]
    return loss if math.isfinite(loss) else math.inf
