"""The metrics beside the fastest peers, on equal threads."""

from functools import cache
from importlib import import_module
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from scipy.linalg import subspace_angles
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.preprocessing import scale
from support import snakemake, write_config

import layerscope as ls
from benchmarks.timing import ROOT, cost, header, line, scratch
from layerscope.config.catalog import METRICS
from layerscope.measuring import View
from layerscope.metrics import probe

KEPT = ROOT / "results/.benchmark/vit_small.npz"
PAPER_SHAPE = 1000, [384] * 14
VIT_SMALL = "vit_small_patch16_224.augreg_in21k_ft_in1k"


@cache
def real():
    """14 layers of a pretrained ViT-S/16 on 1,000 digits, and their labels."""
    if not KEPT.exists():
        import timm
        from support import digits

        images, labels = (each[::5] for each in digits())
        small = torch.tensor(images[:, None] / 127.5 - 1, dtype=torch.float32)
        batches = (
            torch.nn.functional.interpolate(b, 224, mode="bilinear").expand(-1, 3, -1, -1)
            for b in small.split(10)
        )
        keep(ls.capture(timm.create_model(VIT_SMALL, pretrained=True), batches), labels)
    layers = dict(np.load(KEPT))
    return layers, layers.pop("label")


def keep(layers, labels):
    KEPT.parent.mkdir(parents=True, exist_ok=True)
    np.savez(KEPT, label=labels, **{name: x for name, x in layers.items() if name != "pos_embed"})


def synthetic(samples, widths):
    """Layers that share a signal with a falling spectrum, each with noise of its own."""
    rng = np.random.default_rng(0)
    shared = (
        rng.standard_normal((samples, 128), np.float32) / np.arange(1, 129, dtype=np.float32) ** 0.5
    )
    return {
        f"block_{i:02d}": shared @ rng.standard_normal((128, d), np.float32)
        + rng.standard_normal((samples, d), np.float32) / 4
        for i, d in enumerate(widths, 1)
    }


def pytorch_cka(layers):
    from cka import cka_from_features

    tensors = [torch.from_numpy(x) for x in layers.values()]
    return cka_from_features(tensors, tensors).numpy()


def feature_space_cka(layers):
    """Kornblith's feature-space formula for each pair. pytorch-cka needs N x N matrices."""
    xs = [x - x.mean(0) for x in layers.values()]
    norm = np.linalg.norm
    return np.array(
        [norm(x.T @ y) ** 2 / (norm(x.T @ x) * norm(y.T @ y)) for x, y in combinations(xs, 2)]
    )


def scipy_svcca(layers):
    def leading(x):
        u, s, _ = np.linalg.svd(x - x.mean(0, dtype=np.float64), full_matrices=False)
        return u[:, : min(np.searchsorted(np.cumsum(s**2) / (s**2).sum(), 0.99) + 1, 50)].copy()

    return np.array(
        [
            np.cos(subspace_angles(a, b)).mean()
            for a, b in combinations(map(leading, layers.values()), 2)
        ]
    )


def upper(frame):
    return frame.to_numpy()[np.triu_indices(len(frame), 1)]


def versus(shape, metric, ours, peer_name, peer, error):
    mine, theirs = cost(ours), cost(peer)
    line(
        shape,
        metric,
        mine,
        peer_name,
        theirs,
        f"{theirs.seconds / mine.seconds:.1f}x",
        f"{error(mine.result, theirs.result):.0e}",
    )


def all_three(shape, layers, twonn_layers=None):
    import reference
    import skdim

    first, second = list(layers.values())[:2]
    few = list(layers.values())[:twonn_layers]
    peer = (
        ("pytorch-cka", pytorch_cka)
        if len(first) <= 5000
        else ("NumPy, per pair", feature_space_cka)
    )
    versus(
        shape,
        "CKA",
        lambda: ls.cka_matrix(layers),
        peer[0],
        lambda: peer[1](layers),
        lambda ours, _: abs(ours.iloc[0, 1] - reference.cka(first, second)),
    )
    versus(
        shape,
        "SVCCA",
        lambda: upper(ls.svcca_matrix(layers)),
        "SVD and SciPy",
        lambda: scipy_svcca(layers),
        lambda a, b: np.abs(a - b).max(),
    )
    name = f"TwoNN ({twonn_layers} layer)" if twonn_layers else "TwoNN"
    versus(
        shape,
        name,
        lambda: np.array([ls.twonn(x) for x in few]),
        "scikit-dimension",
        lambda: np.array([skdim.id.TwoNN().fit(x).dimension_ for x in few]),
        lambda a, b: np.abs(a / b - 1).max(),
    )


