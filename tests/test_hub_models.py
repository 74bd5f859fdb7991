"""Popular models, through `layerscope run` to a CKA table, against plain hooks."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import timm
import torch
import transformers
from hooks import block_values, close_as_float32_allows, hooked
from PIL import Image
from support import TEXTS, image_folder, read_h5, text_table, values, write_config

import layerscope as ls

pytestmark = [pytest.mark.models, pytest.mark.hub]
BERT, DISTILBERT = "encoder.layer", "transformer.layer"
TEXT_MODELS = {
    "google-bert/bert-base-uncased": BERT,
    "FacebookAI/roberta-base": BERT,
    "FacebookAI/xlm-roberta-base": BERT,
    "distilbert/distilbert-base-uncased": DISTILBERT,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": DISTILBERT,
    "dslim/bert-base-NER": BERT,
    "sentence-transformers/all-MiniLM-L6-v2": BERT,
    "sentence-transformers/all-mpnet-base-v2": BERT,
    "openai-community/gpt2": "h",
    "distilbert/distilgpt2": "h",
    "EleutherAI/pythia-70m": "layers",
    "HuggingFaceTB/SmolLM2-135M": "layers",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "layers",
    "google-t5/t5-small": "block",
}
IMAGE_MODELS = {
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": "Block",
    "timm/resnet18.a1_in1k": "BasicBlock",
    "microsoft/resnet-50": "ResNetBottleNeckLayer",
    "google/vit-base-patch16-224": "ViTLayer",
    "facebook/dinov2-small": "Dinov2Layer",
}


def through_the_command(model, data):
    run = {"model": model, "data": data, "samples": 8, "pooling": "mean", "token_moments": False}
    write_config(".", {"run": run})
    program = Path(sys.executable).with_name("layerscope")
    subprocess.run([program, "run", "study.yaml", "results/run/metrics/cka.csv"], check=True)
    return read_h5("results/run/activations/seed_0/model.h5")


def check(file, pooled):
    """`pooled(dtype)` gives each block's vectors from plain hooks."""
    rounded, exact = pooled(torch.float32), pooled(torch.float64)
    for found, *expected in zip(block_values(file["mean"]), exact, rounded, strict=True):
        close_as_float32_allows(found, *expected)
    table = ls.load("results/run")["cka"]
    for i, block in enumerate(exact, 1):
        found = values(table, "cka", layer_a="block_01", layer_b=f"block_{i:02d}")
        assert found == pytest.approx([reference.cka(exact[0], block)], abs=1e-4)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(here, name):
    file = through_the_command({"hf": name}, {"texts": text_table("texts.csv")})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    model, first = (
        (model.encoder, 0) if "t5" in name else (model, 1)
    )  # T5 has no token to leave out
    texts = [TEXTS[int(each.split(":")[0]) - 1] for each in file["sample_id"]]
    singles = [torch.tensor([tokenizer(text)["input_ids"]]) for text in texts]
    assert len({ids.shape for ids in singles}) > 2

    def pooled(dtype):
        blocks = model.to(dtype).get_submodule(TEXT_MODELS[name])
        means = [[y[0, first:].mean(0) for y in hooked(model, blocks, ids)] for ids in singles]
        return np.array(means).swapaxes(0, 1)

    check(file, pooled)


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_model(here, name):
    library = "timm" if name.startswith("timm/") else "hf"
    file = through_the_command({library: name}, {"images": image_folder("photos", 3)})
    photos = [Image.open(f"photos/{each}").convert("RGB") for each in file["sample_id"]]
    if library == "timm":
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = torch.stack([transform(photo) for photo in photos])
    else:
        model = transformers.AutoModel.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        images = processor(photos, return_tensors="pt")["pixel_values"]
    blocks = [module for module in model.modules() if type(module).__name__ == IMAGE_MODELS[name]]

    def pooled(dtype):
        outputs = hooked(model.to(dtype), blocks, images.to(dtype))
        return [(y.mean((2, 3)) if y.ndim == 4 else y[:, 1:].mean(1)).numpy() for y in outputs]

    check(file, pooled)
