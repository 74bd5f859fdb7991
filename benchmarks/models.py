"""Passes through real models, beside the bare forward pass."""

from importlib import import_module

import numpy as np
import timm
import torch
import transformers
from support import (
    DISTILBERT,
    GPT2,
    RESNET,
    SMOLLM,
    TEXTS,
    VIT_TINY,
    image_folder,
    run_job,
    run_stages,
)

import layerscope as ls
from benchmarks.layers import VIT_SMALL
from benchmarks.timing import Cost, cost, header, line, ratio, scratch
from layerscope.data.sample_files import load_samples
from layerscope.data.tasks import build_task
from layerscope.metrics.interface.catalog import METRICS
from layerscope.metrics.model.behaviour import log_probabilities
from layerscope.models.batches import Batch
from layerscope.models.inspection import inspect
from layerscope.models.loading import text_reader
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.reading import Reading
from layerscope.pipeline.planning.run import RunPlan
from layerscope.settings.sections import Data, Model
from layerscope.storage.series import Checkpoint

COLUMNS = "Work", "Layerscope", "Bare forward pass", "Ratio"
DIGITS = list("0123456789")
PAPER = ["cka", "svcca", "twonn", "token_covariance", "spectrum"]


@torch.no_grad()
def forward(model, batches):
    for batch in batches:
        model(**batch, use_cache=False) if isinstance(batch, dict) else model(batch)


def against(what, ours, bare):
    line(what, ours, bare, ratio(ours, bare, 2))


def extraction():
    header(*COLUMNS)
    with scratch():
        run = {
            "model": {"timm": VIT_SMALL, "device": "cpu"},
            "data": {"images": image_folder("photos", 100, DIGITS)},
            "metrics": PAPER,
        }
        cost(lambda: run_stages(run | {"samples": 10}, measure=False), 0)  # imports and downloads
        model = timm.create_model(VIT_SMALL, pretrained=True).eval()
        images = torch.randn(48, 3, 224, 224)
        sizes = 4, 8, 12, 16, 24
        best = min(
            sizes, key=lambda size: cost(lambda: forward(model, images.split(size)), 0).seconds
        )

        def half():
            return cost(
                lambda: forward(model, torch.split(images[:1].expand(500, -1, -1, -1), best))
            )

        before, ours, metrics = half(), cost(lambda: run_stages(run, measure=False)), {}
        for intervals in (False, True):
            plan = RunPlan("run", ours.result.run.model_copy(update={"intervals": intervals}))
            metrics[intervals] = cost(lambda: [measured(plan, name) for name in PAPER], 0)
        # Half of the bare pass comes before and half after, so that the machine's drift cancels.
        bare = Cost(before.seconds + half().seconds, before.memory, None)
    against("ViT-S/16, 1,000 images: decoding and extraction", ours, bare)
    for intervals, what in (
        (False, "the paper's five metrics, on two poolings"),
        (True, "intervals and chance levels too"),
    ):
        total = ours.seconds + metrics[intervals].seconds
        against(
            f"With {what}", Cost(total, max(ours.memory, metrics[intervals].memory), None), bare
        )


def measured(plan, metric):
    run_job(plan.metric_job(metric))


def language():
    header(*COLUMNS)
    for name, data in ((SMOLLM, {"task": "modular"}), (GPT2, {"texts": "texts.txt"})):
        with scratch() as folder:
            (folder / "texts.txt").write_text(
                "\n".join(" ".join(TEXTS[i % 40 :][: 1 + i % 4]) for i in range(120))
            )
            run = {"model": {"hf": name, "device": "cpu"}, "data": data}
            plan = cost(lambda: run_stages(run, measure=False), 0).result
            model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
            probe = load_samples(plan.folder / "cache/probe.json")
            reading, sets = Reading.of(model, probe), [probe, *probe.controls.values()]
            inputs = [batch.inputs for each in sets for batch in reading.batches(each)]
            poolings = ["span"] if probe.marks else ["mean", "last"]
            bare = cost(lambda: forward(model, inputs), 10)
            ours = cost(lambda: reading.activations(probe, poolings, True), 10)
            against(
                f"{name}, {'the task and its controls' if probe.marks else '120 texts'}: the pass",
                ours,
                bare,
            )


def capture():
    header(*COLUMNS)
    cases = {
        "ViT-tiny, 96 images": (timm.create_model(VIT_TINY), [torch.randn(16, 3, 224, 224)] * 6),
        "4 blocks, 10,000 images of 32 pixels": (
            timm.create_model(VIT_TINY, img_size=32, depth=4),
            [torch.randn(100, 3, 32, 32)] * 100,
        ),
    }
    for case, (model, images) in cases.items():
        bare = cost(lambda: forward(model.eval(), images), 6)
        against(f"`capture`, {case}", cost(lambda: ls.capture(model, images), 6), bare)
        with scratch():
            recorder = ls.Recorder(model, images, "acts", samples=10_000)
            against("`Recorder.record`, the same", cost(lambda: recorder.record(step=0), 6), bare)


