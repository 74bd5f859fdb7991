"""The geometry of a transformer's representations, across depth and training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "Recorder",
    "capture",
    "cka",
    "cka_matrix",
    "load",
    "participation_ratio",
    "separability",
    "svcca",
    "svcca_matrix",
    "token_coupling",
    "token_covariance",
    "twonn",
]

if TYPE_CHECKING:
    from layerscope.api import (
        cka,
        cka_matrix,
        participation_ratio,
        separability,
        svcca,
        svcca_matrix,
        token_coupling,
        token_covariance,
        twonn,
    )
    from layerscope.recording import Recorder, capture
    from layerscope.results import load


def __getattr__(name: str) -> Any:
    # Lazy, because Snakemake's launcher imports this package without NumPy or torch installed.
    if name not in __all__:
        raise AttributeError(f"module 'layerscope' has no attribute {name!r}")
    home = {"Recorder": "recording", "capture": "recording", "load": "results"}.get(name, "api")
    return getattr(import_module(f"layerscope.{home}"), name)
