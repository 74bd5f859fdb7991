"""See how a transformer's representations change across depth and training, and whether it is real.

    layers = layerscope.capture(model, batches)    # {layer name: N x D}
    table = layerscope.measure(layers, "cka")      # values with 95% intervals and chance levels
    layerscope.plot(table)

`list_metrics` shows what can be measured, and `measure` also takes a function of your own.
`difference` says whether two values differ, and `answer` which layer is best, which blocks can be
pruned, whether training collapsed and what changed most.
`Recorder` stores activations during training, and `load` reads the results of the workflow.
The remaining functions return bare values, without intervals.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from layerscope.api.answering import answer
    from layerscope.api.capturing import capture
    from layerscope.api.differences import difference
    from layerscope.api.functions import (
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
    from layerscope.api.measuring import list_metrics, measure
    from layerscope.api.plotting import plot
    from layerscope.api.recording import Recorder
    from layerscope.api.results import load

__all__ = [
    "Recorder",
    "answer",
    "capture",
    "cka",
    "cka_matrix",
    "difference",
    "list_metrics",
    "load",
    "measure",
    "participation_ratio",
    "plot",
    "separability",
    "svcca",
    "svcca_matrix",
    "token_coupling",
    "token_covariance",
    "twonn",
]
_MODULES = {
    "Recorder": "recording",
    "answer": "answering",
    "capture": "capturing",
    "difference": "differences",
    "list_metrics": "measuring",
    "load": "results",
    "measure": "measuring",
    "plot": "plotting",
}


def __getattr__(name: str) -> object:
    # Lazy, because Snakemake's launcher imports this package without NumPy or torch installed.
    if name not in __all__:
        raise AttributeError(f"module 'layerscope' has no attribute {name!r}")
    return getattr(import_module(f"layerscope.api.{_MODULES.get(name, 'functions')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__doc__", "__version__"]
