"""Fetch a file over a connection that may break."""

import hashlib
import os
import re
import time
from pathlib import Path

import requests
from tqdm import tqdm

from nanocope.cli.errors import UserError

PAUSES = (0, 1, 2, 4, 8)  # seconds before each try; a try that gets further starts the list again
TIMEOUT = (10, 60)  # seconds to connect, and between bytes


def hub() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def download(url: str, folder: Path, sha256: str = "") -> Path:
    """The file gets its name only when it is whole. Until then, any call continues it."""
    path = folder / f"{hashlib.sha256(url.encode()).hexdigest()[:8]}-{url.rpartition('/')[2]}"
    part = path.with_name(f"{path.name}.part")
    failures = furthest = 0
    while not path.exists():
        time.sleep(PAUSES[failures])
        try:
            announced = resume(url, part)
            check(part, sha256 or announced)
            part.replace(path)
        except requests.RequestException as error:
            size = part.stat().st_size if part.exists() else 0
            failures, furthest = (0, size) if size > furthest else (failures + 1, furthest)
            status = 0 if error.response is None else error.response.status_code
            if failures == len(PAUSES) or (400 <= status < 500 and status not in (408, 416, 429)):
                cause = f"HTTP {status}" if status else error if type(error) is Wrong else type(error).__name__
                raise UserError(
                    f"cannot download {url}: {cause}; run this again to continue, or give local files"
                ) from error
    return path


class Wrong(requests.RequestException):
    """The server sent something, but not the file."""


def resume(url: str, part: Path) -> str:
    """Add what is missing to `part`. Return its SHA-256 if the server names it, as Hugging Face does."""
    have = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if response.status_code == 416:  # we hold more than there is
            part.unlink()
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", ""):
            raise Wrong("a web page came in its place")
        have = have if response.status_code == 206 else 0  # a server may ignore the range
        total = have + int(response.headers.get("Content-Length", 0))
        part.parent.mkdir(parents=True, exist_ok=True)
        with (
            part.open("ab" if have else "wb") as file,
            tqdm(desc=part.stem, initial=have, total=total, unit="B", unit_scale=True, leave=False) as bar,
        ):
            for chunk in response.iter_content(1 << 16):
                bar.update(file.write(chunk))
    if part.stat().st_size < total:  # urllib3 1.x does not notice
        raise Wrong("it was cut off")
    tags = " ".join(step.headers.get("X-Linked-Etag", "") for step in (*response.history, response))
    return match[0] if (match := re.search("[0-9a-f]{64}", tags)) else ""


def check(part: Path, sha256: str) -> None:
    with part.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if sha256 and digest != sha256:
        part.unlink()
        raise Wrong("its SHA-256 is wrong")
