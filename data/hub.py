"""Get files from the Hugging Face Hub with its own client, or from a folder that is laid out like a repository."""

import json
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, require


def download(repo: str, name: str, **options: Any) -> Path:
    """The client follows HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE, waits out rate limits and resumes."""
    import huggingface_hub  # training does without it

    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, **options))
    except Exception as error:  # it passes on the errors of whichever HTTP library its version uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"cannot get {name} of {repo} from the Hugging Face Hub ({cause}); check the name and the "
            "connection, set HF_TOKEN if it is private or gated, or give local files"
        ) from error


def model_file(source: str, name: str) -> Path:
    """A file of `source`, which is a folder or else a model's name on the Hub."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        require((folder / name).is_file(), f"{folder} has no {name}; name a model's folder, or its name on the Hub")
        return folder / name
    is_path = source.startswith((".", "~")) or folder.is_absolute() or folder.exists()
    require(not is_path, f"{source} is no folder; hf: takes a model's folder, or its name on the Hub")
    return download(source, name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}); get it again, with `git lfs pull` in a clone") from error
    require(isinstance(content, dict), f"{path} is not a JSON object; get it again")
    return content


def end_of_text(source: str) -> str | int | None:
    """The token or id that the first of a model's config files to name one gives."""
    from huggingface_hub.errors import EntryNotFoundError

    for name in "tokenizer_config.json", "config.json", "special_tokens_map.json":
        try:
            config = read_json(model_file(source, name))
        except UserError as error:
            if error.__cause__ is None or isinstance(error.__cause__, EntryNotFoundError):
                continue  # each of these files is optional
            raise
        token = config.get("eos_token") or config.get("eos_token_id")
        if isinstance(token, dict):
            return token["content"]
        if token is not None:
            return token[0] if isinstance(token, list) else token
    return None