COLUMNS = "Layers", "Metric", "Layerscope", "Peer", "Its cost", "Ratio", "Error"


def paper():
    header(*COLUMNS)
    all_three("14 x 1000 x 384, ViT-S", real()[0])
    tokens = np.random.default_rng(0).standard_normal((300, 197, 384), np.float32)

    def einsum():
        z = tokens - tokens.mean(2, keepdims=True, dtype=np.float64)
        return np.einsum("ntd,nsd->ts", z, z) / (len(z) * 383)

    versus(
        "300 x 197 x 384 tokens",
        "Token covariance",
        lambda: ls.token_covariance(tokens),
        "float64 einsum",
        einsum,
        lambda a, b: np.abs(a - b).max(),
    )


def shapes():
    header(*COLUMNS)
    all_three("6 x 200 x 64", synthetic(200, [64] * 6))
    all_three(
        "12 x 2000 x 96 to 768", synthetic(2000, [96] * 2 + [192] * 2 + [384] * 6 + [768] * 2)
    )
    all_three("33 x 500 x 4096", synthetic(500, [4096] * 33))


def large():
    header(*COLUMNS)
    layers = synthetic(50_000, [384] * 14)
    all_three("14 x 50,000 x 384", layers, twonn_layers=1)
    tenth = {name: x[:5000] for name, x in layers.items()}
    print(
        f"\nAt 5,000 samples: CKA {cost(lambda: ls.cka_matrix(tenth))}; SVCCA "
        f"{cost(lambda: ls.svcca_matrix(tenth))}."
    )
    whole = cost(
        lambda: (
            ls.cka_matrix(layers),
            ls.svcca_matrix(layers),
            [ls.twonn(x) for x in layers.values()],
        )
    )
    print(
        f"All three on all layers: {whole.seconds:.0f} s, and {whole.peak / 1e9:.2f} GB in the "
        "whole process."
    )


def intervals():
    """Each metric in this process; and those over three times dearer there, through Snakemake."""
    header("Metric", "Values alone", "With intervals and chance", "Ratio", "In the workflow")
    layers, digit = real()
    ids, names = list(map(str, range(1000))), list(map(str, digit))
    for name, metric in METRICS.items():
        if (
            metric.reads != "activations"
            or set(metric.needs) - {"samples"}
            or name in ("pca", "tsne")
        ):
            continue
        measure, settings = (
            import_module(metric.module).measure,
            metric.settings().model_dump(exclude={"checkpoints"}),
        )
        views = (View(layers, ids, names, each) for each in (False, True))
        plain, full = (
            cost(lambda v=view, m=measure, s=settings: pd.DataFrame(m(v, **s)), 0.5)
            for view in views
        )
        ratio = full.seconds / plain.seconds
        line(
            name, plain, full, f"{ratio:.1f}x", f"{in_the_workflow(name):.1f}x" if ratio > 3 else ""
        )


def in_the_workflow(metric):
    """The same ratio for the metric's table over three checkpoints, start-up included."""
    with scratch() as folder:
        for step in range(3):
            np.savez(f"step_{step}.npz", label=real()[1], **real()[0])
        seconds = []
        for each in (False, True):
            write_config(folder, {"run": {"activations": "*.npz", "intervals": each}})
            snakemake(folder, "results/run/activations/seed_0/part_0.json")
            seconds.append(
                cost(lambda: snakemake(folder, f"results/run/metrics/{metric}.csv"), 0).seconds
            )
    return seconds[1] / seconds[0]


def labels():
    header(*COLUMNS)
    digit = np.unique(real()[1], return_inverse=True)[1]
    for shape, layers, classes in (
        ("14 x 1000 x 384, ViT-S", real()[0], digit),
        ("14 x 5000 x 384", synthetic(5000, [384] * 14), np.arange(5000) % 10),
    ):
        classifier, split = (
            RidgeClassifier(alpha=0.1 * len(classes)),
            PredefinedSplit(probe.folds(classes)),
        )
        versus(
            shape,
            "Probe",
            lambda xs=layers, y=classes: np.array(
                [probe.accuracy(x, y, 0, 0.1).value for x in xs.values()]
            ),
            "scikit-learn",
            lambda xs=layers, y=classes, c=classifier, cv=split: np.array(
                [cross_val_score(c, scale(x.astype(float)), y, cv=cv).mean() for x in xs.values()]
            ),
            lambda a, b: np.abs(a - b).max(),
        )
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        points, members = rng.standard_normal((count, 2)), rng.random(count) < 0.3
        print(
            f"\nS* of {count:,} points: {cost(lambda p=points, m=members: ls.separability(p, m))}."
        )
