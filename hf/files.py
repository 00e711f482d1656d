"""Find a model's files, in a folder or on the Hub, and let transformers read them. None of their code is run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from nanocope.cli.errors import UserError, extra, require

SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]  # configs, chat templates and vocabularies
WEIGHTS = ["model*.safetensors"]
HUB_ADVICE = "Check the name and the connection, and that it has safetensors. A gated model needs HF_TOKEN"


def transformers_package() -> ModuleType:
    wanted = '"transformers>=5.27"'
    transformers = extra("transformers", wanted)
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    require(version >= (5, 27), f"transformers {transformers.__version__} is too old: pip install {wanted}")
    return transformers


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """transformers and the packages behind it raise errors of many types for a bad file, and log pages about it."""
    logging = transformers_package().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot load hf:{source}: {error}") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        is_folder = Path(source).expanduser().is_dir()
        advice = "Check its files; in a clone, run `git lfs pull`" if is_folder else HUB_ADVICE
        raise UserError(f"cannot load hf:{source}: {cause}\n{advice}") from error
    finally:
        logging.set_verbosity(verbosity)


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
    with reading(source):
        folder = find(source, SETTINGS)
        return tokenizer_spec(load_tokenizer(folder), read_config(folder), source)


def load_tokenizer(folder: Path) -> Any:
    transformers = transformers_package()
    names_a_class = read_config(folder).get("model_type") or (folder / "tokenizer_config.json").exists()
    loader = transformers.AutoTokenizer if names_a_class else transformers.PreTrainedTokenizerFast
    # Without its files, a family's class would make up an empty vocabulary.
    found = any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"))
    require(found, "it has no tokenizer.json; a tokenizer's save_pretrained writes one")
    return loader.from_pretrained(folder, trust_remote_code=False)


def tokenizer_spec(theirs: Any, config: dict[str, Any], source: str) -> dict[str, Any]:
    vocab = theirs.get_vocab()
    size = max(vocab.values()) + 1
    settings = theirs.special_tokens_map | {  # for an export
        "extra_special_tokens": [str(token) for token in theirs.extra_special_tokens],
        "chat_template": theirs.chat_template,
    }

    # An export names its bytes, characters, words or tiktoken encoding. That holds unless tokens were added.
    own = config.get("nanocope_tokenizer")
    if own and size == own["vocab_size"] + (own["eot"] is None):
        return own | {"settings": settings}

    ends = as_list(theirs.eos_token_id) + as_list(config.get("eos_token_id"))
    require(not ends or ends[0] < size, f"it ends a text with an id that its tokenizer lacks: {ends[:1]}")
    framed = theirs(max(vocab, key=len), return_special_tokens_mask=True)  # any text that it can encode
    return {
        "name": f"hf:{source}",
        "vocab_size": size,
        "eot": ends[0] if ends else None,
        "start": framed.input_ids[: framed.special_tokens_mask.index(0)],
        "json": theirs.backend_tokenizer.to_str(),
        "settings": settings,
    }


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
