"""The standard corpora. A file is downloaded only when the reading gets to it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanocope.cli.errors import require
from nanocope.data.documents import TextFile, json_lines, nonempty, parquet
from nanocope.data.download import download, hub
from nanocope.data.loader import Shard, Tokens
from nanocope.data.output import DOWNLOADS, staged
from nanocope.data.pipeline import Chunk, Config, store
from nanocope.data.source_code import unix_lines
from nanocope.data.split import Document, Plan, divide, given
from nanocope.data.tokenization import named

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
WIKITEXT = "Salesforce/wikitext/resolve/b08601e04326c79dfdd32d625aee71d232d685c3/wikitext-103-raw-v1"
FINEWEB_EDU = "HuggingFaceFW/fineweb-edu/resolve/87f09149ef4734204d70ed1d046ddc9ca3f2b8f9/sample/10BT"
FINEWEB = "kjj0/fineweb10B-gpt2/resolve/main"
CODEPARROT = "codeparrot/codeparrot-clean/resolve/main"


def fetch(config: Config, place: str, names: Iterable[str]) -> Iterator[Path]:
    return (download(f"{hub()}/datasets/{place}/{name}", config.folder / DOWNLOADS) for name in names)


def own_split(config: Config) -> None:
    require(config.val_fraction is None, "this source has its own validation split; drop --val_fraction")


def shakespeare(config: Config) -> Plan:
    text = TextFile(download(SHAKESPEARE, config.folder / DOWNLOADS, SHAKESPEARE_SHA256))
    return divide(lambda _: iter([text]), config.val_fraction or 0.1)


def wikitext103(config: Config) -> Plan:
    def read(split: str, count: int) -> Iterator[str]:
        paths = fetch(config, WIKITEXT, (f"{split}-{i:05}-of-{count:05}.parquet" for i in range(count)))
        return articles(line for path in paths for line in parquet(path, "text"))

    own_split(config)
    return given(lambda: read("train", 2), lambda: read("validation", 1))


def articles(lines: Iterable[str]) -> Iterator[str]:
    """An article starts at " = Title = ". Some formulas look the same, but follow no blank line."""
    article: list[str] = []
    for line in lines:
        title = re.fullmatch(r" = [^=].* = \s*", line)
        if title and any(map(str.strip, article)) and not article[-1].strip():
            yield "".join(article)
            article = []
        article.append(line)
    yield "".join(article)


def fineweb_edu(config: Config) -> Plan:
    def read(skipped: Counter[str]) -> Iterator[Document]:
        for path in fetch(config, FINEWEB_EDU, (f"{i:03}_00000.parquet" for i in range(14))):
            yield from nonempty(parquet(path, "text"), skipped)

    return divide(read, config.val_fraction or 0.01)  # 100M tokens, as fineweb has


def codeparrot(config: Config) -> Plan:
    def read(numbers: Iterable[int]) -> Iterator[str]:
        for path in fetch(config, CODEPARROT, (f"file-{i:012}.json.gz" for i in numbers)):
            yield from map(unix_lines, json_lines(path, "content"))

    own_split(config)
    return given(lambda: read(range(1, 54)), lambda: read([54]))


def copy_fineweb(config: Config) -> None:
    """It comes as GPT-2 tokens, so there is nothing to encode."""
    gpt2 = named("gpt2")

    def chunks() -> Iterator[Chunk]:
        for split, numbers in ("val", [0]), ("train", range(1, 104)):
            room = config.limit
            for path in fetch(config, FINEWEB, (f"fineweb_{split}_{i:06}.bin" for i in numbers)):
                require(Shard(path).header, f"{path} is not an llm.c shard; delete it and run this again")
                tokens = Tokens([Shard(path)], gpt2.vocab_size)
                stop = min(len(tokens), room)
                for start in range(0, stop, 1 << 20):
                    yield split, tokens.read(start, min(start + (1 << 20), stop))
                if not (room := room - stop):
                    break

    own_split(config)
    require(config.tokenizer == "gpt2", "fineweb comes as gpt2 tokens; for another --tokenizer use fineweb_edu")
    with staged(config.folder, config.overwrite) as scratch:
        summary = store(scratch, gpt2, chunks())
    print(f"{config.folder}: {summary}")
