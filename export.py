"""Write a model as a folder that transformers loads, and that `--init_from=hf:FOLDER` reads back."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import PathText, configure
from nanocope.hf import files
from nanocope.training import loading

__all__: list[str] = []

SCRATCH = ".exporting"  # inside the folder, which may be a mount point


@dataclass(kw_only=True)
class ExportConfig(loading.SourceOptions):
    """python export.py --out_dir=RUN --to=FOLDER [--key=value ...]"""

    to: PathText = ""  # a new or empty folder, or an earlier export to replace

    def __post_init__(self) -> None:
        require(self.to, "name the folder to write, as in --to=my-model")


def files_in(folder: Path) -> set[Path]:
    names = {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}
    return {name for name in names if name.parts[0] != SCRATCH}


def check_target(folder: Path) -> None:
    """Only an earlier export may be replaced, and not one that has been saved over since."""
    require(not folder.is_file(), f"to={folder} is a file; name a folder")
    is_ours, config = (folder / "modeling_nanocope.py").exists(), folder / "config.json"
    require(is_ours or not files_in(folder), f"{folder} holds something else; choose another --to")
    is_saved_over = config.exists() and b'"transformers_version"' in config.read_bytes()
    require(not is_saved_over, f"{folder} holds a model that transformers saved; choose another --to")


def write(folder: Path, model: Any, tokenizer: Any) -> None:
    from safetensors import SafetensorError

    tokenizer.save_pretrained(folder)
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise UserError(f"cannot write the weights ({error}); check the disk, or choose another --to") from error
    for weights in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
        shutil.copymode(folder / "config.json", weights)

    config = json.loads((folder / "config.json").read_bytes())
    del config["transformers_version"]  # it comes back if a fine-tuned model is saved over this one
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def move_in(scratch: Path, folder: Path) -> None:
    """Nothing loads without config.json, so the old one goes first and the new one comes last."""
    check_target(folder)
    others = files_in(folder) - files_in(scratch)
    require(not others, f"{folder} also holds {min(others, default='')}; move that, or choose another --to")
    (folder / "config.json").unlink(missing_ok=True)
    for name in sorted(files_in(scratch), key=lambda name: name == Path("config.json")):
        (folder / name).parent.mkdir(exist_ok=True)
        (scratch / name).replace(folder / name)


def main(argv: list[str]) -> None:
    cfg = configure(ExportConfig, argv)
    folder = Path(cfg.to).resolve()
    check_target(folder)
    files.transformers_package()
    from nanocope.hf.converting import convert

    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model, tokenizer = convert(state, **cfg.model_changes)
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)  # from an export that was killed
    try:
        write(folder / SCRATCH, model, tokenizer)
        move_in(folder / SCRATCH, folder)
    finally:
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    print(f"Wrote {state['source']} (step {state['iter_num']}) to {cfg.to}")


if __name__ == "__main__":
    run(main)
