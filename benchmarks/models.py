"""Passes through real models, beside the bare forward pass."""

from importlib import import_module

import numpy as np
import timm
import torch
import transformers
from support import GPT2, SMOLLM, TEXTS, VIT_TINY, image_folder, run_stages, stored

import layerscope as ls
from benchmarks.metrics import VIT_SMALL, keep
from benchmarks.timing import cost, header, line, scratch
from layerscope.config.catalog import METRICS
from layerscope.config.sections import Data, Model
from layerscope.data.samples import load_samples
from layerscope.data.tasks import build_task
from layerscope.models.loading import text_reader
from layerscope.models.reading import Reading
from layerscope.models.subject import Subject
from layerscope.observatories.behaviour import log_probabilities
from layerscope.planning.run import RunPlan
from layerscope.series import Checkpoint
from layerscope.stages import extract, measure

DIGITS = list("0123456789")
PAPER = ["cka", "svcca", "twonn", "token_covariance", "spectrum"]


@torch.no_grad()
def forward(model, batches):
    for batch in batches:
        model(**batch, use_cache=False) if isinstance(batch, dict) else model(batch)


def against(what, ours, bare):
    line(what, ours, bare, f"{ours.seconds / bare.seconds:.2f}x")


def extraction():
    header("Work", "Layerscope", "Bare forward pass", "Ratio")
    with scratch():
        run = {
            "model": {"timm": VIT_SMALL, "device": "cpu"},
            "data": {"images": image_folder("photos", 100, DIGITS)},
            "metrics": PAPER,
        }
        plan = run_stages(run | {"samples": 10}, measure=False)  # imports and downloads
        model, images = (
            timm.create_model(VIT_SMALL, pretrained=True).eval(),
            torch.randn(48, 3, 224, 224),
        )
        best = min(
            (4, 8, 16), key=lambda size: cost(lambda: forward(model, images.split(size)), 0).seconds
        )
        bare = cost(
            lambda: forward(model, [images[:best]] * (1000 // best) + [images[: 1000 % best or 1]])
        )
        ours = cost(lambda: run_stages(run, measure=False))
        plan = ours.result
        against("ViT-S/16, 1,000 images: decoding and extraction", ours, bare)
        for intervals in (False, True):
            again = RunPlan(plan.name, plan.run.model_copy(update={"intervals": intervals}))
            spent = cost(
                lambda p=again: [
                    p.metric_job(name).call(
                        measure.measure, manifests=p.extracted, table=p.table(name)
                    )
                    for name in PAPER
                ],
                0,
            )
            spent.seconds += ours.seconds
            against(
                f"and five metrics, two poolings, intervals {'on' if intervals else 'off'}",
                spent,
                bare,
            )
        keep(stored(plan)["cls"], stored(plan)["label"])
    for name, data in ((SMOLLM, {"task": "modular"}), (GPT2, {"texts": "texts.txt"})):
        with scratch() as folder:
            (folder / "texts.txt").write_text(
                "\n".join(" ".join(TEXTS[i % 40 :][: 1 + i % 4]) for i in range(120))
            )
            plan = run_stages({"model": {"hf": name, "device": "cpu"}, "data": data}, measure=False)
            model, probe = (
                transformers.AutoModel.from_pretrained(name, dtype=torch.float32),
                load_samples(plan.folder / "cache/probe.json"),
            )
            reading, sets = Reading.of(model, probe), [probe, *probe.controls.values()]
            bare = cost(
                lambda m=model, r=reading, s=sets: forward(
                    m, (b.inputs for each in s for b in r.batches(each))
                ),
                10,
            )
            poolings = ["span"] if probe.marks else ["mean", "last"]
            ours = cost(
                lambda r=reading, s=sets, p=poolings: [
                    extract.read(r, each, p, True, "") for each in s
                ],
                10,
            )
            against(
                f"{name}, {'the task and its controls' if probe.marks else '120 texts'}: the pass",
                ours,
                bare,
            )


def capture():
    header("Work", "Layerscope", "Bare forward pass", "Ratio")
    model, images = (
        timm.create_model(VIT_TINY, pretrained=True).eval(),
        [torch.randn(16, 3, 224, 224)] * 6,
    )
    against(
        "`capture`, ViT-tiny, 96 images",
        cost(lambda: ls.capture(model, images), 8),
        cost(lambda: forward(model, images), 8),
    )
    with scratch():
        recorder = ls.Recorder(model, images, "acts")
        against(
            "`Recorder.record`, the same",
            cost(lambda: recorder.record(step=0), 8),
            cost(lambda: forward(model, images), 8),
        )
    small, batch = (
        timm.create_model("vit_tiny_patch16_224", img_size=32, depth=4).eval(),
        torch.randn(100, 3, 32, 32),
    )
    forward(small, [batch])
    for count in (1000, 10_000):
        found = cost(lambda n=count: ls.capture(small, [batch] * (n // 100)), 0)
        result = sum(x.nbytes for x in found.result.values())
        print(f"\n{count:,} samples: {found}, of which the result is {result / 1e6:.0f} MB.")


@torch.no_grad()
def scoring():
    model, task = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32),
        build_task(Data(task="modular")),
    )
    reader, context = text_reader(Model(hf=SMOLLM), model), task.context(task.examples)[0]
    letters = [reader.tokenizer(label)["input_ids"][0] for label in task.labels]
    prompts = [
        reader.tokenizer(context + task.question(given), return_tensors="pt")
        for given, _ in task.queries
    ]
    ours = cost(lambda: log_probabilities(model, reader, task, task.examples))
    plain = cost(
        lambda: np.array(
            [model(**p, logits_to_keep=1).logits[0, 0].log_softmax(0)[letters] for p in prompts]
        )
    )
    header("36 queries, SmolLM2", "One pass each", "Ratio", "Largest difference")
    line(
        ours,
        plain,
        f"{plain.seconds / ours.seconds:.1f}x",
        f"{np.abs(ours.result - plain.result).max():.0e}",
    )


def observatories():
    header("Metric, on ViT-tiny at 64 pixels", "8 samples", "32 samples")
    with scratch():
        model = {"timm": VIT_TINY, "args": {"img_size": 64}, "device": "cpu"}
        plan = run_stages(
            {"model": model, "data": {"images": image_folder("photos", 20)}, "samples": 60},
            measure=False,
        )
        probe = load_samples(plan.folder / "cache/probe.json")
        subject = Subject(
            plan.run.model, Checkpoint(), probe[:32], torch.device("cpu"), spare=lambda: probe[32:]
        )
        for name in ("token_dynamics", "attention", "redundancy", "optimization"):
            observe, settings = (
                import_module(METRICS[name].module).observe,
                METRICS[name].settings().model_dump(exclude={"checkpoints"}),
            )
            line(
                name,
                *(
                    cost(lambda o=observe, s=settings | {"samples": n}: list(o(subject, **s)), 1)
                    for n in (8, 32)
                ),
            )
