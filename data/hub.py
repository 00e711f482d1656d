"""Get a file from the Hugging Face Hub with its own client."""

from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError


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
