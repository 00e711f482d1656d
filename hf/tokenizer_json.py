"""Any of our tokenizers as a tokenizer.json, which gives the same ids in the `tokenizers` package."""

import re
from typing import Any

from nanocope.data import tokenization
from nanocope.data.tokenization import EOT, Tokenizer
from nanocope.data.vocabulary import BYTE_OF, HuggingFace, tokenizers_package

UNKNOWN = "<|unknown|>"  # in no vocabulary, so that unknown text is an error, and is not dropped


def backend_of(tokenizer: Tokenizer) -> Any:
    tokenizers = tokenizers_package()
    if isinstance(tokenizer, HuggingFace):
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        if backend.encode("").ids != tokenizer.start:  # it must frame a prompt as we do
            start = [(backend.id_to_token(token), token) for token in tokenizer.start]
            single = [*(name for name, _ in start), "$A"]
            backend.post_processor = tokenizers.processors.TemplateProcessing(single, [*single, "$B"], start)
        return backend

    special = {} if tokenizer.eot is None else {EOT: tokenizer.eot}
    if isinstance(tokenizer, tokenization.Tiktoken):
        encoding = tokenization.encoding(tokenizer.spec["name"])
        special = encoding._special_tokens
        backend = byte_level(encoding._mergeable_ranks, special, encoding._pat_str)
    elif isinstance(tokenizer, tokenization.Bytes):
        backend = byte_level({bytes([byte]): byte for byte in range(256)}, special, r"[\s\S]+")
    elif isinstance(tokenizer, tokenization.Characters):
        vocab = {char: i for i, char in enumerate(tokenizer.spec["chars"])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | special, [], unk_token=UNKNOWN))
        backend.decoder = tokenizers.decoders.Fuse()
    else:  # words, with spaces between them
        vocab = {tokenizer.decode_token(i).decode().removesuffix(" "): i for i in range(tokenizer.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token=UNKNOWN))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    return backend


def byte_level(ranks: dict[bytes, int], special: dict[str, int], pattern: str) -> Any:
    """tiktoken joins any two neighbours that make a token, the lowest id first. So each such pair is a merge."""
    tokenizers, letters = tokenizers_package(), {byte: letter for letter, byte in BYTE_OF.items()}
    vocab = {"".join(letters[byte] for byte in token): rank for token, rank in ranks.items()}
    pairs = ((token[:cut], token[cut:]) for token in sorted(vocab, key=vocab.__getitem__) for cut in range(len(token)))
    merges = [(left, right) for left, right in pairs if left in vocab and right in vocab]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | special, merges, ignore_merges=True))

    pattern = re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern)  # possessive to tiktoken, but a repetition to this package
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, spelling])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
