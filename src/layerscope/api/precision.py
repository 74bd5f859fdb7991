"""Keeping a caller's autocast and TF32 settings away from our products on a GPU."""

import sys
from collections.abc import Callable
from functools import wraps


def at_full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def guarded(*args: P.args, **named: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()):
            return function(*args, **named)
        from layerscope.models.devices import full_precision

        with full_precision(torch.device("cuda")):
            return function(*args, **named)

    return guarded
