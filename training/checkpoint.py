"""Write, read and find checkpoint files. The format is in docs/training.md."""

import contextlib
import itertools
import os
import pickle
import re
import zipfile
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import UserError, require
from nanocope.data.mixture import follow_move
from nanocope.model import GPT, GPTConfig

VERSION = 1
SAME_CODE = "use the options and the code that saved it"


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
    with contextlib.suppress(OSError):  # make the new name durable too, which Windows and some networks cannot
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def load(path: str | Path) -> dict[str, Any]:
    """One of our checkpoints, or the weights of one of nanoGPT's. No code in the file is run."""
    path = Path(path)
    require(path.is_file(), f"there is no checkpoint at {path}; check out_dir and init_from")
    try:
        if os.environ.get("LOCAL_RANK", "0") == "0":  # torch.load ignores checksums; once a node will do
            with zipfile.ZipFile(path) as archive:
                require(archive.testzip() is None, "a checksum is wrong")
        # Mapped, a node's ranks share one copy. But Windows could then neither replace the file nor move it.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain data, so it is not loaded") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, UserError) as error:
        raise UserError(f"{path} is truncated, damaged or no checkpoint; try best.pt or a copy") from error

    keys = state.keys() if isinstance(state, dict) else set()
    if keys >= {"model", "model_args"} and "version" not in keys:
        from nanocope.hf import nanogpt

        return nanogpt.convert(state, path) | {"source": str(path)}
    require("version" in keys and isinstance(state["version"], int), f"{path} is not a nanocope checkpoint")
    require(state["version"] <= VERSION, f"{path} has format {state['version']}; it needs a newer nanocope")
    require(keys >= {"model", "model_args", "config", "tokenizer"}, f"{path} is not a nanocope checkpoint")
    if state["config"].get("dataset"):
        state["config"]["dataset"] = follow_move(state["config"]["dataset"], path)
    return state | {"source": str(path)}


def kept_states(out_dir: Path) -> dict[int, Path]:
    """The files of keep_interval, by step."""
    matches = (re.fullmatch(r"step-(\d{6,})\.pt", path.name) for path in out_dir.glob("step-*.pt"))
    return dict(sorted((int(match[1]), out_dir / match[0]) for match in matches if match))


def checkpoints(out_dir: Path) -> list[Path]:
    paths = out_dir / "ckpt.pt", out_dir / "best.pt", *kept_states(out_dir).values(), *out_dir.glob("earlier-best-*.pt")
    return [path for path in paths if path.exists()]


def unused(path: Path) -> Path:
    """The first of path-2, path-3 and so on that does not exist."""
    names = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(name for name in names if not name.exists())


def last_save(out_dir: Path) -> int:
    """A number that changes with every save, and is 0 before the first."""
    path = out_dir / "ckpt.pt"
    return hash((path.stat().st_ino, path.stat().st_mtime_ns)) if path.exists() else 0


def check_code(state: dict[str, Any]) -> None:
    """Refuse a model with options that this code lacks, and warn of one that counted in another way."""
    unknown = state["model_args"].keys() - {field.name for field in fields(GPTConfig)}
    require(not unknown, f"{state['source']} has options that model.py lacks ({listed(unknown)}); {SAME_CODE}")


def load_weights(model: GPT, weights: dict[str, torch.Tensor], source: str, may_lack: bool = False) -> list[str]:
    """Returns the names of the model's weights that were not among these, which stay as they are."""
    own = model.state_dict()
    unfit = [name for name, weight in weights.items() if name not in own or own[name].shape != weight.shape]
    require(not unfit, f"{source} has weights that do not fit this model ({listed(unfit)}); {SAME_CODE}")
    lacking = [name for name in own if name not in weights]
    require(may_lack or not lacking, f"{source} lacks {listed(lacking)}; {SAME_CODE}, or fine-tune it")
    model.load_state_dict(own | weights)
    return lacking


def listed(names: Iterable[str]) -> str:
    """With the layers' numbers left out, so that each name stands once."""
    return ", ".join(sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names}))
