"""Whole studies, through Snakemake and the command line."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import yaml
from support import (
    DINO,
    DISTILBERT,
    GPT2,
    RESNET,
    TINY,
    VIT_TINY,
    digits,
    image_folder,
    snakemake,
    text_table,
    tiny_vit,
    values,
    write_config,
)

import layerscope as ls
from benchmarks.layers import LARGE, LONG, PAPER, SMALL, named, synthetic, ten_classes
from benchmarks.metrics import STORED, table_of
from benchmarks.timing import ROOT, cost, header, line, ratio, scratch

FIRST_RELEASE = "e3f835d"
FIVE = ["cka", "svcca", "twonn", "token_covariance", "spectrum"]


def layerscope_run(*arguments):
    program = Path(sys.executable).with_name("layerscope")
    subprocess.run([program, "run", "study.yaml", *arguments], check=True, capture_output=True)


def interfaces():
    """The tables of every metric of stored activations, with intervals, three ways."""
    header("Layers", "Python", "`snakemake`", "`layerscope run`")
    tables = [f"results/run/metrics/{metric}.csv" for metric in STORED]
    for shape in (SMALL, LARGE):
        layers, labels = synthetic(shape), ten_classes(shape)
        costs = [cost(lambda: [table_of(metric, layers, labels, True) for metric in STORED])]
        for launch in (lambda: snakemake(".", *tables), lambda: layerscope_run(*tables)):
            with scratch() as folder:
                np.savez("layers.npz", label=labels, **layers)
                write_config(folder, {"run": {"activations": "layers.npz", "metrics": STORED}})
                costs.append(cost(launch, 0))
        line(named(shape), *costs)


def long_study():
    """The most samples through the workflow, where all processes' memory counts."""
    header(named(LONG), "Cost")
    with scratch() as folder:
        np.savez("layers.npz", **synthetic(LONG))
        run = {"activations": "layers.npz", "metrics": FIVE[:3], "intervals": False}
        write_config(folder, {"run": run})
        line("CKA, SVCCA and TwoNN, to the report", cost(layerscope_run))
        write_config(folder, {"run": run | {"intervals": True}})
        target = "results/run/metrics/cka.csv"
        limited = cost(lambda: layerscope_run(target, "--set-resources", "measure:mem_mb=1500"))
        line("CKA with intervals, under `mem_mb=1500`", limited)


def training():
    """The default ViT with the paper's five metrics, beside a loop that only trains it."""
    run = yaml.safe_load((ROOT / "config/config.yaml").read_text())["runs"]["vit"] | {
        "metrics": FIVE
    }
    images = torch.tensor(digits()[0][:4000, None] / 127.5 - 1).float()
    labels = torch.tensor(digits()[1][:4000])
    model = timm.create_model(
        run["model"]["timm"], num_classes=10, drop_path_rate=0.1, **run["model"]["args"]
    )
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)

    def bare():
        for _ in range(run["train"]["epochs"]):
            for rows in torch.randperm(4000).split(64):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(
                    model(images[rows]), labels[rows], label_smoothing=0.1
                ).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimiser.step()

    with scratch() as folder:
        write_config(folder, {"vit": run})
        ours, plain = cost(lambda: snakemake(folder)), cost(bare)
    header("Training to report", "Bare training loop", "Ratio")
    line(ours, plain, ratio(ours, plain, 2))


BARE_SCRIPT = """
import sys, timm, torch
from pathlib import Path
from PIL import Image

model = timm.create_model(sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = [transform(Image.open(file).convert("RGB")) for file in Path("photos").glob("*/*")]
with torch.no_grad():
    for batch in torch.stack(images).split(16):
        model(batch)
"""


def start_up():
    """From a config to the report on 100 photos, beside a script that only runs the model."""
    header("`layerscope run`", "Bare script", "Ratio")
    with scratch() as folder:
        image_folder("photos", 25, list("0123"), size=320, suffix="jpg")
        write_config(folder, {"run": {"model": {"timm": VIT_TINY}, "data": {"images": "photos"}}})

        def afresh():
            shutil.rmtree("results", ignore_errors=True)
            layerscope_run()

        command = [sys.executable, "-c", BARE_SCRIPT, VIT_TINY]
        for _ in range(5):  # in turns, since the machine's speed drifts
            bare, ours = cost(lambda: subprocess.run(command, check=True), 0), cost(afresh, 0)
            line(ours, bare, ratio(ours, bare))


