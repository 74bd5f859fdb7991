"""Populations of real activations, from which the coverage benchmark draws sets of samples."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np

import layerscope as ls
from benchmarks.timing import ROOT
from layerscope.data.stock import DEBIAN_FASHION

KEPT = ROOT / "results/.benchmark"
SIZE = 10_000
FORTUNES = Path("/usr/share/games/fortunes")
"""From Debian's package `fortunes`: short texts, in one file for each topic."""
TOPICS = "computers cookie definitions people politics science songs-poems work men-women art"
TOPICS += " wisdom zippy knghtbrd linux"
MODELS = {
    "ViT-tiny, cls": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "cls"),
    "ResNet-18, mean": ("resnet18.a1_in1k", "mean"),
    "MiniLM, mean": ("sentence-transformers/all-MiniLM-L6-v2", "mean"),
    "Pythia-70M, mean": ("EleutherAI/pythia-70m", "mean"),
    "Pythia-70M, last": ("EleutherAI/pythia-70m", "last"),
    "DINOv2-small, cls": ("facebook/dinov2-small", "cls"),
}
HELD_OUT = "DINOv2-small, cls"
"""The methods were chosen without looking at this one."""
HEAVY_TAILS = "Student's t, 5 degrees"
NAMES = [*MODELS, HEAVY_TAILS]


@cache
def population(name):
    """An early, a middle and the last block's activations, and the samples' labels."""
    file = KEPT / f"{name}.npz"
    if not file.exists():
        layers, labels = heavy_tails() if name == HEAVY_TAILS else of_model(*MODELS[name])
        KEPT.mkdir(parents=True, exist_ok=True)
        np.savez(file, label=labels, **layers)
    layers = dict(np.load(file))
    return layers, layers.pop("label")


def heavy_tails(width=64):
    """Ten clusters. All features of a sample share one random scale, which makes outliers."""
    rng, labels = np.random.default_rng(0), np.arange(SIZE) % 10
    x = rng.standard_normal((SIZE, width)) + rng.standard_normal((10, width))[labels] / 2
    scale, layers = np.sqrt(5 / rng.chisquare(5, (SIZE, 1))), {}
    for name in ("early", "middle", "last"):
        layers[name] = (x * scale / np.sqrt(np.arange(1, width + 1))).astype(np.float32)
        x = 0.8 * x + 0.6 * rng.standard_normal(x.shape)
    return layers, labels


def of_model(name, pooling):
    import timm
    import transformers

    if "/" in name:
        model = transformers.AutoModel.from_pretrained(name, dtype="float32")
    else:
        model = timm.create_model(
            name, pretrained=True, **{"img_size": 96} if "vit" in name else {}
        )
    if getattr(model, "main_input_name", "") == "input_ids":
        batches, labels = texts(transformers.AutoTokenizer.from_pretrained(name))
    else:
        batches, labels = images(98 if "dino" in name else 96)
    blocks = [x for layer, x in ls.capture(model, batches, pooling).items() if "block" in layer]
    chosen = {"early": blocks[0], "middle": blocks[len(blocks) // 2], "last": blocks[-1]}
    return chosen, labels


def images(size):
    """The test split of Fashion-MNIST, from Debian's package `dataset-fashion-mnist`."""
    import torch

    def read(name, header):
        data = gzip.decompress((DEBIAN_FASHION / f"t10k-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    pixels = torch.tensor(read("images-idx3", 16).reshape(-1, 1, 28, 28) / 127.5 - 1).float()
    batches = (
        torch.nn.functional.interpolate(part, size, mode="bilinear").expand(-1, 3, -1, -1)
        for part in pixels.split(50)
    )
    return batches, read("labels-idx1", 8)


def fortunes(topics):
    """Each text with its topic."""
    return [
        (" ".join(text.split()), topic)
        for topic in topics
        for text in (FORTUNES / topic).read_text(errors="replace").split("\n%\n")
        if len(text.split()) > 2
    ]


def texts(tokenizer):
    every = fortunes(TOPICS.split())
    drawn = [every[i] for i in np.random.default_rng(0).permutation(len(every))[:SIZE]]
    words, labels = zip(*sorted(drawn, key=lambda pair: len(pair[0])), strict=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "pt"}
    starts = range(0, len(words), 50)
    return [tokenizer(list(words[i : i + 50]), **options) for i in starts], np.array(labels)
