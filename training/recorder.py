"""What a run says and leaves behind: its opening lines, its log and its checkpoints. Only rank 0 writes."""

import copy
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import UserError
from nanocope.data.mixture import Mixture
from nanocope.tasks.synthetic import Task
from nanocope.training import checkpoint, logs
from nanocope.training.backend import attention_backend
from nanocope.training.run_folder import RunFolder, claim
from nanocope.training.runtime import Runtime
from nanocope.training.scoring import validate
from nanocope.training.start import Start
from nanocope.training.state import RunState, load_weights


def announce(state: RunState, notes: list[str], compiled: bool, rt: Runtime) -> dict[str, Any]:
    """Check the attention back end and describe the run. Returns the facts for the log's first line."""
    model, config = state.model, state.config
    choice = attention_backend(model.config, rt.device, rt.dtype)
    facts = logs.environment(rt.device) | {"ranks": rt.world, "attention": choice.name}
    facts |= {"id": state.id, "data": state.data}
    for rank, fault in enumerate(rt.gather(choice.fault)):  # one slow rank holds up all
        if fault and "attention_fault" not in facts:
            facts["attention_fault"] = fault if rt.world == 1 else f"on rank {rank}, {fault}"

    tokens = config["gradient_accumulation_steps"] * config["batch_size"] * config["block_size"]
    rt.say(f"model: {sum(p.numel() for p in model.parameters()) / 1e6:.2f}M parameters, pos={model.config.pos}")
    rt.say(f"device: {rt.world} x {rt.device.type} ({facts['hardware']}), {rt.dtype}, compile={compiled}")
    rt.say(f"attention: {choice.name} ({choice.reason})")
    if config["sequence_parallel"] > 1:
        rt.say(f"each window is split over {config['sequence_parallel']} ranks")
    rt.say(f"tokens per step: up to {tokens:,}" if config["task"] else f"tokens per step: {tokens:,}")
    source = config["task"] or config["dataset"]
    rt.say(f"steps: {state.step:,} to {config['max_iters']:,}, on {source}, into {config['out_dir']}")
    for note in notes:
        rt.say(note)
    return facts


class Recorder:
    """On the other ranks it has no files, and does nothing."""

    def __init__(self, state: RunState, files: tuple[RunFolder, logs.Log] | None) -> None:
        self.state, self.files = state, files

    def log(self, figures: dict[str, float], evaluation: dict[str, float]) -> None:
        if self.files:
            _, log = self.files
            log.write(self.state.step, figures, evaluation)

    def save(self, evaluation: dict[str, float]) -> None:
        if self.files:
            folder, log = self.files
            self.state.log_size = log.sync()
            folder.save(evaluation.get("val_loss"))


@contextmanager
def recording(
    state: RunState, data: Mixture | Task, start: Start, facts: dict[str, Any], rt: Runtime
) -> Iterator[Recorder]:
    if rt.rank > 0:
        yield Recorder(state, None)
        return
    out_dir = Path(state.config["out_dir"])
    with claim(out_dir, start.stamp), closing(RunFolder(out_dir, state, start.resumed_from)) as folder:
        if start.resumed_from:
            folder.find_best(lambda path: loss_of_best(path, state, data, rt))
        peak = logs.peak_flops(facts["hardware"]) if rt.dtype != torch.float32 else None
        speed_limit = peak and rt.world * peak / logs.flops_per_token(state.model)
        log = logs.Log(folder.log_path, state.log_size, state.step, state.config, facts, speed_limit)
        with closing(log):
            yield Recorder(state, (folder, log))


def loss_of_best(path: Path, state: RunState, data: Mixture | Task, rt: Runtime) -> float:
    """Measure it anew, since a resumed run may evaluate on other windows. One of other data does not count."""
    try:
        saved = checkpoint.load(path)
    except UserError:  # there is none, or it is damaged
        return math.inf
    if not state.has_data_of(saved):
        return math.inf
    model = copy.deepcopy(state.model)
    load_weights(model, saved["model"])
    batch_size = state.config["batch_size"]
    loss = validate(model, data, state.config["eval_iters"] * batch_size, batch_size, rt.alone())["val_loss"]
    return loss if math.isfinite(loss) else math.inf