def optimization():
    """GPT-2 on 40 short texts, beside release 0.1.0, which is taken from the git history."""
    header("Layerscope", "Release 0.1.0", "Ratio", "Largest eigenvalues", "In release 0.1.0")
    table, costs, eigenvalues = "results/run/metrics/optimization.csv", [], []
    with scratch() as release:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, check=True)
        for source in (ROOT, release):
            with scratch() as folder:
                run = {"model": {"hf": GPT2}, "data": {"texts": text_table("texts.csv")}}
                write_config(folder, {"run": run | {"metrics": ["optimization"]}})
                command = [sys.executable, "-m", "snakemake", "--configfile", "study.yaml", "-c"]
                command += ["all", "-s", source / "Snakefile", table]
                costs.append(
                    cost(lambda: subprocess.run(command, check=True, capture_output=True), 0)
                )
                found = values(pd.read_csv(table), "hessian_eigenvalue")
                eigenvalues.append(", ".join(f"{x:.4g}" for x in found))
    line(*costs, ratio(*costs[::-1]), *eigenvalues)


def routes():
    """Each kind of run, from a short config to its report, through `layerscope run`."""
    import transformers

    photos, texts = {"images": "photos"}, {"texts": "texts.csv"}
    runs = {
        "timm ViT-tiny, 60 images": {"model": {"timm": VIT_TINY}, "data": photos},
        "DINOv2-small, 60 images": {"model": {"hf": DINO}, "data": photos},
        "ResNet-18, 60 images": {"model": {"timm": RESNET}, "data": photos},
        "GPT-2, 40 texts": {"model": {"hf": GPT2}, "data": texts},
        "DistilBERT, 40 texts": {"model": {"hf": DISTILBERT}, "data": texts},
        "3 checkpoint files": {"model": TINY | {"checkpoints": "step_*.pt"}, "data": photos},
        "2 Trainer folders": {
            "model": {"hf": DISTILBERT, "checkpoints": "out/checkpoint-*"},
            "data": texts,
        },
        "3 Recorder files": {"activations": "recorded/*.h5"},
        "3 .npz files of 14 x 1000 x 384": {"activations": "step_*.npz"},
    }
    header("Route", "To the report", "Figures")
    with scratch() as folder:
        image_folder("photos")
        text_table("texts.csv")
        for step in range(3):
            torch.save(tiny_vit(step).state_dict(), f"step_{step}.pt")
            np.savez(f"step_{step}.npz", **synthetic(PAPER))
            ls.Recorder(
                tiny_vit(step),
                [torch.linspace(-1, 1, 76_800).mul(1e3).sin().reshape(100, 3, 16, 16)],
                "recorded",
            ).record(epoch=step)
        model = transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig(dim=32, n_layers=3, n_heads=2, hidden_dim=32)
        )
        arguments = transformers.TrainingArguments(
            "out", max_steps=2, save_steps=1, report_to=[], use_cpu=True
        )
        cost(
            transformers.Trainer(
                model, arguments, train_dataset=[{"input_ids": [5, 6], "label": 1}]
            ).train,
            0,
        )
        for name, run in runs.items():
            shutil.rmtree("results", ignore_errors=True)
            write_config(folder, {"run": run})
            spent = cost(layerscope_run)
            line(name, spent, len(list(folder.glob("results/run/figures/*.png"))))


def sweep():
    """Snakemake's own costs on a long series: a ViT of 12 narrow blocks, for 100 epochs."""
    model = {"timm": TINY["timm"], "args": TINY["args"] | {"depth": 12}}
    run = {
        "model": model,
        "data": {"images": "photos"},
        "train": {"epochs": 100},
        "metrics": [*FIVE, "pca"],
        "samples": 300,
    }
    header("Work", "Cost")
    with scratch() as folder:
        image_folder("photos/train", 5)
        image_folder("photos/val", 100, start=5)
        write_config(folder, {"vit": run | {"train": {"epochs": 100, "seeds": [0, 1, 2, 3, 4]}}})
        line("Dry run of 5 seeds x 100 epochs", cost(lambda: snakemake(folder, "--dry-run")))
        write_config(folder, {"vit": run})
        snakemake(folder, "results/vit/findings.csv")
        line("All figures and the report, 101 checkpoints", cost(lambda: snakemake(folder)))
        line("The finished study, run again", cost(lambda: snakemake(folder)))
        line("Size of the report", f"{Path('results/report.html').stat().st_size / 1e6:.1f} MB")
