"""Popular models, through `layerscope run` to a CKA table, against plain hooks."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
import timm
import torch
import transformers
from hooks import block_values, close, close_as_float32_allows, hooked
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


def clips():
    """Chirps of 0.6 to 1.5 seconds."""
    times = [np.arange(length) / 16_000 for length in (24_000, 9_600, 16_321, 9_600)]
    return [np.sin(2000 * (i + 1) * t**2).astype(np.float32) for i, t in enumerate(times)]


def test_whisper_leaves_out_the_silence_that_pads_it():
    name = "openai/whisper-tiny"
    model, extract = (
        kind.from_pretrained(name)
        for kind in (
            transformers.WhisperForConditionalGeneration,
            transformers.AutoFeatureExtractor,
        )
    )
    batch = dict(
        extract(clips(), sampling_rate=16_000, return_attention_mask=True, return_tensors="pt")
    )
    batch["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 400 + i] for i in range(4)])
    encoder, decoder = model.model.encoder, model.model.decoder
    outputs = hooked(model, [*encoder.layers, *decoder.layers], **batch)
    lengths = (batch["attention_mask"].sum(1) + 1) // 2
    found = ls.capture(model, [batch], "mean")
    for i in range(4):
        close(
            found[f"block_0{i + 1}"],
            [y[:n].mean(0) for y, n in zip(outputs[i], lengths, strict=True)],
        )
        close(found[f"decoder_block_0{i + 1}"], outputs[4 + i][:, 1:].mean(1))


def test_wav2vec2_through_the_command(here):
    name = "facebook/wav2vec2-base-960h"
    np.savez("clips.npz", *clips())
    Path("audio.py").write_text(
        "import numpy, transformers\n"
        "def batches():\n"
        f"    extract = transformers.AutoFeatureExtractor.from_pretrained('{name}')\n"
        "    return [extract(list(numpy.load('clips.npz').values()), sampling_rate=16_000,\n"
        "        padding=True, return_attention_mask=True, return_tensors='pt')]\n"
    )
    file = through_the_command({"hf": name}, {"python": "audio:batches"})
    model = transformers.AutoModel.from_pretrained(name)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    waves = [extract(x, sampling_rate=16_000, return_tensors="pt")["input_values"] for x in clips()]
    for row, wave in enumerate(waves):
        outputs = hooked(model, model.encoder.layers, wave)
        for found, y in zip(block_values(file["mean"]), outputs, strict=True):
            close(found[row], y[0].mean(0))


def test_both_halves_of_t5_through_the_command(here):
    name, targets = "google-t5/t5-small", [" ".join(text.split()[::-2]) for text in TEXTS]
    pd.DataFrame({"text": TEXTS, "summary": targets}).to_csv("pairs.csv", index=False)
    file = through_the_command({"hf": name}, {"texts": "pairs.csv", "target_column": "summary"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    for row, sample in enumerate(file["sample_id"]):
        i = int(sample.split(":")[0]) - 1
        inputs = tokenizer(TEXTS[i], text_target=targets[i], return_tensors="pt")
        outputs = hooked(model, [*model.encoder.block, *model.decoder.block], **inputs)
        for depth in range(6):
            close(file["mean"][f"block_0{depth + 1}"][row], outputs[depth][0].mean(0))
            close(
                file["mean"][f"decoder_block_0{depth + 1}"][row], outputs[6 + depth][0, 1:].mean(0)
            )


def test_detr_on_photos_of_many_shapes(here):
    name, rng = "facebook/detr-resnet-50", np.random.default_rng(0)
    Path("photos").mkdir()
    for i, shape in enumerate([(40, 130), (130, 40), (44, 130)]):
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(f"photos/{i}.png")
    file = through_the_command({"hf": name}, {"images": "photos"})
    photos = [Image.open(f"photos/{each}") for each in file["sample_id"]]
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    small = {"size": {"shortest_edge": 96, "longest_edge": 320}, "return_tensors": "pt"}
    padded = ls.capture(model, [dict(processor(photos, **small))], "mean")
    names = [f"{half}block_0{i}" for half in ("", "decoder_") for i in range(1, 7)]
    for found, options in ((file["mean"], {"return_tensors": "pt"}), (padded, small)):
        for row, photo in enumerate(photos):
            blocks = [*model.encoder.layers, *model.decoder.layers]
            outputs = hooked(model, blocks, **processor(photo, **options))
            for layer, y in zip(names, outputs, strict=True):
                close(found[layer][row], y[0].mean(0))
