"""Loading timm and Hugging Face models. Each library is imported only if it is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.models.preprocess import Preprocess
from layerscope.settings.sections import Model
from layerscope.storage.checkpoints import read_record
from layerscope.storage.series import Checkpoint


@dataclass(frozen=True)
class Loaded:
    module: Any
    has_head: bool
    """Whether the output layer holds trained weights."""
    classes: Sequence[str] = ()
    """What the outputs of that layer stand for, as far as that is known."""
    classes_are_stated: bool = False
    """Whether the user named them, so that it is an error if they do not fit the data."""


def load_model(spec: Model, checkpoint: Checkpoint | None, device: torch.device) -> Loaded:
    """The model in evaluation mode. With no checkpoint it is the untrained architecture."""
    classes: Sequence[str] = ()
    if spec.hf:
        from layerscope.models import hf_models

        module, has_head = hf_models.load(spec, checkpoint or Checkpoint())
        classes = configured_classes(module)
    else:
        from layerscope.models import timm_models

        if checkpoint is None:
            module, has_head = timm_models.create(spec, pretrained=False), False
        else:
            module, has_head = timm_models.load(spec, checkpoint.path)
            classes = () if checkpoint.path else timm_models.imagenet_classes(module)
        module.to(getattr(torch, spec.dtype))
    module = module.to(device).eval()
    if checkpoint and checkpoint.trained_here:
        return Loaded(module, has_head, read_record(Path(str(checkpoint.path)))["classes"])
    return Loaded(module, has_head, spec.classes or classes, bool(spec.classes))


def configured_classes(module: Any) -> list[str]:
    """The `id2label` of a Hugging Face classifier."""
    is_classifier = "Classification" in type(module).__name__ and hasattr(module, "config")
    names = module.config.id2label if is_classifier else {}
    return [str(names[i]) for i in sorted(names)]


def image_preprocess(spec: Model, module: Any, whole_image: bool) -> Preprocess:
    if spec.timm:
        from layerscope.models import timm_models

        return timm_models.preprocess(spec, module, whole_image)
    from layerscope.models import hf_models

    if not takes(module, "pixel_values"):
        raise InputError(f"the model {spec.hf} does not take images.")
    return hf_models.preprocess(spec)


def text_reader(spec: Model, module: Any) -> Reader:
    if spec.timm or not takes(module, "input_ids"):
        raise InputError(f"the model {spec.timm or spec.hf} does not take text.")
    from layerscope.models import hf_models

    return hf_models.reader(spec, module)


def takes(module: Any, argument: str) -> bool:
    return argument in signature(module.forward).parameters
