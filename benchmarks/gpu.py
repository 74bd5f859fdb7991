"""Training, extraction and metrics on a GPU."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from support import digits, run_job, run_stages
from torchvision import transforms
from tqdm import tqdm

import layerscope as ls
from benchmarks.layers import PAPER, named, synthetic, ten_classes
from benchmarks.timing import cost, header, line, ratio, scratch
from layerscope.data.sample_files import load_samples
from layerscope.models.devices import full_precision
from layerscope.models.reading import Reading
from layerscope.pipeline.config.loading import check
from layerscope.pipeline.planning.study import StudyPlan
from layerscope.settings.sections import Train
from layerscope.training.feed import Feed
from layerscope.training.loop import Trainer

NAME, IMAGES, GPU = "vit_small_patch16_224", 10_000, torch.device("cuda")
METRICS = ["cka", "svcca", "twonn", "spectrum", "procrustes", "mutual_knn", "rbf_cka", "probe"]


def photographs(count):
    """Digits with grain, as JPEGs of ImageNet's usual size: 500 x 375, about 100 kB."""

    def write(i):
        image, label = (each[i * 7 % 5000] for each in digits())
        digit = np.asarray(Image.fromarray(image).resize((500, 375)))[..., None]
        grain = np.random.default_rng(i).integers(40, size=(375, 500, 3), dtype=np.uint8)
        path = Path(f"photos/{label}/{i}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(digit // 2 + grain).save(path, quality=92)

    digits()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def rate(epoch):
    """Images per second, after an epoch to warm up."""
    epoch()
    torch.cuda.synchronize()
    start, count = time.perf_counter(), epoch()
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def plain_loop(batch_size):
    steps = [
        transforms.RandomResizedCrop(224, (0.8, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    data = torchvision.datasets.ImageFolder("photos", transforms.Compose(steps))
    loader = torch.utils.data.DataLoader(
        data, batch_size, True, num_workers=os.cpu_count(), pin_memory=True, persistent_workers=True
    )
    model = timm.create_model(NAME, num_classes=10, drop_path_rate=0.1).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)

    def epoch():
        for images, labels in loader:
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(images.cuda(non_blocking=True))
                loss = torch.nn.functional.cross_entropy(
                    logits, labels.cuda(non_blocking=True), label_smoothing=0.1
                )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
        return len(data)

    return rate(epoch)


def our_loop(samples, recipe):
    trainer = Trainer(timm.create_model(NAME, num_classes=10, drop_path_rate=0.1), recipe, GPU)
    feed = Feed(samples, recipe, GPU, 0)
    return rate(
        lambda: trainer.epoch(feed, 0, 1, tqdm(disable=True)) and feed.steps * feed.batch_size
    )


def training():
    if not torch.cuda.is_available():
        return print("No GPU.")
    with scratch():
        photographs(IMAGES)
        os.environ["OMP_NUM_THREADS"] = str(os.cpu_count())
        plan = StudyPlan(
            check(
                {
                    "runs": {
                        "run": {"model": {"timm": NAME}, "data": {"images": "photos"}, "train": {}}
                    }
                }
            )
        )["run"]
        run_job(plan.prepare_job())
        once = cost(lambda: run_job(plan.decode_job()), 0)
        print(f"{torch.cuda.get_device_name()}. Decoding {IMAGES:,} images once: {once}.\n")
        header("Batch", "Plain loop, images/s", "Layerscope", "With `compile`")
        for size in (32, 256):
            plain = plain_loop(size)
            ours = (
                our_loop(
                    load_samples(Path(plan.decode_job().output)),
                    Train(batch_size=size, compile=each),
                )
                for each in (False, True)
            )
            line(size, f"{plain:,.0f}", *(f"{each:,.0f} ({each / plain:.1f}x)" for each in ours))


def extraction():
    if not torch.cuda.is_available():
        return print("No GPU.")
    header("Work", "Cost")
    with scratch():
        photographs(1000)
        model = timm.create_model(NAME).eval()
        torch.save(model.state_dict(), "model.pt")
        plan = run_stages(
            {"model": {"timm": NAME, "checkpoints": "model.pt"}, "data": {"images": "photos"}},
            measure=False,
        )
        probe = load_samples(plan.folder / "cache/probe.json")
        reading = Reading.of(model.cuda(), probe)

        def bare():
            with torch.no_grad(), full_precision(GPU):
                return [model(batch.main) for batch in reading.batches(probe)][-1].cpu()

        line("ViT-S/16, 1,000 images, float32: bare forward pass", cost(bare))
        line(
            "The same with extraction",
            cost(lambda: reading.activations(probe, ["cls", "mean"], True, "")),
        )


def metrics():
    """`layerscope.measure` with intervals, from layers that are already where it computes."""
    if not torch.cuda.is_available():
        return print("No GPU.")
    shapes = PAPER, (20_000, [1024] * 4)
    header("Metric", *(f"{named(shape)}: {side}" for shape in shapes for side in ("CPU", "GPU")))
    inputs = [(synthetic(shape), ten_classes(shape)) for shape in shapes]
    for name in METRICS:
        cells = []
        for layers, labels in inputs:
            on_gpu = {key: torch.tensor(x, device=GPU) for key, x in layers.items()}
            cpu, gpu = (
                cost(lambda: ls.measure(each, name, labels=labels), 1) for each in (layers, on_gpu)
            )
            cells += [f"{cpu.seconds:.2g} s", f"{gpu.seconds:.2g} s: {ratio(cpu, gpu)}"]
        line(f"`{name}`", *cells)
