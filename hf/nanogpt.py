"""A ckpt.pt of nanoGPT's, as what a best.pt holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import require
from nanocope.data.loader import describe, shard_paths
from nanocope.data.tokenization import named
from nanocope.model import GPTConfig

MODEL_ARGS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}
GPT2_SIZES = 50257, 50304  # nanoGPT pads the vocabulary of a new model
SAME_MEANING = {
    "batch_size", "gradient_accumulation_steps", "weight_decay", "beta1", "beta2", "grad_clip",
    "max_iters", "learning_rate", "decay_lr", "warmup_iters", "lr_decay_iters", "min_lr",
    "eval_interval", "eval_iters", "log_interval", "always_save_checkpoint",
}  # fmt: skip


def convert(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    args, options = saved["model_args"], saved.get("config", {})
    differing = ", ".join(sorted(args.keys() ^ MODEL_ARGS))
    require(not differing, f"{path} is another model: its model_args differ from nanoGPT's in {differing}")

    weights = {
        name.removeprefix("_orig_mod.").removeprefix("transformer."): weight  # the first is torch.compile's
        for name, weight in saved["model"].items()
        if not name.endswith(".attn.bias")  # a mask
    }
    is_tied = torch.equal(weights["lm_head.weight"], weights["wte.weight"])
    if is_tied:
        del weights["lm_head.weight"]
    model_args = asdict(GPTConfig(**args, pos="abs", mlp="gelu_exact", tie_embeddings=is_tied))

    # nanoGPT's sample.py reads data/DATASET/meta.pkl, and without one takes GPT-2's tokenizer.
    dataset, size = options.get("dataset", ""), args["vocab_size"]
    folders = [root / "data" / dataset for root in (*path.absolute().parents, Path.cwd()) if dataset]
    folder = next((folder for folder in (path.parent, *folders) if (folder / "meta.pkl").exists()), None)
    tokenizer = describe(folder)[0] if folder else named("gpt2")
    found = f"{folder / 'meta.pkl'} has {tokenizer.vocab_size}" if folder else f"data/{dataset} has no meta.pkl here"
    require(
        size in GPT2_SIZES if tokenizer.spec["name"] == "gpt2" else size == tokenizer.vocab_size,
        f"the tokenizer of {path} is unknown, as it has {size} ids and {found}\n"
        f"Copy the meta.pkl of the data that it was trained on into {path.parent}",
    )

    config = {key: value for key, value in options.items() if key in SAME_MEANING}
    data = next((folder for folder in folders if folder.is_dir() and shard_paths(folder, "train")), None)
    if data:
        config["dataset"] = str(data.resolve())
    return {
        "model": weights,
        "model_args": model_args,
        "iter_num": saved.get("iter_num", 0),
        "config": config,
        "tokenizer": tokenizer.spec,
    }
