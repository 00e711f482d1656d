"""OpenAI's GPT-2 as a checkpoint. A zero table adds nothing to the attention, so it is exactly GPT-2."""

from dataclasses import asdict
from typing import Any

import torch

from nanocope.cli.errors import UserError, extra
from nanocope.data.tokenization import named
from nanocope.model import GPT, GPTConfig
from nanocope.training import checkpoint

GPT2_NAMES = "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"


def download(name: str) -> dict[str, Any]:
    """What a best.pt holds. Hugging Face's cache serves later calls, with no network."""
    hub, safetensors = extra("huggingface_hub"), extra("safetensors.torch")
    try:
        path = hub.hf_hub_download(f"openai-community/{name}", "model.safetensors")
    except Exception as error:  # the classes depend on the hub's HTTP library, which changes with its version
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"cannot download openai-community/{name} ({cause})\n"
            "Check the connection and the disk, or point HF_HOME at a copy of Hugging Face's cache"
        ) from error
    try:
        weights = safetensors.load_file(path)
    except extra("safetensors").SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}); delete the file that it links to, and retry") from error

    (vocab_size, n_embd), block_size = weights["wte.weight"].shape, len(weights["wpe.weight"])
    config = GPTConfig(
        vocab_size=vocab_size,
        block_size=block_size,
        n_layer=sum(key.endswith("ln_1.weight") for key in weights),
        n_head=n_embd // 64,  # in all four sizes
        n_embd=n_embd,
        bias=True,
        pos="cope+abs",
    )
    with torch.device("meta"):  # only for its names and shapes
        model = GPT(config).state_dict()
    for key, blank in model.items():
        weight = torch.zeros(blank.shape) if ".cope." in key else weights[key]
        model[key] = weight.t() if ".c_" in key else weight  # the file's linear layers are (in, out)
    return {
        "version": checkpoint.VERSION,
        "model": model,
        "model_args": asdict(config),
        "iter_num": 0,
        "config": {},
        "tokenizer": named("gpt2").spec,
    }
