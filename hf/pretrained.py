"""A model in Hugging Face's format, from the Hub or a folder, as what a best.pt holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import require
from nanocope.data.tokenization import from_spec, named
from nanocope.hf import families, files
from nanocope.hf.families import Options, Weights
from nanocope.model import GPTConfig
from nanocope.training import checkpoint

MASKS = ".attn.bias", ".attn.masked_bias"  # constants, which older files of GPT-2 hold among the weights


def load(source: str) -> dict[str, Any]:
    """The original model. `source` is a folder or a name on the Hub."""
    with files.reading(source):
        folder = files.find(source, files.SETTINGS)
        config = read_config(folder)
        options = read_options(config)  # refusals come before the large download
        spec = files.tokenizer_spec(folder, source)
        theirs, weights = read_model(files.find(source, files.SETTINGS + files.WEIGHTS), config)

        if config.model_type != "nanocope":
            options["tie_embeddings"] = theirs.lm_head.weight is theirs.get_input_embeddings().weight
            options["bias"] = any(name.endswith(".bias") for name in weights)
            if options["tie_embeddings"]:
                del weights["lm_head.weight"]
            spec["vocab_size"] = max(spec["vocab_size"], config.vocab_size)  # as in transformers, every id is an output
        require_embeddings(spec, config.vocab_size)

    spec["pretrained"] = read_settings(theirs, spec)
    state = {"version": checkpoint.VERSION, "model": weights, "model_args": options, "iter_num": 0, "config": {}}
    fingerprints = getattr(config, "nanocope_fingerprints", None)
    return state | {"tokenizer": spec} | ({"fingerprints": fingerprints} if fingerprints else {})


def load_gpt2(name: str) -> dict[str, Any]:
    """OpenAI's GPT-2 with a CoPE table of zeros, which adds nothing to the attention."""
    state = load(f"openai-community/{name}")
    config = GPTConfig(**state["model_args"] | {"pos": "cope+abs"})
    table = torch.zeros(config.npos, config.head_size)
    state["model"] |= {f"h.{layer}.attn.cope.pos_emb": table for layer in range(config.n_layer)}
    return state | {"model_args": asdict(config), "tokenizer": named("gpt2").spec}


def read_config(folder: Path) -> Any:
    written = files.read_config(folder)
    require(written.get("model_type"), "it has no config.json with a model_type")
    families.only(written, "model_type", *families.MODEL_TYPES, "nanocope")
    for key in "quantization_config", "quantization", "compression_config":
        require(not written.get(key), f"it is quantised ({key}); use the model that it was made from")
    if written["model_type"] == "nanocope":
        from nanocope.hf import wrapper

        return wrapper.Config.from_pretrained(folder)
    require(not written.get("auto_map"), "it is computed by code of its own (auto_map), which is never run")
    return files.transformers_package().AutoConfig.from_pretrained(folder, trust_remote_code=False)


def read_options(config: Any) -> Options:
    if config.model_type == "nanocope":
        return config.model_args
    convert = families.gpt2_options if config.model_type == "gpt2" else families.llama_options
    return asdict(GPTConfig(**convert(config.to_dict())))


def read_model(folder: Path, config: Any) -> tuple[Any, Weights]:
    """transformers' model, and its weights under our names."""
    from nanocope.hf import wrapper

    is_ours = config.model_type == "nanocope"
    loader = wrapper.ForCausalLM if is_ours else files.transformers_package().AutoModelForCausalLM
    keys = {"dtype": torch.float32, "trust_remote_code": False, "ignore_mismatched_sizes": True}  # refused below
    theirs, report = loader.from_pretrained(folder, config=config, output_loading_info=True, **keys)

    spare = [name for name in report["unexpected_keys"] if not name.endswith(MASKS)]
    unfit, missing = [name for name, *_ in report["mismatched_keys"]], report["missing_keys"]
    require(not spare, f"it has weights that its config has no place for: {checkpoint.listed(spare)}")
    require(not unfit, f"it has weights of other shapes than its config says: {checkpoint.listed(unfit)}")
    if is_ours:  # what is missing is new in model.py, and a fine-tune can start it afresh
        return theirs, {name: x for name, x in theirs.gpt.state_dict().items() if f"gpt.{name}" not in missing}
    require(not missing, f"it lacks weights that its config calls for: {checkpoint.listed(missing)}")
    convert = families.gpt2_weights if config.model_type == "gpt2" else families.llama_weights
    return theirs, convert(theirs.state_dict())


def require_embeddings(spec: dict[str, Any], vocab_size: int) -> None:
    """Only a special token, which no text gives, may lack one."""
    tokenizer: Any = from_spec(spec)
    for token in range(vocab_size, tokenizer.vocab_size):
        added = tokenizer.vocabulary.added.get(token)
        require(
            added and token not in tokenizer.prompt(added) + tokenizer.end,
            f"its tokenizer has {tokenizer.vocab_size:,} ids, but vocab_size={vocab_size}; see resize_token_embeddings",
        )


def read_settings(theirs: Any, spec: dict[str, Any]) -> dict[str, Any]:
    """What a fine-tune and an export keep of the model's context length and its ways to generate."""
    generation = theirs.generation_config.to_diff_dict()
    ends = files.as_list(generation.get("eos_token_id")) + files.as_list(theirs.config.eos_token_id)
    for key in "transformers_version", "_from_model_config", "suppress_tokens":
        generation.pop(key, None)
    settings = {"context": theirs.config.max_position_embeddings, "ends": ends, "generation": generation}
    return settings if spec.get("bos") is None else settings | {"bos": spec["bos"]}
