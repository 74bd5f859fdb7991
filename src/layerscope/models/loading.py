"""Loading a model of timm, of transformers or of the user. A library is imported only if used."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.models import own_models
from layerscope.models.anatomy import takes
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


def load_model(spec: Model, checkpoint: Checkpoint | None, *devices: torch.device) -> Loaded:
    """The model in evaluation mode. With no checkpoint it is the untrained architecture.

    It goes to the first device, unless it has a `device_map`.
    """
    classes: Sequence[str] = ()
    if spec.hf:
        from layerscope.models import hf_models

        module, has_head = hf_models.load(spec, checkpoint or Checkpoint(), list(devices))
        classes = configured_classes(module)
    elif spec.python:
        module, has_head = own_models.load(spec, checkpoint.path if checkpoint else None), True
    else:
        from layerscope.models import timm_models

        if checkpoint is None:
            module, has_head = timm_models.create(spec, pretrained=False), False
        else:
            module, has_head = timm_models.load(spec, checkpoint.path)
            classes = () if checkpoint.path else timm_models.imagenet_classes(module)
    if not spec.hf:
        for tensor in (*module.parameters(), *module.buffers()):  # `to` would drop imaginary parts
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(getattr(torch, spec.dtype))
    module = (module if spec.device_map else module.to(devices[0])).eval()
    if checkpoint and checkpoint.trained_here:
        return Loaded(module, has_head, read_record(Path(str(checkpoint.path)))["classes"])
    return Loaded(module, has_head, spec.classes or classes, bool(spec.classes))


def configured_classes(module: Any) -> list[str]:
    """The `id2label` of a Hugging Face classifier."""
    is_classifier = "Classification" in type(module).__name__ and hasattr(module, "config")
    names = module.config.id2label if is_classifier else {}
    return [str(names[i]) for i in sorted(names)]


def image_preprocess(spec: Model, module: Any, whole_image: bool) -> Preprocess:
    if spec.python:
        return own_models.preprocess(spec, module)
    if spec.timm:
        from layerscope.models import timm_models

        return timm_models.preprocess(spec, module, whole_image)
    from layerscope.models import hf_models

    if not takes(module, "pixel_values"):
        raise InputError(f"the model {spec.hf} does not take images.")
    return hf_models.preprocess(spec)


def text_reader(spec: Model, module: Any) -> Reader:
    if spec.python and not spec.tokenizer:
        raise InputError(
            f"{spec.python} has no tokenizer for these texts. Name one under `model.tokenizer`, or "
            "give token ids through `data.python`."
        )
    if spec.timm or (spec.hf and not takes(module, "input_ids")):
        raise InputError(f"the model {spec.name} does not take text.")
    from layerscope.models import hf_models

    return hf_models.reader(spec, module)
