"""What a run keeps in its out_dir, and the order of writes by which a kill at any moment loses nothing."""

import contextlib
import itertools
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from nanocope.cli.errors import UserError, require
from nanocope.training import checkpoint
from nanocope.training.state import RunState

Stamp = tuple[int, int] | None


def kept_path(out_dir: Path, step: int) -> Path:
    return out_dir / f"step-{step:06}.pt"


def kept_states(out_dir: Path) -> dict[int, Path]:
    """The files of keep_interval, by step."""
    matches = (re.fullmatch(r"step-(\d{6,})\.pt", path.name) for path in out_dir.glob("step-*.pt"))
    return dict(sorted((int(match[1]), out_dir / match[0]) for match in matches if match))


def earlier_bests(out_dir: Path) -> list[Path]:
    """What was best.pt on each of the data that the run has left."""
    return sorted(out_dir.glob("earlier-best-*.pt"))


def checkpoints(out_dir: Path) -> list[Path]:
    """The files that a new run in this folder would replace."""
    paths = out_dir / "ckpt.pt", out_dir / "best.pt", *kept_states(out_dir).values(), *earlier_bests(out_dir)
    return [path for path in paths if path.exists()]


def unused(path: Path) -> Path:
    """The first of path-2, path-3 and so on that does not exist."""
    names = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(name for name in names if not name.exists())


def stamp_of(out_dir: Path) -> Stamp:
    """Changes with every save."""
    path = out_dir / "ckpt.pt"
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


@contextlib.contextmanager
def claim(out_dir: Path, stamp: Stamp) -> Iterator[None]:
    """Keep other runs out. Where the file system has locks, it frees this one however the process ends."""
    out_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out_dir / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"another run is writing to {out_dir}; stop it, or choose another --out_dir.\n"
            f"If none is, a killed run has left its lock: remove {out_dir / '.lock'}"
        ) from error
    try:
        require(stamp_of(out_dir) == stamp, f"another run saved to {out_dir} while this one started; start again")
        yield
    finally:
        lock.release()


class RunFolder:
    """Saves one run. Only rank 0 has one, and it must hold the claim."""

    def __init__(self, out_dir: Path, state: RunState, resumed_from: Path | None) -> None:
        self.out_dir, self.state, self.has_saved = out_dir, state, False
        self.latest, self.best, self.log = out_dir / "ckpt.pt", out_dir / "best.pt", out_dir / "log.jsonl"
        self.best_so_far: Path | None = None  # the file that state.best_val_loss belongs to
        # An overwritten run stays whole until the first new save. Meanwhile the new log has a name of its own.
        self.new_log = out_dir / f"log-{state.id}.jsonl"
        if resumed_from is None and checkpoints(out_dir):
            self.new_log.touch()
        elif resumed_from is not None:
            if self.new_log.exists():  # it was killed during that save
                self.replace_old_run()
            self.set_later_states_aside(resumed_from)

    @property
    def log_path(self) -> Path:
        return self.new_log if self.new_log.exists() else self.log

    def find_best(self, loss_of: Callable[[Path], float]) -> None:
        """It is best.pt, unless the run is back on earlier data. A file that does not count has an infinite loss."""
        for path in self.best, *earlier_bests(self.out_dir):
            self.state.best_val_loss = loss_of(path)
            if self.state.best_val_loss < math.inf:
                self.best_so_far = path
                return

    def save(self, val_loss: float | None) -> None:
        """ckpt.pt comes last, so that a resumed run makes again whatever a kill has cut short."""
        state = self.state
        self.has_saved = True
        is_best = val_loss is not None and val_loss < state.best_val_loss
        would_lack_latest = not self.latest.exists() and (is_best or state.is_kept)  # if killed between two saves
        if self.new_log.exists() or would_lack_latest:
            checkpoint.save(self.latest, state.whole())
        if self.new_log.exists():
            self.replace_old_run()
        if self.best_so_far != self.best:
            self.exchange_best()
        if val_loss is not None and is_best:
            checkpoint.save(self.best, state.weights_only())
            state.best_val_loss, self.best_so_far = val_loss, self.best
        if state.is_kept:
            checkpoint.save(kept_path(self.out_dir, state.step), state.whole())
        checkpoint.save(self.latest, state.whole())

    def close(self) -> None:
        if not self.has_saved:
            self.new_log.unlink(missing_ok=True)

    def exchange_best(self) -> None:
        """A best.pt that does not count on this data makes way, and the one that does comes back."""
        moves = []
        if self.best.exists():
            aside = self.best.rename(unused(self.out_dir / "earlier-best.pt"))
            moves.append(f"The earlier best.pt does not count on this data, and is now {aside}")
        if self.best_so_far:
            moves.append(f"{self.best_so_far} was the best on this data, and is best.pt again")
            self.best_so_far = self.best_so_far.rename(self.best)
        with contextlib.suppress(OSError):  # a lost terminal may be the reason for this save
            for move in moves:
                print(move)

    def replace_old_run(self) -> None:
        """Once ckpt.pt is the new run's, the rest of the old one goes. Renaming the log marks that as done."""
        for path in checkpoints(self.out_dir):
            if path != self.latest:
                path.unlink()
        self.new_log.replace(self.log)
        for path in self.out_dir.glob(f"log-{'?' * len(self.state.id)}.jsonl"):  # of starts that were killed
            path.unlink()

    def set_later_states_aside(self, resumed_from: Path) -> None:
        """Going back moves what came later into a folder that is itself a run, and can be resumed."""
        later = [path for step, path in kept_states(self.out_dir).items() if step > self.state.step]
        goes_back = resumed_from != self.latest
        if not later and not goes_back:
            return
        aside = unused(self.out_dir / "undone")
        aside.mkdir()
        for path in self.log, self.best, self.latest, *earlier_bests(self.out_dir):
            if path.exists():
                shutil.copy(path, aside)
        for path in later:
            path.rename(aside / path.name)
        if goes_back:
            checkpoint.save(self.latest, self.state.whole())
        print(f"Going back to step {self.state.step}. The later states and their log are in {aside}", flush=True)
