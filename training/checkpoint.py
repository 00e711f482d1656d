"""Save and load checkpoints. The format is in docs/training.md; the functions are internal."""

import contextlib
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nanocope.cli.errors import UserError, require
from nanocope.model import GPT, GPTConfig

__all__: list[str] = []
VERSION = 1
GPT2_NAMES = "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"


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


def load(source: str | Path) -> dict[str, Any]:
    """A checkpoint file, or one of GPT-2's names, on the CPU. No code in the file is run."""
    if source in GPT2_NAMES:
        from nanocope.training.pretrained import download

        return download(str(source))
    require(Path(source).is_file(), f"there is no checkpoint at {source}; check out_dir and init_from")
    try:
        with zipfile.ZipFile(source) as archive:  # torch.load ignores the checksums
            require(archive.testzip() is None, "a checksum is wrong")
        state = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{source} holds more than tensors and plain data, so it is not loaded") from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, UserError) as error:
        raise UserError(f"{source} is truncated, damaged or no checkpoint; try best.pt or a copy") from error
    version = state.get("version") if isinstance(state, dict) else None
    require(
        not isinstance(version, int) or version <= VERSION, f"{source} has format {version}; it needs a newer nanocope"
    )
    whole = isinstance(version, int) and state.keys() >= {"model", "model_args", "config", "tokenizer"}
    require(whole, f"{source} is not a nanocope checkpoint")
    return state


def load_trained(out_dir: str, init_from: str) -> dict[str, Any]:
    """What sampling and evaluation read: the latest state, or the best one if the run asked for that."""
    if init_from != "resume":
        return load(init_from)
    state, best = load(Path(out_dir, "ckpt.pt")), Path(out_dir, "best.pt")
    return load(best) if not state["config"]["always_save_checkpoint"] and best.exists() else state


def restore(state: dict[str, Any], device: torch.device, attn: str = "auto") -> GPT:
    """The model, ready for inference."""
    try:
        model = GPT(GPTConfig(**state["model_args"] | {"attn": attn}))
        if attn != "auto":  # refuse now what cannot run
            model.config.attention_path(device, torch.float32)
    except ValueError as error:
        raise UserError(str(error)) from error
    model.load_state_dict(state["model"])
    return model.to(device).eval()


def stamp_of(out_dir: Path) -> tuple[int, int] | None:
    """Changes with every save."""
    path = out_dir / "ckpt.pt"
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


@contextlib.contextmanager
def claim(out_dir: Path, stamp: tuple[int, int] | None) -> Iterator[None]:
    """Keep other runs out. The system frees the lock however this process ends."""
    out_dir.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out_dir / ".lock", timeout=0):
            require(stamp_of(out_dir) == stamp, f"another run saved to {out_dir} while this one started; start again")
            yield
    except Timeout as error:
        raise UserError(f"another run is writing to {out_dir}; stop it, or choose another out_dir") from error
