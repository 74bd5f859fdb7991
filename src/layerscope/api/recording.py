"""`Recorder`: storing and watching a model's activations from inside your own training loop."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from layerscope.api.capturing import at_least_one
from layerscope.api.models import (
    Names,
    Poolings,
    activations,
    as_names,
    as_poolings,
    undisturbed,
)
from layerscope.api.monitoring import Metrics, Monitor
from layerscope.api.recorded_series import RecordedSeries, weight_sketch
from layerscope.errors import InputError, NotFinite
from layerscope.models.network import Network
from layerscope.models.sample_draw import draw
from layerscope.models.weights import model_hash
from layerscope.settings.base import TOKEN_SAMPLES
from layerscope.storage.activations import Activations, write_activations
from layerscope.storage.series import Checkpoint


class Recorder:
    """Store a model's activations from inside your own training loop, one file per checkpoint.

    A run with ``activations: "folder/*.h5"`` reads the files. Recording leaves the model's mode,
    its gradients and the random state as they were. With several processes, record on one.

    Parameters
    ----------
    model : torch.nn.Module
        The model that you train.
    batches : iterable
        As for `capture`. The Recorder keeps its own copy of a random draw from all the batches, so
        every record sees the same samples, also after a restart.
    folder : str or Path
        Where the files go. The files of an earlier training are moved to a subfolder.
    pooling : str, int, function or list, optional
        One or more poolings, as for `capture`. By default those of ``"cls"``, ``"mean"`` and
        ``"last"`` that suit the model.
    layers : str, int or list, optional
        As for `capture`.
    token_moments : bool
        Whether to store the covariances over tokens, which `token_covariance` and `spectrum` use.
    samples : int
        How many samples to draw.
    token_samples : int
        As for `capture`.
    metrics : str, function or list, optional
        Metrics to compute at each record, as `measure` takes them. With ``"spectrum"``, a layer
        that collapses raises a warning. `tables` holds the results so far.
    log : function, optional
        Called as ``log(values, step)`` after each record, as ``wandb.log`` is. `values` has
        numbers under names like ``spread/mean/block_03``, and 1 or 0 under ``not_finite`` and,
        with ``"spectrum"``, under ``collapse``.

    Examples
    --------
    >>> import timm, torch, layerscope as ls
    >>> model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    >>> recorder = ls.Recorder(model, [torch.randn(8, 3, 32, 32)], "recorded")
    >>> for epoch in range(2):
    ...     print(recorder.record(epoch=epoch))  # and train for an epoch
    recorded/epoch_000.h5
    recorded/epoch_001.h5
    """

    def __init__(
        self,
        model: torch.nn.Module,
        batches: Iterable[Any],
        folder: str | Path,
        pooling: Poolings = None,
        layers: Names = None,
        token_moments: bool = True,
        samples: int = 1000,
        token_samples: int = TOKEN_SAMPLES,
        metrics: Metrics = (),
        log: Callable[[dict[str, float], int], Any] | None = None,
    ) -> None:
        self.model = model
        self.folder = Path(folder)
        self.layers = as_names(layers)
        self.token_moments = token_moments
        self.pooling = as_poolings(pooling)
        self.token_samples = at_least_one(token_samples, "token_samples")
        self._series = RecordedSeries(self.folder)
        with undisturbed(model):
            self._draw = draw(batches, at_least_one(samples, "samples"), model)
        self._monitor = Monitor(metrics, labelled=len(set(self._draw.samples.labels or ())) > 1)
        self._log = log or (lambda values, step: None)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The table of each of the `metrics`, over the records so far. `answer` takes these."""
        return self._monitor.tables

    def callback(self, every: int | None = None) -> Any:
        """Make a callback for ``transformers.Trainer``, which records as training begins and ends.

        Parameters
        ----------
        every : int, optional
            Also record at every multiple of this many steps. By default, after each epoch.
        """
        from layerscope.api.trainer import RecordingCallback

        return RecordingCallback(self.record, every and at_least_one(every, "every"))

    def record(self, *, epoch: int | None = None, step: int | None = None) -> Path | None:
        """Write the model's present activations to a file.

        Parameters
        ----------
        epoch, step : int
            How far training has come. Give one of the two. It names the file.

        Returns
        -------
        Path or None
            The file that was written. If the activations hold NaN or infinity, there is a warning
            in place of a file, and training can go on.
        """
        number, unit = (epoch, "epoch") if step is None else (step, "step")
        if number is None or None not in (epoch, step) or number < 0 or number % 1:
            raise InputError("give either `epoch` or `step`, as a whole number from 0 up.")
        now = Checkpoint(int(number), unit)
        try:
            path = self._write(now)
        except NotFinite as error:
            warnings.warn(f"{error} Nothing was recorded.", stacklevel=2)
            self._log({"not_finite": 1.0}, int(number))
            return None
        series = [file for n, file in self._series.files(unit).items() if n <= number]
        self._log(self._monitor.update(series) | {"not_finite": 0.0}, int(number))
        return path

    def _activations(self, where: str) -> tuple[Activations, Network]:
        try:
            options = self.pooling, self.layers, self.token_moments, where, self.token_samples
            return activations(self.model, self._draw, *options)
        except NotFinite:
            raise
        except InputError:
            # NaN also spoils the experiments on the model, which then blame something else.
            if not all(each.is_meta or each.isfinite().all() for each in self.model.parameters()):
                raise NotFinite(f"{where}: the weights hold NaN or infinity.") from None
            activations(self.model, self._draw, "mean", self.layers, False, where)
            raise

    def _write(self, now: Checkpoint) -> Path:
        identity = self._draw.identity
        with undisturbed(self.model):
            found, network = self._activations(now.name)
        self.pooling = self.pooling or list(found.pooled)  # every record must have the same
        weights = model_hash(network.model)
        provenance: dict[str, Any] = {
            "seed": 0,
            "checkpoint": now.number,
            "unit": now.unit,
            "model": type(network.model).__name__,
            "weights_sha256": weights,
            "weight_sketch": weight_sketch(dict(network.model.named_parameters())),
            "layers": {layer.name: layer.path for layer in network.layers},
            "poolings": list(found.pooled),
        }
        self._series.make_room(now, identity, provenance)
        path = self.folder / f"{now.name}.h5"
        write_activations(path, found, weights, provenance)
        return path
