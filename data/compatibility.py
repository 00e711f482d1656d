"""Do two tokenizers fit: a checkpoint's and the data's, or those of a mixture's parts?"""

from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, quote, warn
from nanocope.data.tokenization import UNUSED, Tokenizer, from_spec


def for_run(data_spec: dict[str, Any], checkpoint_spec: dict[str, Any]) -> Tokenizer:
    """The tokenizer that a run saves: its checkpoint's, but it starts a text as the data does."""
    own, start = from_spec(checkpoint_spec), data_spec.get("start", [])
    if data_spec.get("one_text") or start == own.start:
        return own
    if not start:
        warn("this data has no start token before its documents, so prompts get none; prepare it again to keep it")
    pretrained = {key: value for key, value in own.pretrained.items() if key != "bos"}
    return from_spec(own.spec | {"start": start, "one_text": False, "pretrained": pretrained})


def same_tokenizer(first_spec: dict[str, Any], second_spec: dict[str, Any]) -> bool:
    """Whether ids mean the same to both, and text gets the same ids, whatever the two are called."""
    if first_spec["eot"] != second_spec["eot"]:
        return False
    keys = ["json"] if "json" in first_spec else ["name", "vocab_size", "chars", "words"]
    if all(first_spec.get(key) == second_spec.get(key) for key in keys):
        return True
    first, second = from_spec(first_spec), from_spec(second_spec)
    tokens = ordinary_tokens(first)
    if tokens != ordinary_tokens(second):
        return False

    # The same tokens may still be merged by other rules. Try them all, with numbers and runs of white space.
    text = b"".join(tokens.values()).decode(errors="ignore")
    known = set(text)
    text += "".join(char for char in "It's 1234567.89,  I'LL\n\n\t\tsay:\r\n    (x)  \n" if char in known)
    return first.encode(text) == second.encode(text)


def ordinary_tokens(tokenizer: Tokenizer) -> dict[int, bytes]:
    tokens = {i: tokenizer.decode_token(i) for i in range(tokenizer.vocab_size) if i != tokenizer.eot}
    return {i: token for i, token in tokens.items() if token != UNUSED}


def require_same_tokenizer(
    checkpoint_spec: dict[str, Any], data_spec: dict[str, Any], data_name: str, checkpoint: str | Path = "CHECKPOINT"
) -> None:
    """`checkpoint` is where the model came from: a file, a run's folder, or a name such as gpt2."""
    if same_tokenizer(checkpoint_spec, data_spec):
        return
    name = checkpoint_spec["name"]
    if name in ("words", "ids"):
        remedy = "choose the task or data that the model was trained on"
    else:
        # A vocabulary that was made from a corpus, or read from a folder, is surest to be found in the checkpoint.
        stored = name.startswith(("char", "bpe:")) or (name.startswith("hf:") and Path(checkpoint).exists())
        flag = "--tokenizer=" + quote(f"like:{checkpoint}" if stored else name)
        remedy = f"prepare the text again: python data/prepare_text.py PATH {flag} --out_dir=data/NEW"
    raise UserError(
        f"the checkpoint's tokenizer ({name}, {checkpoint_spec['vocab_size']:,} ids) differs from that of "
        f"{data_name} ({data_spec['name']}, {data_spec['vocab_size']:,} ids); {remedy}"
    )
