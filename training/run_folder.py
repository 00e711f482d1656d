"""What a run keeps in its out_dir, and the order of writes by which a kill at any moment loses nothing."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanocope.cli.errors import UserError, quote, require
from nanocope.training import checkpoint
from nanocope.training.feeding import Data
from nanocope.training.logs import Log
from nanocope.training.runtime import Runtime
from nanocope.training.state import RunState, Start


class Recorder:
    """Logs and saves a run. Only rank 0 has a file for that, and the others do nothing."""

    def __init__(self, state: RunState, file: Log | None) -> None:
        self.state, self.file, self.out_dir = state, file, Path(state.config["out_dir"])
        self.saved_step = state.step
        self.val_losses: dict[int, float] = {}  # by step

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
        for name in files if checkpoint.last_save(self.out_dir) else reversed(files):
            checkpoint.save(self.out_dir / name, files[name])


@contextlib.contextmanager
def recording(state: RunState, data: Data, start: Start, facts: dict[str, Any], rt: Runtime) -> Iterator[Recorder]:
    """Take the folder for as long as the run lasts."""
    if rt.rank > 0:
        yield Recorder(state, None)
        return
    out_dir = Path(state.config["out_dir"])
    with locked(out_dir), contextlib.ExitStack() as stack:
        is_as_seen = checkpoint.last_save(out_dir) == start.last_save
        require(is_as_seen, f"another run has just saved to {out_dir}; start again")
        if checkpoint.checkpoints(out_dir):
            from nanocope.training import used_folder

            stack.enter_context(used_folder.taking_over(state, data, start.resumed_from, rt))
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
