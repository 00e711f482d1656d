"""Write a model as a folder that transformers loads, and that `--init_from=hf:FOLDER` reads back."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from nanocope.cli.errors import UserError, extra, require, run
from nanocope.configurator import PathText, configure
from nanocope.data import hub
from nanocope.data.tokenization import Tokenizer, from_spec, tokenizers_package
from nanocope.hf.pretrained import first_names
from nanocope.hf.tokenizer_json import tokenizer_json
from nanocope.model import GPT
from nanocope.training import loading

__all__: list[str] = []

FILES = (  # in the order they appear: the first marks the folder as ours, and nothing loads without the last
    "modeling_nanocope.py",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "config.json",
)
MODELING = '''"""This model is computed by the package nanocope, which must be installed."""

from nanocope.training import wrapper


class NanocopeConfig(wrapper.Config):
    pass


class NanocopeForCausalLM(wrapper.ForCausalLM):
    config_class = NanocopeConfig
'''


@dataclass(kw_only=True)
class ExportConfig(loading.SourceOptions):
    """python export.py --out_dir=RUN --to=FOLDER [--key=value ...]"""

    to: PathText = ""  # a new or empty folder, or an earlier export to replace

    def __post_init__(self) -> None:
        require(self.to, "name the folder to write, as in --to=my-model")


def write(folder: Path, model: GPT, tokenizer: Tokenizer) -> None:
    (folder / "modeling_nanocope.py").write_text(MODELING)
    (folder / "tokenizer.json").write_text(tokenizer_json(tokenizer), "utf-8")
    for name, content in configs(model, tokenizer, folder / "tokenizer.json").items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    weights, path = model.state_dict(), folder / "model.safetensors"
    distinct = {f"gpt.{name}": weights[name] for name in first_names(model).values()}
    try:
        extra("safetensors.torch").save_file(distinct, path, {"format": "pt"})
    except extra("safetensors").SafetensorError as error:
        raise UserError(f"cannot write the weights ({error}); check the disk, or choose another --to") from error
    shutil.copymode(folder / "config.json", path)  # safetensors lets only the owner read it


def configs(model: GPT, tokenizer: Tokenizer, tokenizer_file: Path) -> dict[str, dict[str, Any]]:
    options, eot = model.config, tokenizer.eot
    eot_text = None if eot is None else tokenizers_package().Tokenizer.from_file(str(tokenizer_file)).id_to_token(eot)
    token_ids = {
        "bos_token_id": next(iter(tokenizer.start_ids()), eot),
        "eos_token_id": eot,
        "pad_token_id": eot,
    }
    return {
        "config.json": {
            "model_type": "nanocope",
            "architectures": ["NanocopeForCausalLM"],
            "auto_map": {
                "AutoConfig": "modeling_nanocope.NanocopeConfig",
                "AutoModelForCausalLM": "modeling_nanocope.NanocopeForCausalLM",
            },
            "model_args": asdict(options),
            "nanocope_tokenizer": None if "json" in tokenizer.spec else tokenizer.spec,
            # For transformers and the tools around it. The model reads only model_args.
            "dtype": "float32",
            "vocab_size": options.vocab_size,
            "hidden_size": options.n_embd,
            "num_hidden_layers": options.n_layer,
            "num_attention_heads": options.n_head,
            "max_position_embeddings": options.block_size,
            "tie_word_embeddings": False,
            **token_ids,
        },
        "generation_config.json": {
            "suppress_tokens": list(range(tokenizer.vocab_size, options.vocab_size)) or None,  # padding ids
            **token_ids,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": eot_text,
            "pad_token": eot_text or "<|pad|>",  # transformers gives a new token the next id
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }


def scratch_prefix(folder: Path) -> str:
    return f".{folder.name}.exporting-"


def check_target(folder: Path) -> None:
    """Only an earlier export may be replaced, and not one that has been added to or saved over since."""
    if not folder.exists():
        return
    require(folder.is_dir(), f"to={folder} is a file; name a folder")
    names = {path.name for path in folder.iterdir() if not path.name.startswith(scratch_prefix(folder))}
    foreign = names - set(FILES) if FILES[0] in names else names
    if not foreign and "config.json" in names and "transformers_version" in hub.read_json(folder / "config.json"):
        foreign = {"a model that transformers saved"}
    require(not foreign, f"{folder} holds something else ({min(foreign, default='')}); choose another --to")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give a scratch folder, whose FILES become those of `folder` if all goes well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    place = folder if folder.exists() else folder.parent  # on the same file system
    for stale in place.glob(f"{glob.escape(scratch_prefix(folder))}*"):  # from an export that was killed
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=scratch_prefix(folder), dir=place) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        for name in FILES:  # on the disk before they get their names
            with open(new / name, "r+b") as file:
                os.fsync(file.fileno())
        check_target(folder)
        if folder.exists():  # it may be a mount point or the working folder, so it stays
            (folder / "config.json").unlink(missing_ok=True)
            for name in FILES:
                os.replace(new / name, folder / name)
        else:
            new.rename(folder)


def main(argv: list[str]) -> None:
    cfg = configure(ExportConfig, argv)
    folder = Path(cfg.to).resolve()
    check_target(folder)
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model = loading.restore(state, torch.device("cpu"), recompute=False, **cfg.model_changes)
    with staged(folder) as scratch:
        write(scratch, model, from_spec(state["tokenizer"]))
    print(f"Wrote {state['source']} (step {state['iter_num']}) to {cfg.to}")


if __name__ == "__main__":
    run(main)