def products():
    """`capture` beside the plain pass, both at the batch size that is best for the plain pass."""
    header("Model", "`capture`", "Plain pass", "Ratio", "Largest relative error")
    ids = torch.randint(1000, 20_000, (64, 64), generator=torch.Generator().manual_seed(0))
    for name, inputs in (
        (VIT_SMALL, torch.randn(64, 3, 224, 224)),
        (DISTILBERT, ids),
        (SMOLLM, ids),
    ):
        model = (
            transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
            if inputs is ids
            else timm.create_model(name, pretrained=True).eval()
        )

        def batches(size, count=None):
            return [{"input_ids": x} if inputs is ids else x for x in inputs[:count].split(size)]

        best = min(
            (4, 8, 16), key=lambda n: cost(lambda: forward(model, batches(n, 16)), 1).seconds
        )
        plain = cost(lambda: forward(model, batches(best)), 6)
        ours = cost(lambda: ls.capture(model, batches(best), "mean"), 6)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            exact = ls.capture(model, batches(best, best), "mean")
        error = max(
            np.linalg.norm(ours.result[layer][:best] - x) / np.linalg.norm(x)
            for layer, x in exact.items()
        )
        line(name, ours, plain, ratio(ours, plain, 2), f"{error:.0e}")


def inspection():
    """What `capture` does before its pass: the experiments and the checks."""
    header("Model", "Experiments and checks", "One sample's forward pass")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    texts = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    images = {"": torch.randn(16, 3, 224, 224)}
    for name, inputs in (
        (VIT_TINY, images),
        (RESNET, images),
        (DISTILBERT, texts),
        (SMOLLM, texts),
    ):
        model = (
            timm.create_model(name).eval()
            if inputs is images
            else transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        )
        batch = Batch.of(inputs)
        one = batch.take([0])
        plain = cost(lambda: forward(model, [one.main if inputs is images else one.inputs]), 2)
        line(name, cost(lambda: inspect(model, [batch]), 2), plain)


def tokens():
    header("`pooling: none` on distilgpt2", "`capture`", "Ratio to `mean`", "CKA", "With intervals")
    model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")
    for count in (16, 256):
        ids = torch.randint(50_000, (count, 64), generator=torch.Generator().manual_seed(0))
        pooled, each = (
            cost(lambda: ls.capture(model, ids.split(16), p), 3) for p in ("mean", "none")
        )
        line(
            f"{count} texts, {len(each.result.sample_ids):,} tokens kept",
            each,
            ratio(each, pooled, 2),
            *(
                cost(lambda: ls.measure(each.result, "cka", intervals=on), 1)
                for on in (False, True)
            ),
        )


@torch.no_grad()
def scoring():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    task = build_task(Data(task="modular"))
    reader, context = text_reader(Model(hf=SMOLLM), model), task.context(task.examples)[0]
    letters = [reader.tokenizer(label)["input_ids"][0] for label in task.labels]
    prompts = [
        reader.tokenizer(context + task.question(given), return_tensors="pt")
        for given, _ in task.queries
    ]
    network = Reading.of(model, reader.task(task)).network
    ours = cost(lambda: log_probabilities(network, reader, task, task.examples))
    plain = cost(
        lambda: np.array(
            [model(**p, logits_to_keep=1).logits[0, 0].log_softmax(0)[letters] for p in prompts]
        )
    )
    header("36 queries, SmolLM2", "One pass each", "Ratio", "Largest difference")
    line(
        ours,
        plain,
        ratio(plain, ours),
        f"{np.abs(ours.result - plain.result).max():.0e}",
    )


def model_metrics():
    header("Metric, on ViT-tiny at 64 pixels", "8 samples", "32 samples")
    with scratch():
        model = {"timm": VIT_TINY, "args": {"img_size": 64}, "device": "cpu"}
        run = {"model": model, "data": {"images": image_folder("photos", 20)}, "samples": 60}
        plan = cost(lambda: run_stages(run, measure=False), 0).result
        probe = load_samples(plan.folder / "cache/probe.json")
        measured = MeasuredModel.of_checkpoint(
            plan.run.model,
            Checkpoint(),
            probe[:32],
            [torch.device("cpu")],
            spare=lambda: probe[32:],
        )
        passes = ([b.main for b in measured.reading.batches(probe[:n])] for n in (8, 32))
        line(
            "Bare forward pass",
            *(cost(lambda: forward(measured.loaded.module, batches), 1) for batches in passes),
        )
        for name in ("token_dynamics", "attention", "redundancy", "optimization"):
            observe = import_module(METRICS[name].module).measure
            settings = METRICS[name].settings().arguments
            line(
                f"`{name}`",
                *(
                    cost(lambda: list(observe(measured, **settings | {"samples": n})), 1)
                    for n in (8, 32)
                ),
            )
