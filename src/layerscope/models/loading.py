"""One way in for timm and Hugging Face models. Each library is imported only if it is used."""

from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch

from layerscope.config.sections import Model
from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.models.preprocess import Preprocess
from layerscope.series import Checkpoint


@dataclass(frozen=True)
class Loaded:
    module: Any
    has_head: bool
    """Whether the output layer holds trained weights."""


def load_model(spec: Model, checkpoint: Checkpoint | None, device: torch.device) -> Loaded:
    """The model in evaluation mode. With no checkpoint it is the untrained architecture."""
    if spec.hf:
        from layerscope.models import hf_models

        module, has_head = hf_models.load(spec, checkpoint or Checkpoint())
    else:
        from layerscope.models import timm_models

        if checkpoint is None:
            module, has_head = timm_models.create(spec, pretrained=False), False
        else:
            module, has_head = timm_models.load(spec, checkpoint.path)
        module.to(getattr(torch, spec.dtype))
    return Loaded(module.to(device).eval(), has_head)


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
