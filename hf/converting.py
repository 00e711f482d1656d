"""A checkpoint as a model and a tokenizer of transformers', which export.py saves and harness.py scores."""

from dataclasses import asdict, replace
from typing import Any

import torch
import transformers

from nanocope.cli.errors import warn
from nanocope.data.tokenization import Tokenizer, from_spec
from nanocope.hf.files import as_list
from nanocope.hf.modeling_nanocope import NanocopeConfig, NanocopeForCausalLM
from nanocope.hf.tokenizer_json import backend_of
from nanocope.model import GPT
from nanocope.training import loading

NO_TOKEN = "<|pad|>"  # pads and ends a text where the vocabulary has no token for that. The model never writes it


def convert(state: dict[str, Any], **changes: Any) -> tuple[Any, Any]:
    gpt = without_padding(loading.restore(state, torch.device("cpu"), recompute=False, **changes))
    options, tokenizer = gpt.config, from_spec(state["tokenizer"])
    context = options.block_size if gpt.wpe is not None else max(options.block_size, options.train_length or 0)
    theirs = convert_tokenizer(tokenizer, context)
    generation = generation_config(tokenizer, theirs)

    own_spec = {key: value for key, value in tokenizer.spec.items() if key not in ("settings", "pretrained")}
    config = NanocopeConfig(
        model_args=asdict(options),
        nanocope_tokenizer=None if "json" in own_spec else own_spec,
        # For transformers and the tools around it. The model reads only model_args.
        vocab_size=options.vocab_size,
        hidden_size=options.n_embd,
        num_hidden_layers=options.n_layer,
        num_attention_heads=options.n_head,
        max_position_embeddings=context,
        bos_token_id=generation.bos_token_id,
        eos_token_id=generation.eos_token_id,
        pad_token_id=generation.pad_token_id,
    )
    model = NanocopeForCausalLM(config, gpt).eval()
    model.generation_config = generation
    return model, theirs


def without_padding(model: GPT) -> GPT:
    """The ids that only round up the vocabulary's size would take a share of every softmax."""
    size, weights = model.config.n_tokens, model.state_dict()
    if size is None or size == model.config.vocab_size:
        return model
    cut = GPT(replace(model.config, vocab_size=size))
    cut.load_state_dict({name: weights[name][tuple(map(slice, x.shape))] for name, x in cut.state_dict().items()})
    return cut


def convert_tokenizer(tokenizer: Tokenizer, context: int) -> Any:
    backend = backend_of(tokenizer)
    end = NO_TOKEN if tokenizer.eot is None else backend.id_to_token(tokenizer.eot)
    settings = {"eos_token": end, "pad_token": end} | tokenizer.spec.get("settings", {})
    if settings.get("bos_token"):  # lm-eval puts it before an empty context, so the model must have seen it there
        settings["bos_token"] = backend.id_to_token(tokenizer.prompt("")[0])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=context,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **settings,
    )


def generation_config(tokenizer: Tokenizer, theirs: Any) -> Any:
    other_ends = sorted(tokenizer.stops - {tokenizer.eot})
    ids = {"eos_token_id": [*as_list(tokenizer.eot), *other_ends] if other_ends else tokenizer.eot}
    if theirs.bos_token_id is not None:
        ids["bos_token_id"] = theirs.bos_token_id
    defaults = {"bos_token_id": tokenizer.prompt("")[0], "pad_token_id": tokenizer.eot}
    config = transformers.GenerationConfig(**defaults | tokenizer.pretrained.get("generation", {}) | ids)
    try:
        config.validate(strict=True)
    except ValueError:  # such as a temperature without do_sample, which it reads but will not save
        warn("transformers finds this model's generation settings invalid, so only its start and end tokens are kept")
        config = transformers.GenerationConfig(**defaults | ids)
    return config
