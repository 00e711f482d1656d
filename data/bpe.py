"""Train a byte-level BPE vocabulary on a sample of a corpus."""

from collections.abc import Iterable

from nanocope.cli.errors import require
from nanocope.data.tokenization import EOT, Tokenizer
from nanocope.data.vocabulary import HuggingFace, tokenizers_package

SAMPLE = 1 << 24  # the most bytes that the trainer sees, which bounds its memory
STRETCH = 2048  # characters sampled together. It also bounds a word, on whose length the trainer's time depends


def parse_size(name: str) -> int:
    """The 4096 of bpe:4096."""
    size = name.removeprefix("bpe:")
    require(
        size.isdecimal() and 257 <= int(size) <= 1 << 20,
        f"--tokenizer={name} needs a size from 257 (the bytes and end-of-text) to 1048576, as in bpe:4096",
    )
    tokenizers_package()  # missed now, and not after the corpus has been read
    return int(size)


def sample(texts: Iterable[str]) -> list[str]:
    """Stretches at even steps over all the texts. The step doubles whenever the sample grows too large."""
    stretches = (text[i : i + STRETCH] for text in texts for i in range(0, len(text), STRETCH))
    kept: list[str] = []
    step, size = 1, 0
    for number, stretch in enumerate(stretches):
        if number % step == 0:
            kept.append(stretch)
            size += len(stretch.encode())
        if size > SAMPLE:
            kept = kept[::2]
            step *= 2
            size = sum(len(text.encode()) for text in kept)
    return kept


def train(size: int, texts: Iterable[str]) -> Tokenizer:
    """Words are split as GPT-2 splits them. A small corpus may run out of merges before `size`."""
    tokenizers = tokenizers_package()
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[EOT],
        initial_alphabet=byte_level.alphabet(),  # all 256 bytes, so that any text can be encoded
        show_progress=False,
    )
    backend.train_from_iterator(sample(texts), trainer)
    return HuggingFace(backend.get_vocab_size(), backend.token_to_id(EOT), name=f"bpe:{size}", json=backend.to_str())
