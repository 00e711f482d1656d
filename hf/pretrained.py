"""A model in Hugging Face's format, from the Hub or a folder, as what a best.pt holds. None of its code is run."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanocope.cli.errors import UserError, extra, require
from nanocope.data import hub
from nanocope.data.tokenization import Tokenizer, from_spec, named
from nanocope.hf import families
from nanocope.model import GPT, GPTConfig
from nanocope.training import checkpoint

GPT2_NAMES = "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"
MODEL_TYPES = "gpt2", *families.LLAMA_STYLE, "nanocope"
PREFIX = r"^(_orig_mod\.)?(transformer\.|model\.|gpt\.)?"  # of torch.compile, and of the module around the blocks
CONSTANT = r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$"  # masks and RoPE's frequencies, in older files
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

Weights = dict[str, Tensor]


def load(source: str) -> dict[str, Any]:
    """The original model. `source` is a folder or a name on the Hub."""
    require(source, "hf: needs a model's folder or its name on the Hub, as in hf:openai-community/gpt2")
    config = hub.read_json(hub.model_file(source, "config.json"))
    with explained(f"hf:{source}"):  # before the large download
        args = model_args(config)
    tokenizer = read_tokenizer(source, config)
    weights = read_weights(source)

    with explained(f"hf:{source}"):
        unknown = range(args["vocab_size"], tokenizer.vocab_size)  # text never gives an added token, such as <pad>
        fits = all(token in tokenizer.vocabulary.added for token in unknown)
        require(fits, f"its tokenizer has {tokenizer.vocab_size:,} ids, but vocab_size={args['vocab_size']}")
        if config["model_type"] == "gpt2":
            state = as_state(args, transposed(weights))
        elif config["model_type"] == "nanocope":
            state = as_state(args, weights)
        else:
            state = as_state(args, weights, functools.partial(families.llama_names, config))
    return state | {"tokenizer": tokenizer.spec}


def load_gpt2(name: str) -> dict[str, Any]:
    """OpenAI's GPT-2 with a CoPE table of zeros, which adds nothing to the attention. The weights are all it needs."""
    weights = read_file(hub.download(f"openai-community/{name}", "model.safetensors"))
    (vocab_size, n_embd), n_positions = weights["wte.weight"].shape, len(weights["wpe.weight"])
    n_layer = sum(key.endswith("ln_1.weight") for key in weights)
    sizes = {"vocab_size": vocab_size, "n_positions": n_positions, "n_embd": n_embd, "n_layer": n_layer}
    args = families.gpt2_args(sizes | {"n_head": n_embd // 64}) | {"pos": "cope+abs"}  # 64 in all four sizes
    state = as_state(args, transposed(weights), lambda name: [] if ".cope." in name else [name])
    return state | {"tokenizer": named("gpt2").spec}


@contextlib.contextmanager
def explained(source: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from error


def model_args(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of GPTConfig for a config.json."""
    require(config.get("model_type"), "its config.json names no model_type")
    families.only(config, "model_type", *MODEL_TYPES)
    for key in "quantization_config", "quantization", "compression_config":
        require(not config.get(key), f"it is quantised ({key}); use the model that it was made from")
    is_ours = config["model_type"] == "nanocope"
    require(is_ours or not config.get("auto_map"), "it is computed by code of its own (auto_map), which is never run")
    try:
        if is_ours:
            args = config["model_args"]
        else:
            args = families.gpt2_args(config) if config["model_type"] == "gpt2" else families.llama_args(config)
        return asdict(GPTConfig(**args))
    except (ArithmeticError, KeyError, TypeError) as error:
        raise UserError(f"its config.json is damaged, or needs a newer nanocope ({error!r})") from error


def read_tokenizer(source: str, config: dict[str, Any]) -> Tokenizer:
    if config.get("nanocope_tokenizer"):  # an export's bytes, characters, words or tiktoken encoding
        return from_spec(config["nanocope_tokenizer"])
    try:
        hub.model_file(source, "tokenizer.json")
    except UserError as error:
        advice = "In transformers, the tokenizer's save_pretrained(FOLDER) writes that file beside a model"
        raise UserError(f"{error}\n{advice}") from error
    return named(f"hf:{source}")


def read_weights(source: str) -> Weights:
    """From model.safetensors, or else from the shards that an index lists."""
    try:
        paths = [hub.model_file(source, "model.safetensors")]
    except UserError as error:
        try:
            index = hub.model_file(source, "model.safetensors.index.json")
        except UserError:
            advice = "Weights in another format are not read; transformers' save_pretrained converts them"
            raise UserError(f"{error}\n{advice}") from error
        shards = set(hub.read_json(index).get("weight_map", {}).values())
        paths = [hub.model_file(source, shard) for shard in sorted(shards)]
    return {name: weight for path in paths for name, weight in read_file(path).items()}


def read_file(path: Path) -> Weights:
    try:
        return extra("safetensors.torch").load_file(path)
    except extra("safetensors").SafetensorError as error:
        raise UserError(
            f"{path} is damaged ({error}); in a clone, run `git lfs pull`, and in Hugging Face's cache, delete the "
            "file that it links to"
        ) from error


def transposed(weights: Weights) -> Weights:
    """GPT-2's linear layers are stored as (in, out)."""
    return {name: weight.t() if ".c_" in name else weight for name, weight in weights.items()}


def first_names(model: nn.Module) -> dict[str, str]:
    """For each weight's name, the first name of the same weight. The layers may share one CoPE table."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(weight), name) for name, weight in model.state_dict(keep_vars=True).items()}


def as_state(
    args: dict[str, Any], weights: Weights, their_names: Callable[[str], list[str]] = lambda name: [name]
) -> dict[str, Any]:
    """A best.pt, less its tokenizer. Each of our weights stacks those that `their_names` lists, or else is zero."""
    weights = {re.sub(PREFIX, "", name): weight for name, weight in weights.items() if not re.search(CONSTANT, name)}
    for name, weight in weights.items():
        require(weight.dtype in DTYPES, f"it is quantised ({name} is {weight.dtype}); use the original model")

    # A tied matrix is stored under either name, or both. If the two differ, transformers unties them too.
    config, (embedding,) = GPTConfig(**args), their_names("wte.weight")
    if config.tie_embeddings and "lm_head.weight" in weights:
        head = weights["lm_head.weight"]
        config.tie_embeddings = torch.equal(weights.setdefault(embedding, head), head)
        if config.tie_embeddings:
            del weights["lm_head.weight"]

    with torch.device("meta"):  # only for its names and shapes
        blank = GPT(config)
    sources = {name: their_names(first) for name, first in first_names(blank).items()}
    needed = {source for names in sources.values() for source in names}
    missing, spare = needed - weights.keys(), weights.keys() - needed
    require(not missing, f"it lacks weights that its config calls for: {some(missing)}")
    require(not spare, f"it has weights that our model has no place for: {some(spare)}")

    model = {}
    for name, expected in blank.state_dict().items():
        parts = [weights[source] for source in sources[name]] or [torch.zeros(expected.shape)]
        shapes, shape = [tuple(part.shape) for part in parts], tuple(expected.shape)
        fits = all(found[1:] == shape[1:] for found in shapes) and sum(map(len, parts)) == shape[0]
        require(fits, f"the shapes of {sources[name]} are {shapes}, where its config calls for {shape} in all")
        model[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    return {"version": checkpoint.VERSION, "model": model, "model_args": asdict(config), "iter_num": 0, "config": {}}


def some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
