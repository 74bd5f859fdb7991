"""Which folder holds a run's checkpoints. A seed that is finished is never trained again."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layerscope.pipeline.planning.inputs import model_files
from layerscope.settings.sections import Model, Train
from layerscope.storage.files import digest, read_json, write_json
from layerscope.storage.hashes import file_hashes

BASELINE: dict[str, object] = {
    "timm": None,
    "args": {},
    "pretrained": False,
    "revision": None,
    "mean": None,
    "std": None,
    "crop": None,
    "epochs": 20,
    "batch_size": 64,
    "lr": 1e-3,
    "min_lr": 1e-6,
    "weight_decay": 0.05,
    "label_smoothing": 0.1,
    "clip_norm": 1.0,
    "drop_path": 0.1,
    "min_crop": 0.8,
    "flip": True,
    "precision": "auto",
    "processes": 1,
}
"""A folder is named by how the settings in effect differ from these, which must never change.

They are not the defaults: when a default changes, so does the name. A new setting is added here
with the value that keeps training as it was.
"""
STARTING_FILES = "starting_files.json"
READ_BY_TIMM = "config.json", ".safetensors", ".bin", ".pt", ".pth", ".tar", ".ckpt", ".npz"


@dataclass(frozen=True)
class Training:
    run_folder: Path
    model: Model
    recipe: Train
    data_key: str

    @cached_property
    def _name(self) -> str:
        """The code is no part of it, so an upgrade keeps the checkpoints."""
        model = self.model.model_dump(include=set(BASELINE))
        recipe = self.recipe.model_dump(exclude={"seeds", "compile"})
        changed = (
            {key: value for key, value in part.items() if (key, value) not in BASELINE.items()}
            for part in (model, recipe)
        )
        return digest(*changed, self.data_key)[:10]

    @cached_property
    def _starting_files(self) -> list[str]:
        """Only the weights and the config count, so that a new README trains nothing."""
        files = model_files(self.model)
        return file_hashes(file for file in files if file.lower().endswith(READ_BY_TIMM))

    def _folder_in(self, run_folder: Path) -> Path:
        """The first local weights to be fine-tuned take the plain name, and are noted there."""
        folder = run_folder / "checkpoints" / self._name
        note = folder / STARTING_FILES
        if note.exists() and read_json(note) != self._starting_files:
            return folder.with_name(digest(self._name, self._starting_files)[:10])
        return folder

    @cached_property
    def folder(self) -> Path:
        return self._folder_in(self.run_folder)

    @cached_property
    def inherited(self) -> Path | None:
        """The same training under another run's name, as after a rename, if this run has none.

        A folder that was moved aside counts as having one: that is how to ask for a new training.
        """
        if any(self.folder.parent.glob(f"{self.folder.name}*")):
            return None
        others = map(self._folder_in, sorted(self.run_folder.parent.glob("*/")))
        progress = {other: len(list(other.glob("seed_*/epoch_*"))) for other in others}
        return max(filter(progress.get, progress), key=progress.__getitem__, default=None)

    @property
    def start_is_unknown(self) -> bool:
        """Whether release 0.1.0 fine-tuned here. It did not note its local starting weights."""
        unnoted = self._starting_files and not (self.folder / STARTING_FILES).exists()
        return bool(unnoted) and any(self.folder.glob("seed_*/epoch_*"))

    def checkpoint(self, seed: int, epoch: int) -> Path:
        return self.folder / f"seed_{seed}/epoch_{epoch:03d}.safetensors"

    def is_finished(self, seed: int) -> bool:
        last = self.checkpoint(seed, self.recipe.epochs)
        return ((self.inherited or self.folder) / last.relative_to(self.folder)).exists()

    def set_up(self) -> None:
        """Take over inherited checkpoints, and note the files that training starts from."""
        if self.inherited:
            scratch = self.folder.with_name(f".{self.folder.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            unwanted = shutil.ignore_patterns(".*", "seed_*.json")
            shutil.copytree(self.inherited, scratch, ignore=unwanted, copy_function=_share)
            scratch.rename(self.folder)
        if self._starting_files and not (self.folder / STARTING_FILES).exists():
            write_json(self.folder / STARTING_FILES, self._starting_files)


def _share(source: str, target: str) -> None:
    """A checkpoint is never written again, so two runs can hold one copy of it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
