"""One seed's checkpoints on disk. A finished checkpoint is never deleted or written again."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from layerscope.errors import InputError
from layerscope.models.weights import weights_hash
from layerscope.storage.checkpoints import damaged
from layerscope.storage.files import atomic


@dataclass(frozen=True)
class Archive:
    folder: Path

    def checkpoint(self, epoch: int) -> Path:
        return self.folder / f"epoch_{epoch:03d}.safetensors"

    def _optimiser(self, epoch: int) -> Path:
        return self.folder / f"optimiser_{epoch:03d}.pt"

    def finished(self, epochs: int) -> int:
        """How many checkpoints there are, counting epoch 0."""
        present = [self.checkpoint(epoch).exists() for epoch in range(epochs + 1)]
        count = [*present, False].index(False)
        if any(present[count:]) or (
            1 < count <= epochs and not self._optimiser(count - 1).exists()
        ):
            raise InputError(
                f"{self.checkpoint(count)} is missing, and training cannot resume from the one "
                f"before. Restore it, or move the folder {self.folder} away to train this seed "
                "again."
            )
        return count

    def optimiser_state(self, epoch: int) -> Any:
        try:
            return torch.load(self._optimiser(epoch), map_location="cpu")
        except (RuntimeError, EOFError) as error:
            raise damaged(self._optimiser(epoch), error) from None

    def add(
        self, epoch: int, weights: dict[str, torch.Tensor], record: dict[str, Any], optimiser: Any
    ) -> None:
        """The optimiser's state goes first, so a checkpoint that exists can always be resumed."""
        if optimiser is not None:
            with atomic(self._optimiser(epoch)) as scratch, scratch.open("wb") as file:
                torch.save(optimiser, file)
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
        with atomic(self.checkpoint(epoch)) as scratch:
            scratch.write_bytes(
                save(weights, {"record": json.dumps(record), "weights": weights_hash(weights)})
            )
        for stale in set(self.folder.glob("optimiser_*.pt")) - {self._optimiser(epoch)}:
            stale.unlink()
