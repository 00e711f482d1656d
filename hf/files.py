"""Find a model's files, in a folder or on the Hub, and let transformers read them. None of their code is run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from nanocope.cli.errors import UserError, extra, require

SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]  # configs, chat templates and vocabularies
WEIGHTS = ["model*.safetensors"]


def transformers_package() -> ModuleType:
    wanted = '"transformers>=5"'
    transformers = extra("transformers", wanted)
    require(int(transformers.__version__.partition(".")[0]) >= 5, f"transformers is too old: pip install {wanted}")
    return transformers


@contextlib.contextmanager
def reading(source: str | Path) -> Iterator[None]:
    """transformers, the Hub's client and the packages behind them raise errors of many types for a bad file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        if not isinstance(error, UserError):
            cause = f"{type(error).__name__}: {cause}\nCheck the name, the connection and HF_TOKEN"
            cause += "; in a clone, run `git lfs pull`"
        raise UserError(f"cannot load {source}: {cause}") from error


def find(source: str, patterns: list[str]) -> Path:
    """A folder with all such files. Given a name, transformers would take a failed download for an absent file."""
    folder = Path(source).expanduser()
    if source and folder.is_dir():
        return folder
    is_path = source.startswith((".", "~")) or folder.is_absolute() or folder.exists()
    require(not is_path, "it is no folder; hf: takes a model's folder or its name on the Hub")
    return Path(extra("huggingface_hub").snapshot_download(source, allow_patterns=patterns))


def read_config(folder: Path) -> dict[str, Any]:
    """config.json as it is written, or nothing."""
    return transformers_package().PreTrainedConfig.get_config_dict(folder)[0]


def read_tokenizer(source: str) -> dict[str, Any]:
    """Its spec."""
    transformers = transformers_package()
    with reading(f"hf:{source}"):
        folder = find(source, SETTINGS)
        config = read_config(folder)
        names_a_class = config.get("model_type") or (folder / "tokenizer_config.json").exists()
        loader = transformers.AutoTokenizer if names_a_class else transformers.PreTrainedTokenizerFast
        theirs = loader.from_pretrained(folder, trust_remote_code=False)
        # Without its files, a family's class makes up an empty vocabulary.
        found = any((folder / name).exists() for name in ("tokenizer.json", *theirs.vocab_files_names.values()))
        require(found and theirs.is_fast, "it has no tokenizer.json; a tokenizer's save_pretrained writes one")

    # An export names its bytes, characters, words or tiktoken encoding, which hold unless they were added to.
    size, own = max(theirs.get_vocab().values()) + 1, config.get("nanocope_tokenizer")
    if own and size == own["vocab_size"] + (own["eot"] is None) and not theirs.chat_template:
        return own

    encoded = theirs("a", return_special_tokens_mask=True)
    ends = as_list(theirs.eos_token_id) + as_list(config.get("eos_token_id"))
    require(not ends or ends[0] < size, f"hf:{source} ends a text with an id that its tokenizer lacks: {ends[:1]}")
    settings = theirs.special_tokens_map | {
        "extra_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "chat_template": theirs.chat_template,
    }
    return {
        "name": f"hf:{source}",
        "vocab_size": size,
        "eot": ends[0] if ends else None,
        "start": encoded.input_ids[: [*encoded.special_tokens_mask, 0].index(0)],
        "json": theirs.backend_tokenizer.to_str(),
        "settings": settings,
    }


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
