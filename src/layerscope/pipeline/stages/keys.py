"""What a model and a checkpoint add to the key of the work that is done on one checkpoint."""

from pathlib import Path

from layerscope.settings.sections import Model
from layerscope.storage.hashes import files_of
from layerscope.storage.receipts import key_of
from layerscope.storage.series import Checkpoint

ONLY_WHERE_IT_RUNS = {"device", "device_map", "max_memory", "gpus"}


def model_key(model: Model, files: list[Path]) -> str:
    """A hash of the settings and files that decide the activations of every checkpoint."""
    return key_of(model.model_dump(exclude=ONLY_WHERE_IT_RUNS | {"trust_code", "classes"}), files)


def checkpoint_key(checkpoint: Checkpoint) -> str:
    """A hash of a checkpoint's place in the series and its content, wherever its files are."""
    files = files_of(checkpoint.path) if checkpoint.path else []
    return key_of((checkpoint.name, checkpoint.commit), files)
