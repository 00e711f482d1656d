"""A model in Hugging Face's format, from the Hub or a folder, as what a best.pt holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nanocope import cope
from nanocope.cli.errors import require
from nanocope.data.tokenization import named
from nanocope.hf import families, files
from nanocope.hf.families import Options, Weights
from nanocope.model import GPTConfig
from nanocope.training.checkpoint import listed

MASKS = ".attn.bias", ".attn.masked_bias"  # constants, which older files of GPT-2 hold among the weights


def load(source: str) -> dict[str, Any]:
    """The original model. `source` is a folder or a name on the Hub."""
    with files.reading(source):
        folder = files.find(source, files.SETTINGS)
        config, options = read_config(folder)  # refusals come before the large download
        tokenizer = files.load_tokenizer(folder)
        spec = files.tokenizer_spec(tokenizer, config.to_dict(), source)
        require_embeddings(tokenizer, spec, config.vocab_size)
        theirs, weights = read_model(files.find(source, files.SETTINGS + files.WEIGHTS), config)

    if config.model_type != "nanocope":
        options["tie_embeddings"] = "lm_head.weight" not in weights
        options["bias"] = any(name.endswith(".bias") for name in weights)
    if "json" in spec:  # as in transformers, an id that the tokenizer lacks is an output too
        spec["vocab_size"] = max(spec["vocab_size"], options["n_tokens"] or config.vocab_size)
    spec["pretrained"] = generation_settings(theirs, tokenizer)
    state = {"model": weights, "model_args": options, "iter_num": 0, "config": {}, "tokenizer": spec}
    is_released = getattr(config, "nanocope_code", "released") == "released"  # else only this very code has loaded it
    return state | {"fingerprints": cope.RELEASED if is_released else cope.fingerprints()}


def load_gpt2(name: str) -> dict[str, Any]:
    """OpenAI's GPT-2 with a CoPE table of zeros, which adds nothing to the attention."""
    state = load(f"openai-community/{name}")
    config = GPTConfig(**state["model_args"] | {"pos": "cope+abs"})
    table = torch.zeros(config.npos, config.head_size)
    state["model"] |= {f"h.{layer}.attn.cope.pos_emb": table for layer in range(config.n_layer)}
    return state | {"model_args": asdict(config), "tokenizer": named("gpt2").spec}


def read_config(folder: Path) -> tuple[Any, Options]:
    """transformers' config, and our options."""
    written = files.read_config(folder)
    require(written.get("model_type"), "it has no config.json with a model_type")
    families.only(written, "model_type", *families.MODEL_TYPES, "nanocope")
    for key in "quantization_config", "quantization", "compression_config":
        require(not written.get(key), f"it is quantised ({key}); use the model that it was made from")
    if written["model_type"] == "nanocope":
        from nanocope.hf import wrapper

        return wrapper.Config.from_pretrained(folder), written["model_args"]
    require(not written.get("auto_map"), "it is computed by code of its own (auto_map), which is never run")
    config = files.transformers_package().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    convert = families.gpt2_options if config.model_type == "gpt2" else families.llama_options
    return config, asdict(GPTConfig(**convert(config.to_dict())))


def read_model(folder: Path, config: Any) -> tuple[Any, Weights]:
    """transformers' model, and its weights under our names."""
    from nanocope.hf import wrapper

    is_ours = config.model_type == "nanocope"
    loader = wrapper.ForCausalLM if is_ours else files.transformers_package().AutoModelForCausalLM
    theirs, report = loader.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        attn_implementation="eager",  # a config may name a kernel on the Hub, which transformers would run
        ignore_mismatched_sizes=True,  # they are refused below, by name
        output_loading_info=True,
    )
    spare = [name for name in report["unexpected_keys"] if not name.endswith(MASKS)]
    unfit, missing = [name for name, *_ in report["mismatched_keys"]], report["missing_keys"]
    require(not spare, f"it has weights that its config has no place for: {listed(spare)}")
    require(not unfit, f"it has weights of other shapes than its config says: {listed(unfit)}")
    if is_ours:  # what is missing may be new in model.py, and a fine-tune can start it afresh
        return theirs, {name: x for name, x in theirs.gpt.state_dict().items() if f"gpt.{name}" not in missing}
    require(not missing, f"it lacks weights that its config calls for: {listed(missing)}")
    convert = families.gpt2_weights if config.model_type == "gpt2" else families.llama_weights
    return theirs, convert({name: x.data for name, x in theirs.named_parameters()})  # a tied head is left out


def require_embeddings(tokenizer: Any, spec: dict[str, Any], vocab_size: int) -> None:
    """Only a special token that no text gets, such as the padding, may lack one."""
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    unused = special - {spec["eot"], *spec.get("start", [])}
    message = f"its tokenizer has {len(tokenizer):,} ids, but vocab_size={vocab_size}; see resize_token_embeddings"
    require(unused.issuperset(range(vocab_size, len(tokenizer))), message)


def generation_settings(model: Any, tokenizer: Any) -> dict[str, Any]:
    """How the model begins, ends and draws a text. A fine-tune and an export keep that."""
    generation = model.generation_config.to_diff_dict()
    ends = files.as_list(generation.get("eos_token_id")) + files.as_list(model.config.eos_token_id)
    for key in "transformers_version", "_from_model_config", "suppress_tokens":
        generation.pop(key, None)
    settings = {"ends": ends, "generation": generation}
    if tokenizer.bos_token_id is not None:  # it may be declared, and yet not be added to a text
        settings["bos"] = tokenizer.bos_token_id
    return settings
