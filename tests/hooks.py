"""Plain forward hooks: the reference for every activation that is taken from a model."""

import numpy as np
import torch


def hooked(model, modules, *args, **named):
    """What plain forward hooks see."""
    seen = []
    handles = [
        m.register_forward_hook(
            lambda _, __, y: seen.append((y[0] if isinstance(y, tuple) else y).clone())
        )
        for m in modules
    ]
    with torch.no_grad():
        model(*args, **named)
    for handle in handles:
        handle.remove()
    return seen


def close(found, expected):
    np.testing.assert_allclose(
        found, expected, atol=1e-4 * float(np.abs(np.asarray(expected)).max())
    )


def close_as_float32_allows(found, exact, rounded):
    """Pythia's last block magnifies rounding to 1e-4, by an amount that depends on the processor.
    So the allowance beyond 1e-5 is set by how far a plain float32 pass lands from float64."""
    exact, rounded = np.asarray(exact), np.asarray(rounded)
    allowed = 1e-5 * np.abs(exact).max() + 4 * np.abs(rounded - exact).max()
    np.testing.assert_allclose(found, exact, atol=allowed)


def block_values(layers):
    return [x for name, x in layers.items() if name.startswith("block_")]
