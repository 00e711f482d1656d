"""What the views measure. Each function gives one model's figures, by the column that they go into."""

from statistics import mean
from typing import Any

from nanocope.analysis import contexts, probe
from nanocope.data.loader import open_dataset
from nanocope.experiments.grid import CONTEXTS, View
from nanocope.model import GPT, GPTConfig
from nanocope.tasks.synthetic import TASKS, saved_options
from nanocope.training import loading
from nanocope.training.backend import attention_backend
from nanocope.training.runtime import Runtime
from nanocope.training.scoring import validate

TARGETS, PASSAGES, BATCH_TOKENS = 8192, 128, 4096  # as eval.py has them


def model_for(length: int, view: View, state: dict[str, Any], rt: Runtime) -> GPT:
    """RoPE is stretched for each length on its own, which is the best that it can do."""
    config, changes = GPTConfig(**state["model_args"]), dict(view.changes)
    factor, D = max(1, length / config.block_size), config.head_size
    if view.stretch == "rope_factor":
        changes["rope_factor"] = factor
    elif view.stretch == "rope_theta":  # "NTK-aware": the slowest pair of channels slows by the factor
        changes["rope_theta"] = config.rope_theta * factor ** (D / (D - 2))
    return loading.restore(state, rt.device, **changes)


def by_context(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    tokens = open_dataset(view.arm.train["dataset"]).val
    targets = contexts.choose_targets(len(tokens), max(CONTEXTS), TARGETS)  # the same for every row
    figures = {}
    for context in view.sizes:
        model = model_for(context, view, state, rt)
        losses, _ = contexts.context_losses(model, tokens, targets, context, BATCH_TOKENS, rt)
        figures[f"{context:,}"] = float(losses.mean())
    return figures


def by_distance(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    tokens = open_dataset(view.arm.train["dataset"]).val
    ends = contexts.choose_passages(len(tokens), max(view.sizes), PASSAGES)
    figures = {}
    for distance in view.sizes:
        model = model_for(contexts.probe_length(distance), view, state, rt)
        figures[f"{distance:,}"] = contexts.retrieval(model, tokens, ends, distance, BATCH_TOKENS, rt)["gain"]
    return figures


def with_and_without_correction(view: View, state: dict[str, Any], rt: Runtime) -> dict[str, float]:
    """The error on the task's last split, which is its longest."""
    options = saved_options(state["config"])
    task = TASKS[options.task](options, state["config"]["dataset"])
    figures = {}
    for column, corrected in ("as trained", False), ("corrected", True):
        model = loading.restore(state, rt.device, length_correction=corrected)
        record = validate(model, task, view.arm.measure["examples"], BATCH_TOKENS // task.longest, rt)
        figures[column] = record[f"error/{list(task.splits)[-1]}"]
    return figures


BY_KIND = {"contexts": by_context, "distances": by_distance, "correction": with_and_without_correction}


def variant_facts(dataset: str, state: dict[str, Any], rt: Runtime) -> dict[str, Any]:
    """The path that a variant's attention takes, and its band share at 1,024 tokens."""
    model = loading.restore(state, rt.device)
    config, band_share = model.config, None
    if "cope" in config.pos and "abs" not in config.pos:
        layers = probe.layers(model, rt.to_device(open_dataset(dataset).val.read(0, 1024)[None]))
        band_share = mean(probe.gate_summary(layer.inputs, config.npos)[1] for layer in layers.values())
    return {"path": attention_backend(config, rt.device, rt.dtype).name, "band_share": band_share}
