"""What a run starts from: nothing, its own checkpoint, or another's weights. Refuses what would lose work."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from nanocope.cli.errors import require
from nanocope.configurator import read_assignments
from nanocope.model import GPT
from nanocope.training import checkpoint
from nanocope.training.runtime import Runtime

FILES = "ckpt.pt", "best.pt", "log.jsonl"
SHAPE = "n_layer", "n_head", "n_embd", "bias", "rel_max", "cope_gate"
ENCODING = "pos", "npos", "cope_kind", "cope_shared", "cope_scaled", "cope_every"
FOR_ONE_CALL = "out_dir", "init_from", "overwrite", "eval_only"  # a resumed run does not inherit these


class Start(NamedTuple):
    settings: dict[str, Any]
    state: dict[str, Any]  # a checkpoint: whole to resume, without its "optimizers" to fine-tune, or empty
    stamp: tuple[int, int] | None  # of out_dir's checkpoint when this was decided


def resolve(cls: type, argv: list[str]) -> Start:
    assignments = list(read_assignments(cls, argv))
    given = dict(assignments)
    out_dir, init_from, overwrite, eval_only = (given.get(key, getattr(cls, key)) for key in FOR_ONE_CALL)
    latest, stamp = Path(out_dir, "ckpt.pt"), checkpoint.stamp_of(Path(out_dir))
    continues = init_from in ("resume", "auto") or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    require(not (overwrite and continues), "--overwrite would discard the run that a resume or a restart continues")
    if init_from == "resume" or (init_from == "auto" and stamp):
        state = checkpoint.load(latest)
        require("optimizers" in state, f"{latest} holds weights only; fine-tune with --init_from={latest}")
        saved = {key: value for key, value in state["config"].items() if key not in FOR_ONE_CALL}
        agree(given, saved, (*SHAPE, *ENCODING, "optimizer", *["block_size"] * ("abs" in saved["pos"])))
        return Start(saved | given, state, stamp)

    require(
        overwrite or eval_only or not (stamp or Path(out_dir, "best.pt").exists()),
        f"{out_dir} already holds a run. Continue it with --init_from=resume, replace it with --overwrite, "
        "or choose another --out_dir",
    )
    has_file = any(arg.endswith(".py") and not arg.startswith("-") for arg in argv)
    base = {} if has_file or given.keys() & {"dataset", "task"} else dict(read_assignments(cls, ["config/demo.py"]))
    sources = [value for key, value in assignments if key == "init_from" and value not in ("auto", "resume")]
    if not sources or (init_from := sources[-1]) == "scratch":  # a first `auto` defers to what stood before it
        return Start(base | given, {}, stamp)

    doomed = [Path(out_dir, name).resolve() for name in FILES if not eval_only]
    require(Path(init_from).resolve() not in doomed, f"this run would delete {init_from}; choose another --out_dir")
    state = checkpoint.load(init_from)
    state.pop("optimizers", None)
    if init_from in checkpoint.GPT2_NAMES:  # its table is all zeros, so another may take its place
        require("abs" in given.get("pos", "abs"), "GPT-2 needs pos=cope+abs or pos=abs")
        state["model"] = {name: weight for name, weight in state["model"].items() if ".cope." not in name}
    agree(given, state["model_args"], SHAPE if init_from in checkpoint.GPT2_NAMES else SHAPE + ENCODING)
    shape = {key: state["model_args"][key] for key in (*SHAPE, *ENCODING, "block_size")}
    return Start(base | shape | given, state, stamp)


def agree(given: dict[str, Any], saved: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        value = given.get(key, saved[key])
        require(value == saved[key], f"{key}={value} contradicts the checkpoint's {key}={saved[key]}; drop it")


def check_ranks(rt: Runtime, micro_batches: int, state: dict[str, Any]) -> None:
    divisors = ", ".join(str(n) for n in range(1, micro_batches + 1) if micro_batches % n == 0)
    require(
        micro_batches % rt.world == 0,
        f"{rt.world} ranks cannot share gradient_accumulation_steps={micro_batches}. "
        f"Make it a multiple of {rt.world}, or use {divisors} ranks",
    )
    step = state["iter_num"] if "optimizers" in state else -1
    (strays,) = rt.sum(rt.sum(step)[0] != step * rt.world)
    require(not strays, "the ranks see different checkpoints; put out_dir on a disk that all nodes share")


def load_weights(model: GPT, weights: dict[str, Any]) -> None:
    if model.wpe is not None:  # a shorter block_size keeps the first positions
        rows, size = len(weights["wpe.weight"]), model.config.block_size
        require(size <= rows, f"block_size={size} is more than the checkpoint's {rows} absolute positions")
        weights["wpe.weight"] = weights["wpe.weight"][:size]
    tables = {name: weight for name, weight in model.state_dict().items() if ".cope." in name}
    model.load_state_dict(tables | weights)


def clear(out_dir: Path) -> None:
    for name in FILES:
        (out_dir / name).unlink(missing_ok=True)
