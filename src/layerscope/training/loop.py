"""The training loop. Each epoch is seeded afresh, so a resumed run repeats an unbroken one."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional as F
from tqdm import tqdm

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models import timm_models
from layerscope.models.batches import batches
from layerscope.models.products import fast_products
from layerscope.models.weights import read_weights
from layerscope.settings.sections import Model, Train
from layerscope.storage.checkpoints import read_record
from layerscope.storage.disk import require_space
from layerscope.training.archive import Archive
from layerscope.training.feed import Feed, class_numbers


def learning_rate(recipe: Train, epoch: int) -> float:
    """The learning rate during this epoch. Epochs are counted from 1."""
    progress = (epoch - 1) / recipe.epochs
    return recipe.min_lr + (recipe.lr - recipe.min_lr) * (1 + math.cos(math.pi * progress)) / 2


def precision(recipe: Train, device: torch.device) -> torch.dtype:
    if recipe.precision != "auto":
        return getattr(torch, recipe.precision)
    if device.type != "cuda":
        return torch.float32
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


class Trainer:
    def __init__(self, model: Any, recipe: Train, device: torch.device) -> None:
        self.model, self.recipe, self.device = model.to(device), recipe, device
        self.dtype = precision(recipe, device)
        self.optimiser = torch.optim.AdamW(
            model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.forward = (
            torch.nn.parallel.DistributedDataParallel(model) if recipe.processes > 1 else model
        )
        if recipe.compile:  # CUDA graphs matter most: at these batch sizes a GPU waits for Python
            self.forward = torch.compile(
                self.forward, mode="reduce-overhead" if device.type == "cuda" else None
            )

    def state(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser.state_dict(), "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _products(self) -> Any:
        return nullcontext() if self.recipe.compile else fast_products(self.model)

    def epoch(self, feed: Feed, seed: int, epoch: int, bar: Any) -> dict[str, float]:
        torch.manual_seed(
            int(np.random.SeedSequence([seed, epoch, feed.rank]).generate_state(1)[0])
        )
        rate = self.optimiser.param_groups[0]["lr"] = learning_rate(self.recipe, epoch)
        parameters = list(self.model.parameters())
        totals = torch.zeros(2, device=self.device)
        self.model.train()
        for images, labels in feed.epoch(seed, epoch):
            self.optimiser.zero_grad()
            with self._autocast(), self._products():
                logits = self.forward(images)
                loss = F.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing)
            totals += torch.stack(
                [loss.detach().float(), (logits.argmax(1) == labels).float().mean()]
            )
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(parameters, self.recipe.clip_norm, foreach=True)
            self.scaler.step(self.optimiser)
            self.scaler.update()
            bar.update()
        feed.move_in()
        if self.recipe.processes > 1:
            dist.all_reduce(totals)
        mean_loss, accuracy = (totals / (feed.steps * self.recipe.processes)).tolist()
        return {"train_loss": mean_loss, "train_accuracy": accuracy, "learning_rate": rate}

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> dict[str, float]:
        self.model.eval()
        assert samples.pixels is not None
        size = max(self.recipe.batch_size, 2**18 // samples.pixels[0].size)
        with self._autocast(), fast_products(self.model):
            logits = torch.cat(
                [self.model(b.main) for b in batches(samples, next(self.model.parameters()), size)]
            )
        logits, labels = logits.float().cpu(), class_numbers(samples)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"val_loss": float(F.cross_entropy(logits, labels)), "val_accuracy": float(accuracy)}


def _starting_point(
    spec: Model, recipe: Train, classes: int, archive: Archive, device: torch.device
) -> Trainer:
    """A new trainer, or one as it stood after the archive's last checkpoint."""
    [seed], last = recipe.seeds, archive.finished(recipe.epochs) - 1
    torch.manual_seed(seed)
    pretrained = spec.pretrained and last < 0
    model = timm_models.create(
        spec, pretrained, num_classes=classes, drop_path_rate=recipe.drop_path
    )
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    require_space(archive.folder, (recipe.epochs - last + 4) * size, f"Training seed {seed}")
    if last >= 0:
        # A CPU's sums depend on how many threads share them.
        torch.set_num_threads(read_record(archive.checkpoint(last))["threads"])
        model.load_state_dict(read_weights(archive.checkpoint(last), Model(timm=spec.timm)))
    trainer = Trainer(model, recipe, device)
    if last > 0:
        trainer.restore(archive.optimiser_state(last))
    return trainer


def fit(
    spec: Model,
    recipe: Train,
    training: Samples,
    validation: Samples,
    archive: Archive,
    device: torch.device,
    rank: int,
    code: str,
) -> None:
    [seed], classes = recipe.seeds, training.facts["classes"]
    start = archive.finished(recipe.epochs)
    trainer = _starting_point(spec, recipe, len(classes), archive, device)
    feed = Feed(training, recipe, device, rank)
    record = {
        "validation_size": len(validation),
        "classes": classes,
        "code": code,
        "threads": torch.get_num_threads(),
        "model": spec.model_dump(exclude_defaults=True),
        "train": recipe.model_dump(),
    }
    with tqdm(
        total=recipe.epochs * feed.steps,
        initial=max(start - 1, 0) * feed.steps,
        desc=f"training seed {seed}",
        unit="step",
        disable=rank > 0,
        mininterval=1,
    ) as bar:
        for epoch in range(start, recipe.epochs + 1):
            scores = trainer.epoch(feed, seed, epoch, bar) if epoch else {}
            if rank:
                continue
            scores |= trainer.evaluate(validation)
            if not all(map(math.isfinite, scores.values())):
                raise InputError(
                    f"the loss diverged in epoch {epoch} of seed {seed}. Lower `train.lr` "
                    f"(now {recipe.lr:g}) and run again; earlier checkpoints are kept."
                )
            state = trainer.state() if 0 < epoch < recipe.epochs else None
            archive.add(epoch, trainer.model.state_dict(), record | {"scores": scores}, state)
            bar.set_postfix_str(f"epoch {epoch}, accuracy {scores['val_accuracy']:.1%}", False)
