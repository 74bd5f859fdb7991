"""The activations that metrics are timed on."""

from functools import cache

import numpy as np
from support import digits

import layerscope as ls
from benchmarks.timing import ROOT

KEPT = ROOT / "results/.benchmark/vit_small.npz"
VIT_SMALL = "vit_small_patch16_224.augreg_in21k_ft_in1k"
PAPER = 1000, [384] * 14
SMALL = 200, [64] * 6
LARGE = 4000, [512] * 8
MIXED = 2000, [96] * 2 + [192] * 2 + [384] * 6 + [768] * 2
WIDE = 500, [4096] * 33
LONG = 50_000, [384] * 14


def named(shape):
    samples, widths = shape
    return f"{len(widths)} x {samples:,} x " + " to ".join(
        map(str, sorted({widths[0], widths[-1]}))
    )


@cache
def real():
    """14 layers of a pretrained ViT-S/16 on 1,000 digits, and their labels."""
    if not KEPT.exists():
        import timm
        import torch

        images, labels = (each[::5] for each in digits())
        small = torch.tensor(images[:, None] / 127.5 - 1, dtype=torch.float32)
        batches = (
            torch.nn.functional.interpolate(b, 224, mode="bilinear").expand(-1, 3, -1, -1)
            for b in small.split(10)
        )
        layers = ls.capture(timm.create_model(VIT_SMALL, pretrained=True), batches)
        del layers["pos_embed"]
        KEPT.parent.mkdir(parents=True, exist_ok=True)
        np.savez(KEPT, label=labels, **layers)
    layers = dict(np.load(KEPT))
    return layers, layers.pop("label")


def synthetic(shape):
    """Layers that share a signal with a falling spectrum, each with noise of its own."""
    rng, (samples, widths) = np.random.default_rng(0), shape
    spectrum = np.arange(1, 129, dtype=np.float32) ** -0.5
    shared = rng.standard_normal((samples, 128), np.float32) * spectrum
    return {
        f"block_{i:02d}": shared @ rng.standard_normal((128, d), np.float32)
        + rng.standard_normal((samples, d), np.float32) / 4
        for i, d in enumerate(widths, 1)
    }


def ten_classes(shape):
    return np.arange(shape[0]) % 10
