"""Write and read checkpoint files. The format is in docs/training.md."""

import contextlib
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import UserError, require
from nanocope.data.mixture import follow_move

VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    """Afterwards `path` holds the old state or the new one, whole, whatever happens meanwhile."""
    finite = all(weight.isfinite().all() for weight in state["model"].values())
    require(finite, f"the weights are not finite, so {path} stays as it was; lower learning_rate")
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"version": VERSION, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
        partial.unlink(missing_ok=True)
        raise UserError(f"cannot save {path} ({error.__context__ or error}); it stays as it was") from error
    if os.name == "posix":  # make the new name durable too
        folder = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(folder)
        os.close(folder)


def load(path: str | Path) -> dict[str, Any]:
    """One of our checkpoints."""
    return checked(read(path), path)


def read(path: str | Path, verify: bool = True) -> Any:
    """Whatever the file holds. No code in it is run. Its tensors are mapped, so a node's ranks share one copy."""
    require(Path(path).is_file(), f"there is no checkpoint at {path}; check out_dir and init_from")
    try:
        if verify and os.environ.get("LOCAL_RANK", "0") == "0":  # torch.load ignores checksums; once a node will do
            with zipfile.ZipFile(path) as archive:
                require(archive.testzip() is None, "a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain data, so it is not loaded") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, UserError) as error:
        raise UserError(f"{path} is truncated, damaged or no checkpoint; try best.pt or a copy") from error


def checked(state: Any, path: str | Path) -> dict[str, Any]:
    """What `read` found, if it is ours and of a known version."""
    version = state.get("version") if isinstance(state, dict) else None
    if isinstance(version, int):
        require(version <= VERSION, f"{path} has format {version}; it needs a newer nanocope")
    whole = isinstance(version, int) and state.keys() >= {"model", "model_args", "config", "tokenizer"}
    require(whole, f"{path} is not a nanocope checkpoint")
    if state["config"].get("dataset"):
        state["config"]["dataset"] = follow_move(state["config"]["dataset"], Path(path))
    return state | {"source": str(path)}


def is_nanogpts(state: Any) -> bool:
    return isinstance(state, dict) and "version" not in state and state.keys() >= {"model", "model_args"}
