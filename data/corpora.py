"""The standard corpora. A file is downloaded only when the reading gets to it."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import requests

from nanocope.cli.errors import UserError, require
from nanocope.data import hub
from nanocope.data.documents import Texts
from nanocope.data.encoding import Chunk
from nanocope.data.foreign import llmc_header
from nanocope.data.loader import Shard, Tokens
from nanocope.data.output import DOWNLOADS, staged, write
from nanocope.data.pipeline import Config, summarize
from nanocope.data.records import columnar_texts, json_texts
from nanocope.data.report import Report
from nanocope.data.split import Document, Plan, divide, given
from nanocope.data.tokenization import named

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
# Data sets on the Hub, and their revisions.
WIKITEXT = "Salesforce/wikitext", "b08601e04326c79dfdd32d625aee71d232d685c3"
FINEWEB_EDU = "HuggingFaceFW/fineweb-edu", "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
FINEWEB = "kjj0/fineweb10B-gpt2", "main"
CODEPARROT = "codeparrot/codeparrot-clean", "main"
OWN = "the data set's own"


def fetch(config: Config, data_set: tuple[str, str], names: Iterable[str]) -> Iterator[Path]:
    repo, revision = data_set
    for name in names:
        yield hub.download(repo, name, repo_type="dataset", revision=revision, cache_dir=config.folder / DOWNLOADS)


def own_split(config: Config) -> None:
    require(config.val_fraction is None, "this source has its own validation split; drop --val_fraction")


def shakespeare(config: Config, report: Report) -> Plan:
    try:
        response = requests.get(SHAKESPEARE, timeout=60)
        response.raise_for_status()
    except requests.RequestException as error:
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        raise UserError(f"cannot download {SHAKESPEARE}: {cause}; run this again, or give a local file") from error
    intact = hashlib.sha256(response.content).hexdigest() == SHAKESPEARE_SHA256
    require(intact, f"{SHAKESPEARE} came with the wrong SHA-256; run this again, or give a local file")
    document = [response.content.decode()]
    return divide(lambda: [document], config.val_fraction or 0.1)


def wikitext103(config: Config, report: Report) -> Plan:
    def read(split: str, count: int) -> Iterator[Document]:
        names = (f"wikitext-103-raw-v1/{split}-{i:05}-of-{count:05}.parquet" for i in range(count))
        paths = fetch(config, WIKITEXT, names)
        return articles(line for path in paths for line in columnar_texts(path, "text", "Parquet"))

    own_split(config)
    return given(lambda: read("train", 2), lambda: read("validation", 1), OWN)


def articles(lines: Iterable[str]) -> Iterator[Document]:
    """An article starts at " = Title = ". Some formulas look the same, but follow no blank line."""
    article: list[str] = []
    for line in lines:
        title = re.fullmatch(r" = [^=].* = \s*", line)
        if title and any(map(str.strip, article)) and not article[-1].strip():
            yield article
            article = []
        article.append(line)
    yield article


def fineweb_edu(config: Config, report: Report) -> Plan:
    names = [f"sample/10BT/{i:03}_00000.parquet" for i in range(14)]
    fraction = config.val_fraction or 0.01  # 100M tokens, as fineweb has
    return divide(lambda: Texts(report).read(fetch(config, FINEWEB_EDU, names)), fraction)


def codeparrot(config: Config, report: Report) -> Plan:
    def read(numbers: Iterable[int]) -> Iterator[Document]:
        for path in fetch(config, CODEPARROT, (f"file-{i:012}.json.gz" for i in numbers)):
            yield from ([re.sub(r"\r\n?", "\n", text)] for text in json_texts(path, "content", "utf-8"))

    own_split(config)
    return given(lambda: read(range(1, 54)), lambda: read([54]), OWN)


def copy_fineweb(config: Config) -> None:
    """It comes as GPT-2 tokens, so there is nothing to encode."""
    gpt2 = named("gpt2")

    def chunks() -> Iterator[Chunk]:
        for split, numbers in ("val", [0]), ("train", range(1, 104)):
            room = config.limit
            for path in fetch(config, FINEWEB, (f"fineweb_{split}_{i:06}.bin" for i in numbers)):
                header = llmc_header(path)
                require(header, f"{path} is not an llm.c shard; delete {config.folder / DOWNLOADS} and retry")
                tokens = Tokens([Shard(path, "uint16", header)], gpt2.vocab_size)
                stop = min(len(tokens), room)
                for start in range(0, stop, 1 << 20):
                    yield split, tokens.read(start, min(start + (1 << 20), stop))
                room -= stop
                if not room:
                    break

    own_split(config)
    require(config.tokenizer == "gpt2", "fineweb comes as gpt2 tokens; for another --tokenizer use fineweb_edu")
    with staged(config.folder, config.overwrite) as scratch:
        tokens, documents = write(scratch, gpt2, chunks())
    summarize(config.folder, gpt2, tokens, documents)
