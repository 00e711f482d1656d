"""Write a model as a folder that transformers loads, and that `--init_from=hf:FOLDER` reads back."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanocope import cope
from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import PathText, configure
from nanocope.hf import files
from nanocope.training import loading

__all__: list[str] = []

FIRST, LAST = (
    "modeling_nanocope.py",
    "config.json",
)  # the one marks a folder as ours, and nothing loads without the other


@dataclass(kw_only=True)
class ExportConfig(loading.SourceOptions):
    """python export.py --out_dir=RUN --to=FOLDER [--key=value ...]"""

    to: PathText = ""  # a new or empty folder, or an earlier export to replace

    def __post_init__(self) -> None:
        require(self.to, "name the folder to write, as in --to=my-model")


def write(folder: Path, model: Any, tokenizer: Any) -> None:
    from safetensors import SafetensorError

    tokenizer.save_pretrained(folder)
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise UserError(f"cannot write the weights ({error}); check the disk, or choose another --to") from error
    for weights in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
        shutil.copymode(folder / LAST, weights)

    config = json.loads((folder / LAST).read_bytes())
    del config["transformers_version"]  # it comes back if a fine-tuned model is saved over this one
    (folder / LAST).write_text(json.dumps(config, indent=2) + "\n")


def scratch_prefix(folder: Path) -> str:
    return f".{folder.name}.exporting-"


def files_in(folder: Path) -> set[str]:
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
    return {name for name in names if not name.startswith(scratch_prefix(folder))}


def check_target(folder: Path) -> None:
    """Only an earlier export may be replaced, and not one that has been saved over since."""
    require(not folder.is_file(), f"to={folder} is a file; name a folder")
    is_ours = (folder / FIRST).exists()
    require(is_ours or not files_in(folder), f"{folder} holds something else; choose another --to")
    is_saved_over = (folder / LAST).exists() and b'"transformers_version"' in (folder / LAST).read_bytes()
    require(not is_saved_over, f"{folder} holds a model that transformers saved; choose another --to")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give a scratch folder, whose files become those of `folder` if all goes well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    place = folder if folder.exists() else folder.parent  # on the same file system
    for stale in place.glob(f"{glob.escape(scratch_prefix(folder))}*"):  # from an export that was killed
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=scratch_prefix(folder), dir=place) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        names = sorted(files_in(new), key=lambda name: (name == LAST, name != FIRST))
        for name in names:  # on the disk before they get their names
            with open(new / name, "r+b") as file:
                os.fsync(file.fileno())
        check_target(folder)
        others = files_in(folder) - set(names)
        require(not others, f"{folder} also holds {min(others, default='')}; move that, or choose another --to")
        if folder.exists():  # it may be a mount point or the working folder, so it stays
            (folder / LAST).unlink(missing_ok=True)
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                os.replace(new / name, folder / name)
        else:
            new.rename(folder)


def main(argv: list[str]) -> None:
    cfg = configure(ExportConfig, argv)
    folder = Path(cfg.to).resolve()
    check_target(folder)
    files.transformers_package()
    from nanocope.hf.converting import convert

    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    require(
        state.get("fingerprints", cope.RELEASED) in (cope.RELEASED, cope.fingerprints()),
        f"{state['source']} was trained with an edited cope.py; export it with that code",
    )
    with staged(folder) as scratch:
        write(scratch, *convert(state, **cfg.model_changes))
    print(f"Wrote {state['source']} (step {state['iter_num']}) to {cfg.to}")


if __name__ == "__main__":
    run(main)
